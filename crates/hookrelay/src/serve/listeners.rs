//! The relay's listening sockets, and the URLs to display for them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, anyhow, ensure};
use hookrelay_config::{Config, Smtp};
use hookrelay_server::ListenerScope;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use crate::installation::{DEFAULT_LISTEN_ADDRESS, Installation};

pub struct Listener {
    pub socket: TcpListener,
    pub scope: ListenerScope,
    /// The address that a local process connects to.
    pub local_address: SocketAddr,
    /// The URL to display, without a trailing slash.
    pub url: String,
}

impl Listener {
    async fn new(address: &str, scope: ListenerScope, config: &Config) -> anyhow::Result<Self> {
        let hint = match scope {
            ListenerScope::Admin => "choose another `admin_listen`",
            _ => "choose another with --listen HOST:PORT",
        };
        let socket = bind_tcp(address)
            .await
            .with_context(|| format!("cannot listen on {address} ({hint})"))?;
        let bound_address = socket.local_addr()?;
        let local_address = match bound_address {
            _ if !bound_address.ip().is_unspecified() => bound_address,
            SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, bound_address.port()).into(),
            SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, bound_address.port()).into(),
        };
        let url = match (scope.get_certificate(config), &config.public_url) {
            (None, _) => format!("http://{local_address}"),
            (_, Some(url)) if scope != ListenerScope::Admin => {
                url.as_str().trim_end_matches('/').into()
            }
            (Some(certificate), _) => {
                // A browser requires a host name from the certificate, but only `localhost`
                // resolves to a loopback address.
                let is_reachable_host =
                    |host: &&String| !bound_address.ip().is_loopback() || *host == "localhost";
                match certificate.hosts.iter().find(is_reachable_host) {
                    Some(host) => format!("https://{host}:{}", bound_address.port()),
                    None => format!("https://{local_address}"),
                }
            }
        };
        Ok(Self { socket, scope, local_address, url })
    }
}

/// Binds the HTTP listeners. The first in the result serves the API.
pub async fn bind_http_listeners(
    listen_flag: Option<&str>,
    installation: &Installation,
    config: &Config,
) -> anyhow::Result<Vec<Listener>> {
    let public_address =
        listen_flag.or(installation.get_variable("HOOKRELAY_LISTEN")).or(config.listen.as_deref());
    let public_address = public_address.unwrap_or(DEFAULT_LISTEN_ADDRESS);
    let Some(admin_address) =
        installation.get_variable("HOOKRELAY_ADMIN_LISTEN").or(config.admin_listen.as_deref())
    else {
        ensure!(
            config.tls.is_some() || config.admin_tls.is_none(),
            "`admin_tls` is for `admin_listen`, which is not set; for HTTPS on `listen`, write `tls`"
        );
        return Ok(vec![Listener::new(public_address, ListenerScope::All, config).await?]);
    };
    let public_listener = Listener::new(public_address, ListenerScope::Hooks, config).await?;
    Ok(vec![Listener::new(admin_address, ListenerScope::Admin, config).await?, public_listener])
}

pub async fn bind_smtp_listener(config: &Config) -> anyhow::Result<Option<(TcpListener, Smtp)>> {
    let Some(smtp @ Smtp { listen: Some(address), .. }) = &config.smtp else { return Ok(None) };
    let listener = bind_tcp(address).await.map_err(|error| {
        let hint = "choose another `smtp.listen`; port 25 needs CAP_NET_BIND_SERVICE";
        anyhow!("cannot listen for mail on {address}: {error} ({hint})")
    })?;
    Ok(Some((listener, smtp.clone())))
}

async fn bind_tcp(address: &str) -> anyhow::Result<TcpListener> {
    let address = lookup_host(address).await?.min_by_key(|address| address.is_ipv6());
    let address = address.context("the host resolves to no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // The default backlog of 128 drops connections in a burst.
    Ok(socket.listen(4096)?)
}
