//! A bounded queue between the logger and standard error, so that a blocked write stalls only the
//! queue's own thread.

use std::{
    io::{self, Write},
    sync::LazyLock,
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

const MAX_QUEUED_BYTES: usize = 1 << 20;

/// Static, like the standard error stream and the logger that it connects.
pub static LOG_QUEUE: LazyLock<LogQueue> = LazyLock::new(LogQueue::default);

#[derive(Default)]
pub struct LogQueue {
    state: Mutex<QueueState>,
    line_queued: Condvar,
    written_line_count: watch::Sender<u64>,
}

#[derive(Default)]
struct QueueState {
    bytes: Vec<u8>,
    queued_line_count: u64,
    dropped_line_count: u64,
}

impl LogQueue {
    /// Writes the queued lines to standard error. It blocks, so it needs its own thread.
    pub fn run_writer(&self) -> ! {
        let mut reported_drop_count = 0;
        loop {
            let mut state = self.state.lock();
            self.line_queued.wait_while(&mut state, |state| state.bytes.is_empty());
            let bytes = std::mem::take(&mut state.bytes);
            let QueueState { queued_line_count, dropped_line_count, .. } = *state;
            drop(state);
            if let count @ 1.. = dropped_line_count - reported_drop_count {
                tracing::warn!(count, "log lines were dropped, because standard error was blocked");
                reported_drop_count = dropped_line_count;
            }
            io::stderr().write_all(&bytes).ok();
            self.written_line_count.send_replace(queued_line_count);
        }
    }

    /// Waits until the lines queued so far are written.
    pub async fn wait_until_written(&self) {
        let queued_line_count = self.state.lock().queued_line_count;
        self.written_line_count
            .subscribe()
            .wait_for(|count| *count >= queued_line_count)
            .await
            .ok();
    }

    /// Calls `log`, and waits until its lines are written. Returns `false` if one may have been
    /// dropped.
    pub(crate) async fn log_and_confirm(&self, log: impl FnOnce()) -> bool {
        let previous_drop_count = self.state.lock().dropped_line_count;
        log();
        let was_queued = self.state.lock().dropped_line_count == previous_drop_count;
        self.wait_until_written().await;
        was_queued
    }
}

/// Each write is one line. It is dropped if the queue is full.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.bytes.len() < MAX_QUEUED_BYTES {
            state.bytes.extend_from_slice(line);
            state.queued_line_count += 1;
            self.line_queued.notify_one();
        } else {
            state.dropped_line_count += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn full_queue_drops_a_line_and_does_not_confirm_it() {
        let queue = LogQueue::default();
        let write_line = |size_bytes| (&queue).write_all(&vec![b'a'; size_bytes]).unwrap();
        queue.written_line_count.send_replace(1);
        assert!(queue.log_and_confirm(|| write_line(MAX_QUEUED_BYTES)).await);
        assert!(!queue.log_and_confirm(|| write_line(1)).await);
        assert_eq!(queue.state.lock().bytes.len(), MAX_QUEUED_BYTES);
    }
}
