//! Shares connections so that destinations that hang cannot take all of them, however many they are.

use super::FairQuota;

/// How likely an attempt is to finish quickly, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// The destination's last attempt failed.
    Failing,
    /// Nothing is known about the destination, and its delivery was waiting in the store.
    #[default]
    Backlog,
    /// Nothing is known about the destination, and its delivery has just been accepted.
    New,
    /// The destination's last attempt did not fail.
    Healthy,
}

impl Priority {
    pub const ALL: [Self; 4] = [Self::Failing, Self::Backlog, Self::New, Self::Healthy];
}

/// A [`FairQuota`] of slots. Each priority above the lowest has a third of the reserved quarter
/// that lower priorities cannot use.
#[derive(Clone, Copy, Debug)]
pub struct PriorityQuota {
    pub quota: FairQuota,
    /// Indexed by `Priority`.
    used_counts: [usize; 4],
}

impl PriorityQuota {
    pub fn new(capacity: usize) -> Self {
        Self { quota: FairQuota::new(capacity), used_counts: [0; 4] }
    }

    /// Returns whether a holder of `held_count` slots may acquire another one.
    pub fn can_acquire(&self, held_count: usize, priority: Priority) -> bool {
        let (capacity, mut used_count) = (self.quota.capacity, 0);
        let is_within_limits = Priority::ALL.into_iter().all(|level| {
            used_count += self.used_counts[level as usize];
            let reserved_count = capacity / 4 * (Priority::Healthy as usize - level as usize) / 3;
            level < priority || used_count < capacity - reserved_count
        });
        is_within_limits && self.quota.can_acquire(held_count, 1)
    }

    pub fn acquire(&mut self, held_count: &mut usize, priority: Priority) {
        self.used_counts[priority as usize] += 1;
        self.quota.acquire(held_count, 1);
    }

    pub fn release(&mut self, held_count: &mut usize, priority: Priority) {
        self.used_counts[priority as usize] -= 1;
        self.quota.release(held_count, 1);
    }
}
