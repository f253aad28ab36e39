//! The quarantine: requests that failed verification.

use std::collections::HashMap;

use hookrelay_model::{SourceId, Time};

use crate::{
    PageRequest, Receipt, StoreError,
    sql::{Sql, format_int_list, repeat_placeholder},
};

#[derive(Clone, Debug)]
pub struct RejectedRecord {
    pub row_id: i64,
    pub source_id: SourceId,
    pub received_at: Time,
    /// The bytes counted against the quarantine's capacity.
    pub size_bytes: usize,
    pub client_ip: String,
    pub reason: String,
}

impl super::RejectedRequestsQueries<'_> {
    /// Returns the rejected requests of `source_ids`, or of all sources if it is `None`.
    pub async fn list_rejected_requests(
        self,
        source_ids: Option<&[SourceId]>,
        page_request: PageRequest,
    ) -> Result<Vec<RejectedRecord>, StoreError> {
        let condition = source_ids.map_or("true".into(), |source_ids| {
            format!(
                "source_id IN {}",
                format_int_list(source_ids.iter().map(|source_id| source_id.0))
            )
        });
        let sql = format!(
            "SELECT id, source_id, received_at, size, address, reason FROM rejected
             WHERE {condition}"
        );
        let sql = Sql::new(sql)
            .and("id < ?", page_request.before_row_id)
            .push(" ORDER BY id DESC LIMIT ?");
        self.store.query(sql.bind(page_request.limit)).await?.decode_rows(|row| {
            Ok(RejectedRecord {
                row_id: row.take("id")?,
                source_id: row.take("source_id")?,
                received_at: row.take("received_at")?,
                size_bytes: row.take("size")?,
                client_ip: row.take("address")?,
                reason: row.take("reason")?,
            })
        })
    }

    pub async fn count_rejected_requests(self) -> Result<HashMap<SourceId, u64>, StoreError> {
        let sql = Sql::new("SELECT source_id, count(*) AS count FROM rejected GROUP BY source_id");
        self.store
            .query(sql)
            .await?
            .decode_rows(|row| Ok((row.take("source_id")?, row.take("count")?)))
    }

    pub async fn get_encrypted_request(self, row_id: i64) -> Result<Option<Vec<u8>>, StoreError> {
        let sql = Sql::new("SELECT sealed FROM rejected WHERE id = ?").bind(row_id);
        self.store.query(sql).await?.take_first("sealed")
    }

    /// Inserts `added_requests`, each with its ciphertext, and deletes `removed_row_ids`.
    pub async fn update_quarantine(
        self,
        added_requests: Vec<(RejectedRecord, Vec<u8>)>,
        removed_row_ids: &[i64],
    ) -> Result<(), StoreError> {
        let mut statements = Vec::from(build_delete_statements(removed_row_ids));
        for batch in added_requests.chunks(200) {
            let row_placeholders = repeat_placeholder("(?, ?, ?, ?, ?, ?, ?)", batch.len());
            let insert = Sql::new(format!(
                "INSERT INTO rejected (id, source_id, received_at, size, address, reason, sealed)
                 VALUES {row_placeholders} ON CONFLICT DO NOTHING"
            ));
            statements.push(batch.iter().fold(insert, |sql, (record, ciphertext)| {
                let sql = sql.bind(record.row_id).bind(record.source_id.0).bind(record.received_at);
                let sql = sql.bind(record.size_bytes).bind(record.client_ip.as_str());
                sql.bind(record.reason.as_str()).bind(ciphertext.as_slice())
            }));
        }
        self.store.execute_transaction(&[], statements).await.map(drop)
    }

    /// Deletes `verified_row_ids`, and stores `updated_reasons` for requests that still fail
    /// verification.
    pub async fn apply_reverification(
        self,
        verified_row_ids: &[i64],
        updated_reasons: &[(i64, String)],
        receipt: &Receipt,
    ) -> Result<(), StoreError> {
        let build_update = |(row_id, reason): &(i64, String)| {
            Sql::new("UPDATE rejected SET reason = ? WHERE id = ?")
                .bind(reason.as_str())
                .bind(*row_id)
        };
        let delete_statements = build_delete_statements(verified_row_ids)
            .into_iter()
            .chain([receipt.build_upsert_sql(&verified_row_ids.len().to_string())]);
        self.store
            .execute_transaction(
                &[],
                updated_reasons.iter().map(build_update).chain(delete_statements).collect(),
            )
            .await
            .map(drop)
    }

    /// Deletes up to 1000 requests below `before_row_id`. Performs no write if there are none.
    pub async fn delete_expired_requests(self, before_row_id: i64) -> Result<(), StoreError> {
        let expired_requests = self
            .list_rejected_requests(
                None,
                PageRequest { before_row_id: Some(before_row_id), limit: 1000 },
            )
            .await?;
        let row_ids: Vec<_> = expired_requests.into_iter().map(|record| record.row_id).collect();
        if row_ids.is_empty() { Ok(()) } else { self.update_quarantine(Vec::new(), &row_ids).await }
    }
}

fn build_delete_statements(row_ids: &[i64]) -> [Sql; 2] {
    let delete_requests =
        format!("DELETE FROM rejected WHERE id IN {}", format_int_list(row_ids.iter().copied()));
    [Sql::new(delete_requests), super::chunked_bodies::build_delete_bodies_sql(row_ids)]
}
