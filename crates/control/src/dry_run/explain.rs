//! Dry run of an event's routing and rendering. Nothing is stored or sent.

use std::sync::Arc;

use hookrelay_api_types::{
    ExplainRequest, ExplainedDelivery, ExplainedEvent, ExplainedSignal, Explanation, SampleRequest,
};
use hookrelay_config::{Config, Route, Source, ValidationContext, WILDCARD_SOURCE};
use hookrelay_engine::{
    Clock,
    routing::{Routing, RoutingInput, get_event_provider},
    run_cpu_bound,
};
use hookrelay_model::{
    Description, Grant, IdGenerator, Interval, Reason, SettingsReader, Status, Time,
    ValidationError,
};
use hookrelay_providers::ReceivedEvent;
use hookrelay_registry::{CompiledSink, Registry};
use hookrelay_sinks::Message;
use hookrelay_store::{DefinitionKind, RoutingDecision};
use serde_json::Value;

use super::{
    redacted_request::redact_request,
    sample_request::{build_payload, extract_events, find_source},
};
use crate::{authorization::principal::Principal, error::Error, history::lookup::HistoryLookup};

/// Further events in a batch are counted but not explained.
const MAX_EXPLAINED_EVENTS: usize = 20;

pub struct Explainer {
    pub(crate) clock: Clock,
    pub(crate) registry: Registry,
    pub(crate) lookup: Arc<HistoryLookup>,
}

impl Explainer {
    pub async fn explain_request(
        &self,
        principal: &Principal,
        input: ExplainRequest,
    ) -> Result<Explanation, Error> {
        principal.require_grant(Grant::Payloads)?;
        let (snapshot, now) = (self.registry.snapshot(), self.clock.now());
        let event = match (&input.event_id, &input.request) {
            (Some(_), Some(_)) => {
                Err(ValidationError::new("provide `eventId` or `request`, not both"))?
            }
            (Some(event_id), None) => {
                Some(self.lookup.find_event(principal, event_id.trim(), Grant::Payloads).await?)
            }
            (None, _) => None,
        };
        let source_name =
            input.source.as_deref().or(event.as_ref().map(|event| event.source_name.as_str()));
        let source_name = source_name.ok_or_else(|| {
            ValidationError::new("a source name is required").prepend_path("source")
        })?;
        principal.require_access(DefinitionKind::Source, source_name)?;
        let mut config = snapshot.to_merged_config();
        config.sinks.retain(|name, _| principal.can_access(DefinitionKind::Sink, name));
        config.sources.retain(|name, _| {
            name == WILDCARD_SOURCE || principal.can_access(DefinitionKind::Source, name)
        });
        let config = &config;
        let source = match input.draft {
            Some(table) => &build_draft_source(config, source_name, table)
                .map_err(|error| error.prepend_path("draft"))?,
            None => &**find_source(config, source_name)?,
        };
        let Some(event) = &event else {
            let request = input.request.unwrap_or_default();
            let body_size_bytes = request.body.as_ref().map_or(0, String::len);
            return Ok(run_cpu_bound(body_size_bytes, || {
                explain_sample(config, source, source_name, &request, now)
            })?);
        };

        let _permit = self.lookup.payload_budget.acquire_for_processing(event.size_bytes).await?;
        let payload = self.lookup.load_payload(event).await?;
        let provider = match event.source_name == source_name && event.is_from_wildcard_source {
            true => get_event_provider(event),
            false => source.select_verifier(source_name).provider(),
        };
        let json = provider.parse_payload(&payload);
        let routing_input = RoutingInput {
            source_name,
            provider,
            ..RoutingInput::from_stored(event, &payload, &json)
        };
        let events = vec![run_cpu_bound(event.size_bytes, || {
            explain_event(config, source, routing_input, now)
        })];
        let (provider, enabled) = (provider.name().into(), source.is_enabled);
        Ok(Explanation { source: source_name.into(), provider, enabled, count: 1, events })
    }
}

/// Explains `request` against `config`, without a running relay.
pub fn explain_with_config(
    config: &Config,
    source_name: &str,
    request: &SampleRequest,
    now: Time,
) -> Result<Explanation, ValidationError> {
    explain_sample(config, find_source(config, source_name)?, source_name, request, now)
}

fn build_draft_source(
    config: &Config,
    source_name: &str,
    mut table: Value,
) -> Result<Source, ValidationError> {
    if let Value::Object(settings) = &mut table
        && !settings
            .keys()
            .any(|key| key == "unauthenticated" || hookrelay_config::is_credential_key(key))
    {
        settings.insert("unauthenticated".into(), true.into());
    }
    let sinks =
        config.sinks.iter().map(|(name, sink)| (name.as_str(), Some(sink.sink.capabilities())));
    let has_public_url = config.public_url.is_some();
    Source::new(
        source_name,
        table,
        &ValidationContext { sink_capabilities: sinks.collect(), has_public_url },
    )
}

fn explain_sample(
    config: &Config,
    source: &Source,
    source_name: &str,
    request: &SampleRequest,
    now: Time,
) -> Result<Explanation, ValidationError> {
    let provider = source.select_verifier(source_name).provider();
    // This verifier has no secret, so the explanation cannot contain a valid signature.
    let unauthenticated_verifier = provider.configure(&mut SettingsReader::default())?;
    let unauthenticated_verifier =
        unauthenticated_verifier.with_email_settings_from(&source.verifier);
    let received_events = extract_events(
        &unauthenticated_verifier,
        &build_payload(request, source, provider, now)?,
        "",
        now,
    )?;
    let id_generator = IdGenerator::default();
    let explain_received_event =
        |ReceivedEvent { payload, json, provider_event_id, .. }: &ReceivedEvent| {
            let (id, provider_event_id) = (
                id_generator.next_event_id(now.0 * 1000, source.routes.len()),
                provider_event_id.as_deref(),
            );
            let routing_input = RoutingInput {
                id,
                source_name,
                provider,
                provider_event_id,
                payload,
                json,
                received_at: now,
            };
            explain_event(config, source, routing_input, now)
        };
    Ok(Explanation {
        source: source_name.into(),
        provider: provider.name().into(),
        enabled: source.is_enabled,
        count: received_events.len(),
        events: received_events
            .iter()
            .take(MAX_EXPLAINED_EVENTS)
            .map(explain_received_event)
            .collect(),
    })
}

fn explain_event(
    config: &Config,
    source: &Source,
    routing_input: RoutingInput,
    now: Time,
) -> ExplainedEvent {
    let mut routing = Routing::new(routing_input, Some(source), true);
    let deliveries = source.routes.iter().enumerate().filter_map(|(route_index, route)| {
        let sink = CompiledSink::for_dry_run(config.sinks.get(&route.sink_name)?.clone());
        Some(explain_delivery(&mut routing, routing_input, (route_index, route), &sink, now))
    });
    let deliveries = deliveries.collect();
    let mut signals = Vec::new();
    for (signal, detail) in routing.warnings {
        let signal = ExplainedSignal { code: signal.code, sink: signal.sink, detail };
        if !signals.contains(&signal) {
            signals.push(signal);
        }
    }
    let Description { event_type, title, body, url, severity, .. } = routing.description;
    let provider_event_id = routing_input.provider_event_id.map(String::from);
    ExplainedEvent {
        event_type,
        title,
        body,
        url,
        severity,
        sender_id: provider_event_id,
        signals,
        deliveries,
    }
}

fn explain_delivery(
    routing: &mut Routing,
    routing_input: RoutingInput,
    (route_index, route): (usize, &Route),
    sink: &CompiledSink,
    now: Time,
) -> ExplainedDelivery {
    let build_delivery_without_request = |status, reason, rule| ExplainedDelivery {
        sink: route.sink_name.clone(),
        status,
        reason,
        rule,
        digest: None,
        request: None,
    };
    let (decision, route_output) = routing.decide_and_render(route, sink.to_route_target());
    let digest_window = match decision.decision {
        RoutingDecision::Filtered(reason, rule) => {
            let rule = rule.unwrap_or_else(|| "only raw webhooks get this type of event".into());
            return build_delivery_without_request(Status::Filtered, Some(reason), rule);
        }
        RoutingDecision::Dead(reason, error) => {
            return build_delivery_without_request(Status::Dead, Some(reason), error);
        }
        RoutingDecision::DigestAt(_) => route.digest_window,
        RoutingDecision::Send => None,
    };
    let (route_description, payload_override) =
        route_output.map_or((None, None), |output| (output.description, output.payload_override));
    let description = route_description.as_ref().unwrap_or(&routing.description);
    let digest_description = digest_window
        .map(|_| hookrelay_sinks::build_digest(&[(routing_input.source_name, description)], 1));
    let message = Message {
        delivery_id: routing_input.id.delivery_id(route_index),
        event_id: routing_input.id,
        provider_event_id: routing_input.provider_event_id,
        source_name: routing_input.source_name,
        provider_name: routing_input.provider.name(),
        sink_name: &route.sink_name,
        description: digest_description.as_ref().unwrap_or(description),
        payload: routing_input.payload,
        forwards_header: &|name| routing_input.provider.forwards_header(name),
        templated_payload: payload_override.as_ref(),
        attempt_number: 1,
        generation: 0,
        now,
    };
    let rule = match (route.digest_window, digest_window) {
        (Some(_), None) => "no filter refuses it, and a critical event waits for no digest",
        _ => "no filter refuses it",
    };
    match sink.config.sink.render(&message) {
        Ok(outbound) => ExplainedDelivery {
            digest: digest_window.map(|window| Interval(window).to_string()),
            request: Some(redact_request(outbound, &*sink.config.sink)),
            ..build_delivery_without_request(Status::Pending, None, rule.into())
        },
        Err(error) => {
            build_delivery_without_request(Status::Dead, Some(Reason::Rejected), error.to_string())
        }
    }
}
