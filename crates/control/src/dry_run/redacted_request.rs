//! A sink's outbound request for display, with credentials and signatures redacted.

use hookrelay_api_types::RedactedRequest;
use hookrelay_model::Secret;
use hookrelay_sinks::{MailSecurity, Outbound, OutboundEmail, Sink};
use http::{HeaderName, HeaderValue, Uri};
use serde_json::Value;

const REDACTED: &str = "[redacted]";
/// A shorter secret could match ordinary event text, so it is redacted only where it is a whole
/// value.
const MIN_SUBSTRING_SECRET_BYTES: usize = 12;

/// Redacts the whole path if it involves a secret, because any segment of a user-supplied URL may
/// be a credential.
fn redact_url(uri: &Uri, secrets: &[Secret]) -> String {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let origin = format!("{}://{authority}", uri.scheme_str().unwrap_or_default());
    let path_and_query = uri.path_and_query().map_or("", |path_and_query| path_and_query.as_str());
    let is_in_url = |secret: &Secret| {
        let secret = secret.expose();
        secret.starts_with(&origin)
            || path_and_query.contains(secret)
            || path_and_query.contains(&form_encode(secret))
    };
    if secrets.iter().any(is_in_url) {
        format!("{origin}/{REDACTED}")
    } else {
        origin + path_and_query
    }
}

fn redact_body(body: String, secrets: &[Secret]) -> String {
    secrets.iter().map(Secret::expose).fold(body, |body, secret| {
        let body = body.replace(&Value::from(secret).to_string(), &format!("\"{REDACTED}\""));
        let body = body.replace(&format!("={}&", form_encode(secret)), &format!("={REDACTED}&"));
        if secret.len() >= MIN_SUBSTRING_SECRET_BYTES {
            body.replace(secret, REDACTED)
        } else {
            body
        }
    })
}

fn form_encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

pub(crate) fn redact_request(outbound: Outbound, sink: &dyn Sink) -> RedactedRequest {
    let request = match outbound {
        Outbound::Http(request) => request,
        Outbound::Email(email) => return redact_email(email),
        Outbound::Log(body) => {
            return RedactedRequest { method: "LOG".into(), url: None, headers: Vec::new(), body };
        }
    };
    let redact_header = |(name, value): (&HeaderName, &HeaderValue)| {
        let is_secret = value.is_sensitive() || sink.signature_header() == Some(name);
        let value = if is_secret { REDACTED.as_bytes() } else { value.as_bytes() };
        (name.to_string(), String::from_utf8_lossy(value).into_owned())
    };
    let oauth_header =
        sink.connection().oauth2.as_ref().map(|_| ("authorization".into(), REDACTED.into()));
    let body = String::from_utf8_lossy(request.body()).into_owned();
    RedactedRequest {
        method: request.method().to_string(),
        url: Some(redact_url(request.uri(), sink.secrets())),
        headers: request.headers().iter().map(redact_header).chain(oauth_header).collect(),
        // Only notification services put credentials in the body.
        body: if sink.capabilities().is_notification {
            redact_body(body, sink.secrets())
        } else {
            body
        },
    }
}

fn redact_email(OutboundEmail { server, from, to, data, .. }: OutboundEmail) -> RedactedRequest {
    let scheme = match server.security {
        MailSecurity::Tls => "smtps",
        MailSecurity::StartTls => "smtp",
        MailSecurity::Plain => "smtp+plain",
    };
    let recipients = to.into_iter().map(|recipient| ("RCPT TO".into(), recipient));
    RedactedRequest {
        method: "MAIL".into(),
        url: Some(format!("{scheme}://{}:{}", server.host, server.port)),
        headers: [("MAIL FROM".into(), from)].into_iter().chain(recipients).collect(),
        body: String::from_utf8_lossy(&data).into_owned(),
    }
}
