//! Meta's Graph API webhooks: WhatsApp, Messenger, Instagram and Pages.

mod batch;

use hookrelay_model::{Secret, declare_settings};
use http::Method;
use serde::Deserialize;

use super::github;
use crate::{
    DescribedEvent, Provider, ReceiveError, Request, SetupInstructions, VerificationError,
    auth::{AuthStrategy, AuthenticatorResult, ConfigContext},
    dedupe_key::IdExtractor,
    describe::EventContext,
    parse_body,
    request::{CONTENT_TYPE_JSON, CONTENT_TYPE_TEXT, ProviderResponse, build_response},
    settings::ProviderSettings,
};

pub static PROVIDER: Provider = Provider {
    name: "meta",
    instructions: SetupInstructions::with_provider_secret(
        "The App Secret",
        "Paste the URL as the app's Callback URL. To subscribe, the source's \
             `verify_token` must match the verify token that you enter at Meta.",
    ),
    handle_unsigned_handshake: handle_subscription,
    auth: AuthStrategy::BuiltIn(build_authenticator),
    extract_batch: batch::extract_batch,
    get_batch_item_content_type: |_| Some(CONTENT_TYPE_JSON),
    id_extractors: &[
        IdExtractor::ContentWithField("entry.0.time"),
        IdExtractor::ContentWithField("entry.0.changes.0.value.messages.0.timestamp"),
        IdExtractor::ContentWithField("entry.0.changes.0.value.statuses.0.timestamp"),
    ],
    get_event_type: |event| event.render("{object}<.{entry.0.changes.0.field}>"),
    build_description,
    sample_template: include_str!("../../../samples/meta.http"),
    ..Provider::DEFAULTS
};

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let change = event.at_path("entry.0.changes.0.value");
    // `contacts` has the senders of all the messages that were batched in the change.
    let contacts = change.json.get("contacts");
    let sender_id = change.json.get_path("messages.0.from").raw();
    let sender_name = contacts
        .items()
        .find(|contact| contacts.items().len() == 1 || contact.get("wa_id").raw() == sender_id)
        .and_then(|contact| contact.get_path("profile.name").as_text());
    let variables = [("sender", sender_name.as_deref().unwrap_or_default())];
    let whatsapp_builder = change.with_variables(&variables).start_description(
        "WhatsApp message< from {$sender|messages.0.from}>: \
         {messages.0.text.body|messages.0.type:first_line} || WhatsApp message {statuses.0.status}",
    );
    let builder = whatsapp_builder.or_else(|| {
        event.start_description(
            "{$type:sentence_case}<: {entry.0.messaging.0.message.text:first_line}>",
        )
    })?;
    Some(builder.with_root(event.json).add_payload_code_block().build())
}

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    declare_settings! {
        #[derive(Deserialize, schemars::JsonSchema)]
        struct MetaSettings {
            #[setting(Secret)]
            verify_token: Option<Secret>,
        }
    }
    context.provider_settings.handshake_verify_token =
        context.settings.take_declared::<MetaSettings>()?.verify_token;
    context.build_hmac(github::build_hmac_scheme())
}

fn handle_subscription(
    provider_settings: &ProviderSettings,
    request: &Request,
) -> Option<Result<ProviderResponse, ReceiveError>> {
    let get_parameter = |name| parse_body::get_form_field(request.query.as_bytes(), name);
    if request.method != Method::GET || get_parameter("hub.mode")? != "subscribe" {
        return None;
    }
    let tokens =
        provider_settings.handshake_verify_token.as_ref().zip(get_parameter("hub.verify_token"));
    Some(match get_parameter("hub.challenge") {
        _ if tokens.is_none_or(|(expected, actual)| !expected.matches(actual.as_bytes())) => {
            Err(VerificationError::WrongCredentials.into())
        }
        Some(challenge) => Ok(build_response(CONTENT_TYPE_TEXT, challenge)),
        None => Err(ReceiveError::Invalid("hub.challenge is missing".into())),
    })
}
