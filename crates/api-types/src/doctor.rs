//! The check results of `/doctor`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CheckResult {
    pub check: String,
    pub status: CheckStatus,
    pub message: String,
    pub fix: Option<String>,
}

impl CheckResult {
    pub fn ok(check: &str, message: impl ToString) -> Self {
        Self {
            check: check.into(),
            status: CheckStatus::Ok,
            message: message.to_string(),
            fix: None,
        }
    }

    pub fn warning(check: &str, message: impl ToString, hint: &str) -> Self {
        Self { status: CheckStatus::Warning, fix: Some(hint.into()), ..Self::ok(check, message) }
    }

    pub fn failed(check: &str, message: impl ToString, hint: &str) -> Self {
        Self { status: CheckStatus::Failed, ..Self::warning(check, message, hint) }
    }
}
