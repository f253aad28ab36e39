use hookrelay_control::Error;
use hookrelay_model::{Time, ValidationError};
use hookrelay_store::StoreError;

/// The messages are returned to the client, so they must not contain secrets.
#[derive(Debug, thiserror::Error)]
pub enum GithubError {
    #[error(transparent)]
    Control(#[from] Error),
    /// GitHub rejected the request, or it was never sent. `status` is 0 without an HTTP status.
    #[error("{message}")]
    Rejected { status: u16, message: String },
    /// No definite response was received, so a write may or may not have taken effect.
    #[error("{0}; try again shortly")]
    Indeterminate(String),
    #[error("GitHub's rate limit applies until {0}; run the command again then to continue")]
    RateLimited(Time),
}

impl GithubError {
    pub(crate) fn rejected(message: impl Into<String>) -> Self {
        Self::Rejected { status: 0, message: message.into() }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Rejected { status: 404, .. })
    }
}

impl From<ValidationError> for GithubError {
    fn from(error: ValidationError) -> Self {
        Self::Control(error.into())
    }
}

impl From<StoreError> for GithubError {
    fn from(error: StoreError) -> Self {
        Self::Control(error.into())
    }
}

pub(crate) fn build_conflict_error(message: String) -> GithubError {
    Error::Conflict(message).into()
}
