//! Payload compression.
//!
//! Format: a codec byte, then the following, encoded with that codec: the lengths of the headers
//! and the query (little-endian u32 each), the headers, the query and the body.
//!
//! A single webhook is too small to compress well, so zstd uses a fixed dictionary: `tables.bin`
//! has its header and entropy tables, and `phrases.txt` has common field names and headers. The
//! dictionary contains no event data, so erasing an event leaves nothing in it. Both files are part
//! of the storage format: a different dictionary needs a new codec byte.

use std::{
    cell::RefCell,
    io::{self, Write},
};

use bytes::{Buf, BufMut, Bytes};
use hookrelay_model::{Headers, Payload};
use zstd::{
    bulk::{Compressor, Decompressor},
    zstd_safe::{CParameter, compress_bound},
};

use crate::StoreError;

const UNCOMPRESSED_CODEC: u8 = 0;
/// One zstd frame, which may use the dictionary.
const ZSTD_CODEC: u8 = 1;

const COMPRESSION_LEVEL: i32 = 1;
/// Larger payloads gain more from internal redundancy than from the dictionary.
const MAX_BYTES_WITH_DICTIONARY: usize = 64 << 10;
/// Exceeds any request size. Bounds the allocation when a corrupt frame declares a huge size.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 512 << 20;

thread_local! {
    static COMPRESSOR: RefCell<Option<Compressor<'static>>> = RefCell::new(create_dictionary_compressor().ok());
    static DECOMPRESSOR: RefCell<Option<Decompressor<'static>>> =
        RefCell::new(Decompressor::with_dictionary(&build_dictionary()).ok());
}

fn build_dictionary() -> Vec<u8> {
    [&include_bytes!("tables.bin")[..], include_bytes!("phrases.txt")].concat()
}

/// Frames include a checksum, so that disk corruption causes an error instead of a corrupt
/// delivery.
pub(crate) fn create_compressor(dictionary: &[u8]) -> io::Result<Compressor<'static>> {
    let mut compressor = Compressor::with_dictionary(COMPRESSION_LEVEL, dictionary)?;
    compressor.include_checksum(true)?;
    Ok(compressor)
}

fn create_dictionary_compressor() -> io::Result<Compressor<'static>> {
    let mut compressor = create_compressor(&build_dictionary())?;
    // Long matches and a small hash table measured 20% faster, with no increase in size.
    compressor.set_parameter(CParameter::MinMatch(7))?;
    compressor.set_parameter(CParameter::HashLog(12))?;
    compressor.set_parameter(CParameter::DictIdFlag(false))?;
    Ok(compressor)
}

pub struct CompressedPayload(pub(crate) Vec<u8>);

impl CompressedPayload {
    pub fn new(payload: &Payload) -> Self {
        let (headers, query) = (payload.headers.as_lines(), &payload.query);
        let mut uncompressed = Vec::with_capacity(8 + payload.estimate_size_bytes());
        uncompressed.put_u32_le(headers.len() as u32);
        uncompressed.put_u32_le(query.len() as u32);
        for part in [headers.as_bytes(), query.as_bytes(), &payload.body] {
            uncompressed.put_slice(part);
        }
        let compressed = if uncompressed.len() <= MAX_BYTES_WITH_DICTIONARY {
            COMPRESSOR.with_borrow_mut(|compressor| compress(compressor.as_mut()?, &uncompressed))
        } else {
            create_compressor(&[])
                .ok()
                .and_then(|mut compressor| compress(&mut compressor, &uncompressed))
        };
        Self(compressed.unwrap_or_else(|| [&[UNCOMPRESSED_CODEC][..], &uncompressed].concat()))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn decompress(&self) -> Result<Payload, StoreError> {
        self.try_decompress().ok_or(StoreError::Corrupt("a payload failed to decompress"))
    }

    fn try_decompress(&self) -> Option<Payload> {
        let mut uncompressed = Bytes::from(match self.0.split_first()? {
            (&UNCOMPRESSED_CODEC, uncompressed) => uncompressed.to_vec(),
            (&ZSTD_CODEC, frame) => DECOMPRESSOR.with_borrow_mut(|decompressor| {
                decompressor.as_mut()?.decompress(frame, MAX_PAYLOAD_BYTES).ok()
            })?,
            _ => return None,
        });
        let lengths = [uncompressed.try_get_u32_le().ok()?, uncompressed.try_get_u32_le().ok()?];
        let [headers, query] = lengths.map(|length| {
            let text = str::from_utf8(uncompressed.get(..length as usize)?).ok()?.to_owned();
            uncompressed.advance(text.len());
            Some(text)
        });
        Some(Payload { headers: Headers::from_lines(headers?), query: query?, body: uncompressed })
    }
}

/// Returns `None` only if zstd is out of memory.
fn compress(compressor: &mut Compressor<'_>, uncompressed: &[u8]) -> Option<Vec<u8>> {
    let mut compressed =
        io::Cursor::new(Vec::with_capacity(1 + compress_bound(uncompressed.len())));
    compressed.write_all(&[ZSTD_CODEC]).ok()?;
    compressor.compress_to_buffer(uncompressed, &mut compressed).ok()?;
    Some(compressed.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_payload(body: impl Into<Bytes>) -> Payload {
        let headers = [("content-type", "text/é")].into_iter().collect();
        Payload { headers, query: "a=1".into(), body: body.into() }
    }

    #[test]
    fn payload_round_trips_and_truncated_frame_fails() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in
            [0, 1, 1000, MAX_BYTES_WITH_DICTIONARY - 100, MAX_BYTES_WITH_DICTIONARY, 300_000]
        {
            for max_byte in [0, 15, 255] {
                let body: Vec<_> = (0..length).map(|_| rng.u8(..=max_byte)).collect();
                let payload = build_payload(body);
                let mut compressed = CompressedPayload::new(&payload);
                assert_eq!(compressed.0[0], ZSTD_CODEC);
                assert_eq!(compressed.decompress().unwrap(), payload);
                compressed.0.pop();
                assert!(compressed.decompress().is_err());
            }
        }
    }

    #[test]
    fn bit_flip_never_yields_different_payload() {
        let payload = build_payload(r#"{"id":7,"total":"12.50","note":"leave it at the door"}"#);
        let compressed = CompressedPayload::new(&payload);
        for bit in 0..compressed.size() * 8 {
            let mut corrupted_bytes = compressed.0.clone();
            corrupted_bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(
                CompressedPayload(corrupted_bytes)
                    .decompress()
                    .ok()
                    .is_none_or(|decompressed| decompressed == payload),
                "bit {bit}"
            );
        }
    }

    #[test]
    fn dictionary_digest_is_stable() {
        let digest = hookrelay_model::hash_parts(&[&build_dictionary()]);
        assert_eq!(u64::from_be_bytes(*digest.first_chunk().unwrap()), 0x0c36dc5579b62e9c);
    }

    #[test]
    fn dictionary_compresses_small_payload_with_common_fields() {
        let body = r#"{"id":7,"created_at":"2027-01-02T03:04:05Z","updated_at":"2027-01-02T03:04:05Z","billing_address":{"first_name":"A","last_name":"B"},"fulfillment_status":null}"#;
        let payload = build_payload(body);
        assert!(CompressedPayload::new(&payload).size() < payload.estimate_size_bytes() * 3 / 4);
    }
}
