//! Pausing and resuming sources and sinks, including those defined in the config file.

use std::sync::Arc;

use hookrelay_engine::QueueControl;
use hookrelay_model::{QueueId, SinkId, SourceId, ValidationError};
use hookrelay_registry::Registry;
use hookrelay_store::{DefinitionKind, Receipt, Store};
use serde::{Deserialize, Serialize};

use crate::error::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PauseTarget {
    Source(String),
    Sink(String),
}

impl PauseTarget {
    pub fn new(kind: DefinitionKind, name: String) -> Self {
        match kind {
            DefinitionKind::Source => Self::Source(name),
            DefinitionKind::Sink => Self::Sink(name),
        }
    }

    pub(crate) fn as_parts(&self) -> (DefinitionKind, &str) {
        match self {
            Self::Source(name) => (DefinitionKind::Source, name),
            Self::Sink(name) => (DefinitionKind::Sink, name),
        }
    }
}

pub(crate) struct Pauses {
    pub store: Store,
    pub registry: Registry,
    pub queue_control: Arc<QueueControl>,
}

impl Pauses {
    /// Returns the id of `target`. A removed source or sink keeps its id and may still have
    /// deliveries.
    pub(crate) async fn find_target_id(&self, target: &PauseTarget) -> Result<i64, Error> {
        let (kind, name) = target.as_parts();
        match self.store.names().find_id_by_name(kind, name).await? {
            Some(id) if kind == DefinitionKind::Source && SourceId(id) == SourceId::INGEST => {
                Err(ValidationError::new("/ingest cannot be paused as a source")
                    .with_hint("pause the sink `ingest`")
                    .into())
            }
            id => id.ok_or(Error::NotFound(kind.as_str())),
        }
    }

    pub(crate) async fn set_paused(
        &self,
        target: &PauseTarget,
        is_paused: bool,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let id = self.find_target_id(target).await?;
        if let PauseTarget::Sink(_) = target {
            self.store.pauses().set_sink_paused(SinkId(id), is_paused, receipt).await?;
            if !is_paused {
                // The sink may not have been paused, and be waiting for a 429 or a probe.
                self.queue_control.end_waits(SinkId(id)).await;
            }
            return Ok(self.queue_control.notify_pauses_changed().await?);
        }
        let (source_id, snapshot) = (SourceId(id), self.registry.snapshot());
        let changed_queue_ids = if is_paused {
            let routes =
                snapshot.get_source(source_id).into_iter().flat_map(|source| source.routes());
            let queue_ids: Vec<QueueId> = routes.map(|(_, sink)| sink.id.into()).collect();
            self.store.pauses().pause_source(source_id, &queue_ids, receipt).await?
        } else {
            self.store.pauses().resume_source(source_id, receipt).await?
        };
        self.queue_control.notify_deliveries_changed(changed_queue_ids).await;
        self.queue_control.wait_for_cluster_ack().await;
        Ok(())
    }
}
