//! Prometheus Alertmanager.

use hookrelay_model::{Json, Severity};

use crate::{
    Provider, SetupInstructions,
    auth::AuthStrategy,
    describe::{DescriptionBuilder, EventContext},
};

pub static PROVIDER: Provider = Provider {
    name: "alertmanager",
    instructions: SetupInstructions::with_generated_secret(
        "In a receiver's webhook_configs, set url to the URL and \
         http_config.authorization.credentials to the secret.",
    ),
    auth: AuthStrategy::Configured(Some("bearer")),
    // A `repeat_interval` reminder is byte-identical to the previous notification.
    id_extractors: &[],
    get_event_type: |event| event.render("{status}"),
    build_description: |event| {
        let builder = start_description(event)?
            .add_list("alerts", ALERT_FORMAT)
            .severity(get_severity(event));
        Some(builder.url_if_unset("{alerts.0.generatorURL} || {externalURL}").build())
    },
    sample_template: include_str!("../../samples/alertmanager.http"),
    ..Provider::DEFAULTS
};

/// Format string for one alert in a list.
pub const ALERT_FORMAT: &str = "**{status}**< {labels.alertname}>\
     < on {labels.instance|labels.pod|labels.job}>\
     <: {annotations.description|annotations.summary|annotations.message}>\
     < ([runbook]({annotations.runbook_url:link}))>";

pub fn start_description(event: EventContext<'_>) -> Option<DescriptionBuilder<'_>> {
    let firing_count = iter_firing_alerts(event).count();
    let firing_count = if firing_count > 1 { firing_count.to_string() } else { String::new() };
    let title = event.with_variables(&[("count", &firing_count)]).render(
        "[{status:upper}<:{$count}>] \
         {commonLabels.alertname|groupLabels.alertname|alerts.0.labels.alertname|receiver}\
         <: {commonAnnotations.summary}>",
    )?;
    Some(DescriptionBuilder::new(event, title))
}

/// Returns the highest severity among the firing alerts.
pub fn get_severity(event: EventContext) -> Severity {
    let get_alert_severity = |alert: &Json| match &*alert
        .get_path("labels.severity")
        .as_text()
        .unwrap_or_default()
        .to_lowercase()
    {
        "page" | "fatal" => Severity::Critical,
        "high" | "major" => Severity::Error,
        "none" | "low" => Severity::Info,
        label => label.parse().unwrap_or(Severity::Warning),
    };
    iter_firing_alerts(event).map(get_alert_severity).max().unwrap_or_default()
}

fn iter_firing_alerts(event: EventContext<'_>) -> impl Iterator<Item = &Json> {
    event.json.get("alerts").items().filter(|alert| alert.get("status").raw() != r#""resolved""#)
}
