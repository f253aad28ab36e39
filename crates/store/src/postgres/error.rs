//! Converts the driver's errors.

use std::error::Error;

use tokio_postgres::error::SqlState;

use crate::StoreError;

/// Omits the server's detail line, which may contain row data.
pub fn format_error(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(error), _) => error.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        // SQLSTATE classes: data exception, constraint violation, program limit exceeded.
        let is_permanent =
            |code: &str| ["22", "23", "54"].iter().any(|class| code.starts_with(class));
        match error.code() {
            Some(state) if is_permanent(state.code()) => Self::Rejected(format_error(&error)),
            Some(state)
                if [SqlState::DATA_CORRUPTED, SqlState::INDEX_CORRUPTED].contains(state) =>
            {
                Self::Damaged(format_error(&error))
            }
            _ => Self::Unavailable(format_error(&error)),
        }
    }
}
