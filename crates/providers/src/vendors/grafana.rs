//! Grafana Alerting's webhook contact point.

use hookrelay_model::{declare_settings, hmac::HmacScheme};
use serde::Deserialize;

use super::alertmanager;
use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{
        AnyOf, AuthStrategy, AuthenticatorResult, ConfigContext, TokenLocation, parse_header_name,
    },
    describe::EventContext,
};

pub static PROVIDER: Provider = Provider {
    name: "grafana",
    instructions: SetupInstructions::with_generated_secret(
        "In Alerting > Contact points, add a Webhook with the URL, and the secret as its HMAC \
         secret.",
    ),
    methods: &["POST", "PUT"],
    auth: AuthStrategy::BuiltInOrConfigured(build_authenticator),
    build_description,
    sample_template: include_str!("../../samples/grafana.http"),
    ..alertmanager::PROVIDER
};

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let builder =
        event.start_description("{title}").or_else(|| alertmanager::start_description(event))?;
    // The default message lists every label, so only a custom message is shown.
    let message = event.get_field_or_empty("message");
    let is_default = ["**Firing**", "**Resolved**"]
        .iter()
        .any(|prefix| message.trim_start().starts_with(prefix));
    let builder = if is_default || message.is_empty() {
        builder.add_list("alerts", alertmanager::ALERT_FORMAT)
    } else {
        builder.add_paragraph("{message:markdown}")
    };
    let link = "{alerts.0.panelURL} || {alerts.0.dashboardURL} || {alerts.0.generatorURL} || \
         {externalURL}";
    Some(builder.severity(alertmanager::get_severity(event)).url_if_unset(link).build())
}

/// The secret is the contact point's HMAC secret, or else its bearer token.
fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    declare_settings! {
        #[derive(Deserialize, schemars::JsonSchema)]
        struct GrafanaSettings {
            #[setting(Readable)]
            timestamp_header: Option<String>,
        }
    }
    let timestamp_header = parse_header_name(
        "timestamp_header",
        context.settings.take_declared::<GrafanaSettings>()?.timestamp_header,
    )?;
    let signed_template = if timestamp_header.is_some() { "{timestamp}:{body}" } else { "{body}" };
    let scheme = HmacScheme::new("x-grafana-alerting-signature").signed_template(signed_template);
    let header = context.take_header_name()?.unwrap_or_else(|| scheme.header.clone());
    let hmac_authenticator =
        context.build_hmac(HmacScheme { header, timestamp_header, ..scheme })?;
    Ok(Box::new(AnyOf(vec![
        hmac_authenticator,
        TokenLocation::Bearer.into_authenticator(&context.secrets),
    ])))
}
