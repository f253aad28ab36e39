//! Runs passive WAL checkpoints on a background thread.
//!
//! Only the writer's checkpoint can reset the WAL, and it blocks intake. Background checkpoints
//! leave it little to copy or sync. Errors are ignored here, because the writer's checkpoint
//! reports them.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};

use rusqlite::Connection;

use crate::CommitBatch;

const CHECKPOINT_INTERVAL_BYTES: usize = 4 << 20;
/// The approximate WAL overhead of a commit: the last page of each table and index.
const BYTES_PER_COMMIT: usize = 64 << 10;

pub struct BackgroundCheckpointer {
    wal_bytes: AtomicUsize,
    worker: Option<(SyncSender<()>, JoinHandle<()>)>,
}

impl BackgroundCheckpointer {
    /// Starts the checkpoint thread. Closing `database_file` would release SQLite's POSIX locks, so
    /// it must outlive every connection.
    pub fn start(path: &Path, database_file: Arc<File>) -> std::io::Result<Self> {
        let ((wake_sender, wake_receiver), path) = (sync_channel(1), path.to_owned());
        let run_checkpoints = move || {
            let mut connection = None;
            for () in wake_receiver {
                connection = connection.or_else(|| Connection::open(&path).ok());
                connection.iter().for_each(|connection| {
                    _ = connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")
                });
                // SQLite syncs only when a checkpoint reaches the end of the WAL, which keeps
                // growing.
                database_file.sync_data().ok();
            }
        };
        let thread = thread::Builder::new().name("checkpoints".into()).spawn(run_checkpoints)?;
        Ok(Self { wal_bytes: 0.into(), worker: Some((wake_sender, thread)) })
    }

    pub fn record_commit(&self, batch: &CommitBatch) {
        let payload_bytes: usize = batch.events.iter().map(|event| event.payload.size()).sum();
        let bytes = BYTES_PER_COMMIT + payload_bytes;
        if self.wal_bytes.fetch_add(bytes, Relaxed) + bytes >= CHECKPOINT_INTERVAL_BYTES {
            self.wal_bytes.store(0, Relaxed);
            self.worker.iter().for_each(|(wake_sender, _)| _ = wake_sender.try_send(()));
        }
    }
}

impl Drop for BackgroundCheckpointer {
    fn drop(&mut self) {
        if let Some((wake_sender, thread)) = self.worker.take() {
            drop(wake_sender);
            thread.join().ok();
        }
    }
}
