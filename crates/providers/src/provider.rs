use std::fmt;

use hookrelay_model::{Json, JsonKind, Payload, Time, ValidationError};

use crate::{
    DescribedEvent, ReceiveError, ReceivedEvent, Request, SetupInstructions,
    auth::{AuthStrategy, ConfigContext},
    dedupe_key::IdExtractor,
    describe::{EventContext, generic},
    parse_body,
    random_id::generate_id,
    redact,
    request::{CONTENT_TYPE_JSON, CONTENT_TYPE_TEXT, ProviderResponse},
    settings::ProviderSettings,
};

/// A longer array is not split, because each item costs a copy of the headers and its own
/// deliveries.
pub(crate) const MAX_BATCH_SIZE: usize = 10_000;
/// Each item of a batch has a copy of the request's headers and query. This limits their total size.
pub(crate) const MAX_BATCH_HEADER_BYTES: usize = 16 << 20;

type BuildEventFn = fn(&ProviderSettings, &Request) -> Result<ReceivedEvent, ReceiveError>;

/// The definition of a webhook provider. Each definition overrides fields of
/// [`Provider::DEFAULTS`].
pub struct Provider {
    pub(crate) name: &'static str,
    pub instructions: SetupInstructions,
    /// The accepted HTTP methods. A probe gets a response even if its method is not listed.
    pub(crate) methods: &'static [&'static str],
    /// Responds to a handshake, before authentication.
    pub(crate) handle_unsigned_handshake:
        fn(&ProviderSettings, &Request) -> Option<Result<ProviderResponse, ReceiveError>>,
    pub(crate) auth: AuthStrategy,
    /// Consumes the provider's settings that are unrelated to authentication.
    pub(crate) parse_settings: fn(&mut ConfigContext) -> Result<(), ValidationError>,
    /// Builds the event from a verified request, replacing the default steps.
    pub(crate) build_event: Option<BuildEventFn>,
    /// Payloads contain secrets, so sinks receive only the description.
    pub(crate) is_confidential: bool,
    pub(crate) parse_payload: fn(&Payload) -> Json,
    /// Responds to a handshake, after authentication.
    pub(crate) handle_handshake: fn(EventContext) -> Option<ProviderResponse>,
    /// If the body nests several events, returns an array with one body for each. That array is
    /// then the batch.
    pub(crate) extract_batch: fn(&Json) -> Option<Json>,
    /// If a request with this content type may be an array of events, returns the content type of
    /// each item.
    pub(crate) get_batch_item_content_type: fn(Option<&str>) -> Option<&'static str>,
    /// Returns an error for an event that the provider's format requires to be rejected.
    pub(crate) validate_event: fn(EventContext) -> Result<(), String>,
    /// Tried in order. The first extractor that finds a value identifies the event.
    pub(crate) id_extractors: &'static [IdExtractor],
    /// Returns the response that the provider requires instead of the default one.
    pub(crate) build_custom_response: fn(EventContext) -> Option<ProviderResponse>,
    pub(crate) get_event_type: fn(EventContext) -> Option<String>,
    /// Whether `get_event_type` gives the right type without a readable body.
    pub(crate) is_event_type_in_headers: bool,
    /// Returns `None` for an unrecognised payload.
    pub(crate) build_description: fn(EventContext) -> Option<DescribedEvent>,
    /// The lowercase name of the header that carries the event type.
    pub(crate) event_header: Option<&'static str>,
    /// Infers the value of `event_header` for a body that was saved without its headers.
    pub(crate) infer_event_name: fn(&Json) -> Option<&'static str>,
    /// Name prefixes of the metadata headers that raw webhook sinks forward.
    pub(crate) forwarded_header_prefixes: &'static [&'static str],
    /// Headers, a blank line and a body, with the placeholders `$ID`, `$SECONDS` and `$TIME`.
    pub(crate) sample_template: &'static str,
}

impl Provider {
    pub(crate) const DEFAULTS: Self = Self {
        name: "",
        instructions: SetupInstructions::with_private_url(""),
        methods: &["POST"],
        handle_unsigned_handshake: |_, _| None,
        auth: AuthStrategy::Configured(None),
        parse_settings: |_| Ok(()),
        build_event: None,
        is_confidential: false,
        parse_payload: parse_body::parse_payload,
        handle_handshake: |_| None,
        extract_batch: |_| None,
        get_batch_item_content_type: |_| None,
        validate_event: |_| Ok(()),
        id_extractors: &[],
        build_custom_response: |_| None,
        get_event_type: |event| event.render("{type}"),
        is_event_type_in_headers: false,
        build_description: |_| None,
        event_header: None,
        infer_event_name: |_| None,
        forwarded_header_prefixes: &[],
        sample_template: "",
    };

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Parses a JSON, form, XML or query payload as JSON. Returns a `Missing` value if it cannot be
    /// parsed.
    pub fn parse_payload(&self, payload: &Payload) -> Json {
        (self.parse_payload)(payload)
    }

    /// Returns why `payload` cannot be read, and the fields of its description that have only a
    /// default value as a result. Returns `None` if `json`, the parsed payload, is usable.
    pub fn diagnose_unreadable_body(
        &self,
        payload: &Payload,
        json: &Json,
    ) -> Option<(String, Vec<&'static str>)> {
        if json.kind() != JsonKind::Missing {
            return None;
        }
        let cause = parse_body::describe_parse_failure(payload)?;
        let event = EventContext::new(payload, json);
        let event_type = (self.get_event_type)(event);
        let is_described = event_type.as_deref().is_some_and(|event_type| {
            (self.build_description)(EventContext { event_type, ..event }).is_some()
        });
        let defaulted_fields =
            match (self.is_event_type_in_headers && event_type.is_some(), is_described) {
                (true, true) => vec![],
                (true, false) => vec!["title", "url", "severity"],
                // The generic description has no URL and a constant severity.
                (false, true) => vec!["type", "title"],
                (false, false) => vec!["type", "title", "url", "severity"],
            };
        Some((cause, defaulted_fields))
    }

    /// Describes an event. Must be a pure function, because description bodies are rendered on
    /// demand and not stored. An unrecognised payload gets the generic description. The body is
    /// empty unless `include_body` is set.
    pub fn describe(
        &self,
        payload: &Payload,
        json: &Json,
        source_name: &str,
        include_body: bool,
    ) -> DescribedEvent {
        let event = EventContext { source_name, include_body, ..EventContext::new(payload, json) };
        let provider_event_type = (self.get_event_type)(event);
        let provider_description = provider_event_type
            .as_deref()
            .and_then(|event_type| (self.build_description)(EventContext { event_type, ..event }));
        provider_description.unwrap_or_else(|| {
            let event_type =
                provider_event_type.or_else(|| generic::get_event_type(event)).unwrap_or_default();
            DescribedEvent {
                parse_failed: true,
                ..generic::build_description(EventContext { event_type: &event_type, ..event })
            }
        })
    }

    /// Whether a raw webhook sink forwards this header. Always `false` for a credential, a
    /// signature or a proxy's header.
    pub fn forwards_header(&self, lowercase_name: &str) -> bool {
        self.forwarded_header_prefixes.iter().any(|prefix| lowercase_name.starts_with(prefix))
            && !redact::is_credential(lowercase_name)
            && !redact::is_hop_header(lowercase_name)
    }

    /// Builds an unsigned sample event with a new id.
    pub fn build_sample(&self, now: Time) -> Payload {
        let text =
            self.sample_template.replace("$ID", &generate_id()).replace("$TIME", &now.to_string());
        let text = text.replace("$SECONDS", &now.unix_seconds().to_string()).replace('\r', "");
        let (header_lines, body) = text.split_once("\n\n").unwrap_or_default();
        Payload {
            headers: header_lines.lines().filter_map(|line| line.split_once(": ")).collect(),
            query: String::new(),
            body: body.trim_end().to_owned().into(),
        }
    }

    /// Returns the name of the header that carries the event type, if this provider has one.
    pub fn event_header(&self) -> Option<&'static str> {
        self.event_header
    }

    /// Whether the event type of `payload` is unknown, so that [`Provider::add_default_headers`]
    /// would have to guess it.
    pub fn needs_event_header(&self, payload: &Payload) -> bool {
        let json = parse_body::parse_json(payload.body.clone());
        self.event_header.is_some_and(|name| payload.headers.get(name).is_none())
            && (self.infer_event_name)(&json).is_none()
            && (self.get_event_type)(EventContext::new(payload, &json)).is_none()
    }

    /// Adds the headers that this provider always sends. Values that cannot be inferred from the
    /// body are copied from the sample.
    pub fn add_default_headers(&self, mut payload: Payload, now: Time) -> Payload {
        let json = parse_body::parse_json(payload.body.clone());
        let is_json = json.kind() != JsonKind::Missing;
        let sample = self.build_sample(now);
        let inferred_header = self.event_header.zip((self.infer_event_name)(&json));
        for (name, value) in inferred_header.into_iter().chain(sample.headers.iter()) {
            let value = match name {
                "content-type" if is_json && !value.ends_with("json") => CONTENT_TYPE_JSON,
                "content-type" if !is_json && value.ends_with("json") => CONTENT_TYPE_TEXT,
                _ => value,
            };
            if payload.headers.get(name).is_none() {
                payload.headers.push(name, value);
            }
        }
        payload
    }
}

impl PartialEq for Provider {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
