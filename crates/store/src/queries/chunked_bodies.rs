//! Large bodies, written and read in chunks to avoid copying a whole body.
//!
//! Chunks are written before the event or rejected request that owns them, so they do not delay a
//! commit. If the owner is never stored, `delete_orphaned_bodies` removes them.

use bytes::Bytes;
use hookrelay_model::Payload;

use crate::{
    CiphertextLocation, CompressedPayload, StoreError,
    codec::{self, MAX_PAYLOAD_BYTES},
    sql::{Sql, format_int_list},
};

/// The payload size above which the body is stored in chunks.
pub const CHUNKED_BODY_THRESHOLD_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_PER_WRITE: usize = 8;
const CHUNKS_PER_READ: usize = 4;

/// A payload as it was read from the store.
pub struct StoredPayload {
    compressed: CompressedPayload,
    chunked_body: Option<Bytes>,
}

impl StoredPayload {
    pub fn decompress(&self) -> Result<Payload, StoreError> {
        let payload = self.compressed.decompress()?;
        Ok(Payload { body: self.chunked_body.clone().unwrap_or(payload.body), ..payload })
    }
}

impl From<CompressedPayload> for StoredPayload {
    fn from(compressed: CompressedPayload) -> Self {
        Self { compressed, chunked_body: None }
    }
}

/// Returns a subquery for the length of the chunked body owned by `owner_column`, or null if there
/// is none.
pub(super) fn build_body_length_sql(owner_column: &str) -> String {
    format!("(SELECT total FROM large_bodies WHERE owner = {owner_column} AND start = 0)")
}

impl super::ChunkedBodiesQueries<'_> {
    /// Stores the concatenation of `slices`. Applies `encrypt` to each compressed chunk.
    pub async fn write_chunked_body(
        self,
        owner_row_id: i64,
        slices: &[&[u8]],
        encrypt: impl Fn(&CiphertextLocation, Vec<u8>) -> Option<Vec<u8>>,
    ) -> Result<(), StoreError> {
        let total_length: usize = slices.iter().map(|slice| slice.len()).sum();
        let chunks: Vec<_> = slices.iter().flat_map(|slice| slice.chunks(CHUNK_BYTES)).collect();
        let (mut compressor, mut offset) = (codec::create_compressor(&[])?, 0);
        for batch in chunks.chunks(CHUNKS_PER_WRITE) {
            let mut statements = Vec::new();
            for chunk in batch {
                let location = CiphertextLocation::for_body_chunk(owner_row_id, offset);
                let compressed = encrypt(&location, compressor.compress(chunk)?);
                let compressed =
                    compressed.ok_or(StoreError::Corrupt("a body chunk failed to encrypt"))?;
                let insert = "INSERT INTO large_bodies (owner, start, total, packed)
                              VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
                let insert = Sql::new(insert).bind(owner_row_id).bind(offset).bind(total_length);
                statements.push(insert.bind(compressed.as_slice()));
                offset += chunk.len();
            }
            self.store
                .run_until_write_stall(self.store.execute_transaction(&[], statements))
                .await?;
        }
        Ok(())
    }

    /// Returns `None` if a chunk is missing or corrupt. Applies `decrypt` to each chunk.
    pub async fn read_chunked_body(
        self,
        owner_row_id: i64,
        decrypt: impl Fn(&CiphertextLocation, Vec<u8>) -> Option<Vec<u8>>,
    ) -> Result<Option<Bytes>, StoreError> {
        let (mut decompressor, mut body) = (zstd::bulk::Decompressor::new()?, Vec::new());
        loop {
            let sql = "SELECT start, total, packed FROM large_bodies
                       WHERE owner = ? AND start >= ? ORDER BY start LIMIT ?";
            let sql = Sql::new(sql).bind(owner_row_id).bind(body.len()).bind(CHUNKS_PER_READ);
            let rows = self.store.query(sql).await?;
            if rows.is_empty() {
                return Ok(None);
            }
            for mut row in rows {
                let (offset, total_length): (usize, usize) =
                    (row.take("start")?, row.take("total")?);
                let location = CiphertextLocation::for_body_chunk(owner_row_id, offset);
                let compressed = decrypt(&location, row.take("packed")?)
                    .filter(|_| offset == body.len() && total_length <= MAX_PAYLOAD_BYTES);
                let chunk = compressed
                    .and_then(|compressed| decompressor.decompress(&compressed, CHUNK_BYTES).ok());
                let Some(chunk) = chunk.filter(|chunk| !chunk.is_empty()) else { return Ok(None) };
                body.reserve_exact(total_length.saturating_sub(offset));
                body.extend_from_slice(&chunk);
                if body.len() == total_length {
                    return Ok(Some(body.into()));
                }
            }
        }
    }

    /// Adds the chunked body of `event_row_id` to its payload.
    pub(super) async fn attach_chunked_body(
        self,
        event_row_id: i64,
        StoredPayload { compressed, .. }: StoredPayload,
    ) -> Result<Option<StoredPayload>, StoreError> {
        let body = self.read_chunked_body(event_row_id, |_, chunk| Some(chunk)).await?;
        Ok(body.map(|body| StoredPayload { compressed, chunked_body: Some(body) }))
    }

    /// Deletes the bodies of owners that will never be stored. Uses secure delete, because a body
    /// may duplicate that of a stored event, and erasing that event would not remove this copy.
    pub async fn discard_chunked_bodies(self, owner_row_ids: &[i64]) -> Result<(), StoreError> {
        let delete = self
            .store
            .execute_with_secure_delete(&[], vec![build_delete_bodies_sql(owner_row_ids)]);
        self.store.run_until_write_stall(delete).await.map(drop)
    }

    /// Deletes the bodies below `before_row_id` whose owner was never stored.
    pub async fn delete_orphaned_bodies(self, before_row_id: i64) -> Result<(), StoreError> {
        let orphans_query = "SELECT owner FROM large_bodies WHERE start = 0 AND owner < ?
                             AND NOT EXISTS (SELECT 1 FROM events WHERE id = owner)
                             AND NOT EXISTS (SELECT 1 FROM rejected WHERE id = owner)";
        for mut row in self.store.query(Sql::new(orphans_query).bind(before_row_id)).await? {
            self.discard_chunked_bodies(&[row.take("owner")?]).await?;
        }
        Ok(())
    }
}

pub(super) fn build_delete_bodies_sql(owner_row_ids: &[i64]) -> Sql {
    let owner_row_ids = format_int_list(owner_row_ids.iter().copied());
    Sql::new(format!("DELETE FROM large_bodies WHERE owner IN {owner_row_ids}"))
}
