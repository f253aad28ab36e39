use hookrelay_model::{Grant, ValidationError};
use hookrelay_store::StoreError;

/// The messages are returned to the client, so they must not contain secrets.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("send a valid token as `Authorization: Bearer <token>`")]
    Unauthenticated,
    #[error("this token lacks the `{0}` grant")]
    Forbidden(Grant),
    /// The token's source or sink allowlist does not permit the operation.
    #[error("{0}")]
    OutOfScope(String),
    #[error("there is no such {0}")]
    NotFound(&'static str),
    /// The validation error's path identifies the invalid field.
    #[error(transparent)]
    Invalid(#[from] ValidationError),
    #[error("{0}")]
    Conflict(String),
    #[error("the payload was pruned by retention, or erased")]
    PayloadRemoved,
    /// The payload is absent although it was neither pruned nor erased.
    #[error("the payload is missing from the store")]
    PayloadMissing,
    #[error("too many payloads are being read; try again shortly")]
    Overloaded,
    #[error("the store is unavailable; try again shortly")]
    Store(#[from] StoreError),
}

impl Error {
    /// Prepends `key` to the field path of an `Invalid` error.
    pub(crate) fn with_path_prefix(self, key: &str) -> Self {
        match self {
            Self::Invalid(error) => error.prepend_path(key).into(),
            other => other,
        }
    }
}
