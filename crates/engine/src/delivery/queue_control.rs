//! Makes pauses, replays, cancellations and shutdown take effect in the queues of every node.

use std::{sync::Arc, time::Duration};

use hookrelay_model::{QueueId, SinkId};
use hookrelay_store::{Store, StoreError};
use tokio::sync::{Mutex, oneshot};

use super::command::{Command, DispatcherHandle};
use crate::cluster::Membership;

pub struct QueueControl {
    store: Store,
    dispatcher: DispatcherHandle,
    membership: Option<Arc<Membership>>,
    /// Serializes reloads, so that an older result cannot arrive last.
    pause_reload_lock: Mutex<()>,
}

impl QueueControl {
    pub(crate) fn new(
        store: Store,
        dispatcher: DispatcherHandle,
        membership: Option<Arc<Membership>>,
    ) -> Self {
        Self { store, dispatcher, membership, pause_reload_lock: Mutex::default() }
    }

    /// Call this after deliveries of `queue_ids` were replayed or cancelled in the store.
    pub async fn notify_deliveries_changed(&self, queue_ids: Vec<QueueId>) {
        if let Some(membership) = &self.membership {
            membership.report_changed_queues(&queue_ids);
        }
        self.dispatcher.send(Command::DeliveriesChanged(queue_ids));
        self.dispatcher.flush().await;
    }

    /// Makes the deliveries of `sink_id` stop waiting for a 429, a probe or a retry delay.
    pub async fn end_waits(&self, sink_id: SinkId) {
        if let Some(membership) = &self.membership {
            membership.report_retried_sink(sink_id);
        }
        self.dispatcher.send(Command::EndWaits(vec![sink_id]));
        self.dispatcher.flush().await;
    }

    /// Call after a sink was paused or resumed in the store.
    pub async fn notify_pauses_changed(&self) -> Result<(), StoreError> {
        self.reload_paused_sinks().await?;
        self.dispatcher.flush().await;
        self.wait_for_cluster_ack().await;
        Ok(())
    }

    /// Waits until every node has applied all pauses and cancellations committed so far.
    pub async fn wait_for_cluster_ack(&self) {
        if let Some(membership) = &self.membership {
            membership.wait_for_cluster_ack().await;
        }
    }

    /// Stops starting attempts, and waits until those in flight are recorded and all leases are
    /// released. Events are still accepted.
    pub(crate) async fn finish_attempts(&self, timeout: Duration) {
        let (done_sender, done_receiver) = oneshot::channel();
        self.dispatcher.send(Command::Stop(done_sender));
        if let Some(membership) = &self.membership {
            membership.withdraw_from_shards().await;
        }
        if tokio::time::timeout(timeout, done_receiver).await.is_err() {
            tracing::warn!(
                "some attempts could not be recorded before shutdown, and will be repeated"
            );
        }
    }

    pub(crate) async fn reload_paused_sinks(&self) -> Result<(), StoreError> {
        let _guard = self.pause_reload_lock.lock().await;
        self.dispatcher
            .send(Command::SetPausedSinks(self.store.pauses().list_paused_sinks().await?));
        Ok(())
    }

    /// Applies the pauses and changes that other nodes have made, and confirms that to the cluster.
    pub(crate) async fn apply_cluster_changes(
        &self,
        membership: &Membership,
    ) -> Result<(), StoreError> {
        let version = membership.get_seen_version().await;
        self.reload_paused_sinks().await?;
        self.dispatcher.flush().await;
        membership.confirm_version(version).await;
        Ok(())
    }
}
