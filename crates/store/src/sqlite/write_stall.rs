//! Detects a write that hangs, for example in `fsync`. Such a write cannot be cancelled.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::timeout;

use crate::StoreError;

/// Keeps intake responses under 3 s.
const STALL_THRESHOLD: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub struct WriteStallDetector {
    /// `None` while no write is running.
    write_started_at: Mutex<Option<Instant>>,
}

impl WriteStallDetector {
    /// Call it with the writer's lock held.
    pub fn track_write<T>(&self, write: impl FnOnce() -> T) -> T {
        *self.write_started_at.lock() = Some(Instant::now());
        let result = write();
        *self.write_started_at.lock() = None;
        result
    }

    /// Returns the minimum time until a write can count as stalled. Fails if one is stalled.
    pub fn get_time_until_stall(&self) -> Result<Duration, StoreError> {
        let elapsed =
            self.write_started_at.lock().map_or(Duration::ZERO, |started_at| started_at.elapsed());
        STALL_THRESHOLD.checked_sub(elapsed).ok_or_else(|| {
            StoreError::Unavailable(format!(
                "a SQLite write has been running for {elapsed:.1?}; check the disk"
            ))
        })
    }

    /// Does not start `operation` if a write is stalled already.
    pub async fn run_until_stall<T>(
        &self,
        operation: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let mut operation = pin!(operation);
        loop {
            if let Ok(result) = timeout(self.get_time_until_stall()?, &mut operation).await {
                return result;
            }
        }
    }
}
