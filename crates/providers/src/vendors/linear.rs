//! Linear, which puts the timestamp in the signed body. A retry has the same body, and so the
//! timestamp of the first attempt.

use std::time::Duration;

use hookrelay_model::{
    Time, ValidationError,
    hmac::{HmacScheme, TimestampFormat},
};

use crate::{
    DescribedEvent, Provider, Request, SetupInstructions, VerificationError,
    auth::{
        AuthOutcome, AuthStrategy, Authenticator, HmacAuthenticator, OutgoingRequest,
        RETRY_TOLERANCE, check_timestamp_tolerance,
    },
    dedupe_key::{EventIdentity, IdExtractor, build_content_rule},
    describe::{EventContext, Layout},
    parse_body,
};

pub static PROVIDER: Provider = Provider {
    name: "linear",
    instructions: SetupInstructions::with_provider_secret(
        "The webhook's signing secret",
        "In Linear: Settings > API > Webhooks. Paste the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        let hmac = context.build_hmac_authenticator(&HmacScheme::new("linear-signature"))?;
        Ok(Box::new(LinearAuthenticator {
            hmac,
            tolerance: context.take_tolerance(RETRY_TOLERANCE)?,
        }))
    }),
    id_extractors: &[IdExtractor::Computed(identify_event), IdExtractor::Header(DELIVERY_HEADER)],
    get_event_type: |event| event.render("{type:lower}<.{action:lower}>"),
    build_description,
    forwarded_header_prefixes: &[DELIVERY_HEADER, "linear-event"],
    sample_template: include_str!("../../samples/linear.http"),
    ..Provider::DEFAULTS
};

const DELIVERY_HEADER: &str = "linear-delivery";
const TIMESTAMP_FIELD: &str = "webhookTimestamp";

/// The key covers only the signed body, because a replay can change the headers and the query.
fn identify_event(event: EventContext) -> Option<EventIdentity> {
    event.get_field(TIMESTAMP_FIELD)?;
    let delivery_id = event.get_header(DELIVERY_HEADER).map(String::from);
    Some((delivery_id, build_content_rule(&[&event.payload.body])))
}

struct LinearAuthenticator {
    hmac: HmacAuthenticator,
    tolerance: Option<Duration>,
}

impl Authenticator for LinearAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        let outcome = self.hmac.verify(request, now)?;
        let json = parse_body::parse_json(request.body.clone());
        let sent_at = json
            .get(TIMESTAMP_FIELD)
            .as_text()
            .and_then(|text| TimestampFormat::Milliseconds.parse_time(&text));
        sent_at
            .map_or(Ok(()), |sent_at| check_timestamp_tolerance(sent_at, now, self.tolerance))
            .map(|()| outcome)
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        outgoing.set_json_member(TIMESTAMP_FIELD, now.0.into());
        self.hmac.sign(outgoing, now)
    }
}

const ISSUE_LAYOUT: Layout =
    Layout::with_title("Linear {action}: <{data.identifier} >{data.title}")
        .fields(&[
            ("State", "{data.state.name}"),
            ("Priority", "{data.priorityLabel}"),
            ("Assignee", "{data.assignee.name}"),
            ("By", "{actor.name}"),
        ])
        .body("{data.description:markdown}");

const FALLBACK_LAYOUT: Layout = Layout::with_title(
    "Linear {type}< {action}><: {data.issue.identifier} {data.issue.title}>\
     <: {data.title|data.name|data.project.name}>",
)
.fields(&[("By", "{actor.name|data.user.name}")])
.body("{data.body|data.description:markdown}");

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let layout =
        if event.event_type.starts_with("issue.") { ISSUE_LAYOUT } else { FALLBACK_LAYOUT };
    let builder = layout.to_builder(event)?.url_if_unset("{data.url} || {url}");
    Some(builder.time("{createdAt}", TimestampFormat::Rfc3339).build())
}
