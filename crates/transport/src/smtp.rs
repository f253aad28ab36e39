//! Sends email. lettre implements SMTP, over a connection that uses this crate's address filter and
//! TLS settings.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use hookrelay_model::{ErrorKind, hash_parts};
use hookrelay_sinks::{MailSecurity, MailServer, OutboundEmail, SinkResponse};
use lettre::{
    Address,
    transport::smtp::{
        Error,
        authentication::{Credentials, DEFAULT_MECHANISMS},
        client::{AsyncSmtpConnection, AsyncTokioStream},
        commands,
        extension::{ClientId, Extension, MailParameter},
        response::Response,
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Instant, timeout, timeout_at},
};
use tokio_rustls::client::TlsStream;
use url::Host;

use crate::{
    ConnectionPolicy, NetworkTransport, TransportError,
    connect::connect_tls,
    pool::{Pool, PoolKey, PooledConnection},
    with_deadline,
};

/// Authenticated sessions, keyed by a hash of the server address, the credentials and the EHLO name.
pub(crate) type SmtpPool = Pool<[u8; 32], AsyncSmtpConnection>;
type Session = Box<PooledConnection<AsyncSmtpConnection>>;

/// Only the response to the message data gets the sink's full timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const ENVELOPE_TIMEOUT: Duration = Duration::from_mins(2);
const QUIT_TIMEOUT: Duration = Duration::from_secs(1);
/// A pooled session that does not respond within this timeout is replaced with a new one.
const REUSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a backlog at the default rate, and short because mail servers allow few
/// connections per client.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why an SMTP session ended before the message was accepted.
enum SessionError {
    Refused(SinkResponse),
    Failed(TransportError),
}

impl NetworkTransport {
    pub(crate) async fn send_email(
        &self,
        email: OutboundEmail,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<SinkResponse, TransportError> {
        match self.run_smtp_session(&email, policy, deadline).await {
            Ok(response) | Err(SessionError::Refused(response)) => Ok(response),
            Err(SessionError::Failed(error)) => Err(error),
        }
    }

    async fn run_smtp_session(
        &self,
        email: &OutboundEmail,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<SinkResponse, SessionError> {
        let compute_deadline = |step_timeout| deadline.min(Instant::now() + step_timeout);
        let ehlo_name = email.server.ehlo_name.clone().or_else(|| {
            choose_ehlo_name(&rustix::system::uname().nodename().to_string_lossy(), &email.from)
        });
        let pool_key = PoolKey::new(hash_endpoint(&email.server, ehlo_name.as_deref()), policy);
        let reuse_result = timeout_at(
            compute_deadline(REUSE_TIMEOUT),
            self.reuse_session(&pool_key, email, policy),
        )
        .await;
        let (mut session, is_mail_from_sent) = match reuse_result {
            Ok(Some(session)) => (session, true),
            _ => {
                let open_session_future =
                    async { Ok(self.open_session(&email.server, ehlo_name, policy).await) };
                (
                    with_deadline(
                        compute_deadline(CONNECT_TIMEOUT),
                        "the mail server's greeting",
                        open_session_future,
                    )
                    .await??,
                    false,
                )
            }
        };
        let connection = &mut session.inner;
        let result = async {
            let envelope = async {
                if !is_mail_from_sent {
                    authenticate(connection, &email.server).await?;
                    send_mail_from(connection, email).await?;
                }
                send_recipients(connection, email).await
            };
            let envelope = async { Ok(envelope.await) };
            let refused_recipients =
                with_deadline(compute_deadline(ENVELOPE_TIMEOUT), "the mail server", envelope)
                    .await??;
            let send_data = async { Ok(connection.message(&email.data).await) };
            let response =
                with_deadline(deadline, "the mail server to accept the message", send_data)
                    .await?
                    .map_err(|error| SessionError::from_smtp_error(&error, false))?;
            let partial_failure = (!refused_recipients.is_empty())
                .then(|| refused_recipients.trim_end().replace('\n', "; "));
            let text = refused_recipients + &join_response_lines(&response);
            Ok(SinkResponse { partial_failure, ..build_response(response.code().into(), text) })
        };
        let result = result.await;
        match result {
            Ok(_) => self.smtp_pool.put_connection(pool_key, session),
            Err(_) => close_session(session.inner).await,
        }
        result
    }

    /// Sends `MAIL FROM` on a pooled session. Returns `None` if there is none, or if the server has
    /// closed it or refuses more mail; this does not count as an attempt.
    async fn reuse_session(
        &self,
        pool_key: &PoolKey<[u8; 32]>,
        email: &OutboundEmail,
        policy: &ConnectionPolicy,
    ) -> Option<Session> {
        let mut session = self.smtp_pool.take_connection(pool_key, policy)?;
        send_mail_from(&mut session.inner, email).await.is_ok().then_some(session)
    }

    pub(crate) fn close_idle_smtp_sessions(&self) {
        for connection in self.smtp_pool.take_expired_connections(IDLE_TIMEOUT) {
            tokio::spawn(close_session(connection));
        }
    }

    async fn open_session(
        &self,
        server: &MailServer,
        ehlo_name: Option<String>,
        policy: &ConnectionPolicy,
    ) -> Result<Session, SessionError> {
        let tcp_stream =
            self.connector.connect_tcp(&server.host, server.port, &policy.address_filter).await?;
        let peer_ip = tcp_stream.peer_addr()?.ip();
        let client_id = match (ehlo_name, tcp_stream.local_addr()?.ip()) {
            (Some(name), _) => ClientId::Domain(name),
            (None, IpAddr::V4(local_ip)) => ClientId::Ipv4(local_ip),
            (None, IpAddr::V6(local_ip)) => ClientId::Ipv6(local_ip),
        };
        let stream: Box<dyn AsyncTokioStream> = match server.security {
            MailSecurity::Plain => Box::new(tcp_stream),
            MailSecurity::Tls => Box::new(TlsSmtpStream {
                greeting: b"",
                tls: connect_tls(tcp_stream, &server.host, policy).await?,
            }),
            MailSecurity::StartTls => {
                let tls =
                    connect_tls(send_starttls(tcp_stream, &client_id).await?, &server.host, policy)
                        .await?;
                Box::new(TlsSmtpStream { greeting: b"220 ready\r\n", tls })
            }
        };
        let connection = AsyncSmtpConnection::connect_with_transport(stream, &client_id).await?;
        Ok(PooledConnection::new(connection, Some(peer_ip), policy))
    }
}

/// Returns the first fully qualified name among `hostname` and the domain of `sender`. Many servers
/// refuse any other EHLO argument, including an address literal.
fn choose_ehlo_name(hostname: &str, sender: &str) -> Option<String> {
    let sender_domain = sender.rsplit('@').next().unwrap_or_default();
    [hostname, sender_domain].into_iter().find_map(|name| match Host::parse(name) {
        Ok(Host::Domain(name)) if name.contains('.') && !name.starts_with("localhost.") => {
            Some(name)
        }
        _ => None,
    })
}

fn hash_endpoint(
    MailServer { host, port, security, credentials: user_credentials, .. }: &MailServer,
    ehlo_name: Option<&str>,
) -> [u8; 32] {
    let [user, password] =
        user_credentials.as_ref().map_or([""; 2], |(user, password)| [user, password.expose()]);
    let [host, user, password, ehlo_name] =
        [host, user, password, ehlo_name.unwrap_or("")].map(str::as_bytes);
    hash_parts(&[host, &port.to_le_bytes(), &[*security as u8], user, password, ehlo_name])
}

async fn close_session(mut connection: AsyncSmtpConnection) {
    timeout(QUIT_TIMEOUT, connection.abort()).await.ok();
}

/// lettre never returns its stream, so it is given a duplicate handle. Its read buffer is dropped
/// with it, so no plaintext can be injected into the TLS session.
async fn send_starttls(
    tcp_stream: TcpStream,
    client_id: &ClientId,
) -> Result<TcpStream, SessionError> {
    let original_stream = tcp_stream.into_std()?;
    let duplicate_stream = Box::new(TcpStream::from_std(original_stream.try_clone()?)?);
    let mut plaintext_session =
        AsyncSmtpConnection::connect_with_transport(duplicate_stream, client_id).await?;
    if !plaintext_session.server_info().supports_feature(Extension::StartTls) {
        let message = "the server does not offer STARTTLS, which smtp:// requires";
        return Err(TransportError::new(ErrorKind::Tls, message).into());
    }
    plaintext_session.command(commands::Starttls).await?;
    drop(plaintext_session);
    Ok(TcpStream::from_std(original_stream)?)
}

async fn authenticate(
    connection: &mut AsyncSmtpConnection,
    server: &MailServer,
) -> Result<(), SessionError> {
    if let Some((user, password)) = &server.credentials {
        if connection.server_info().get_auth_mechanism(DEFAULT_MECHANISMS).is_none() {
            let message = "the server offers no login by PLAIN or LOGIN on this connection";
            return Err(TransportError::new(ErrorKind::Auth, message).into());
        }
        let user_credentials = Credentials::new(user.clone(), password.expose().into());
        connection.auth(DEFAULT_MECHANISMS, &user_credentials).await?;
    }
    Ok(())
}

async fn send_mail_from(
    connection: &mut AsyncSmtpConnection,
    email: &OutboundEmail,
) -> Result<(), SessionError> {
    let is_ascii = email.from.is_ascii() && email.to.iter().all(|recipient| recipient.is_ascii());
    let options = if is_ascii { Vec::new() } else { vec![MailParameter::SmtpUtfEight] };
    connection.command(commands::Mail::new(Some(parse_address(&email.from)?), options)).await?;
    Ok(())
}

/// Sends `RCPT TO` for each recipient, then `DATA`. Returns one line for each refused recipient.
async fn send_recipients(
    connection: &mut AsyncSmtpConnection,
    email: &OutboundEmail,
) -> Result<String, SessionError> {
    let mut refusals = Vec::new();
    for recipient in &email.to {
        match connection
            .command(commands::Rcpt::new(parse_address(recipient)?, Vec::new()))
            .await
            .map_err(SessionError::from)
        {
            Ok(_) => {}
            Err(SessionError::Refused(refusal)) if refusal.status != 421 => {
                refusals.push((recipient, refusal))
            }
            Err(error) => return Err(error),
        }
    }
    // The message has not been sent yet, so retrying for all recipients causes no duplicates.
    let is_fully_refused = refusals.len() == email.to.len();
    let lowest_status_refusal = refusals.iter().min_by_key(|(_, refusal)| refusal.status);
    let format_refusal =
        |refusal: &SinkResponse| String::from_utf8_lossy(&refusal.body).replace('\n', " ");
    if let Some((recipient, refusal)) = lowest_status_refusal
        && (is_fully_refused || refusal.status < 500 && email.requires_all_recipients)
    {
        let body = format!("{} ({recipient})", format_refusal(refusal)).into();
        return Err(SessionError::Refused(SinkResponse { body, ..refusal.clone() }));
    }
    if !connection.command(commands::Data).await?.has_code(354) {
        return Err(TransportError::new(
            ErrorKind::Network,
            "the server did not respond to DATA with 354",
        )
        .into());
    }
    let format_line = |(recipient, refusal): &(_, SinkResponse)| {
        format!("not sent to {recipient}: {} {}\n", refusal.status, format_refusal(refusal))
    };
    Ok(refusals.iter().map(format_line).collect())
}

fn parse_address(address: &str) -> Result<Address, SessionError> {
    address
        .parse::<Address>()
        .map_err(|error| SessionError::Refused(build_response(553, error.to_string())))
}

fn build_response(status: u16, text: String) -> SinkResponse {
    SinkResponse { status, body: text.into(), ..SinkResponse::default() }
}

fn join_response_lines(response: &Response) -> String {
    response.message().collect::<Vec<_>>().join("\n")
}

impl SessionError {
    fn from_smtp_error(error: &Error, is_before_message_data: bool) -> Self {
        let text = std::error::Error::source(error).map(ToString::to_string);
        match error.status() {
            Some(code) => Self::Refused(SinkResponse {
                is_before_message_data,
                ..build_response(code.into(), text.unwrap_or_default())
            }),
            None => {
                TransportError::from_root_cause(ErrorKind::Network, "SMTP failed", error).into()
            }
        }
    }
}

/// Converts an error of any step before the message data.
impl From<Error> for SessionError {
    fn from(error: Error) -> Self {
        Self::from_smtp_error(&error, true)
    }
}

impl From<io::Error> for SessionError {
    fn from(error: io::Error) -> Self {
        TransportError::from_root_cause(ErrorKind::Connect, "cannot connect", &error).into()
    }
}

impl From<TransportError> for SessionError {
    fn from(error: TransportError) -> Self {
        Self::Failed(error)
    }
}

/// A TLS stream that first yields `greeting`. lettre always reads a greeting, but a server sends
/// none after STARTTLS.
struct TlsSmtpStream {
    greeting: &'static [u8],
    tls: TlsStream<TcpStream>,
}

impl AsyncRead for TlsSmtpStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.greeting.is_empty() {
            Pin::new(&mut self.tls).poll_read(cx, buffer)
        } else {
            Pin::new(&mut self.greeting).poll_read(cx, buffer)
        }
    }
}

impl AsyncWrite for TlsSmtpStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tls).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}

impl AsyncTokioStream for TlsSmtpStream {
    fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.tls.get_ref().0.peer_addr()
    }
}

impl fmt::Debug for TlsSmtpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TlsSmtpStream")
    }
}

#[cfg(test)]
mod tests {
    use super::choose_ehlo_name;

    #[test]
    fn default_ehlo_name_is_fully_qualified() {
        for (hostname, sender, expected) in [
            ("relay.example.net", "a@example.com", Some("relay.example.net")),
            ("3f9c2a1b7d4e", "a@example.com", Some("example.com")),
            ("localhost.localdomain", "a@bücher.example", Some("xn--bcher-kva.example")),
            ("192.0.2.7", "a@example.com", Some("example.com")),
            ("nas", "a@[192.0.2.7]", None),
        ] {
            assert_eq!(choose_ehlo_name(hostname, sender).as_deref(), expected, "{hostname}");
        }
    }
}
