//! Server-side TLS for the HTTP and SMTP listeners.

use std::{fmt, io, sync::Arc};

use hookrelay_config::{Certificate, Config};
use hookrelay_registry::Registry;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

use crate::{ListenerScope, Server};

/// The server name that local CLI commands connect to. The configured certificate has another name
/// and may have expired, so they are served the self-signed certificate and trust only that.
pub const LOCAL_HOST: &str = "hookrelay.invalid";

/// The TLS state of an HTTPS listener.
pub struct HttpsAcceptor {
    pub(crate) acceptor: TlsAcceptor,
    /// The self-signed PEM certificate for [`LOCAL_HOST`]. Its private key never leaves this
    /// process.
    pub local_certificate_pem: String,
}

impl ListenerScope {
    /// Returns the listener's certificate, or `None` for a plain HTTP listener.
    pub fn get_certificate(self, config: &Config) -> Option<&Certificate> {
        self.get_certificate_selector()(config)
    }

    fn get_certificate_selector(self) -> CertificateSelector {
        match self {
            Self::Admin => |config| config.admin_tls.as_ref(),
            Self::All | Self::Hooks => |config| config.tls.as_ref(),
        }
    }
}

impl Server {
    /// Returns `None` if the config has no certificate for the listener `scope`.
    pub fn build_https_acceptor(&self, scope: ListenerScope) -> io::Result<Option<HttpsAcceptor>> {
        if scope.get_certificate(&self.registry.snapshot().config).is_none() {
            return Ok(None);
        }
        let (resolver, local_certificate_pem) = CertificateResolver::new(
            self.registry.clone(),
            scope.get_certificate_selector(),
            LOCAL_HOST,
        )?;
        let mut config = build_server_config(Arc::new(resolver))?;
        config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        Ok(Some(HttpsAcceptor { acceptor: Arc::new(config).into(), local_certificate_pem }))
    }
}

/// Finds a listener's certificate in the configuration.
type CertificateSelector = fn(&Config) -> Option<&Certificate>;

pub fn build_server_config(resolver: Arc<dyn ResolvesServerCert>) -> io::Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions();
    Ok(builder.map_err(io::Error::other)?.with_no_client_auth().with_cert_resolver(resolver))
}

/// Returns a self-signed certificate for `hostname` with its key, and the certificate as PEM.
pub fn generate_certificate(
    hostname: &str,
    algorithm: &'static rcgen::SignatureAlgorithm,
) -> io::Result<(Arc<CertifiedKey>, String)> {
    let key_pair = rcgen::KeyPair::generate_for(algorithm).map_err(io::Error::other)?;
    let certificate = rcgen::CertificateParams::new([hostname.into()])
        .and_then(|parameters| parameters.self_signed(&key_pair))
        .map_err(io::Error::other)?;
    let pem = certificate.pem();
    let certified_key = CertifiedKey::from_der(
        vec![certificate.into()],
        key_pair.into(),
        &aws_lc_rs::default_provider(),
    );
    Ok((certified_key.map_err(io::Error::other)?.into(), pem))
}

/// Gives each handshake the certificate of the current configuration, or else a self-signed one.
pub struct CertificateResolver {
    registry: Registry,
    select_certificate: CertificateSelector,
    self_signed: Arc<CertifiedKey>,
}

impl CertificateResolver {
    /// Also returns the self-signed certificate for `hostname` as PEM.
    pub fn new(
        registry: Registry,
        select_certificate: CertificateSelector,
        hostname: &str,
    ) -> io::Result<(Self, String)> {
        let (self_signed, pem) = generate_certificate(hostname, &rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok((Self { registry, select_certificate, self_signed }, pem))
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let snapshot = self.registry.snapshot();
        let configured_certificate = (self.select_certificate)(&snapshot.config)
            .filter(|_| hello.server_name() != Some(LOCAL_HOST));
        Some(
            configured_certificate
                .map_or(&self.self_signed, |configured_certificate| {
                    &configured_certificate.certified_key
                })
                .clone(),
        )
    }
}

impl fmt::Debug for CertificateResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CertificateResolver").finish_non_exhaustive()
    }
}
