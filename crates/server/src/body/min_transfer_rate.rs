//! Enforces a minimum transfer rate on request bodies.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use hookrelay_api_types::ErrorCode;
use http::StatusCode;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

use crate::response::ApiError;

pub const MIN_BYTES_PER_SECOND: f64 = 32_768.0;
/// How far a client may fall behind `MIN_BYTES_PER_SECOND`.
const MAX_LAG: Duration = Duration::from_secs(10);
const MAX_LAG_UNDER_PRESSURE: Duration = Duration::from_millis(500);
/// Caps the credit for a fast start, which could otherwise hold a connection for many minutes.
const MAX_LEAD: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The number of listeners that are at their connection limit.
#[derive(Default)]
pub struct ConnectionPressure(AtomicUsize);

impl ConnectionPressure {
    /// Waits for one of `permits`. While it waits, slow uploads time out after
    /// `MAX_LAG_UNDER_PRESSURE`.
    pub async fn acquire_connection_permit(
        &self,
        permits: &Arc<Semaphore>,
    ) -> Option<OwnedSemaphorePermit> {
        struct WaiterGuard<'a>(&'a AtomicUsize);
        impl Drop for WaiterGuard<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        if let Ok(permit) = permits.clone().try_acquire_owned() {
            return Some(permit);
        }
        self.0.fetch_add(1, Relaxed);
        let _guard = WaiterGuard(&self.0);
        permits.clone().acquire_owned().await.ok()
    }
}

pub(super) struct MinTransferRate {
    /// When the bytes received so far were due at the minimum rate.
    due_at: Instant,
    next_check_at: Instant,
}

impl MinTransferRate {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { due_at: now, next_check_at: now + CHECK_INTERVAL }
    }

    pub fn record_bytes(&mut self, byte_count: usize) {
        let credit = Duration::from_secs_f64(byte_count as f64 / MIN_BYTES_PER_SECOND);
        self.due_at = (self.due_at + credit).min(self.next_check_at + MAX_LEAD);
    }

    /// Awaits `next_frame`. Fails with 408 if the client falls too far behind
    /// `MIN_BYTES_PER_SECOND`.
    pub async fn wait_for_frame<T>(
        &mut self,
        next_frame: impl Future<Output = T>,
        pressure: &ConnectionPressure,
    ) -> Result<T, ApiError> {
        let mut next_frame = pin!(next_frame);
        loop {
            if let Ok(frame) = timeout_at(self.next_check_at, &mut next_frame).await {
                return Ok(frame);
            }
            // Compare with the scheduled check time, so that the relay's own delay does not count
            // against the client.
            let max_lag =
                if pressure.0.load(Relaxed) > 0 { MAX_LAG_UNDER_PRESSURE } else { MAX_LAG };
            if self.next_check_at >= self.due_at + max_lag {
                let message = "timed out reading the request body: it arrived slower than 32 KiB/s";
                return Err(ApiError::new(
                    StatusCode::REQUEST_TIMEOUT,
                    ErrorCode::TooSlow,
                    message,
                ));
            }
            self.next_check_at = Instant::now() + CHECK_INTERVAL;
        }
    }
}
