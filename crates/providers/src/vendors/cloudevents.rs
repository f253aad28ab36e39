//! CloudEvents over HTTP: structured, binary and batched.

use std::borrow::Cow;

use hookrelay_model::{
    JsonKind, Time,
    hmac::{HmacScheme, TimestampFormat},
};
use http::{HeaderName, HeaderValue, Method, header::ALLOW};
use percent_encoding::percent_decode_str;
use url::Host;

use crate::{
    DescribedEvent, Provider, Request, SetupInstructions,
    auth::{AnyOf, AuthStrategy, TokenLocation},
    dedupe_key::{EventIdentity, IdExtractor, build_composite_id_rule},
    describe::{EventContext, parse_web_url},
    parse_body,
    provider::{MAX_BATCH_HEADER_BYTES, MAX_BATCH_SIZE},
    request::{CONTENT_TYPE_TEXT, ProviderResponse, build_response},
};

pub static PROVIDER: Provider = Provider {
    name: "cloudevents",
    instructions: SetupInstructions::with_generated_secret(
        "Configure the producer to POST to the URL, with the secret as a bearer token.",
    ),
    handle_unsigned_handshake: |_, request| handle_validation_request(request).map(Ok),
    auth: AuthStrategy::BuiltInOrConfigured(|context| {
        let token_authenticator = TokenLocation::BearerOrQuery.into_authenticator(&context.secrets);
        Ok(Box::new(AnyOf(vec![context.build_hmac(HmacScheme::sha256())?, token_authenticator])))
    }),
    get_batch_item_content_type: |content_type| {
        (parse_content_mode(content_type) == ContentMode::Batch)
            .then_some("application/cloudevents+json")
    },
    validate_event,
    id_extractors: &[IdExtractor::Computed(identify_event)],
    get_event_type: |event| get_attribute(event, "type").map(String::from),
    build_description,
    forwarded_header_prefixes: &["ce-"],
    is_event_type_in_headers: true,
    sample_template: include_str!("../../samples/cloudevents.http"),
    ..Provider::DEFAULTS
};

#[derive(PartialEq)]
enum ContentMode {
    Batch,
    Structured,
    Binary,
}

fn get_content_mode(event: EventContext) -> ContentMode {
    parse_content_mode(event.get_header("content-type"))
}

fn parse_content_mode(content_type: Option<&str>) -> ContentMode {
    match content_type {
        Some(content_type)
            if parse_body::starts_with_ignore_case(
                content_type,
                "application/cloudevents-batch",
            ) =>
        {
            ContentMode::Batch
        }
        Some(content_type)
            if parse_body::starts_with_ignore_case(content_type, "application/cloudevents") =>
        {
            ContentMode::Structured
        }
        _ => ContentMode::Binary,
    }
}

/// Responds to the CloudEvents abuse protection handshake, an OPTIONS request for permission to
/// deliver.
fn handle_validation_request(request: &Request) -> Option<ProviderResponse> {
    let origin = request
        .headers
        .get("webhook-request-origin")
        .filter(|_| request.method == Method::OPTIONS)?;
    let mut response = build_response(CONTENT_TYPE_TEXT, "");
    response.headers_mut().extend([
        (HeaderName::from_static("webhook-allowed-origin"), origin.clone()),
        (HeaderName::from_static("webhook-allowed-rate"), HeaderValue::from_static("*")),
        (ALLOW, HeaderValue::from_static("POST")),
    ]);
    Some(response)
}

/// Returns the attribute `name` if it is a non-blank string.
fn get_attribute<'a>(event: EventContext<'a>, name: &str) -> Option<Cow<'a, str>> {
    if get_content_mode(event) != ContentMode::Binary {
        return event.get_field(name).filter(|_| event.json.get(name).kind() == JsonKind::String);
    }
    let value = event.get_header(&["ce-", name].concat())?;
    let value = match value.strip_circumfix('"', '"') {
        Some(quoted) => remove_backslash_escapes(quoted),
        None => value.into(),
    };
    let value = percent_decode_str(&value).decode_utf8_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value.into())
}

fn remove_backslash_escapes(quoted: &str) -> String {
    let mut chars = quoted.chars();
    std::iter::from_fn(|| chars.next().and_then(|c| if c == '\\' { chars.next() } else { Some(c) }))
        .collect()
}

fn validate_event(event: EventContext) -> Result<(), String> {
    let error_prefix = match get_content_mode(event) {
        ContentMode::Batch => {
            return Err(format!(
                "a batch must be a JSON array of at most {MAX_BATCH_SIZE} events, and their count \
                 times the size of the headers and query must not exceed \
                 {MAX_BATCH_HEADER_BYTES} bytes"
            ));
        }
        ContentMode::Structured if event.require_object().is_none() => {
            return Err("a structured CloudEvent must be a JSON object".into());
        }
        ContentMode::Structured => "attribute ",
        ContentMode::Binary if event.get_header("ce-specversion").is_none() => {
            return Err(
                "send the header ce-specversion, or the content type application/cloudevents+json"
                    .into(),
            );
        }
        ContentMode::Binary => "header ce-",
    };
    if get_attribute(event, "specversion").as_deref() != Some("1.0") {
        return Err(format!("{error_prefix}specversion must be \"1.0\""));
    }
    if let Some(name) =
        ["id", "source", "type"].into_iter().find(|name| get_attribute(event, name).is_none())
    {
        return Err(format!("{error_prefix}{name} must be a non-blank string"));
    }
    let has_time = match get_content_mode(event) {
        ContentMode::Binary => event.payload.headers.get("ce-time").is_some(),
        _ => !matches!(event.json.get("time").kind(), JsonKind::Missing | JsonKind::Null),
    };
    if has_time && get_attribute(event, "time").is_none_or(|time| time.parse::<Time>().is_err()) {
        return Err(format!("{error_prefix}time must be an RFC 3339 time"));
    }
    Ok(())
}

fn identify_event(event: EventContext) -> Option<EventIdentity> {
    let (source, id) = (get_attribute(event, "source")?, get_attribute(event, "id")?);
    let dedupe_rule = build_composite_id_rule(&[source.as_bytes(), id.as_bytes()]);
    Some((Some(id.into()), dedupe_rule))
}

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let get_attribute_or_empty = |name| get_attribute(event, name).unwrap_or_default();
    let (title, subject, time) = (
        get_attribute_or_empty("title"),
        get_attribute_or_empty("subject"),
        get_attribute_or_empty("time"),
    );
    let url = get_attribute(event, "url").filter(|url| is_public_https(url)).unwrap_or_default();
    let variables = [("title", &*title), ("subject", &*subject), ("time", &*time), ("url", &*url)];
    let builder = event.with_variables(&variables).start_description("{$title|$subject|$type}")?;

    let data = if get_content_mode(event) == ContentMode::Binary {
        event.json
    } else {
        event.json.get("data")
    };
    let builder = match data.kind() {
        JsonKind::String => builder.with_root(data).add_paragraph("{.}"),
        JsonKind::Missing if get_content_mode(event) == ContentMode::Binary => {
            builder.add_payload_code_block()
        }
        JsonKind::Missing | JsonKind::Null => builder,
        _ => builder.add_json_code_block(data),
    };
    let builder =
        builder.severity(get_attribute_or_empty("severity").trim().parse().unwrap_or_default());
    Some(builder.url_if_unset("{$url}").time("{$time}", TimestampFormat::Rfc3339).build())
}

/// Whether `url` uses HTTPS and a public domain name, not an IP address or a local name.
fn is_public_https(url: &str) -> bool {
    const LOCAL_TLDS: [&str; 6] = ["localhost", "local", "internal", "lan", "home", "arpa"];
    parse_web_url(url).is_some_and(|url| match url.host() {
        Some(Host::Domain(name)) if url.scheme() == "https" => name
            .trim_end_matches('.')
            .rsplit_once('.')
            .is_some_and(|(_, tld)| !LOCAL_TLDS.contains(&tld)),
        _ => false,
    })
}
