//! The sources, sinks and routes of a history, and the config and payloads that represent them.
//! Each source and sink is identified by its index, which a rename does not change.

use std::{array, collections::BTreeSet, time::Duration};

use serde_json::{Map, Value, json};

pub const SOURCE_COUNT: usize = 2;
pub const SINK_COUNT: usize = 3;
/// The value of `retry.attempts` on the sinks that set it.
pub const MAX_ATTEMPTS: usize = 3;
/// The value of `retry.final_statuses` on the sinks that set it.
pub const FINAL_STATUSES: [u16; 2] = [401, 404];
/// A payload field that every route template omits.
pub const PRIVATE_TEXT: &str = "Confidential";
const EVENT_PREFIX: &str = "OrderNumber";

/// The durations of a history.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub first_retry_delay: Duration,
    pub max_retry_delay: Duration,
    pub stale_after: Duration,
    pub digest_window: Duration,
    pub payload_retention: Duration,
    /// The `rate` of the sinks that set one.
    pub rate: &'static str,
    /// The most that the clock advances at once. Background tasks run at most once per tick.
    pub max_tick: Duration,
}

impl Timing {
    /// The relay's default retry delays and `stale_after`.
    pub const DEFAULT: Self = Self {
        first_retry_delay: Duration::from_secs(5),
        max_retry_delay: Duration::from_hours(1),
        stale_after: Duration::from_mins(15),
        digest_window: Duration::from_mins(5),
        payload_retention: Duration::from_mins(10),
        rate: "10/min",
        max_tick: Duration::from_mins(3),
    };
    /// Short enough that a tick is shorter than most intervals of the background tasks.
    pub const SHORT: Self = Self {
        first_retry_delay: Duration::from_secs(1),
        max_retry_delay: Duration::from_secs(6),
        stale_after: Duration::from_secs(20),
        digest_window: Duration::from_secs(6),
        payload_retention: Duration::from_secs(10),
        rate: "3/s",
        max_tick: Duration::from_secs(3),
    };
}

/// The default value has the relay's default settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct SinkSettings {
    /// A Gotify sink instead of a raw webhook.
    pub is_push: bool,
    pub url_version: u32,
    pub concurrency: Option<u32>,
    pub is_breaker_disabled: bool,
    pub has_rate: bool,
    pub has_max_attempts: bool,
    pub has_final_statuses: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrderField {
    Customer,
    Region,
}

pub type OrderKey = (OrderField, usize);

#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub template_version: Option<u32>,
    pub order_by: Option<OrderField>,
    /// Applies only while the sink is a push sink, and then replaces `order_by`.
    pub has_digest: bool,
}

#[derive(Clone, Debug)]
pub enum ConfigChange {
    SetSink {
        sink_index: usize,
        settings: SinkSettings,
    },
    /// `None` removes the route.
    SetRoute {
        source_index: usize,
        sink_index: usize,
        route: Option<Route>,
    },
    RenameSink {
        sink_index: usize,
        name: String,
    },
    RenameSource {
        source_index: usize,
        name: String,
    },
    /// Also removes the sink's routes.
    RemoveSink {
        sink_index: usize,
    },
    /// Also adds the routes that the sink had when it was removed.
    AddSink {
        sink_index: usize,
        name: String,
    },
    SetRetention(bool),
}

#[derive(Clone, Debug, Default)]
pub struct Definition {
    /// Empty for a sink that has never been added.
    pub name: String,
    pub is_paused: bool,
    /// Set only in the first config after a rename.
    renamed_from: Option<String>,
}

#[derive(Debug)]
pub struct Topology {
    pub timing: Timing,
    /// Whether sources and sinks are defined through the API instead of the config file.
    pub is_managed: bool,
    pub has_retention: bool,
    pub sources: [Definition; SOURCE_COUNT],
    pub sinks: [Definition; SINK_COUNT],
    pub sink_settings: [SinkSettings; SINK_COUNT],
    pub is_sink_present: [bool; SINK_COUNT],
    /// The names that sinks had before a rename.
    pub former_sink_names: Vec<String>,
    /// By source index and sink index. Includes the routes of removed sinks.
    pub routes: [[Option<Route>; SINK_COUNT]; SOURCE_COUNT],
}

impl Topology {
    /// Returns a topology without sinks.
    pub fn new(timing: Timing, is_managed: bool) -> Self {
        let build_source =
            |index| Definition { name: format!("source{index}"), ..Definition::default() };
        Self {
            timing,
            is_managed,
            has_retention: false,
            sources: array::from_fn(build_source),
            sinks: Default::default(),
            sink_settings: Default::default(),
            is_sink_present: Default::default(),
            former_sink_names: Vec::new(),
            routes: Default::default(),
        }
    }

    pub fn apply_change(&mut self, change: ConfigChange) {
        for definition in self.sources.iter_mut().chain(&mut self.sinks) {
            definition.renamed_from = None;
        }
        let rename = |definition: &mut Definition, name| {
            definition.renamed_from = Some(std::mem::replace(&mut definition.name, name));
        };
        match change {
            ConfigChange::SetSink { sink_index, settings } => {
                self.sink_settings[sink_index] = settings;
            }
            ConfigChange::SetRoute { source_index, sink_index, route } => {
                self.routes[source_index][sink_index] = route;
            }
            ConfigChange::RenameSink { sink_index, name } => {
                self.former_sink_names.push(self.sinks[sink_index].name.clone());
                rename(&mut self.sinks[sink_index], name);
            }
            ConfigChange::RenameSource { source_index, name } => {
                rename(&mut self.sources[source_index], name);
            }
            ConfigChange::RemoveSink { sink_index } => self.is_sink_present[sink_index] = false,
            ConfigChange::AddSink { sink_index, name } => {
                (self.sinks[sink_index].name, self.is_sink_present[sink_index]) = (name, true);
            }
            ConfigChange::SetRetention(has_retention) => self.has_retention = has_retention,
        }
    }

    /// Returns the settings of a route that are in effect, or `None` if it is not configured.
    pub fn get_route(&self, source_index: usize, sink_index: usize) -> Option<Route> {
        let route = self.routes[source_index][sink_index]?;
        let has_digest = route.has_digest && self.sink_settings[sink_index].is_push;
        let order_by = route.order_by.filter(|_| !has_digest);
        self.is_sink_present[sink_index].then_some(Route { has_digest, order_by, ..route })
    }

    pub fn build_config_file(&self) -> Value {
        let mut config = if self.is_managed { json!({}) } else { self.build_manifest() };
        config["alerts"]["stale_after"] = format_duration(self.timing.stale_after);
        if self.has_retention {
            config["retention"]["payloads"] = format_duration(self.timing.payload_retention);
            config["retention"]["events"] = format_duration(2 * self.timing.payload_retention);
        }
        config
    }

    pub fn build_manifest(&self) -> Value {
        let build_entry = |definition: &Definition, mut table: Value| {
            insert_if_some(&mut table, "renamed_from", definition.renamed_from.clone());
            (definition.name.clone(), table)
        };
        let sources: Map<_, _> = (0..SOURCE_COUNT)
            .map(|index| build_entry(&self.sources[index], self.build_source_table(index)))
            .collect();
        let sinks: Map<_, _> = (0..SINK_COUNT)
            .filter(|index| self.is_sink_present[*index])
            .map(|index| build_entry(&self.sinks[index], self.build_sink_table(index)))
            .collect();
        json!({ "sources": sources, "sinks": sinks })
    }

    fn build_source_table(&self, source_index: usize) -> Value {
        let routes: Map<_, _> = (0..SINK_COUNT)
            .filter_map(|sink_index| {
                let route = self.get_route(source_index, sink_index)?;
                let table = self.build_route_table(route, self.sink_settings[sink_index]);
                Some((self.sinks[sink_index].name.clone(), table))
            })
            .collect();
        json!({ "unauthenticated": true, "sinks": Vec::from_iter(routes.keys()), "routes": routes })
    }

    fn build_route_table(&self, route: Route, sink: SinkSettings) -> Value {
        let title = (route.template_version)
            .map(|version| format_templated_title(version, "{{ payload.title }}"));
        let mut table = match title {
            None => json!({}),
            Some(title) if sink.is_push => json!({ "title": title, "body": "Omitted" }),
            Some(title) => json!({ "payload": format!(r#"{{"title": "{title}"}}"#) }),
        };
        let order_by = route.order_by.map(|field| match field {
            OrderField::Customer => "payload.customer",
            OrderField::Region => "payload.region",
        });
        insert_if_some(&mut table, "order_by", order_by);
        let digest = route.has_digest.then(|| format_duration(self.timing.digest_window));
        insert_if_some(&mut table, "digest", digest);
        table
    }

    fn build_sink_table(&self, sink_index: usize) -> Value {
        let settings = self.sink_settings[sink_index];
        let url = format!("http://127.0.0.1:1/{sink_index}/{}", settings.url_version);
        let mut table = match settings.is_push {
            true => json!({ "type": "gotify", "server": url, "token": "gotify-token" }),
            false => json!({ "type": "webhook", "url": url, "signature": "none" }),
        };
        if self.is_managed {
            // The API keeps the secrets of a sink's previous type unless they are set to null.
            let other_keys: &[_] = if settings.is_push { &["url"] } else { &["server", "token"] };
            other_keys.iter().for_each(|key| table[key] = Value::Null);
        }
        table["timeout"] = "3s".into();
        insert_if_some(&mut table, "concurrency", settings.concurrency);
        insert_if_some(&mut table, "breaker", settings.is_breaker_disabled.then_some(false));
        insert_if_some(&mut table, "rate", settings.has_rate.then_some(self.timing.rate));
        let retry = &mut table["retry"];
        retry["first"] = format_duration(self.timing.first_retry_delay);
        retry["max"] = format_duration(self.timing.max_retry_delay);
        insert_if_some(retry, "attempts", settings.has_max_attempts.then_some(MAX_ATTEMPTS));
        let final_statuses = settings.has_final_statuses.then_some(FINAL_STATUSES);
        insert_if_some(retry, "final_statuses", final_statuses);
        table
    }
}

fn insert_if_some(table: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        table[key] = value.into();
    }
}

fn format_duration(duration: Duration) -> Value {
    format!("{}s", duration.as_secs()).into()
}

/// Returns the sink index and the URL version in the path of a request.
pub fn parse_sink_path(path: &str) -> (usize, u32) {
    let segments: Vec<_> = path.split('/').collect();
    (segments[1].parse().unwrap(), segments[2].parse().unwrap())
}

pub fn compute_order_key(field: OrderField, event_number: usize) -> OrderKey {
    match field {
        OrderField::Customer => (field, event_number % 3),
        OrderField::Region => (field, event_number / 4 % 2),
    }
}

pub fn build_payload(event_number: usize) -> String {
    let format_key = |field| format!("{:?}", compute_order_key(field, event_number));
    let payload = json!({
        "title": format_title(event_number),
        "customer": format_key(OrderField::Customer),
        "region": format_key(OrderField::Region),
        "note": PRIVATE_TEXT,
    });
    payload.to_string()
}

pub fn format_title(event_number: usize) -> String {
    format!("{EVENT_PREFIX}{event_number}Z")
}

pub fn format_templated_title(template_version: u32, title: &str) -> String {
    format!("Template{template_version}{title}")
}

/// Returns the numbers of the events whose titles are in `body`, in ascending order.
pub fn find_event_numbers(body: &str) -> Vec<usize> {
    let parse_number = |text: &str| text.split_once('Z')?.0.parse().ok();
    let numbers: BTreeSet<_> = body.split(EVENT_PREFIX).skip(1).filter_map(parse_number).collect();
    numbers.into_iter().collect()
}
