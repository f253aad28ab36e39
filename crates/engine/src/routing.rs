//! Applies a source's filters and templates to one event. It does no I/O, so intake, delivery and
//! dry runs get the same result.

use std::sync::OnceLock;

use bytes::Bytes;
use hookrelay_config::{Route, Source};
use hookrelay_model::{
    Description, EventId, Json, Payload, Reason, Severity, Signal, SignalCode, Time, hash_parts,
    policy::compute_window_end,
};
use hookrelay_providers::Provider;
use hookrelay_registry::RouteTarget;
use hookrelay_store::{DeliveryFlags, EventRecord, NewDelivery, RoutingDecision};
use hookrelay_templates::{Expression, RuleContext, RuleError, UnreadableBody};

/// The error of a delivery that is dead for `Reason::OutOfOrder`.
pub(crate) const OUT_OF_ORDER_DETAIL: &str =
    "a later event with the same order key came first; replay with `force` to send it anyway";

/// An event before any rule is applied.
#[derive(Clone, Copy)]
pub struct RoutingInput<'a> {
    pub id: EventId,
    /// The source's name, or for the wildcard source `*` the name in the request URL.
    pub source_name: &'a str,
    pub provider: &'static Provider,
    pub provider_event_id: Option<&'a str>,
    pub payload: &'a Payload,
    pub json: &'a Json,
    pub received_at: Time,
}

pub struct Routing<'a> {
    input: RoutingInput<'a>,
    /// `None` for `/ingest`, and for a source that has been removed.
    source: Option<&'a Source>,
    /// The description after the source's templates are applied.
    pub description: Description,
    /// Set if the body cannot be parsed. It reflects the source's templates.
    unreadable_body: Option<UnreadableBody>,
    is_record_only: bool,
    is_skipped_by_template: bool,
    source_filter_result: OnceLock<Result<Option<String>, RuleError>>,
    /// Non-fatal errors, each as a signal to raise and its detail.
    pub warnings: Vec<(Signal, String)>,
}

/// The content rendered for one sink.
pub struct RenderedContent {
    /// `None` if the route has no templates of its own.
    pub description: Option<Description>,
    pub payload_override: Option<Bytes>,
}

pub fn get_event_provider(event: &EventRecord) -> &'static Provider {
    Provider::find(&event.provider).unwrap_or_else(Provider::generic)
}

impl<'a> RoutingInput<'a> {
    /// `json` is `payload` as parsed by the event's provider.
    pub fn from_stored(event: &'a EventRecord, payload: &'a Payload, json: &'a Json) -> Self {
        Self {
            id: event.id,
            source_name: &event.source_name,
            provider: get_event_provider(event),
            provider_event_id: event.provider_event_id.as_deref(),
            payload,
            json,
            received_at: event.received_at,
        }
    }

    fn build_rule_context<'b>(
        &'b self,
        description: &'b Description,
        unreadable_body: Option<&'b UnreadableBody>,
    ) -> RuleContext<'b> {
        let Self { id: event_id, source_name: source, provider_event_id, payload, json, .. } =
            *self;
        RuleContext {
            json,
            payload,
            parse_query: hookrelay_providers::parse_query,
            unreadable_body,
            description,
            event_id,
            provider_event_id,
            source_name: source,
            provider_name: self.provider.name(),
        }
    }
}

impl<'a> Routing<'a> {
    pub fn new(input: RoutingInput<'a>, source: Option<&'a Source>, needs_body: bool) -> Self {
        let RoutingInput { provider, payload, json, .. } = input;
        let described = provider.describe(payload, json, input.source_name, needs_body);
        let mut routing = Self {
            input,
            source,
            description: described.description,
            unreadable_body: provider
                .diagnose_unreadable_body(payload, json)
                .map(|(cause, defaulted_fields)| UnreadableBody::new(cause, defaulted_fields)),
            is_record_only: described.record_only,
            is_skipped_by_template: false,
            source_filter_result: OnceLock::new(),
            warnings: Vec::new(),
        };
        routing.description.time.get_or_insert(input.received_at);
        let Some(source) = source else { return routing };
        if described.parse_failed {
            routing.add_warning(
                SignalCode::IngressParseFailed,
                None,
                "the payload has an unrecognised structure",
            );
        }
        if routing.description.url.is_none() {
            routing.description.url.clone_from(&source.fallback_url);
        }
        if !source.templates.is_empty() {
            match source.templates.apply(&routing.build_rule_context()) {
                Some(applied) => {
                    routing.description = applied.description;
                    routing.unreadable_body = applied.unreadable_body;
                    if let Some(error) = applied.first_error {
                        routing.add_warning(SignalCode::TemplateFailed, None, error);
                    }
                }
                None => routing.is_skipped_by_template = true,
            }
        }
        routing
    }

    /// Returns the value of `expression`, or `None` if it is undefined or fails.
    pub fn evaluate_key(
        &mut self,
        expression: &Expression,
        route: Option<&Route>,
    ) -> Option<String> {
        expression.evaluate_key(&self.build_rule_context()).unwrap_or_else(|error| {
            self.add_warning(SignalCode::ExpressionFailed, route, error);
            None
        })
    }

    /// Decides the delivery for `route`. Every sink of a source gets a decision, even if nothing is
    /// sent.
    pub fn decide_delivery(&mut self, route: &Route, route_target: RouteTarget) -> NewDelivery {
        self.decide_and_render(route, route_target).0
    }

    /// Like [`Routing::decide_delivery`], but also returns the rendered content unless the delivery
    /// is filtered or dead.
    pub fn decide_and_render(
        &mut self,
        route: &Route,
        route_target: RouteTarget,
    ) -> (NewDelivery, Option<RenderedContent>) {
        let rendered_content = self
            .apply_filters(route, route_target)
            .and_then(|()| self.render_content(route, route_target));
        let route_description = rendered_content
            .as_ref()
            .ok()
            .and_then(|rendered_content| rendered_content.description.as_ref());
        let is_critical =
            route_description.unwrap_or(&self.description).severity == Severity::Critical;
        let (decision, rendered_content) = match (rendered_content, route.digest_window) {
            (Err(decision), _) => (decision, None),
            (Ok(rendered_content), Some(window)) if !is_critical => (
                RoutingDecision::DigestAt(compute_window_end(self.input.received_at, window)),
                Some(rendered_content),
            ),
            (Ok(rendered_content), _) => (RoutingDecision::Send, Some(rendered_content)),
        };
        // A dead delivery also gets an order key, for use if it is replayed.
        let needs_order_key = matches!(decision, RoutingDecision::Send | RoutingDecision::Dead(..));
        let is_digest = matches!(decision, RoutingDecision::DigestAt(_));
        let order_key = needs_order_key.then(|| self.compute_order_key(route)).flatten();
        let delivery = NewDelivery {
            queue_id: route_target.id.into(),
            order_key,
            flags: DeliveryFlags {
                is_critical,
                is_urgent: is_critical && route_target.is_notification && route.order_by.is_none(),
                has_route_templates: route.has_templates(),
                has_source_templates: self
                    .source
                    .is_some_and(|source| !source.templates.is_empty()),
                is_digest,
                order_rule_hash: route.order_by.as_ref().map_or(0, Expression::source_hash),
                ..DeliveryFlags::default()
            },
            decision,
        };
        (delivery, rendered_content)
    }

    /// Applies the source's filter, then the route's, and returns the first rejection.
    pub fn apply_filters(
        &mut self,
        route: &Route,
        route_target: RouteTarget,
    ) -> Result<(), RoutingDecision> {
        if self.is_record_only && !route_target.sends_raw_payload {
            return Err(RoutingDecision::Filtered(Reason::RecordOnly, None));
        }
        let source_result = self.source_filter_result.get_or_init(|| {
            self.source.map_or(Ok(None), |source| {
                source.filter.find_rejection_reason(&self.build_rule_context())
            })
        });
        let (reason, filter_result) = match source_result {
            Ok(None) => (
                Reason::RouteFilter,
                route.filter.find_rejection_reason(&self.build_rule_context()),
            ),
            rejection => (Reason::SourceFilter, rejection.clone()),
        };
        let error = match filter_result {
            Ok(None) if self.is_skipped_by_template => {
                return Err(build_skip_decision("a template of the source"));
            }
            Ok(None) => match self.find_unreadable_order_key(route) {
                Some(error) => error,
                None => return Ok(()),
            },
            Ok(rule) => return Err(RoutingDecision::Filtered(reason, rule)),
            Err(error) => error,
        };
        self.add_warning(SignalCode::ExpressionFailed, Some(route), &error);
        Err(RoutingDecision::Dead(Reason::ExpressionFailed, error.to_string()))
    }

    /// Returns an error if the route's `order_by` needs a body that cannot be parsed. Without its
    /// key, the delivery could overtake others.
    fn find_unreadable_order_key(&self, route: &Route) -> Option<RuleError> {
        let order_by = route.order_by.as_ref().filter(|_| self.unreadable_body.is_some())?;
        let error = order_by.evaluate_key(&self.build_rule_context()).err();
        error.filter(|error| error.is_caused_by_unreadable_body)
    }

    /// Applies the route's templates.
    pub fn render_content(
        &mut self,
        route: &Route,
        route_target: RouteTarget,
    ) -> Result<RenderedContent, RoutingDecision> {
        let (mut description, mut unreadable_body) = (None, None);
        if !route.templates.is_empty() {
            let applied = route.templates.apply(&self.build_rule_context());
            let applied = applied.ok_or_else(|| build_skip_decision("a template of the route"))?;
            if let Some(error) = applied.first_error {
                self.add_warning(SignalCode::TemplateFailed, Some(route), error);
            }
            (description, unreadable_body) = (Some(applied.description), applied.unreadable_body);
        }
        let unreadable_body = unreadable_body.as_ref().or(self.unreadable_body.as_ref());
        if !route_target.sends_raw_payload
            && let Some(error) = unreadable_body.and_then(UnreadableBody::get_template_error)
        {
            return Err(RoutingDecision::Dead(Reason::TemplateFailed, error.to_string()));
        }
        let rule_context = self
            .input
            .build_rule_context(description.as_ref().unwrap_or(&self.description), unreadable_body);
        let payload_override =
            match route.payload_template.as_ref().map(|template| template.render(&rule_context)) {
                None => self.build_redacted_payload(rule_context.description),
                Some(Ok(json)) => {
                    Some(json.ok_or_else(|| build_skip_decision("the route's payload template"))?)
                }
                Some(Err(error)) => {
                    self.add_warning(SignalCode::TemplateFailed, Some(route), &error);
                    return Err(RoutingDecision::Dead(Reason::TemplateFailed, error.to_string()));
                }
            };
        Ok(RenderedContent { description, payload_override })
    }

    /// Returns `description` as JSON if the provider withholds the payload from raw webhook sinks.
    fn build_redacted_payload(&self, description: &Description) -> Option<Bytes> {
        let RoutingInput { id, source_name: source, provider, .. } = self.input;
        provider.withholds_payload(self.source.map(|source| &source.verifier)).then(|| {
            let Description { event_type, title, body, url, severity, time } = description;
            let json = serde_json::json!({
                "id": id, "source": source, "type": event_type, "title": title, "body": body,
                "url": url, "severity": severity, "time": time,
            });
            json.to_string().into()
        })
    }

    pub(crate) fn compute_order_key(&mut self, route: &Route) -> Option<i64> {
        let order_by = route.order_by.as_ref()?;
        let Some(key) = self.evaluate_key(order_by, Some(route)) else {
            self.add_warning(
                SignalCode::OrderKeyMissing,
                Some(route),
                "`order_by` evaluated to no value",
            );
            return None;
        };
        // A hash collision only serializes the deliveries of the two keys.
        hash_parts(&[key.as_bytes()]).first_chunk().copied().map(i64::from_le_bytes)
    }

    fn build_rule_context(&self) -> RuleContext<'_> {
        self.input.build_rule_context(&self.description, self.unreadable_body.as_ref())
    }

    fn add_warning(&mut self, code: SignalCode, route: Option<&Route>, detail: impl ToString) {
        let source = self.source.map(|source| source.name.clone());
        let sink = route.map(|route| route.sink_name.clone());
        self.warnings.push((Signal { code, source, sink }, detail.to_string()));
    }
}

fn build_skip_decision(template_label: &str) -> RoutingDecision {
    RoutingDecision::Filtered(Reason::TemplateSkip, Some(format!("{template_label} skipped it")))
}
