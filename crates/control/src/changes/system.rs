//! The changes that the relay applies automatically, at startup and after a config reload.

use std::sync::Arc;

use hookrelay_engine::DefinitionSync;
use hookrelay_registry::Registry;
use hookrelay_store::{DefinitionKind, Store};

use super::{Changes, edit::Edit};
use crate::{
    authorization::principal::Principal,
    definitions::{credentials::build_source_path, manifest::DEFAULT_SOURCE_NAME},
    error::Error,
};

pub struct SystemChanges {
    pub(crate) store: Store,
    pub(crate) registry: Registry,
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) changes: Arc<Changes>,
}

impl SystemChanges {
    /// Applies the config file's `renamed_from` keys to token allowlists. Call it after a config
    /// file takes effect.
    pub async fn sync_token_allowlists(&self) -> Result<(), Error> {
        let (principal, build_change) = (Principal::system(), || Edit::FollowRenames.into());
        if self.changes.preview_change(&principal, build_change()).await?.count > 0 {
            self.changes.apply_change(&principal, build_change()).await?;
        }
        Ok(())
    }

    /// For a start without a config file: creates `inbox` and `log` if nothing has ever been
    /// defined. Returns the path of `inbox` unless it has been modified since.
    pub async fn ensure_default_inbox(&self) -> Result<Option<String>, Error> {
        let store = &self.store;
        // Existing ids mean that the relay has run with a config file, so this is not its first
        // start.
        let is_first_start = store.names().get_current_ids(DefinitionKind::Source, &[]).await?.1
            == 0
            && store.names().get_current_ids(DefinitionKind::Sink, &[]).await?.1 == 0;
        if is_first_start && self.registry.snapshot().managed_records.revision == 0 {
            self.changes.apply_change(&Principal::system(), Edit::FirstStart.into()).await?;
        }
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let sources = snapshot.managed_records.definitions(DefinitionKind::Source);
        let inbox = sources.find_id(DEFAULT_SOURCE_NAME).and_then(|id| sources.get(id));
        let inbox = inbox.filter(|inbox| inbox.overridable_by_file && inbox.revision == 1);
        Ok(inbox.and_then(|inbox| {
            build_source_path(DEFAULT_SOURCE_NAME, &inbox.settings, inbox.slug.as_deref())
        }))
    }
}
