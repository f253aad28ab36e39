//! Opens connections: DNS resolution, the address filter, TCP (optionally through a proxy), then
//! TLS.

use std::{
    future::{Ready, ready},
    net::{IpAddr, SocketAddr},
    task::{Context, Poll},
};

use hookrelay_model::{ErrorKind, policy::AddressFilter};
use http::Uri;
use hyper_util::client::{
    legacy::connect::{HttpConnector, dns::Name, proxy::Tunnel},
    proxy::matcher::{Intercept, Matcher},
};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::Instant,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tower_service::Service;

use crate::{
    ConnectionPolicy, TransportError,
    resolve::{Resolver, query_system_resolver},
    with_deadline,
};

const PROXY_LOOKUP_HINT: &str = "this URL must be public, so the relay resolves it even with \
    HTTPS_PROXY; provide DNS, or define the sink in the config file or with an admin token";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The proxy for HTTPS destinations, if there is one.
#[derive(Default)]
pub struct Proxy(Option<Matcher>);

impl Proxy {
    /// `url` and `no_proxy` are the values of `HTTPS_PROXY` and `NO_PROXY`.
    pub fn new(url: &str, no_proxy: &str) -> Result<Self, &'static str> {
        let is_http = url.split_once("://").is_none_or(|(scheme, _)| scheme == "http");
        let matcher = Matcher::builder().https(url).no(no_proxy).build_strict();
        let matcher = matcher.ok().filter(|_| is_http).map(|matcher| Self(Some(matcher)));
        matcher.ok_or("HTTPS_PROXY must look like http://[user:password@]host:port")
    }
}

pub struct Connector {
    resolver: Resolver,
    proxy: Proxy,
}

impl Connector {
    pub fn new(proxy: Proxy) -> Self {
        Self { resolver: Resolver::new(query_system_resolver), proxy }
    }

    /// Returns the stream and its peer address. The address is `None` if a proxy resolved the host.
    pub async fn connect(
        &self,
        uri: &Uri,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<(Box<dyn Stream>, Option<IpAddr>), TransportError> {
        let is_https = uri.scheme_str() == Some("https");
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = uri.port_u16().unwrap_or(if is_https { 443 } else { 80 });
        let (tcp_stream, peer_ip) =
            match self.proxy.0.as_ref().and_then(|proxy| proxy.intercept(uri)) {
                Some(proxy) => {
                    let peer_ip =
                        self.select_tunnel_address(host, &policy.address_filter, deadline).await?;
                    let tunnel_future = open_tunnel(&proxy, host, peer_ip, port);
                    (with_deadline(deadline, "the proxy", tunnel_future).await?, peer_ip)
                }
                None => {
                    let connect_future = self.connect_tcp(host, port, &policy.address_filter);
                    let tcp_stream =
                        with_deadline(deadline, "a connection", connect_future).await?;
                    let peer_address =
                        tcp_stream.peer_addr().map_err(|error| to_connect_error(&error))?;
                    (tcp_stream, Some(peer_address.ip()))
                }
            };
        if !is_https {
            return Ok((Box::new(tcp_stream), peer_ip));
        }
        let tls_future = connect_tls(tcp_stream, host, policy);
        Ok((Box::new(with_deadline(deadline, "the TLS handshake", tls_future).await?), peer_ip))
    }

    /// Connects to exactly the addresses that `address_filter` allowed, which prevents DNS
    /// rebinding.
    pub async fn connect_tcp(
        &self,
        host: &str,
        port: u16,
        address_filter: &AddressFilter,
    ) -> Result<TcpStream, TransportError> {
        let addresses = self.resolve_allowed_addresses(host, address_filter).await?;
        // `HttpConnector` races IPv4 and IPv6 (Happy Eyeballs).
        let mut connector = HttpConnector::new_with_resolver(FixedResolver(addresses, port));
        connector.set_nodelay(true);
        let placeholder_uri = parse_authority(format_args!("checked.invalid:{port}"))?;
        let stream = connector.call(placeholder_uri).await;
        Ok(stream.map_err(|error| to_connect_error(&error))?.into_inner())
    }

    async fn resolve_allowed_addresses(
        &self,
        host: &str,
        address_filter: &AddressFilter,
    ) -> Result<Vec<IpAddr>, TransportError> {
        let (mut addresses, mut filter_error) = (self.resolver.resolve_host(host).await?, None);
        addresses.retain(|address| {
            address_filter
                .check_address(*address)
                .map_err(|error| filter_error = Some(error))
                .is_ok()
        });
        match filter_error {
            Some(error) if addresses.is_empty() => {
                Err(TransportError::new(ErrorKind::Blocked, error))
            }
            _ => Ok(addresses),
        }
    }

    /// Returns the address to give to the proxy, or `None` to give it the host name.
    ///
    /// A trusted host name is not resolved, which works with proxy allowlists and without external
    /// DNS. An untrusted one always is, because the proxy's lookup would bypass `address_filter`.
    async fn select_tunnel_address(
        &self,
        host: &str,
        address_filter: &AddressFilter,
        deadline: Instant,
    ) -> Result<Option<IpAddr>, TransportError> {
        if *address_filter == AddressFilter::Trusted && host.parse::<IpAddr>().is_err() {
            return Ok(None);
        }
        let lookup_future = async {
            let addresses = self.resolve_allowed_addresses(host, address_filter).await?;
            addresses.into_iter().min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
                TransportError::new(ErrorKind::Dns, "the host name resolved to no address")
            })
        };
        match with_deadline(deadline, "the DNS lookup", lookup_future).await {
            Err(TransportError { kind: ErrorKind::Dns | ErrorKind::Timeout, message }) => Err(
                TransportError::new(ErrorKind::Dns, format_args!("{message}; {PROXY_LOOKUP_HINT}")),
            ),
            result => result.map(Some),
        }
    }
}

/// Opens a CONNECT tunnel to `peer_ip`, or to `host` if it is `None`.
async fn open_tunnel(
    proxy: &Intercept,
    host: &str,
    peer_ip: Option<IpAddr>,
    port: u16,
) -> Result<TcpStream, TransportError> {
    let target_uri = match peer_ip {
        Some(address) => parse_authority(SocketAddr::new(address, port))?,
        None => parse_authority(format_args!("{host}:{port}"))?,
    };
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let stream = tunnel.call(target_uri).await.map_err(|error| {
        TransportError::from_root_cause(ErrorKind::Proxy, "the proxy did not open a tunnel", &error)
    })?;
    Ok(stream.into_inner())
}

pub async fn connect_tls(
    tcp_stream: TcpStream,
    host: &str,
    policy: &ConnectionPolicy,
) -> Result<TlsStream<TcpStream>, TransportError> {
    let to_transport_error = |error: &(dyn std::error::Error + 'static)| {
        TransportError::from_root_cause(ErrorKind::Tls, "TLS failed", error)
    };
    let server_name =
        ServerName::try_from(host.to_owned()).map_err(|error| to_transport_error(&error))?;
    TlsConnector::from(policy.get_tls_config()?)
        .connect(server_name, tcp_stream)
        .await
        .map_err(|error| to_transport_error(&error))
}

fn parse_authority(authority: impl std::fmt::Display) -> Result<Uri, TransportError> {
    format!("http://{authority}").parse::<Uri>().map_err(|error| to_connect_error(&error))
}

fn to_connect_error(error: &(dyn std::error::Error + 'static)) -> TransportError {
    TransportError::from_root_cause(ErrorKind::Connect, "cannot connect", error)
}

/// Resolves every name to these addresses and this port.
#[derive(Clone)]
struct FixedResolver(Vec<IpAddr>, u16);

impl Service<Name> for FixedResolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = !;
    type Future = Ready<Result<Self::Response, !>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Name) -> Self::Future {
        let addresses: Vec<_> = self.0.iter().map(|ip| SocketAddr::new(*ip, self.1)).collect();
        ready(Ok(addresses.into_iter()))
    }
}

#[cfg(test)]
mod tests {
    use std::{io, net::Ipv4Addr, time::Duration};

    use tokio::{
        io::{AsyncBufReadExt, BufReader},
        net::TcpListener,
    };

    use super::*;
    use crate::resolve::LookupFunction;

    const TIMEOUT: Duration = Duration::from_secs(1);

    fn resolve_after_timeout(_: &str) -> io::Result<Vec<IpAddr>> {
        std::thread::sleep(TIMEOUT * 2);
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Connects through a proxy that closes each connection. Returns the request line that the
    /// proxy received, or else the error.
    async fn capture_connect_line(
        lookup_function: LookupFunction,
        address_filter: AddressFilter,
    ) -> Result<String, TransportError> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Proxy::new(&listener.local_addr().unwrap().to_string(), "").unwrap();
        let connector = Connector { resolver: Resolver::new(lookup_function), proxy };
        let policy = ConnectionPolicy::with_tls_config(address_filter, None);
        let uri = Uri::from_static("https://receiver.test/");
        let read_request_line = async {
            let (stream, _) = listener.accept().await.unwrap();
            BufReader::new(stream).lines().next_line().await.unwrap().unwrap()
        };
        tokio::select! {
            result = connector.connect(&uri, &policy, Instant::now() + TIMEOUT) => {
                Err(result.err().unwrap())
            }
            request_line = read_request_line => Ok(request_line),
        }
    }

    #[tokio::test]
    async fn proxy_receives_trusted_host_name_without_a_lookup() {
        let result = capture_connect_line(resolve_after_timeout, AddressFilter::Trusted).await;
        assert_eq!(result.unwrap(), "CONNECT receiver.test:443 HTTP/1.1");
    }

    #[tokio::test]
    async fn proxy_never_receives_untrusted_host_name() {
        let resolve_to_loopback: LookupFunction = |_| Ok(vec![Ipv4Addr::LOCALHOST.into()]);
        let cases: [(LookupFunction, _); 3] = [
            (resolve_after_timeout, ErrorKind::Dns),
            (|_| Err(io::ErrorKind::NotFound.into()), ErrorKind::Dns),
            (resolve_to_loopback, ErrorKind::Blocked),
        ];
        for (lookup_function, expected_kind) in cases {
            let address_filter = AddressFilter::PublicOrAllowlisted([].into());
            let error = capture_connect_line(lookup_function, address_filter).await.unwrap_err();
            assert_eq!(error.kind, expected_kind, "{error}");
        }

        let allowlist =
            AddressFilter::PublicOrAllowlisted(["127.0.0.1/32".parse().unwrap()].into());
        let result = capture_connect_line(resolve_to_loopback, allowlist).await;
        assert_eq!(result.unwrap(), "CONNECT 127.0.0.1:443 HTTP/1.1");
    }
}
