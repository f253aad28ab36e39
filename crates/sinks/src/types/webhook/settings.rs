//! The settings of a `webhook` sink.

use std::{collections::BTreeMap, sync::Arc};

use hookrelay_model::{
    BoundedU32, Secret, Secrets, SettingsGroup, SettingsReader, Time, ValidationError,
    declare_settings, parse_choice,
};
use http::{HeaderMap, HeaderName, Method};
use serde::Deserialize;

use super::{Format, Signature, Webhook, auth::AuthSettings, headers};
use crate::{
    sink_type::{BuildSinkResult, SinkType},
    tls::TlsSettings,
    validation::{self, AtKey},
};

pub static TYPE: SinkType = SinkType {
    name: "webhook",
    label: "Webhook",
    description: "The exact bytes, signed, to your service",
    settings: &[SettingsGroup::of::<WebhookSettings>()],
    build_sink,
};

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct WebhookSettings {
        #[setting(
            Secret,
            role = Address,
            label = "URL",
            hint = "Where each event is posted. Redirects are not followed.",
            is_required = true,
        )]
        url: Secret,
        #[setting(
            Secret,
            role = Credential,
            label = "Secret",
            hint = "Used to sign each request. If empty, one is generated for a new sink.",
        )]
        #[serde(default)]
        secret: Secrets,
        #[setting(Readable)]
        signature: Option<Signature>,
        #[setting(Public)]
        format: Option<String>,
        #[setting(Public)]
        method: Option<String>,
        #[setting(Secret)]
        #[serde(default)]
        headers: BTreeMap<String, Secret>,
        #[setting(Secret, role = NestedAddress("token_url"))]
        auth: Option<AuthSettings>,
        #[setting(Secret)]
        tls: Option<TlsSettings>,
        #[setting(Readable, grant = Configure)]
        #[serde(default)]
        success: Vec<BoundedU32<200, 599>>,
    }
}

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let webhook_settings: WebhookSettings = settings.take_declared()?;
    let formats = [("raw", Format::Raw), ("cloudevents", Format::CloudEvents)];
    let format =
        parse_choice("format", webhook_settings.format.as_deref().unwrap_or("raw"), &formats)
            .at_key("format")?;
    let signature = webhook_settings.signature.unwrap_or(match format {
        Format::Raw => Signature::Standard,
        Format::CloudEvents => Signature::Sha256,
    });
    let url = validation::parse_url(&webhook_settings.url).at_key("url")?;
    let mut webhook = Webhook {
        format,
        method: parse_method(webhook_settings.method.as_deref().unwrap_or("POST"))
            .at_key("method")?,
        success_statuses: webhook_settings
            .success
            .into_iter()
            .map(|status| status.0 as u16)
            .collect(),
        ..Webhook::from_url(&url, &signature, &webhook_settings.secret.0)?
    };

    let mut signature_headers = HeaderMap::new();
    if let Some(signer) = &webhook.signer {
        signer.sign("", b"", Time(0), &mut signature_headers);
    }
    for (key, value) in &webhook_settings.headers {
        parse_header_name(key, &signature_headers)
            .and_then(|name| webhook.endpoint.add_secret_header(name, value.expose()))
            .at_key(key)
            .at_key("headers")?;
        webhook.endpoint.connection.header_names.push(key.trim().into());
    }
    if let Some(auth) = webhook_settings.auth {
        auth.apply_to_endpoint(&mut webhook.endpoint).at_key("auth")?;
    }
    webhook.endpoint.configure_tls(webhook_settings.tls)?;
    Ok(Arc::new(webhook))
}

fn parse_method(name: &str) -> Result<Method, ValidationError> {
    let methods = [
        ("POST", Method::POST),
        ("PUT", Method::PUT),
        ("PATCH", Method::PATCH),
        ("DELETE", Method::DELETE),
        ("GET", Method::GET),
    ];
    parse_choice("method", name, &methods)
}

fn parse_header_name(
    key: &str,
    signature_headers: &HeaderMap,
) -> Result<HeaderName, ValidationError> {
    let name: HeaderName = key.trim().parse().map_err(|_| {
        ValidationError::new("not a header name")
            .with_hint("use letters, digits and hyphens, and no colon")
    })?;
    if headers::is_transport_header(&name)
        || headers::RESERVED_HEADERS.contains(&&name)
        || signature_headers.contains_key(&name)
    {
        return Err(
            ValidationError::new(format!("hookrelay sets `{name}` itself")).with_hint("remove it")
        );
    }
    Ok(name)
}
