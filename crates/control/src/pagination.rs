//! Cursor pagination of lists.

use hookrelay_api_types::Pagination;
use hookrelay_model::{EventId, Time, ValidationError};
use hookrelay_store::{PageRequest, ScanPage};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;

/// One page of a list, newest first.
#[derive(Debug)]
pub struct ResultPage<T> {
    pub items: Vec<T>,
    /// The cursor of the next page, if there is one.
    pub next_cursor: Option<String>,
}

impl<T> ResultPage<T> {
    /// Returns the time back to which events or deliveries were scanned, or `None` if the scan is
    /// complete.
    pub fn scanned_until(&self) -> Option<Time> {
        decode_cursor(self.next_cursor.as_deref()?).map(EventId::time_from_row_id)
    }

    /// Converts `scan_page` to a page that ends at `page.limit`, or where the scan stopped.
    pub(crate) fn from_scan(
        mut scan_page: ScanPage<T>,
        page: PageRequest,
        get_row_id: impl Fn(&T) -> i64,
    ) -> Self {
        let next_cursor = truncate_page(&mut scan_page.items, page, get_row_id)
            .or(scan_page.next_cursor.map(encode_cursor));
        Self { items: scan_page.items, next_cursor }
    }
}

fn encode_cursor(row_id: i64) -> String {
    format!("{row_id:x}")
}

fn decode_cursor(cursor: &str) -> Option<i64> {
    i64::from_str_radix(cursor, 16).ok()
}

/// Removes the extra row that `parse_pagination` requested. Returns the next cursor if that row was
/// present.
pub(crate) fn truncate_page<T>(
    items: &mut Vec<T>,
    page: PageRequest,
    get_row_id: impl Fn(&T) -> i64,
) -> Option<String> {
    if items.len() < page.limit {
        return None;
    }
    items.pop();
    items.last().map(|last_item| encode_cursor(get_row_id(last_item)))
}

/// Converts `pagination` to a store request for one row more than the limit, to detect whether
/// there is a next page.
pub(crate) fn parse_pagination(pagination: &Pagination) -> Result<PageRequest, ValidationError> {
    let limit =
        pagination.limit.as_ref().map_or(Some(DEFAULT_LIMIT), |limit| limit.trim().parse().ok());
    let limit = limit.filter(|limit: &usize| *limit > 0);
    let limit =
        limit.ok_or(ValidationError::new("must be a positive integer").prepend_path("limit"))?;
    let build_invalid_cursor_error = || {
        ValidationError::new("invalid cursor; use the value from a `Link` header")
            .prepend_path("cursor")
    };
    let before = pagination
        .cursor
        .as_deref()
        .map(|cursor| decode_cursor(cursor).ok_or_else(build_invalid_cursor_error))
        .transpose()?;
    Ok(PageRequest { before_row_id: before, limit: limit.min(MAX_LIMIT) + 1 })
}
