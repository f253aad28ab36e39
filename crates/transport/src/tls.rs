use std::sync::{Arc, LazyLock};

use hookrelay_sinks::SinkTlsConfig;
use rustls::{
    ClientConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::certificate_verifier::{CertificateVerifier, TrustStore};

/// Loaded at the first TLS connection, so that a relay that makes none does not hold them in
/// memory.
static SYSTEM_ROOTS: LazyLock<Arc<TrustStore>> =
    LazyLock::new(|| TrustStore::new(rustls_native_certs::load_native_certs().certs, false));

/// The config for sinks without `tls` settings.
pub static DEFAULT_CONFIG: LazyLock<Result<Arc<ClientConfig>, String>> =
    LazyLock::new(|| build_client_config(&SinkTlsConfig::default(), SystemRoots::ReplacedByCa));

/// Whether the system's root certificates are trusted if `tls.ca` is set.
#[derive(Clone, Copy, PartialEq)]
pub enum SystemRoots {
    ReplacedByCa,
    AlsoTrusted,
}

pub fn build_client_config(
    tls: &SinkTlsConfig,
    system_roots: SystemRoots,
) -> Result<Arc<ClientConfig>, String> {
    let mut trust_stores = Vec::new();
    if let Some(ca_pem) = &tls.ca_pem {
        trust_stores.push(TrustStore::new(parse_certificates(ca_pem)?, true));
    }
    if trust_stores.is_empty() || system_roots == SystemRoots::AlsoTrusted {
        trust_stores.push(SYSTEM_ROOTS.clone());
    }
    let provider = aws_lc_rs::default_provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(CertificateVerifier {
            trust_stores,
            algorithms,
        }));
    let Some((chain_pem, key)) = &tls.client_identity else {
        return Ok(builder.with_no_client_auth().into());
    };
    let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes());
    let key = key.map_err(|_| "`tls.key` is not a private key in PEM")?;
    let config = builder.with_client_auth_cert(parse_certificates(chain_pem)?, key);
    Ok(config.map_err(|error| format!("`tls.cert` and `tls.key` do not match: {error}"))?.into())
}

fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let certificates: Result<_, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    certificates.map_err(|_| "a certificate under `tls` is not in PEM")
}
