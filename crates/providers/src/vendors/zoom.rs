//! Zoom.

use aws_lc_rs::hmac;
use hookrelay_model::{
    Time, ValidationError,
    hmac::{Encoding, TimestampFormat},
};
use serde_json::json;

use super::slack;
use crate::{
    Provider, Request, SetupInstructions, VerificationError,
    auth::{AuthOutcome, AuthStrategy, Authenticator, HmacAuthenticator, OutgoingRequest},
    dedupe_key::IdExtractor,
    parse_body,
    request::{CONTENT_TYPE_JSON, build_response},
};

pub static PROVIDER: Provider = Provider {
    name: "zoom",
    instructions: SetupInstructions::with_provider_secret(
        "The app's Secret Token",
        "Paste the URL as the app's event notification endpoint.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        let (scheme, tolerance) = (
            slack::build_hmac_scheme("x-zm-signature", "x-zm-request-timestamp"),
            context.take_tolerance(None)?,
        );
        Ok(Box::new(ZoomAuthenticator(HmacAuthenticator::new(
            &scheme,
            &context.secrets,
            tolerance,
        ))))
    }),
    id_extractors: &[IdExtractor::ContentWithField("event_ts")],
    get_event_type: |event| event.render("{event}"),
    // The payload is omitted, because it can contain a passcode or a download token.
    build_description: |event| {
        let builder = event
            .start_description(
                "{$type:sentence_case}<: {payload.object.topic|payload.object.email}>",
            )?
            .add_fields(&[
                ("Id", "{payload.object.id}"),
                ("Participant", "{payload.object.participant.user_name}"),
                ("Starts", "{payload.object.start_time}"),
                ("By", "{payload.operator}"),
            ]);
        Some(builder.time("{event_ts}", TimestampFormat::Milliseconds).build())
    },
    sample_template: include_str!("../../samples/zoom.http"),
    ..Provider::DEFAULTS
};

/// Responds to a challenge only after verifying it. The response is an HMAC under the signing key,
/// so an unauthenticated challenge would be a signing oracle.
struct ZoomAuthenticator(HmacAuthenticator);

impl Authenticator for ZoomAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        let key = self.0.verify_and_get_key(request, now)?;
        let json = parse_body::parse_json(request.body.clone());
        let is_challenge =
            json.get("event").as_text().is_some_and(|name| name == "endpoint.url_validation");
        let Some(token) = json.get_path("payload.plainToken").as_text().filter(|_| is_challenge)
        else {
            return Ok(AuthOutcome::Authenticated);
        };
        let encrypted_token = Encoding::Hex.encode(hmac::sign(key, token.as_bytes()).as_ref());
        let response_body = json!({ "encryptedToken": encrypted_token, "plainToken": token });
        Ok(AuthOutcome::Challenge(
            build_response(CONTENT_TYPE_JSON, response_body.to_string()).into(),
        ))
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        self.0.sign(outgoing, now)
    }
}
