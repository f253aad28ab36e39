use crate::{error::Error, seed::Seed};

/// Options for applying a change.
pub(crate) struct ApplyOptions {
    pub seed: Seed,
    /// The plan's id and the fingerprint computed when the plan was created.
    pub plan_id_and_fingerprint: Option<(String, String)>,
}

impl ApplyOptions {
    /// When applying a plan, maps `NotFound` and `Invalid` to `Conflict`: the state changed after
    /// the preview.
    pub(crate) fn map_stale_error(&self, error: Error) -> Error {
        match error {
            Error::NotFound(_) | Error::Invalid(_) if self.plan_id_and_fingerprint.is_some() => {
                build_stale_plan_error()
            }
            other => other,
        }
    }
}

pub(crate) fn build_stale_plan_error() -> Error {
    Error::Conflict(
        "the plan is out of date because the resources it affects have changed; preview the \
         change again"
            .into(),
    )
}
