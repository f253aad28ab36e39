//! Event search, including by unindexed columns.

use std::time::Instant;

use hookrelay_model::Severity;

use crate::{
    EventRecord, HistoryFilter, PageRequest, StoreError,
    queries::{
        HistoryQueries,
        index_scan::{IndexScan, ScanPage},
    },
    sql::{Sql, format_int_list},
};

/// Event conditions beyond those of a [`HistoryFilter`].
#[derive(Clone, Debug, Default)]
pub struct SearchCriteria {
    /// An exact type, or a prefix followed by `*`.
    pub event_type: Option<String>,
    pub severity: Option<Severity>,
    /// A case-insensitive substring of the event type, source name, `provider_event_id` or title.
    pub text: Option<String>,
    /// Whether `text` is also matched against titles.
    pub include_titles: bool,
}

impl HistoryQueries<'_> {
    /// Returns the part of `page_request` that is found before `deadline`.
    pub async fn search_events(
        self,
        filter: &HistoryFilter,
        criteria: &SearchCriteria,
        page_request: PageRequest,
        deadline: Instant,
    ) -> Result<ScanPage<EventRecord>, StoreError> {
        let mut sql =
            Sql::default().and("e.severity || '' = ?", criteria.severity.map(<&str>::from));
        sql = match criteria.event_type.as_deref().and_then(|name| name.strip_suffix('*')) {
            Some(prefix) => {
                let condition = format!("substr(e.type, 1, {}) = ?", prefix.chars().count());
                sql.and(&condition, Some(prefix))
            }
            None => sql.and("e.type || '' = ?", criteria.event_type.as_deref()),
        };
        let text = criteria.text.as_ref().map(|text| text.to_lowercase());
        if let Some(text) = &text {
            sql = sql.append(self.build_text_prefilter_sql(text, criteria.include_titles).await?);
        }

        let scan = IndexScan::for_events(self.store, filter, sql)
            .await?
            .apply_until_bound(self.store)
            .await?;
        let row_id_page = scan.read_page(self.store, page_request, Some(deadline)).await?;
        let mut events = self.get_events_by_row_ids(row_id_page.items).await?;
        if let Some(text) = &text {
            events.retain(|event| contains_text(event, text, criteria.include_titles));
        }
        Ok(ScanPage { items: events, next_cursor: row_id_page.next_cursor })
    }

    /// Returns a `LIKE` condition that matches a superset of [`contains_text`]. The databases agree
    /// on case folding only for ASCII, so other letters become the wildcard `_`.
    async fn build_text_prefilter_sql(
        self,
        text: &str,
        include_titles: bool,
    ) -> Result<Sql, StoreError> {
        let to_like_char = |character: char| match character {
            '%' | '\\' | '\0' => '_',
            _ if !character.is_ascii() && character.is_lowercase() => '_',
            _ => character,
        };
        let pattern = format!("%{}%", text.chars().map(to_like_char).collect::<String>());
        let sources_query =
            "SELECT id FROM identities WHERE kind = 'source' AND lower(name) LIKE ?";
        let mut source_rows =
            self.store.query(Sql::new(sources_query).bind(pattern.as_str())).await?;
        let source_ids_sql = format_int_list(source_rows.take_column("id")?);
        let columns = ["type", "caught_as", "sender_id"].into_iter();
        let condition = Sql::new(format!(" AND (e.source_id + 0 IN {source_ids_sql}"));
        let condition =
            columns.chain(include_titles.then_some("title")).fold(condition, |sql, column| {
                sql.push(&format!(" OR lower(e.{column}) LIKE ?")).bind(pattern.as_str())
            });
        Ok(condition.push(")"))
    }
}

fn contains_text(event: &EventRecord, text: &str, include_titles: bool) -> bool {
    let title = include_titles.then_some(&event.description.title);
    let fields = [&event.description.event_type, &event.source_name].into_iter();
    fields
        .chain(&event.provider_event_id)
        .chain(title)
        .any(|field| field.to_lowercase().contains(text))
}
