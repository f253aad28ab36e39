//! Exposes an event as the variables of a rule. Only the values that the rule reads are converted.

use std::{fmt, sync::Arc};

use minijinja::{
    Error, ErrorKind, Value,
    value::{Enumerator, Object, ObjectRepr},
};

use hookrelay_model::{Description, EventId, Headers, Json, JsonKind, Payload};

use crate::{UnreadableBody, build_operation_error};

pub(crate) const VARIABLE_NAMES: [&str; 4] = ["payload", "headers", "query", "event"];
pub(crate) const EVENT_FIELDS: [&str; 10] =
    ["id", "sender_id", "source", "provider", "type", "title", "body", "url", "severity", "time"];

/// minijinja compares containers recursively, so deeper containers are exposed as opaque values.
pub(crate) const MAX_DEPTH: usize = 64;

/// The data behind the variables of expressions and templates.
#[derive(Clone, Copy)]
pub struct RuleContext<'a> {
    /// The parsed body, which is the variable `payload`.
    pub json: &'a Json,
    /// The stored request, which supplies the variables `headers` and `query`.
    pub payload: &'a Payload,
    /// Parses the query string, or returns why it cannot be read.
    pub parse_query: fn(&str) -> Result<Json, String>,
    /// Set if the body cannot be parsed.
    pub unreadable_body: Option<&'a UnreadableBody>,
    pub description: &'a Description,
    pub event_id: EventId,
    /// The provider's id of the event. Rules read it as `event.sender_id`.
    pub provider_event_id: Option<&'a str>,
    pub source_name: &'a str,
    pub provider_name: &'a str,
}

/// The parts of a rule context that one rule reads.
#[derive(Debug, Default)]
pub(crate) struct RuleDependencies {
    pub reads_headers: bool,
    pub reads_query: bool,
    pub event_fields: Vec<&'static str>,
}

impl RuleContext<'_> {
    pub(crate) fn build_variables(
        &self,
        dependencies: &RuleDependencies,
        is_markdown: bool,
        is_expression: bool,
    ) -> Value {
        let payload = match self.unreadable_body {
            Some(unreadable_body) => unreadable_body.build_error_value("payload"),
            None => json_to_value(self.json, 0),
        };
        let mut variables = Variables { payload, ..Variables::default() };
        if dependencies.reads_query {
            variables.query = match (self.parse_query)(&self.payload.query) {
                Ok(json) => json_to_value(&json, 0),
                Err(cause) => {
                    build_operation_error(format!("the query cannot be read: {cause}")).into()
                }
            };
        }
        if dependencies.reads_headers {
            variables.headers = Value::from_object(HeaderValues(self.payload.headers.clone()));
        }
        if !dependencies.event_fields.is_empty() {
            let build_error_value = |name: &&str| {
                let unreadable_body = self.unreadable_body?;
                let is_unknown = unreadable_body.is_field_unknown(name, is_expression);
                is_unknown.then(|| unreadable_body.build_error_value(&format!("event.{name}")))
            };
            let get_entry = |name| {
                let value = build_error_value(name);
                (*name, value.unwrap_or_else(|| self.get_event_field(name, is_markdown)))
            };
            // minijinja does not report an error value inside a map that is used as a whole.
            let fields = &dependencies.event_fields;
            let is_used_whole = fields.len() == EVENT_FIELDS.len();
            variables.event = is_used_whole
                .then(|| fields.iter().find_map(build_error_value))
                .flatten()
                .unwrap_or_else(|| Value::from_pairs(fields.iter().map(get_entry)));
        }
        Value::from_object(variables)
    }

    fn get_event_field(&self, name: &str, is_markdown: bool) -> Value {
        let description = self.description;
        match name {
            "id" => self.event_id.to_string().into(),
            "sender_id" => self.provider_event_id.into(),
            "source" => self.source_name.into(),
            "provider" => self.provider_name.into(),
            "type" => description.event_type.as_str().into(),
            "title" => description.title.as_str().into(),
            "body" if is_markdown => Value::from_safe_string(description.body.clone()),
            "body" => description.body.as_str().into(),
            "url" => description.url.as_deref().into(),
            "severity" => <&str>::from(description.severity).into(),
            "time" => description.time.map(|time| time.to_string()).into(),
            _ => Value::UNDEFINED,
        }
    }
}

#[derive(Debug, Default)]
struct Variables {
    payload: Value,
    headers: Value,
    query: Value,
    event: Value,
}

impl Object for Variables {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        match key {
            "payload" => Some(self.payload.clone()),
            "headers" => Some(self.headers.clone()),
            "query" => Some(self.query.clone()),
            "event" => Some(self.event.clone()),
            _ => None,
        }
    }
}

#[derive(Debug)]
struct HeaderValues(Headers);

impl Object for HeaderValues {
    /// `_` also matches `-`, so that `headers.x_github_event` works.
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let name = key.as_str()?;
        self.0.get(name).or_else(|| self.0.get(&name.replace('_', "-"))).map(Value::from)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.iter().map(|(name, _)| name.into()).collect())
    }
}

/// An array or object of the payload, or a number too large for minijinja's numeric types.
#[derive(Debug)]
pub(crate) struct JsonValue {
    pub json: Json,
    depth: usize,
}

pub(crate) fn json_to_value(json: &Json, depth: usize) -> Value {
    let wrap_json = || Value::from_object(JsonValue { json: json.clone(), depth });
    match json.kind() {
        JsonKind::Missing => Value::UNDEFINED,
        JsonKind::Null => Value::from(()),
        JsonKind::Bool => Value::from(json.raw().starts_with(b"t")),
        JsonKind::Number => {
            json.as_text().and_then(|text| parse_number(&text)).unwrap_or_else(wrap_json)
        }
        JsonKind::String => json.as_text().as_deref().into(),
        JsonKind::Array | JsonKind::Object => {
            // Build the index before cloning, so that clones share it and a loop does not rescan
            // the text.
            let _ = (json.items(), json.members());
            wrap_json()
        }
    }
}

fn parse_number(text: &str) -> Option<Value> {
    // Parse an id such as `820982911946154508.0` as an integer, because `f64` would lose precision.
    let text = match text.split_once('.') {
        Some((integer_part, fraction))
            if integer_part.len() > f64::DIGITS as usize
                && fraction.bytes().all(|byte| byte == b'0') =>
        {
            integer_part
        }
        _ => text,
    };
    if text.contains(['.', 'e', 'E']) {
        return text.parse::<f64>().ok().filter(|float| float.is_finite()).map(Value::from);
    }
    let as_i64 = text.parse::<i64>().map(Value::from);
    let as_i128 = as_i64.or_else(|_| text.parse::<i128>().map(Value::from));
    as_i128.or_else(|_| text.parse::<u128>().map(Value::from)).ok()
}

impl JsonValue {
    fn convert_child(&self, json: &Json) -> Option<Value> {
        if self.json.exceeds_child_limit() {
            let message = "the payload has an array or object with over 500,000 entries";
            return Some(Error::new(ErrorKind::InvalidOperation, message).into());
        }
        (json.kind() != JsonKind::Missing).then(|| json_to_value(json, self.depth + 1))
    }
}

impl Object for JsonValue {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        match self.json.kind() {
            _ if self.json.exceeds_child_limit() => ObjectRepr::Plain,
            JsonKind::Array if self.depth < MAX_DEPTH => ObjectRepr::Seq,
            JsonKind::Object if self.depth < MAX_DEPTH => ObjectRepr::Map,
            _ => ObjectRepr::Plain,
        }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str() {
            Some(name) => self.get_value_by_str(name),
            None if self.json.kind() != JsonKind::Array || self.json.exceeds_child_limit() => {
                self.convert_child(&Json::default())
            }
            None => self.convert_child(&self.json.get_entry_uncached(key.as_usize()?)?.1),
        }
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.convert_child(self.json.get(key))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match self.repr() {
            ObjectRepr::Seq => Enumerator::Seq(self.json.items().len()),
            ObjectRepr::Map => {
                let object = self.clone();
                let get_entry = move |index| {
                    let (name, json) = object.json.get_entry_uncached(index).unwrap_or_default();
                    (Value::from(&*name), json_to_value(&json, object.depth + 1))
                };
                Enumerator::KeyValueIter(Box::new((0..self.json.members().len()).map(get_entry)))
            }
            _ => Enumerator::NonEnumerable,
        }
    }

    fn is_true(self: &Arc<Self>) -> bool {
        match self.json.kind() {
            _ if self.json.exceeds_child_limit() => true,
            JsonKind::Array => self.json.items().next().is_some(),
            JsonKind::Object => self.json.members().next().is_some(),
            _ => true,
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.json.raw()))
    }
}
