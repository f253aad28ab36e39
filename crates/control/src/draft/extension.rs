//! The extension point through which other crates store their own kinds of records.

use std::pin::Pin;

use hookrelay_model::Grant;
use hookrelay_registry::Definition;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Draft;
use crate::error::Error;

pub type StageFuture<'a> = Pin<Box<dyn Future<Output = Result<(), Error>> + Send + 'a>>;

/// An edit that the [`EditExtension`] with the same `kind` stages. Receipts record `fields`, so
/// each secret in them must be wrapped in `WriteOnly`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExtensionEdit {
    pub kind: String,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl std::fmt::Debug for ExtensionEdit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ExtensionEdit").field("kind", &self.kind).finish_non_exhaustive()
    }
}

/// Adds a kind of edit, which gets previews, plans and receipts like a built-in one. Its methods
/// must change only the draft, because they also run for previews and commit retries.
pub trait EditExtension: Send + Sync {
    /// The `kind` of this extension's edits in plans and receipts.
    fn kind(&self) -> &'static str;

    /// The minimum grant for this extension's edits. Staging may require more.
    fn required_grant(&self) -> Grant;

    fn stage_edit<'a>(&self, draft: &'a mut Draft<'_>, edit: &'a ExtensionEdit) -> StageFuture<'a>;

    /// Fails if the old secret or slug of `source` must stay valid.
    fn check_rotation_can_finish(
        &self,
        draft: &Draft<'_>,
        source_id: i64,
        source: &Definition,
    ) -> Result<(), Error>;

    /// Updates the records that refer to a source that is being finalised. May return a note for
    /// the effect.
    fn stage_source_removal(
        &self,
        draft: &mut Draft<'_>,
        source_id: i64,
        source_name: &str,
    ) -> Option<String>;
}
