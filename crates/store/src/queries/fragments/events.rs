//! Reads rows of `events`.

use hookrelay_model::{Description, EventId};

use super::build_current_name_sql;
use crate::{EventRecord, IngestDestination, StoreError, result_set::Row};

/// Returns the columns of `events e` that [`read_event`] decodes.
pub fn build_event_columns_sql() -> String {
    format!(
        "e.id AS event_id, e.nonce, e.source_id, e.caught_as, {} AS source_name, e.provider, e.type,
         e.title, e.url, e.severity, e.occurred_at, e.sender_id, e.received_at, e.size,
         e.delivery_count, e.sent_by, e.tag, e.sealed_address, e.sealed_secret",
        build_current_name_sql("source", "e.source_id")
    )
}

pub fn read_event(row: &mut Row) -> Result<EventRecord, StoreError> {
    let wildcard_name: Option<String> = row.take("caught_as")?;
    Ok(EventRecord {
        id: EventId { row_id: row.take("event_id")?, nonce: row.take("nonce")? },
        source_id: row.take("source_id")?,
        is_from_wildcard_source: wildcard_name.is_some(),
        source_name: wildcard_name.map_or_else(|| row.take("source_name"), Ok)?,
        provider: row.take("provider")?,
        description: Description {
            event_type: row.take("type")?,
            title: row.take("title")?,
            body: String::new(),
            url: row.take("url")?,
            severity: row.take("severity")?,
            time: row.take("occurred_at")?,
        },
        provider_event_id: row.take("sender_id")?,
        received_at: row.take("received_at")?,
        size_bytes: row.take("size")?,
        delivery_count: row.take("delivery_count")?,
        destination: read_destination(row)?.map(Box::new),
    })
}

fn read_destination(row: &mut Row) -> Result<Option<IngestDestination>, StoreError> {
    let Some(sent_by) = row.take("sent_by")? else { return Ok(None) };
    Ok(Some(IngestDestination {
        sent_by,
        tag: row.take("tag")?,
        encrypted_url: row.take("sealed_address")?,
        encrypted_secret: row.take("sealed_secret")?,
    }))
}
