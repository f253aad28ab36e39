//! Atlassian Statuspage, which does not sign its requests.

use hookrelay_model::{Severity, hmac::TimestampFormat};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    dedupe_key::{EventIdentity, IdExtractor, build_content_rule},
    describe::EventContext,
};

pub static PROVIDER: Provider = Provider {
    name: "statuspage",
    instructions: SetupInstructions::with_private_url(
        "On the status page: Subscribe to updates > Webhook. Paste the URL.",
    ),
    id_extractors: &[
        IdExtractor::Computed(identify_incident_update),
        IdExtractor::NonUniqueField("component_update.id"),
    ],
    get_event_type: |event| get_event_type(event).map(String::from),
    build_description,
    sample_template: include_str!("../../samples/statuspage.http"),
    ..Provider::DEFAULTS
};

/// The key includes the update's body, so that an edited update is not a duplicate.
fn identify_incident_update(event: EventContext) -> Option<EventIdentity> {
    let id = event.at_path("incident").render("{id}:{incident_updates.0.id}")?;
    // An edit of the incident or of an update keeps both ids.
    Some((Some(id), build_content_rule(&[&event.payload.body])))
}

fn get_event_type(event: EventContext) -> Option<&'static str> {
    let Some(incident) = event.at_path("incident").require_object() else {
        return event
            .at_path("component_update")
            .require_object()
            .map(|_| "component.status_changed");
    };
    let status = get_status(incident);
    // Updates are listed newest first.
    let mut earlier_updates = incident.json.get("incident_updates").items().skip(1);
    let is_first_update = earlier_updates.len() == 0;
    let is_repeated_status = earlier_updates
        .any(|update| update.get("status").as_text().is_some_and(|earlier| earlier == status));
    Some(match &*status {
        "investigating" | "identified" | "monitoring" if is_first_update => "incident.created",
        "scheduled" | "in_progress" if is_repeated_status => "maintenance.updated",
        "resolved" => "incident.resolved",
        "scheduled" => "maintenance.scheduled",
        "in_progress" => "maintenance.started",
        "verifying" => "maintenance.updated",
        "completed" => "maintenance.completed",
        _ => "incident.updated",
    })
}

fn get_status(incident: EventContext) -> String {
    incident.render("{status|incident_updates.0.status}").unwrap_or_default()
}

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    if event.event_type == "component.status_changed" {
        return describe_component_update(event);
    }
    let incident = event.at_path("incident");
    let severity = match (event.event_type, &*incident.get_field_or_empty("impact")) {
        // An incident keeps its impact after it is resolved.
        _ if get_status(incident) == "postmortem" => Severity::Info,
        ("incident.created" | "incident.updated", "critical") => Severity::Critical,
        ("incident.created" | "incident.updated", "major") | ("maintenance.started", _) => {
            Severity::Warning
        }
        _ => Severity::Info,
    };
    let builder = incident
        .start_description("<[{status|incident_updates.0.status}] >{name}")?
        .severity(severity);
    let builder = builder.add_paragraph("{incident_updates.0.body}").url_if_unset("{shortlink}");
    Some(builder.time("{incident_updates.0.created_at}", TimestampFormat::Rfc3339).build())
}

fn describe_component_update(event: EventContext) -> Option<DescribedEvent> {
    let severity = match &*event.get_field_or_empty("component_update.new_status") {
        "major_outage" => Severity::Critical,
        "partial_outage" | "degraded_performance" => Severity::Error,
        _ => Severity::Info,
    };
    let builder = event
        .start_description("{component.name} -> {component_update.new_status}")?
        .add_fields(&[
            ("Component", "{component.name}"),
            ("Was", "{component_update.old_status}"),
            ("Now", "{component_update.new_status}"),
        ]);
    Some(
        builder
            .severity(severity)
            .time("{component_update.created_at}", TimestampFormat::Rfc3339)
            .build(),
    )
}
