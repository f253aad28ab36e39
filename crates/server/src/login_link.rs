//! The path of a single-use link that signs in to the dashboard.

use hookrelay_model::Secret;

/// Returns the path of the login link. `code` is in the URL fragment, so proxies do not log it and
/// link previews do not consume it.
pub fn build_login_link_path(code: &Secret) -> String {
    format!("/admin/login#{}", code.expose())
}
