//! The encrypted columns, and the associated data that binds a ciphertext to its row.

use std::fmt::{Display, Write};

pub struct EncryptedColumn {
    pub table: &'static str,
    pub name: &'static str,
    pub key_columns: &'static [&'static str],
    /// An indexed condition that includes every row with a value.
    pub condition: &'static str,
}

const RECORD: EncryptedColumn = EncryptedColumn::new("records", "sealed", &["kind", "key"]);
const PLAN: EncryptedColumn = EncryptedColumn::new("plans", "sealed", &["id"]);
const SESSION: EncryptedColumn = EncryptedColumn::new("sessions", "sealed", &["hash"]);
const REJECTED_REQUEST: EncryptedColumn = EncryptedColumn::new("rejected", "sealed", &["id"]);
const INGEST_URL: EncryptedColumn = EncryptedColumn {
    condition: "source_id = 0",
    ..EncryptedColumn::new("events", "sealed_address", &["id"])
};
const INGEST_SECRET: EncryptedColumn = EncryptedColumn { name: "sealed_secret", ..INGEST_URL };
/// The chunks of a rejected request have their own key, which is stored in [`REJECTED_REQUEST`].
const BODY_CHUNK: EncryptedColumn =
    EncryptedColumn::new("large_bodies", "packed", &["owner", "start"]);

/// The columns that are encrypted with the store's key.
pub const ROTATED_COLUMNS: [EncryptedColumn; 6] =
    [RECORD, PLAN, SESSION, REJECTED_REQUEST, INGEST_URL, INGEST_SECRET];

impl EncryptedColumn {
    const fn new(
        table: &'static str,
        name: &'static str,
        key_columns: &'static [&'static str],
    ) -> Self {
        Self { table, name, key_columns, condition: "true" }
    }

    /// Returns the location of this column in the row whose `key_columns` have `key_values`.
    pub fn locate_row(
        &self,
        key_values: impl IntoIterator<Item = impl Display>,
    ) -> CiphertextLocation {
        let mut text = format!("{}.{}", self.table, self.name);
        for value in key_values {
            let value = value.to_string();
            let _ = write!(text, " {}:{value}", value.len());
        }
        CiphertextLocation(text)
    }
}

/// A column of one row. Its encoding is part of the storage format, and is the same on both
/// databases, so that a copied store still decrypts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CiphertextLocation(String);

impl CiphertextLocation {
    pub fn for_record(kind: &str, key: &str) -> Self {
        RECORD.locate_row([kind, key])
    }

    pub fn for_plan(id: &str) -> Self {
        PLAN.locate_row([id])
    }

    pub fn for_session(hash: &str) -> Self {
        SESSION.locate_row([hash])
    }

    pub fn for_rejected_request(row_id: i64) -> Self {
        REJECTED_REQUEST.locate_row([row_id])
    }

    pub fn for_ingest_url(event_row_id: i64) -> Self {
        INGEST_URL.locate_row([event_row_id])
    }

    pub fn for_ingest_secret(event_row_id: i64) -> Self {
        INGEST_SECRET.locate_row([event_row_id])
    }

    pub(crate) fn for_body_chunk(owner_row_id: i64, offset: usize) -> Self {
        BODY_CHUNK.locate_row([owner_row_id, offset as i64])
    }

    pub fn as_associated_data(&self) -> &[u8] {
        self.0.as_bytes()
    }
}
