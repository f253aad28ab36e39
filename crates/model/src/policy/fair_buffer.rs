//! A size-bounded buffer. When full, it evicts the oldest item of the owner that uses the most
//! capacity.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub struct FairBuffer<K, T> {
    capacity: usize,
    used_size: usize,
    /// For each owner: its total size, and its items with their sizes, oldest first.
    owners: BTreeMap<K, (usize, VecDeque<(usize, T)>)>,
    owners_by_usage: BTreeSet<(usize, K)>,
}

impl<K: Ord + Clone, T> FairBuffer<K, T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used_size: 0, owners: BTreeMap::new(), owners_by_usage: BTreeSet::new() }
    }

    /// Adds `item`, and returns the items that were evicted to stay within `capacity`.
    pub fn push(&mut self, owner: K, size: usize, item: T) -> Vec<T> {
        let (owner_size, items) = self.owners.entry(owner.clone()).or_default();
        self.owners_by_usage.remove(&(*owner_size, owner.clone()));
        items.push_back((size, item));
        (*owner_size, self.used_size) = (*owner_size + size, self.used_size + size);
        self.owners_by_usage.insert((*owner_size, owner));
        std::iter::from_fn(
            || if self.used_size > self.capacity { self.evict_oldest() } else { None },
        )
        .collect()
    }

    fn evict_oldest(&mut self) -> Option<T> {
        let (_, owner) = self.owners_by_usage.pop_last()?;
        let (owner_size, items) = self.owners.get_mut(&owner)?;
        let (size, item) = items.pop_front()?;
        (*owner_size, self.used_size) = (*owner_size - size, self.used_size - size);
        if items.is_empty() {
            self.owners.remove(&owner);
        } else {
            self.owners_by_usage.insert((*owner_size, owner));
        }
        Some(item)
    }

    pub fn take_all(&mut self) -> Vec<T> {
        let owners = std::mem::replace(self, Self::new(self.capacity)).owners;
        owners.into_values().flat_map(|(_, items)| items).map(|(_, item)| item).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evicts_oldest_items_of_largest_owner() {
        let mut buffer = FairBuffer::new(100);
        (0..10).for_each(|number| assert!(buffer.push("quiet", 2, number).is_empty()));
        (1000..9000).for_each(|number| drop(buffer.push("flood", 1, number)));
        assert_eq!(buffer.push("huge", 500, -1), [-1]);
        let mut retained_items = buffer.take_all();
        retained_items.sort_unstable();
        assert_eq!(retained_items, (0..10).chain(8920..9000).collect::<Vec<_>>());
    }
}
