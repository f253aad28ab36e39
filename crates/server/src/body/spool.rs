//! Buffers bodies in anonymous temporary files, which the OS removes even after a crash.

use std::{
    fs::File,
    io::{self, Seek, Write},
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{LARGE_BODY_BYTES, build_overloaded_error};
use crate::response::ApiError;

/// These two limits apply only to large bodies. The connection limit bounds the others.
const MAX_TOTAL_BYTES: usize = 2 << 30;
const MIN_FREE_DISK_BYTES: u64 = 64 << 20;

pub(super) struct SpoolDirectory {
    path: PathBuf,
    used_bytes: AtomicUsize,
}

pub(super) struct Spool<'a> {
    directory: &'a SpoolDirectory,
    file: File,
    length: usize,
}

impl SpoolDirectory {
    pub fn new(path: PathBuf) -> Self {
        Self { path, used_bytes: 0.into() }
    }

    /// Creates a temporary file in `self.path`, or else in the system's temporary directory: a
    /// PostgreSQL node may have no writable data directory.
    pub fn create_spool(&self) -> Result<Spool<'_>, ApiError> {
        let file = tempfile::tempfile_in(&self.path).or_else(|_| tempfile::tempfile());
        Ok(Spool { directory: self, file: file.map_err(report_io_error)?, length: 0 })
    }
}

impl Spool<'_> {
    pub fn write(&mut self, data: &[u8]) -> Result<(), ApiError> {
        let previous_length = self.length;
        self.length += data.len();
        let used_bytes = self.directory.used_bytes.fetch_add(data.len(), Relaxed);
        let is_check_due = self.length / LARGE_BODY_BYTES > previous_length / LARGE_BODY_BYTES;
        if is_check_due && (used_bytes > MAX_TOTAL_BYTES || self.is_disk_nearly_full()) {
            return Err(build_overloaded_error());
        }
        self.file.write_all(data).map_err(report_io_error)
    }

    pub fn rewind_file(&mut self) -> io::Result<&File> {
        self.file.rewind().map(|()| &self.file)
    }

    fn is_disk_nearly_full(&self) -> bool {
        rustix::fs::fstatvfs(&self.file).is_ok_and(|stats| {
            stats.f_blocks > 0
                && stats.f_bavail.saturating_mul(stats.f_frsize) < MIN_FREE_DISK_BYTES
        })
    }
}

impl Drop for Spool<'_> {
    fn drop(&mut self) {
        self.directory.used_bytes.fetch_sub(self.length, Relaxed);
    }
}

/// Logs `error`, and returns the 503 error for the client.
pub(super) fn report_io_error(error: io::Error) -> ApiError {
    tracing::warn!(%error, "could not spool a request body to the data directory or the temporary directory");
    build_overloaded_error()
}
