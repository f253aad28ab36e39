//! The TLS handshake after STARTTLS.

use std::{
    io,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use hookrelay_engine::run_cpu_bound;
use hookrelay_registry::Registry;
use parking_lot::Mutex;
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::tls::{CertificateResolver, build_server_config, generate_certificate};

/// Scanners fail handshakes continuously on a public port, so not every failure is logged.
const MIN_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct StartTlsAcceptor {
    acceptor: TlsAcceptor,
    last_logged_at: Mutex<Option<Instant>>,
}

impl StartTlsAcceptor {
    /// `hostname` is the name in the self-signed certificates.
    pub fn new(registry: Registry, hostname: &str) -> io::Result<Self> {
        let hostname = if hostname.is_ascii() { hostname } else { "localhost" };
        let (primary_resolver, _) = CertificateResolver::new(
            registry,
            |config| config.smtp.as_ref()?.tls.as_ref(),
            hostname,
        )?;
        let resolver = RsaFallbackResolver {
            primary_resolver,
            hostname: hostname.into(),
            rsa_certificate: OnceLock::new(),
        };
        let acceptor = Arc::new(build_server_config(Arc::new(resolver))?).into();
        Ok(Self { acceptor, last_logged_at: Mutex::default() })
    }

    /// Logs the cause of a failed handshake, because a device rarely shows it.
    pub async fn accept(
        &self,
        stream: TcpStream,
        client_ip: IpAddr,
    ) -> io::Result<TlsStream<TcpStream>> {
        self.acceptor.accept(stream).await.inspect_err(|error| {
            let is_tls_error = error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>());
            let mut last_logged_at = self.last_logged_at.lock();
            if is_tls_error && last_logged_at.is_none_or(|time| time.elapsed() >= MIN_LOG_INTERVAL)
            {
                *last_logged_at = Some(Instant::now());
                tracing::warn!(
                    %client_ip,
                    %error,
                    "a STARTTLS handshake failed; the client must accept the certificate and \
                     support TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM or ChaCha20"
                );
            }
        })
    }
}

/// Presents a self-signed RSA certificate to a client that cannot use the primary certificate's key
/// type. Most SMTP clients do not verify certificates, and many devices do not implement ECDSA.
#[derive(Debug)]
struct RsaFallbackResolver {
    primary_resolver: CertificateResolver,
    hostname: String,
    /// Generated at first use, because RSA key generation would delay startup.
    rsa_certificate: OnceLock<Option<Arc<CertifiedKey>>>,
}

impl ResolvesServerCert for RsaFallbackResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        // rustls has already removed the schemes that none of the client's cipher suites can use.
        let signature_schemes = hello.signature_schemes().to_vec();
        let certificate = self.primary_resolver.resolve(hello)?;
        if signature_schemes.is_empty()
            || certificate.key.choose_scheme(&signature_schemes).is_some()
        {
            return Some(certificate);
        }
        let generate_rsa_certificate =
            || Some(generate_certificate(&self.hostname, &rcgen::PKCS_RSA_SHA256).ok()?.0);
        run_cpu_bound(usize::MAX, || {
            self.rsa_certificate.get_or_init(generate_rsa_certificate).clone()
        })
    }
}
