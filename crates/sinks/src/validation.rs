//! Parsing and validation of individual settings.

use hookrelay_model::{Secret, ValidationError};
use url::Url;

/// Parses the URL `text`, which is a `Secret` because it may contain credentials. The error never
/// includes it.
pub fn parse_url(text: &Secret) -> Result<Url, ValidationError> {
    Url::parse(text.expose()).map_err(|error| {
        ValidationError::new(format!("not a URL: {error}")).with_hint(
            "write it in full, with its scheme, and percent-encode `/`, `?` and `#` in a password",
        )
    })
}

/// Adds the key of the invalid setting to a validation error's path.
pub trait AtKey {
    fn at_key(self, key: &str) -> Self;
}

impl<T> AtKey for Result<T, ValidationError> {
    fn at_key(self, key: &str) -> Self {
        self.map_err(|error| error.prepend_path(key))
    }
}

/// Whether `text` is non-empty and has only ASCII letters, digits, `-` and `_`.
pub fn is_url_safe_name(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
}
