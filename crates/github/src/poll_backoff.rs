use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Allows for time in GitHub's queue, in addition to its 10 s timeout per delivery.
const POLL_TIMEOUT: Duration = Duration::from_secs(45);

/// Exponential backoff for polling a delivery that GitHub has queued. Holds the start time and the
/// next delay.
pub struct PollBackoff(Instant, Duration);

impl PollBackoff {
    pub fn start() -> Self {
        Self(Instant::now(), Duration::from_millis(50))
    }

    /// Sleeps for the next delay. Returns `false` once `POLL_TIMEOUT` has elapsed.
    pub async fn wait_for_next_poll(&mut self) -> bool {
        sleep(self.1).await;
        self.1 = (self.1 * 3).min(Duration::from_secs(5));
        self.0.elapsed() < POLL_TIMEOUT
    }
}
