use std::path::PathBuf;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// A transient failure. A retry may succeed.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// A permanent failure: the database does not accept this data.
    #[error("the store rejected a write: {0}")]
    Rejected(String),
    #[error("the store contains corrupt data: {0}")]
    Corrupt(&'static str),
    /// The database reported a damaged page. Operations on other pages may succeed.
    #[error("the database is damaged: {0}")]
    Damaged(String),
    /// A query result cannot be decoded. `problem` completes a sentence about `column`.
    #[error("the store returned an invalid row: column `{column}` {problem}")]
    InvalidColumn { column: String, problem: String },
    #[error(
        "another hookrelay process is using the data directory {}; stop it first, or pass \
             a different directory with --data",
        .0.display()
    )]
    Locked(PathBuf),
    #[error(
        "the store has format version {0}, written by a newer hookrelay than this one, which \
         reads up to version {known}; upgrade hookrelay. The store was not changed",
        known = crate::FORMAT_VERSION
    )]
    UnsupportedVersion(i64),
    #[error(
        "the store has format version {0}, and this hookrelay uses version {known}; take a \
         backup, then start `hookrelay serve` to upgrade it. The store was not changed",
        known = crate::FORMAT_VERSION
    )]
    UpgradeRequired(i64),
    /// A non-transient error in the configuration, the arguments or the database's setup.
    #[error("{0}")]
    Configuration(String),
}

impl StoreError {
    /// Returns whether the stored data is unreadable, so that a retry would fail too.
    pub fn is_unreadable_data(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::InvalidColumn { .. })
    }

    pub(crate) fn invalid_column(column: &str, problem: impl Into<String>) -> Self {
        Self::InvalidColumn { column: column.into(), problem: problem.into() }
    }
}

/// Returns `None` instead of an error for which [`StoreError::is_unreadable_data`] is true.
pub fn ignore_unreadable_data<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Err(error) if error.is_unreadable_data() => Ok(None),
        result => result.map(Some),
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}
