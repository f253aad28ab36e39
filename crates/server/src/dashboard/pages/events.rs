//! The event list. Its search and filters are stored in the URL's query.

use std::time::Duration;

use askama::Template;
use axum::response::IntoResponse;
use hookrelay_api_types::{EventView, Filter, SearchQuery};
use hookrelay_control::{DefinitionKind, Error};
use hookrelay_model::{Interval, Time, ValidationError};
use http::StatusCode;

use crate::dashboard::{
    form::{Field, RequestParams, SelectOptions, assign_form_error, build_options, encode_query},
    formatting::*,
    request_context::{AuthenticatedRequest, PageResult, Permissions, build_first_page_pagination},
};

const PAGE_SIZE: usize = 50;
const MAX_MENU_OPTIONS: usize = 200;
const STATUS_TABS: [(&str, &str); 4] = [
    ("", "All"),
    ("attention", "Needs attention"),
    ("pending", "Active"),
    ("delivered", "Delivered"),
];
const ADVANCED_FILTERS: [(&str, &str, &str); 5] = [
    ("type", "Type", "Exact, or such as order.*"),
    ("payload", "Payload contains", "Any text, in any case"),
    ("tag", "Tag", "Of an event sent to /ingest"),
    ("since", "From", "UTC, such as 2027-01-02 15:04"),
    ("until", "Until", "UTC, exclusive"),
];
const BASIC_FILTER_NAMES: [&str; 7] =
    ["status", "q", "source", "sink", "severity", "within", "cause"];

#[derive(Template)]
#[template(path = "events.html")]
struct EventsPage<'a> {
    permissions: Permissions,
    params: &'a RequestParams,
    filter_query: String,
    tabs: Vec<(String, &'static str, bool)>,
    menus: Vec<FilterMenu>,
    advanced_fields: Vec<Field>,
    has_advanced_filter: bool,
    error_message: Option<String>,
    is_live: bool,
    events: Vec<EventView>,
    /// The query of the next page.
    next_page_query: Option<String>,
    /// The oldest time that the search reached, if it timed out.
    oldest_searched_time: Option<Time>,
}

struct FilterMenu {
    name: &'static str,
    label: &'static str,
    options: Vec<(String, String, bool)>,
}

/// Parses the filter and the search from the request's parameters.
pub fn parse_filters(
    request: &AuthenticatedRequest,
) -> Result<(Filter, SearchQuery), ValidationError> {
    let params = &request.params;
    let parse_time_param = |name: &str| {
        let parse_time = |text: String| {
            let suffixes = ["", "Z", "T00:00Z"].into_iter();
            let time =
                suffixes.filter_map(|suffix| format!("{text}{suffix}").parse::<Time>().ok()).next();
            time.ok_or_else(|| {
                ValidationError::new("expected a time such as 2027-01-02 15:04").prepend_path(name)
            })
        };
        params.get(name).map(parse_time).transpose()
    };
    let now = request.context.state.clock.now();
    let subtract_from_now = |Interval(duration): Interval| {
        Time(now.0 - duration.min(Duration::from_secs(1 << 30)).as_millis() as i64)
    };
    let needs_attention = params.get_text("status") == "attention";
    let filter = Filter {
        status: if needs_attention { None } else { params.parse_value("status")? },
        attention: needs_attention,
        cause: params.parse_value("cause")?,
        source: params.get("source"),
        sink: params.get("sink"),
        tag: params.get("tag"),
        since: parse_time_param("since")?.max(params.parse_value("within")?.map(subtract_from_now)),
        until: parse_time_param("until")?,
    };
    let search = SearchQuery {
        q: params.get("q"),
        event_type: params.get("type"),
        severity: params.parse_value("severity")?,
        payload: params.get("payload"),
    };
    Ok((filter, search))
}

/// Encodes the filters in `params`, with `changed_name` set to `value`.
pub fn build_filter_query(params: &RequestParams, changed_name: &str, value: &str) -> String {
    let names = BASIC_FILTER_NAMES.into_iter().chain(ADVANCED_FILTERS.map(|(name, ..)| name));
    let unchanged_pairs =
        names.filter(|name| *name != changed_name).map(|name| (name, params.get_text(name)));
    encode_query(unchanged_pairs.chain([(changed_name, value)]))
}

pub async fn list_events(request: AuthenticatedRequest) -> PageResult {
    let (params, pagination) = (&request.params, request.build_pagination(PAGE_SIZE));
    let build_tab = |(status, label)| {
        (build_filter_query(params, "status", status), label, params.get_text("status") == status)
    };
    let mut advanced_fields: Vec<_> =
        ADVANCED_FILTERS.map(|(name, label, hint)| Field::new(name, label, hint)).into();
    advanced_fields.iter_mut().for_each(|field| field.fill_from(params));
    let search_future = async {
        let (filter, search) = parse_filters(&request)?;
        request
            .control()
            .history
            .search_events(&request.principal, &filter, &search, &pagination)
            .await
    };
    let (mut status, mut error_message) = (StatusCode::OK, None);
    let (oldest_searched_time, events, next_cursor) = match search_future.await {
        Ok(listing) => (
            listing.scanned_until().filter(|_| listing.items.len() < PAGE_SIZE),
            listing.items,
            listing.next_cursor,
        ),
        Err(error @ Error::Invalid(_)) => {
            let form_error = assign_form_error(error, &mut advanced_fields);
            (status, error_message) = (form_error.0, Some(form_error.1));
            Default::default()
        }
        Err(error) => return Err(error),
    };
    let is_slow = oldest_searched_time.is_some() || params.get("payload").is_some();
    let page = EventsPage {
        permissions: request.get_permissions(),
        params,
        filter_query: build_filter_query(params, "", ""),
        tabs: STATUS_TABS.map(build_tab).into(),
        menus: build_menus(&request).await?,
        has_advanced_filter: advanced_fields.iter().any(|field| !field.value().is_empty()),
        advanced_fields,
        is_live: pagination.cursor.is_none() && !is_slow && error_message.is_none(),
        error_message,
        events,
        next_page_query: next_cursor.map(|cursor| build_filter_query(params, "cursor", &cursor)),
        oldest_searched_time,
    };
    Ok((status, request.render_page("events", "Events", &page)).into_response())
}

async fn build_menus(request: &AuthenticatedRequest) -> Result<Vec<FilterMenu>, Error> {
    let build_menu = |name, label, any_label: &str, mut options: SelectOptions| {
        let selected_value = request.params.get_text(name);
        options.insert(0, (String::new(), any_label.into()));
        // The selected name may have been removed, or may belong to the wildcard source.
        if options.iter().all(|(value, _)| value != selected_value) {
            options.push((selected_value.into(), selected_value.into()));
        }
        let mark_selected =
            |(value, label): (String, String)| (value.clone(), label, value == selected_value);
        FilterMenu { name, label, options: options.into_iter().map(mark_selected).collect() }
    };
    let mut menus = Vec::new();
    for (kind, label, any_label) in [
        (DefinitionKind::Source, "Source", "All sources"),
        (DefinitionKind::Sink, "Sink", "All sinks"),
    ] {
        let listing = request
            .control()
            .definitions
            .list_definitions(
                &request.principal,
                kind,
                &build_first_page_pagination(MAX_MENU_OPTIONS),
            )
            .await?;
        let mut names: Vec<_> =
            listing.items.into_iter().map(|view| (view.name.clone(), view.name)).collect();
        names.sort();
        menus.push(build_menu(kind.as_str(), label, any_label, names));
    }
    let severities = ["debug", "info", "warning", "error", "critical"].map(|name| (name, name));
    menus.push(build_menu("severity", "Severity", "Any severity", build_options(severities)));
    let periods =
        [("1h", "Last hour"), ("24h", "Last day"), ("7d", "Last week"), ("30d", "Last 30 days")];
    menus.push(build_menu("within", "Time", "Any time", build_options(periods)));
    if request.params.get("cause").is_some() {
        menus.push(build_menu("cause", "Cause", "Any cause", Vec::new()));
    }
    Ok(menus)
}
