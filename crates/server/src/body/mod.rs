//! Reads request bodies in bounded memory and time.
//!
//! An incoming body is buffered in memory if the budget allows, and otherwise in a [`Spool`] file,
//! so a slow client blocks no other. A spooled or compressed body acquires a memory permit only
//! once it is complete, so the client cannot control how long the permit is held.

mod batch_budget;
mod min_transfer_rate;
mod spool;

use std::{
    io::{self, Read},
    path::PathBuf,
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use hookrelay_api_types::ErrorCode;
use hookrelay_engine::run_cpu_bound;
use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

pub use self::min_transfer_rate::MIN_BYTES_PER_SECOND;
use self::{
    batch_budget::BatchBudget,
    min_transfer_rate::{ConnectionPressure, MinTransferRate},
    spool::{Spool, SpoolDirectory},
};
use crate::response::ApiError;

/// Bodies up to this size, which includes most webhooks, never wait and are never spooled.
const ALWAYS_IN_MEMORY_BYTES: usize = 16 << 10;
const LARGE_BODY_BYTES: usize = 1 << 20;
/// Memory budget for bodies that are read directly into memory.
const DIRECT_BUDGET_BYTES: usize = 8 << 20;
/// Memory budgets for spooled and compressed bodies. Large bodies wait on a separate semaphore.
const SMALL_BUDGET_BYTES: usize = 4 << 20;
const LARGE_BUDGET_BYTES: usize = 26 << 20;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(60);
/// Inflating more bytes than this needs one of the `MAX_INFLATE_THREADS` blocking threads.
const MAX_INLINE_INFLATE_BYTES: usize = 256 << 10;
const MAX_INFLATE_THREADS: usize = 2;

pub struct BodyReader {
    pub connection_pressure: ConnectionPressure,
    pub batch_budget: BatchBudget,
    spool_directory: SpoolDirectory,
    direct_bytes: AtomicUsize,
    small_budget: Semaphore,
    large_budget: Semaphore,
    inflate_thread_permits: Semaphore,
}

/// Buffers one request body. Dropping it releases its share of the memory budgets.
pub struct BodyBuffer<'a> {
    reader: &'a BodyReader,
    max_bytes: usize,
    length: usize,
    bytes: Vec<u8>,
    /// The bytes reserved from [`DIRECT_BUDGET_BYTES`].
    direct_bytes: usize,
    spool: Option<Spool<'a>>,
    memory_permit: Option<SemaphorePermit<'a>>,
}

pub struct ReceivedBody {
    pub bytes: Bytes,
    /// The compressed body as received, if `bytes` was inflated from it.
    pub compressed_bytes: Option<Bytes>,
}

impl BodyReader {
    pub fn new(spool_path: PathBuf) -> Self {
        Self {
            connection_pressure: ConnectionPressure::default(),
            batch_budget: BatchBudget::new(),
            spool_directory: SpoolDirectory::new(spool_path),
            direct_bytes: 0.into(),
            small_budget: Semaphore::new(SMALL_BUDGET_BYTES),
            large_budget: Semaphore::new(LARGE_BUDGET_BYTES),
            inflate_thread_permits: Semaphore::new(MAX_INFLATE_THREADS),
        }
    }

    /// Creates a buffer for one body. `max_bytes` applies both before and after inflating.
    pub fn create_buffer(&self, max_bytes: usize) -> BodyBuffer<'_> {
        let (length, bytes, direct_bytes, spool, memory_permit) = Default::default();
        BodyBuffer { reader: self, max_bytes, length, bytes, direct_bytes, spool, memory_permit }
    }
}

impl BodyBuffer<'_> {
    /// Reads `body`, and inflates it if `Content-Encoding` is gzip or deflate and the bytes are
    /// valid in that format.
    pub async fn read_body(
        &mut self,
        body: impl Body<Data = Bytes>,
        headers: &HeaderMap,
    ) -> Result<ReceivedBody, ApiError> {
        let declared_length = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
        self.check_length(declared_length)?;
        let (mut body, mut min_transfer_rate) = (pin!(body), MinTransferRate::start());
        while !body.is_end_stream() {
            let Some(frame) = min_transfer_rate
                .wait_for_frame(body.frame(), &self.reader.connection_pressure)
                .await?
            else {
                break;
            };
            let frame = frame
                .map_err(|_| ApiError::invalid("the request body ended before it was complete"))?;
            let Some(data) = frame.data_ref() else { continue };
            min_transfer_rate.record_bytes(data.len());
            self.append_chunk(data, declared_length)?;
        }
        match Compression::from_headers(headers) {
            Some(compression) => Box::pin(self.inflate_body(compression)).await,
            None => Ok(ReceivedBody { bytes: self.finish().await?, compressed_bytes: None }),
        }
    }

    /// Appends `data`. `declared_length` is the body length that the client declared, or zero.
    pub fn append_chunk(&mut self, data: &[u8], declared_length: usize) -> Result<(), ApiError> {
        self.length += data.len();
        self.check_length(self.length)?;
        if let Some(spool) = &mut self.spool {
            return spool.write(data);
        }
        // Reserve the declared length only after the client has sent a substantial part.
        let reserved_length = if self.length > ALWAYS_IN_MEMORY_BYTES {
            self.length.max(declared_length)
        } else {
            self.length
        };
        let fits_in_memory = reserved_length <= LARGE_BODY_BYTES
            && (self.reserve_direct_bytes(reserved_length)
                || reserved_length <= ALWAYS_IN_MEMORY_BYTES);
        if !fits_in_memory {
            let spool = self.spool.insert(self.reader.spool_directory.create_spool()?);
            spool.write(&std::mem::take(&mut self.bytes))?;
            self.reader.direct_bytes.fetch_sub(std::mem::take(&mut self.direct_bytes), Relaxed);
            return spool.write(data);
        }
        if reserved_length == declared_length {
            self.bytes.reserve_exact(reserved_length - self.bytes.len());
        }
        // Copy, because a stored slice would keep the connection's whole read buffer alive.
        self.bytes.extend_from_slice(data);
        Ok(())
    }

    /// Raises the reservation to `reserved_length` bytes. Returns whether it fits
    /// [`DIRECT_BUDGET_BYTES`].
    fn reserve_direct_bytes(&mut self, reserved_length: usize) -> bool {
        let additional_bytes = reserved_length.saturating_sub(self.direct_bytes);
        self.direct_bytes += additional_bytes;
        additional_bytes == 0
            || self.reader.direct_bytes.fetch_add(additional_bytes, Relaxed) + additional_bytes
                <= DIRECT_BUDGET_BYTES
    }

    /// Returns all appended bytes, reading them back from the spool file if necessary.
    pub async fn finish(&mut self) -> Result<Bytes, ApiError> {
        if self.spool.is_some() && self.memory_permit.is_none() {
            Box::pin(self.acquire_memory(self.length)).await?;
        }
        let bytes = match self.spool.take() {
            Some(mut spool) => {
                run_cpu_bound(self.length, || read_to_vec(spool.rewind_file()?, self.length))
                    .map_err(spool::report_io_error)?
            }
            None => std::mem::take(&mut self.bytes),
        };
        Ok(bytes.into_boxed_slice().into())
    }

    /// Inflates the body in two passes. The first only measures its length, so a decompression
    /// bomb allocates no memory.
    async fn inflate_body(&mut self, compression: Compression) -> Result<ReceivedBody, ApiError> {
        let inline_length = (self.length <= MAX_INLINE_INFLATE_BYTES)
            .then(|| self.measure_inflated_length(compression, MAX_INLINE_INFLATE_BYTES));
        let length = match inline_length {
            Some(length) if length.is_none_or(|length| length <= MAX_INLINE_INFLATE_BYTES) => {
                length
            }
            _ => {
                let _thread_permit =
                    acquire_permits(&self.reader.inflate_thread_permits, 1).await?;
                run_cpu_bound(usize::MAX, || {
                    self.measure_inflated_length(compression, self.max_bytes)
                })
            }
        };
        let Some(length) = length else {
            return Ok(ReceivedBody { bytes: self.finish().await?, compressed_bytes: None });
        };
        self.check_length(length)?;
        self.acquire_memory(self.length + length).await?;
        let compressed_bytes = self.finish().await?;
        let bytes = run_cpu_bound(length, || {
            read_to_vec(compression.create_decoder(&compressed_bytes[..]), length)
        });
        Ok(ReceivedBody {
            bytes: bytes.map_err(spool::report_io_error)?.into(),
            compressed_bytes: Some(compressed_bytes),
        })
    }

    /// Returns the inflated length, capped at `max_length + 1`, or `None` if the body is invalid.
    fn measure_inflated_length(
        &mut self,
        compression: Compression,
        max_length: usize,
    ) -> Option<usize> {
        let compressed_bytes: Box<dyn Read> = match &mut self.spool {
            Some(spool) => Box::new(spool.rewind_file().ok()?),
            None => Box::new(&self.bytes[..]),
        };
        let mut inflated = compression
            .create_decoder(compressed_bytes)
            .take(max_length.min(self.max_bytes) as u64 + 1);
        io::copy(&mut inflated, &mut io::sink()).ok()?.try_into().ok()
    }

    async fn acquire_memory(&mut self, byte_count: usize) -> Result<(), ApiError> {
        let semaphore = if byte_count <= LARGE_BODY_BYTES {
            &self.reader.small_budget
        } else {
            &self.reader.large_budget
        };
        self.memory_permit =
            Some(acquire_permits(semaphore, byte_count.min(LARGE_BUDGET_BYTES)).await?);
        Ok(())
    }

    fn check_length(&self, length: usize) -> Result<(), ApiError> {
        if length <= self.max_bytes {
            return Ok(());
        }
        let message = format!("the body is larger than {} bytes", self.max_bytes);
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::TooLarge, message))
    }
}

impl Drop for BodyBuffer<'_> {
    fn drop(&mut self) {
        self.reader.direct_bytes.fetch_sub(self.direct_bytes, Relaxed);
    }
}

async fn acquire_permits(
    semaphore: &Semaphore,
    permit_count: usize,
) -> Result<SemaphorePermit<'_>, ApiError> {
    let result = timeout(ACQUIRE_TIMEOUT, semaphore.acquire_many(permit_count as u32)).await;
    result.ok().and_then(Result::ok).ok_or_else(build_overloaded_error)
}

fn read_to_vec(mut reader: impl Read, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    /// The zlib format, which HTTP calls `deflate`. A raw deflate stream has no checksum, so a
    /// mislabelled body could be inflated into other bytes.
    Zlib,
}

impl Compression {
    fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let name = headers.get(header::CONTENT_ENCODING)?.as_bytes().trim_ascii();
        match &*name.to_ascii_lowercase() {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Zlib),
            _ => None,
        }
    }

    fn create_decoder<'a>(self, reader: impl Read + 'a) -> Box<dyn Read + 'a> {
        match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(reader)),
            Self::Zlib => Box::new(ZlibDecoder::new(reader)),
        }
    }
}

fn build_overloaded_error() -> ApiError {
    ApiError::service_unavailable(
        ErrorCode::Overloaded,
        "too many request bodies are being received; try again shortly",
    )
}
