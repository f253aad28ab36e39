//! Applies lease changes to the queues, and releases shards once they are drained.

use std::collections::{HashMap, HashSet};

use hookrelay_model::ShardId;
use hookrelay_store::Lease;

use super::Dispatcher;
use crate::delivery::destination_queue::DestinationQueue;

impl Dispatcher {
    pub(super) fn update_leases(&mut self, leases: Vec<Lease>) {
        // `leases` may have been read before the database recorded a release.
        self.released_epochs.retain(|epoch| leases.iter().any(|lease| lease.epoch == *epoch));
        let owned_leases =
            leases.into_iter().filter(|lease| !self.released_epochs.contains(&lease.epoch));
        let owned_leases: HashMap<_, _> =
            owned_leases.map(|lease| (lease.shard_id, lease)).collect();
        let previous_leases = self.leases.replace(owned_leases.clone()).unwrap_or_default();
        for queue_id in self.queues.keys().copied().collect::<Vec<_>>() {
            let [old_lease, new_lease] =
                [&previous_leases, &owned_leases].map(|leases| leases.get(&queue_id.shard_id()));
            if old_lease.map(|lease| lease.epoch) != new_lease.map(|lease| lease.epoch) {
                // Another node may have sent the deliveries that this queue has buffered.
                self.update_queue(queue_id, DestinationQueue::handle_external_change);
            } else if old_lease != new_lease {
                self.update_queue(queue_id, |_, _| {});
            }
        }
        self.is_handing_over = true;
        for (shard_id, lease) in owned_leases {
            if previous_leases.get(&shard_id).is_none_or(|previous| previous.epoch != lease.epoch) {
                self.lease_start_times.insert(shard_id, self.now);
                self.handle.request_full_poll();
            }
        }
    }

    /// Releases each shard that this node should no longer keep, as soon as its queues are drained.
    pub(super) fn release_drained_shards(&mut self) {
        let should_keep = |shard_id: ShardId| {
            let has_kept_lease = |leases: &HashMap<_, Lease>| {
                leases.get(&shard_id).is_some_and(|lease| lease.should_keep)
            };
            !self.is_stopping && self.leases.as_ref().is_none_or(has_kept_lease)
        };
        let unowned_queues =
            self.queues.iter().filter(|(queue_id, _)| !should_keep(queue_id.shard_id()));
        let (drained_queues, busy_queues): (Vec<_>, Vec<_>) =
            unowned_queues.partition(|(_, queue)| queue.is_drained());
        let busy_shard_ids: HashSet<_> =
            busy_queues.into_iter().map(|(queue_id, _)| queue_id.shard_id()).collect();
        let drained_queue_ids: Vec<_> =
            drained_queues.into_iter().map(|(queue_id, _)| *queue_id).collect();
        let owned_shard_ids = self.leases.iter().flat_map(HashMap::keys).copied();
        let released_shards: Vec<_> = owned_shard_ids
            .filter(|shard_id| !should_keep(*shard_id) && !busy_shard_ids.contains(shard_id))
            .collect();

        drained_queue_ids.into_iter().for_each(|queue_id| self.remove_queue(queue_id));
        if let (Some(leases), Some(membership)) = (&mut self.leases, &self.membership) {
            let released_leases =
                released_shards.iter().filter_map(|shard_id| leases.remove(shard_id));
            membership.release_leases(
                released_leases.inspect(|lease| _ = self.released_epochs.insert(lease.epoch)),
            );
        }
        self.is_handing_over = !busy_shard_ids.is_empty();
        if let Some(done_sender) = self.stopped_sender.take_if(|_| busy_shard_ids.is_empty()) {
            done_sender.send(()).ok();
        }
    }
}
