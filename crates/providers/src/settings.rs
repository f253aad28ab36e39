use hookrelay_model::Secret;
use http::HeaderName;

use crate::{dedupe_key::IdExtractor, email::EmailSettings};

/// A source's provider-specific settings, other than those that its `Authenticator` holds.
#[derive(Clone, Default)]
pub(crate) struct ProviderSettings {
    /// Name of the header that carries the secret. The header is removed before the request is
    /// stored.
    pub secret_header: Option<HeaderName>,
    /// The `id_header` of a custom scheme, which carries the event id.
    pub id_header: Option<HeaderName>,
    /// The `verify_token` setting, which Meta's subscription handshake must send.
    pub handshake_verify_token: Option<Secret>,
    /// The event type filter that applies if the source sets none. Derived from GitHub profiles.
    pub default_event_types: Option<Vec<String>>,
    pub email: EmailSettings,
    /// Replaces `Provider::id_extractors` if the `sender_ids` setting is enabled.
    pub id_extractors_override: Option<&'static [IdExtractor]>,
}
