//! Removes credentials from a request before it is stored.

use std::borrow::Cow;

use hookrelay_model::{Headers, Payload, Secret};
use http::HeaderName;

use crate::Request;

const CREDENTIAL_SUFFIXES: [&str; 10] = [
    "token",
    "secret",
    "signature",
    "password",
    "accesskey",
    "apikey",
    "appkey",
    "authkey",
    "privatekey",
    "secretkey",
];

/// After `x-`, the prefixes of the headers that a proxy, a cloud's load balancer or a relay sets.
#[rustfmt::skip]
const HOP_HEADER_PREFIXES: &[&str] = &[
    "accel", "amz-cf", "amzn", "appengine", "arr",
    "azure", "b3", "client-cert", "cloud-trace", "delivery-attempt",
    "envoy", "event-id", "goog-authenticated", "goog-iap", "hookrelay",
    "host", "http-host", "http-method", "method-override", "middleware",
    "ms-client-principal", "original", "pomerium", "queue-start", "remote",
    "request-start", "rewrite", "scheme", "ssl", "tls",
    "varnish", "webauth",
];

pub(crate) fn redact_request(
    request: &Request,
    secret_header: Option<&HeaderName>,
    secrets: &[Secret],
) -> Payload {
    let mut headers = Headers::from_lines(String::with_capacity(request.headers.len() * 32));
    for (name, value) in request.headers {
        if Some(name) != secret_header && is_storable_header(name.as_str()) {
            headers.push(name.as_str(), &String::from_utf8_lossy(value.as_bytes()));
        }
    }
    Payload { headers, query: redact_query(request, secrets), body: request.body.clone() }
}

fn is_storable_header(name: &str) -> bool {
    match name {
        "content-type" | "host" | "user-agent" | "x-event-id" => true,
        "accept-encoding" | "connection" | "content-length" | "expect" | "keep-alive"
        | "proxy-connection" | "referer" | "te" | "trailer" | "transfer-encoding" | "upgrade" => {
            false
        }
        _ => !is_credential(name) && !may_contain_request_path(name),
    }
}

fn split_words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '_', '.', '[', ']'])
}

/// Whether the lowercase `name` looks like a credential. Matches on its words, because providers
/// and proxies each use their own names.
pub(crate) fn is_credential(name: &str) -> bool {
    let mut previous_word = "";
    split_words(name).any(|word| match (std::mem::replace(&mut previous_word, word), word) {
        ("idempotency", _) | ("" | "event" | "message" | "partition" | "routing", "key") => false,
        (_, "auth" | "authorization" | "cookie" | "credential" | "credentials" | "hmac")
        | (_, "jwt" | "key" | "oidc" | "passphrase" | "passwd" | "pwd" | "sig") => true,
        _ => CREDENTIAL_SUFFIXES.iter().any(|suffix| word.ends_with(suffix)),
    })
}

/// Whether the lowercase `name` is an `X-` header that describes the connection to this relay or
/// overrides part of the request. A receiver may trust such a header as set by its own proxy.
pub(crate) fn is_hop_header(name: &str) -> bool {
    name.strip_prefix("x-").is_some_and(|name| {
        // CGI servers read `_` as `-`.
        let name: Cow<_> =
            if name.contains('_') { name.replace('_', "-").into() } else { name.into() };
        let mut remainders =
            HOP_HEADER_PREFIXES.iter().filter_map(|prefix| name.strip_prefix(prefix));
        remainders.any(|remainder| remainder.is_empty() || remainder.starts_with('-'))
            || split_words(&name).any(|word| matches!(word, "forwarded" | "ip" | "proxy"))
    })
}

/// Proxies forward the original path in headers, and that path contains the slug of a private URL.
fn may_contain_request_path(name: &str) -> bool {
    let is_url_word = |word| matches!(word, "uri" | "url" | "path" | "prefix" | "query");
    !name.starts_with("ce-") && split_words(name).any(is_url_word)
}

/// Returns the query without the parameters that have the name of a credential or one of `secrets`
/// as their value. The remaining pairs keep their exact text.
fn redact_query(&Request { query, body, .. }: &Request, secrets: &[Secret]) -> String {
    let is_storable_pair = |pair: &&str| {
        let (name, value) = form_urlencoded::parse(pair.as_bytes()).next().unwrap_or_default();
        let is_secret = |text: &str| secrets.iter().any(|secret| secret.matches(text.as_bytes()));
        let raw_value = pair.split_once('=').map_or(*pair, |(_, raw_value)| raw_value);
        let has_credential_name = match &*name.to_ascii_lowercase() {
            // Without a body the query is the event, as in `key=door&value=open`.
            "key" => !body.is_empty(),
            name => name == "pass" || is_credential(name),
        };
        !(has_credential_name || is_secret(&value) || is_secret(raw_value))
    };
    if query.is_empty() {
        return String::new();
    }
    query.split('&').filter(is_storable_pair).collect::<Vec<_>>().join("&")
}
