/// A limited resource, such as sockets or bytes, that destination queues share.
///
/// 75% of `capacity` is first come, first served. The rest is reserved for holders with less than
/// an equal share of it, so that stalled queues cannot starve a healthy one.
#[derive(Clone, Copy, Debug)]
pub struct FairQuota {
    pub capacity: usize,
    used_amount: usize,
    holder_count: usize,
}

impl FairQuota {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used_amount: 0, holder_count: 0 }
    }

    /// Whether a holder that already has `held_amount` may acquire `amount` more.
    pub fn can_acquire(&self, held_amount: usize, amount: usize) -> bool {
        let (reserved_amount, new_used_amount) =
            (self.capacity.div_ceil(4), self.used_amount + amount);
        let is_within_fair_share =
            held_amount == 0 || held_amount + amount <= reserved_amount / (self.holder_count + 1);
        new_used_amount <= self.capacity - reserved_amount
            || (is_within_fair_share && new_used_amount <= self.capacity)
    }

    pub fn acquire(&mut self, held_amount: &mut usize, amount: usize) {
        self.holder_count += usize::from(*held_amount == 0 && amount > 0);
        self.used_amount += amount;
        *held_amount += amount;
    }

    pub fn release(&mut self, held_amount: &mut usize, amount: usize) {
        self.used_amount -= amount;
        *held_amount -= amount;
        self.holder_count -= usize::from(*held_amount == 0 && amount > 0);
    }

    pub fn used_amount(&self) -> usize {
        self.used_amount
    }

    pub fn is_unused(&self) -> bool {
        self.used_amount == 0
    }
}
