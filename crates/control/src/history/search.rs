//! Event search. Each request has a time limit and returns a continuation cursor.

use std::time::{Duration, Instant};

use hookrelay_api_types::{EventView, Filter, Pagination, SearchQuery};
use hookrelay_engine::run_cpu_bound;
use hookrelay_model::{DeliveryId, EventId, Grant, ValidationError};
use hookrelay_store::{EventRecord, HistoryFilter, PageRequest, ScanPage, SearchCriteria};

use super::{FIELD_SCAN_TIMEOUT, History, PAYLOAD_BATCH_BYTES};
use crate::{
    authorization::principal::Principal,
    error::Error,
    pagination::{ResultPage, parse_pagination},
};

const PAYLOAD_SCAN_TIMEOUT: Duration = Duration::from_millis(600);
const PAYLOAD_BATCH_SIZE: usize = 500;
const MAX_TERM_BYTES: usize = 500;
/// A body is converted to lowercase in windows, so that it is never copied whole.
const WINDOW_BYTES: usize = 256 << 10;
/// Exceeds the length of any match: an escape sequence has at most 6 bytes per byte of the term.
const WINDOW_OVERLAP_BYTES: usize = 16 * MAX_TERM_BYTES;

fn parse_search_term(
    parameter_value: &Option<String>,
    parameter_name: &str,
) -> Result<Option<String>, ValidationError> {
    match parameter_value.as_deref().map(str::trim).filter(|text| !text.is_empty()) {
        Some(text) if text.len() > MAX_TERM_BYTES => {
            Err(ValidationError::new(format!("longer than {MAX_TERM_BYTES} bytes"))
                .prepend_path(parameter_name))
        }
        text => Ok(text.map(Into::into)),
    }
}

impl History {
    /// Returns one page of the events that match `filter` and `search`. The `status`, `sink` and
    /// `attention` of `filter` must match one of an event's deliveries. A short or empty page may
    /// still have a next page.
    pub async fn search_events(
        &self,
        principal: &Principal,
        filter: &Filter,
        search: &SearchQuery,
        pagination: &Pagination,
    ) -> Result<ResultPage<EventView>, Error> {
        principal.require_grant(Grant::Read)?;
        let (start_time, page, mut store_filter) = (
            Instant::now(),
            parse_pagination(pagination)?,
            self.history_lookup.resolve_filter(principal, filter).await?,
        );
        let pattern =
            parse_search_term(&search.payload, "payload")?.map(|text| PayloadPattern::new(&text));
        if pattern.is_some() {
            principal.require_grant(Grant::Payloads)?;
        }
        let mut criteria = SearchCriteria {
            event_type: parse_search_term(&search.event_type, "type")?,
            severity: search.severity,
            text: parse_search_term(&search.q, "q")?,
            include_titles: principal.has_grant(Grant::Payloads),
        };
        if let Some(row_id) = self.find_event_row_id(criteria.text.as_deref()).await? {
            (store_filter.row_ids, criteria.text) = (Some(vec![row_id]), None);
        }

        let deadline =
            start_time + if pattern.is_some() { PAYLOAD_SCAN_TIMEOUT } else { FIELD_SCAN_TIMEOUT };
        let scan_page =
            self.scan_events(&store_filter, &criteria, pattern.as_ref(), page, deadline).await?;
        let ResultPage { items, next_cursor } =
            ResultPage::from_scan(scan_page, page, |event| event.id.row_id);
        Ok(ResultPage {
            items: self.build_event_views(principal, items, !pagination.without_bodies).await?,
            next_cursor,
        })
    }

    /// Resolves `text` as an event or delivery id. Provider ids can have the same format, so an id
    /// that matches nothing is searched as text.
    async fn find_event_row_id(&self, text: Option<&str>) -> Result<Option<i64>, Error> {
        let text = text.unwrap_or_default().to_ascii_lowercase();
        let event = match (text.parse::<EventId>(), text.parse::<DeliveryId>()) {
            (Ok(id), _) => self.store.history().get_event(id).await?,
            (_, Ok(id)) => {
                let record = self.history_lookup.load_deliveries(vec![id.row_id]).await?.pop();
                record.filter(|delivery| delivery.id == id).map(|delivery| delivery.event)
            }
            _ => None,
        };
        Ok(event.map(|event| event.id.row_id))
    }

    /// Returns up to one page of matches, and the row id from which to continue the scan.
    async fn scan_events(
        &self,
        store_filter: &HistoryFilter,
        criteria: &SearchCriteria,
        pattern: Option<&PayloadPattern>,
        page: PageRequest,
        deadline: Instant,
    ) -> Result<ScanPage<EventRecord>, Error> {
        let (mut matching_events, mut cursor) = (Vec::new(), page.before_row_id);
        loop {
            let limit = if pattern.is_some() { PAYLOAD_BATCH_SIZE } else { page.limit };
            let mut batch = self
                .store
                .history()
                .search_events(
                    store_filter,
                    criteria,
                    PageRequest { before_row_id: cursor, limit },
                    deadline,
                )
                .await?;
            if let Some(pattern) = pattern {
                let mut batch_size_bytes = 0;
                let overflow_index = batch.items.iter().position(|event| {
                    batch_size_bytes += event.size_bytes;
                    batch_size_bytes > PAYLOAD_BATCH_BYTES
                });
                if let Some(last_index) = overflow_index {
                    batch.items.truncate(last_index + 1);
                    batch.next_cursor = batch.items.last().map(|event| event.id.row_id);
                }
                let row_ids: Vec<_> = batch.items.iter().map(|event| event.id.row_id).collect();
                let _permit = self
                    .history_lookup
                    .payload_budget
                    .acquire_for_processing(batch_size_bytes)
                    .await?;
                let compressed_payloads =
                    self.store.history().get_readable_payloads(&row_ids).await?;
                let is_payload_match = |event: &EventRecord| {
                    let payload = compressed_payloads
                        .get(&event.id.row_id)
                        .and_then(|compressed_payload| compressed_payload.decompress().ok());
                    payload.is_some_and(|payload| pattern.is_match(&payload.body))
                };
                run_cpu_bound(batch_size_bytes, || batch.items.retain(is_payload_match));
            }
            matching_events.append(&mut batch.items);
            cursor = batch.next_cursor;
            if cursor.is_none() || matching_events.len() >= page.limit || Instant::now() >= deadline
            {
                matching_events.truncate(page.limit);
                return Ok(ScanPage { items: matching_events, next_cursor: cursor });
            }
        }
    }
}

/// Case-insensitive search text in its literal, JSON-escaped and form-encoded variants.
struct PayloadPattern(Vec<String>);

impl PayloadPattern {
    fn new(text: &str) -> Self {
        let escape_non_ascii = |text: &str| -> String {
            let escape_unit = |code_unit: u16| match u8::try_from(code_unit) {
                Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
                _ => format!("\\u{code_unit:04x}"),
            };
            text.encode_utf16().map(escape_unit).collect()
        };
        let json = text.replace('\\', r"\\").replace('"', "\\\"");
        let form_encoded = form_urlencoded::byte_serialize(text.as_bytes()).collect();
        let variants = [
            text.into(),
            escape_non_ascii(&json),
            escape_non_ascii(&json).replace('/', r"\/"),
            json,
            form_encoded,
        ];
        let mut variants = variants.map(|variant: String| variant.to_lowercase()).to_vec();
        variants.sort_unstable();
        variants.dedup();
        Self(variants)
    }

    fn is_match(&self, body: &[u8]) -> bool {
        let skip_continuation_bytes = |offset: usize| {
            let offset = offset.min(body.len());
            offset + body[offset..].iter().take(3).take_while(|byte| *byte & 0xc0 == 0x80).count()
        };
        (0..body.len()).step_by(WINDOW_BYTES).any(|offset| {
            let [start, end] =
                [offset, offset + WINDOW_BYTES + WINDOW_OVERLAP_BYTES].map(skip_continuation_bytes);
            let text = String::from_utf8_lossy(&body[start..end]).to_lowercase();
            self.0.iter().any(|variant| text.contains(variant))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_boundary_neither_hides_nor_creates_match() {
        for prefix_bytes in WINDOW_BYTES - 8..=WINDOW_BYTES {
            let body = format!("{}Größe{}", "x".repeat(prefix_bytes), "€".repeat(5000));
            assert!(PayloadPattern::new("größe").is_match(body.as_bytes()));
            assert!(!PayloadPattern::new("\u{fffd}").is_match(body.as_bytes()));
        }
    }
}
