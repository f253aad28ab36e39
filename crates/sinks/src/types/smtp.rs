use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use hookrelay_model::{
    ResponseClass::Throttled, Secret, SettingsGroup, SettingsReader, Time, ValidationError,
    declare_settings,
};
use lettre::message::{
    MultiPart,
    header::{HeaderName, HeaderValue},
};
use serde::Deserialize;
use url::{Host, Url};

use crate::{
    Classification, ConnectionSettings, MailSecurity, MailServer, Message, Outbound, OutboundEmail,
    Sink, SinkCapabilities, SinkResponse,
    email::{AddressSettings, Addresses, EmailContent, interpret_reply},
    endpoint::take_credentials,
    notification::NotificationContent,
    redaction::RedactionList,
    service::{build_notification_capabilities, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    tls::TlsSettings,
    validation::{self, AtKey},
};

pub static TYPE: SinkType = SinkType {
    name: "smtp",
    label: "Email by SMTP",
    description: "Through your own mail server",
    settings: &[SettingsGroup::of::<SmtpSettings>(), SettingsGroup::of::<AddressSettings>()],
    build_sink,
};

/// The number of recipients that RFC 5321 requires every server to accept.
const MAX_RECIPIENTS: usize = 100;
/// With the default retry schedule, this many attempts outlast five minutes of greylisting.
const MAX_ATTEMPTS_REQUIRING_ALL_RECIPIENTS: u32 = 7;
const SCHEME_HINT: &str =
    "use smtps:// for TLS, smtp:// for STARTTLS, or smtp+plain:// for neither";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct SmtpSettings {
        #[setting(
            Secret,
            role = Address,
            label = "Server",
            hint = "Such as smtps://mail.example.com, or smtp:// for STARTTLS. It may hold a \
                percent-encoded user:password@.",
            is_required = true,
        )]
        url: Secret,
        #[setting(WriteOnly, label = "User name")]
        username: Option<String>,
        #[setting(Secret, label = "Password")]
        password: Option<Secret>,
        #[setting(Readable)]
        ehlo_name: Option<String>,
        #[setting(Secret)]
        tls: Option<TlsSettings>,
    }
}

struct Smtp {
    server: MailServer,
    addresses: Addresses,
    connection: ConnectionSettings,
    redaction_list: RedactionList,
}

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let smtp_settings: SmtpSettings = settings.take_declared()?;
    let addresses = Addresses::from_settings(settings, MAX_RECIPIENTS)?;
    let mut url = validation::parse_url(&smtp_settings.url).at_key("url")?;
    let mut server = parse_server(&url).at_key("url")?;
    server.ehlo_name =
        smtp_settings.ehlo_name.as_deref().map(parse_host_name).transpose().at_key("ehlo_name")?;
    let mut redaction_list = RedactionList::default();
    redaction_list.add(url.password().unwrap_or(""));
    server.credentials =
        match (take_credentials(&mut url), smtp_settings.username, smtp_settings.password) {
            (None, None, None) => None,
            (None, Some(user), Some(password)) => Some((user.trim().into(), password)),
            (Some((user, password)), None, None) if !password.is_empty() => {
                Some((user, Secret::new(&password)))
            }
            _ => {
                return Err(ValidationError::new("the credentials are incomplete, or set twice")
                    .with_hint(
                        "set both `username` and `password`, or put `user:password@` in `url`",
                    ));
            }
        };
    if let Some((user, password)) = &server.credentials {
        redaction_list.add_smtp_credentials(user, password.expose());
    }
    let tls = TlsSettings::parse_and_register_secrets(smtp_settings.tls, &mut redaction_list)?;
    Ok(Arc::new(Smtp {
        server,
        addresses,
        connection: ConnectionSettings { tls, ..ConnectionSettings::default() },
        redaction_list,
    }))
}

fn parse_server(url: &Url) -> Result<MailServer, ValidationError> {
    let (security, default_port) = match (url.scheme(), url.port()) {
        ("smtp", Some(465)) => {
            return Err(
                ValidationError::new("port 465 uses implicit TLS").with_hint("use smtps://")
            );
        }
        ("smtps", _) => (MailSecurity::Tls, 465),
        ("smtp", _) => (MailSecurity::StartTls, 587),
        ("smtp+plain", _) => (MailSecurity::Plain, 25),
        _ => return Err(ValidationError::new("not an SMTP URL").with_hint(SCHEME_HINT)),
    };
    if url.path().len() > 1 || url.query().is_some() || url.fragment().is_some() {
        return Err(ValidationError::new("the URL must not have a path, query or fragment")
            .with_hint(format!("{SCHEME_HINT}; percent-encode `/`, `?` and `#` in a password")));
    }
    let host = match Host::parse(url.host_str().unwrap_or("")) {
        Ok(Host::Ipv6(address)) => address.to_string(),
        Ok(host) => host.to_string(),
        Err(error) => return Err(ValidationError::new(format!("invalid host: {error}"))),
    };
    Ok(MailServer {
        host,
        port: url.port().unwrap_or(default_port),
        security,
        credentials: None,
        ehlo_name: None,
    })
}

/// Returns `text` as an ASCII host name.
fn parse_host_name(text: &str) -> Result<String, ValidationError> {
    match Host::parse(text.trim()) {
        Ok(Host::Domain(name)) => Ok(name),
        _ => Err(ValidationError::new("expected a host name, such as `relay.example.com`")),
    }
}

impl Sink for Smtp {
    /// The rate allows 30 messages in any minute, the lowest limit among the large email services.
    /// The timeout is long because a server may scan a message before it responds, and a timeout
    /// would cause a duplicate.
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            timeout: Some(Duration::from_mins(10)),
            ..build_notification_capabilities(build_rate(5, 12))
        }
    }

    fn render(&self, message: &Message<'_>) -> Result<Outbound, ValidationError> {
        let content = NotificationContent::new(message);
        let email = EmailContent::new(&content)?;
        let Addresses { from, to } = &self.addresses;
        // Suppresses automatic replies, such as out-of-office messages.
        let auto_submitted_header = HeaderName::new_from_ascii_str("Auto-Submitted");
        let builder = lettre::Message::builder()
            .from(from.clone())
            .subject(email.subject)
            .date(UNIX_EPOCH + message.now.duration_since(Time(0)))
            .message_id(Some(format!(
                "<{}@{}>",
                content.build_idempotency_key(),
                from.email.domain()
            )))
            .raw_header(HeaderValue::new(auto_submitted_header, "auto-generated".into()));
        let mime_message = to
            .iter()
            .fold(builder, |builder, recipient| builder.to(recipient.clone()))
            .multipart(MultiPart::alternative_plain_html(email.text, email.html))
            .map_err(|error| ValidationError::new(format!("could not build the email: {error}")))?;
        Ok(Outbound::Email(OutboundEmail {
            server: self.server.clone(),
            from: from.email.to_string(),
            to: to.iter().map(|recipient| recipient.email.to_string()).collect(),
            requires_all_recipients: message.attempt_number
                <= MAX_ATTEMPTS_REQUIRING_ALL_RECIPIENTS,
            data: mime_message.formatted(),
        }))
    }

    fn classify(&self, response: &SinkResponse, _: Time) -> Classification {
        let (response_class, _) = interpret_reply(response);
        Classification {
            response_class,
            retry_after: (response_class == Throttled).then(|| Duration::from_hours(1)),
        }
    }

    fn connection(&self) -> &ConnectionSettings {
        &self.connection
    }

    fn secrets(&self) -> &[Secret] {
        self.redaction_list.as_slice()
    }

    fn get_hint(&self, response: &SinkResponse) -> Option<&'static str> {
        interpret_reply(response).1
    }
}
