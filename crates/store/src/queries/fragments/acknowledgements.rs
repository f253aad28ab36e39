//! The columns `ack_at`, `ack_by`, `ack_reason` and `ack_note` of `signals` and `acknowledgements`.

use hookrelay_model::Acknowledgement;

use crate::{StoreError, result_set::Row, sql::Sql};

pub const ACKNOWLEDGE_SIGNALS_SQL: &str =
    "UPDATE signals SET ack_at = ?, ack_by = ?, ack_reason = ?, ack_note = ?";

pub fn bind_acknowledgement(sql: Sql, acknowledgement: &Acknowledgement) -> Sql {
    let Acknowledgement { at, by, reason, note } = acknowledgement;
    sql.bind(*at).bind(by.as_str()).bind(<&str>::from(*reason)).bind(note.as_deref())
}

pub fn read_acknowledgement(row: &mut Row) -> Result<Option<Acknowledgement>, StoreError> {
    let Some(at) = row.take("ack_at")? else { return Ok(None) };
    Ok(Some(Acknowledgement {
        at,
        by: row.take("ack_by")?,
        reason: row.take("ack_reason")?,
        note: row.take("ack_note")?,
    }))
}
