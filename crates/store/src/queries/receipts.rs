//! The audit log of changes.

use hookrelay_model::Time;

use crate::{PageRequest, StoreError, sql::Sql};

/// The audit record of one change. It commits with the change and counts the affected items.
#[derive(Clone, Debug, Default)]
pub struct Receipt {
    pub row_id: i64,
    pub applied_at: Time,
    pub principal: String,
    /// JSON, without secrets.
    pub change_json: String,
    /// A JSON array of the effects on definitions and tokens, without secrets.
    pub effects_json: String,
    /// The id of the applied plan. Unique among receipts.
    pub plan_id: Option<String>,
}

/// A filter on receipts. Every field that is set must match.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiptFilter<'a> {
    pub row_id: Option<i64>,
    pub principal: Option<&'a str>,
    pub plan_id: Option<&'a str>,
}

impl Receipt {
    pub(crate) const ONE_AFFECTED_SQL: &str = "1";
    /// Returns a statement that inserts the receipt, or adds `affected_count_sql` to its count if
    /// the change spans several transactions.
    pub(crate) fn build_upsert_sql(&self, affected_count_sql: &str) -> Sql {
        let sql = Sql::new(format!(
            "INSERT INTO receipts (id, applied_at, affected, caller, change, effects, plan)
             VALUES (?, ?, ({affected_count_sql}), ?, ?, ?, ?)
             ON CONFLICT (id) DO UPDATE SET affected = receipts.affected + excluded.affected"
        ));
        let sql = sql
            .bind(self.row_id)
            .bind(self.applied_at)
            .bind(&*self.principal)
            .bind(&*self.change_json);
        sql.bind(&*self.effects_json).bind(self.plan_id.as_deref())
    }
}

impl super::ReceiptsQueries<'_> {
    /// Inserts or increments the receipt of a change that has no SQL statement.
    pub async fn upsert_receipt(
        self,
        receipt: &Receipt,
        affected_count: u64,
    ) -> Result<(), StoreError> {
        self.store
            .execute_transaction(&[], vec![receipt.build_upsert_sql(&affected_count.to_string())])
            .await
            .map(drop)
    }

    /// Returns each matching receipt with its affected count.
    pub async fn list_receipts(
        self,
        filter: ReceiptFilter<'_>,
        page_request: PageRequest,
    ) -> Result<Vec<(Receipt, u64)>, StoreError> {
        let sql = "SELECT id, applied_at, caller, change, effects, plan, affected FROM receipts
                   WHERE true";
        let sql = Sql::new(sql).and("id = ?", filter.row_id).and("caller = ?", filter.principal);
        let sql = sql.and("plan = ?", filter.plan_id).and("id < ?", page_request.before_row_id);
        let rows = self
            .store
            .query(sql.push(" ORDER BY id DESC LIMIT ?").bind(page_request.limit))
            .await?;
        rows.decode_rows(|row| {
            let receipt = Receipt {
                row_id: row.take("id")?,
                applied_at: row.take("applied_at")?,
                principal: row.take("caller")?,
                change_json: row.take("change")?,
                effects_json: row.take("effects")?,
                plan_id: row.take("plan")?,
            };
            Ok((receipt, row.take("affected")?))
        })
    }
}
