//! GitHub.

mod common;
mod describe;
mod infer_event_name;
mod layouts;
mod profiles;
mod security;

pub(super) use describe::{COMMIT_FORMAT, describe_event, get_event_type, is_null_sha};
use hookrelay_model::{declare_settings, hmac::HmacScheme};
pub(super) use infer_event_name::infer_event_name;
pub use profiles::Profiles;
use serde::Deserialize;

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{AuthStrategy, AuthenticatorResult, ConfigContext},
    dedupe_key::IdExtractor,
    describe::EventContext,
    parse_body,
};

const EVENT_HEADER: &str = "x-github-event";

pub static PROVIDER: Provider = Provider {
    name: "github",
    instructions: SetupInstructions::with_generated_secret(
        "In the repository: Settings > Webhooks > Add webhook. Paste the URL as Payload URL and \
         the secret as Secret, and choose application/json.",
    ),
    auth: AuthStrategy::BuiltIn(build_authenticator),
    parse_payload: parse_body::parse_wrapped_payload,
    validate_event,
    id_extractors: &[IdExtractor::Header("x-github-delivery")],
    event_header: Some(EVENT_HEADER),
    get_event_type: |event| get_event_type(event.get_header(EVENT_HEADER)?, event),
    build_description: |event| {
        let event_name = event.get_header(EVENT_HEADER)?;
        Some(DescribedEvent {
            record_only: is_record_only(event_name, event),
            ..describe_event(event_name, event)?
        })
    },
    infer_event_name,
    forwarded_header_prefixes: &["x-github-"],
    sample_template: include_str!("../../../samples/github.http"),
    ..Provider::DEFAULTS
};

/// GitHub's HMAC scheme, which Gitea and Meta also use.
pub fn build_hmac_scheme() -> HmacScheme {
    HmacScheme::sha256().header("x-hub-signature-256")
}

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    declare_settings! {
        #[derive(Deserialize, schemars::JsonSchema)]
        struct GithubSettings {
            #[setting(Public, grant = Configure)]
            #[serde(default)]
            events: Profiles,
        }
    }
    context.provider_settings.default_event_types =
        context.settings.take_declared::<GithubSettings>()?.events.derive_type_filter();
    context.build_hmac(build_hmac_scheme())
}

/// Rejects a JSON object without the event and delivery headers, which are needed to interpret it.
/// Any other body is accepted unchanged.
fn validate_event(event: EventContext) -> Result<(), String> {
    let required_headers = [EVENT_HEADER, "x-github-delivery"];
    match required_headers.into_iter().find(|name| event.get_header(name).is_none()) {
        Some(name) if event.require_object().is_some() => Err(format!("header {name} is missing")),
        _ => Ok(()),
    }
}

fn is_record_only(event_name: &str, event: EventContext) -> bool {
    let state = match event_name {
        "ping" | "deployment" | "secret_scanning_scan" => return true,
        "page_build" => {
            return matches!(&*event.get_field_or_empty("build.status"), "queued" | "building");
        }
        "deployment_status" => event.get_field_or_empty("deployment_status.state"),
        // A job's status can lag behind its action.
        "workflow_run" | "workflow_job" => event
            .get_field("action")
            .unwrap_or_else(|| event.at_path(event_name).get_field_or_empty("status")),
        _ => return false,
    };
    matches!(&*state, "pending" | "queued" | "waiting" | "requested" | "in_progress")
}
