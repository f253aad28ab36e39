//! TLS settings, with libpq's `sslmode` semantics.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, SupportedProtocolVersion,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    version::{TLS12, TLS13},
};
use tokio_postgres::{
    Config,
    config::{ChannelBinding, SslMode, SslNegotiation},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::parameters::Parameters;
use crate::StoreError;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const TLS_MODES: [(&str, TlsMode); 6] = [
    ("disable", TlsMode::Disable),
    ("allow", TlsMode::Prefer),
    ("prefer", TlsMode::Prefer),
    ("require", TlsMode::Require),
    ("verify-ca", TlsMode::VerifyCa),
    ("verify-full", TlsMode::VerifyFull),
];

#[derive(Clone)]
pub struct TlsSettings {
    mode: TlsMode,
    /// `None` selects the system's certificate authorities.
    root_path: Option<PathBuf>,
    /// The paths of the client's certificate and private key.
    client_paths: Option<(PathBuf, PathBuf)>,
    versions: Vec<&'static SupportedProtocolVersion>,
    should_send_sni: bool,
    is_direct: bool,
    channel_binding: ChannelBinding,
}

impl TlsSettings {
    pub fn from_parameters(parameters: &Parameters) -> Result<Self, StoreError> {
        let uses_system_roots = parameters.get_text("sslrootcert") == Some("system");
        let root_path = parameters.get_path("sslrootcert", ".postgresql/root.crt");
        let root_path = root_path.filter(|_| !uses_system_roots);
        let mut mode = parameters.get_choice("sslmode", &TLS_MODES)?.unwrap_or(TlsMode::Prefer);
        if parameters.get_text("ssl").is_some() || parameters.get_integer("requiressl")? == Some(1)
        {
            mode = mode.max(TlsMode::Require);
        }
        let mode = match mode {
            // Anyone can get a certificate from a public CA, so system roots require hostname
            // verification.
            TlsMode::Prefer | TlsMode::Require if uses_system_roots => TlsMode::VerifyFull,
            TlsMode::VerifyCa if root_path.is_none() => {
                let problem = "is verify-ca, which needs sslrootcert=FILE; or use verify-full";
                return Err(parameters.build_error("sslmode", problem));
            }
            TlsMode::Require if root_path.is_some() => TlsMode::VerifyCa,
            mode => mode,
        };
        if mode >= TlsMode::VerifyCa
            && let Some(path) = parameters.get_path("sslcrl", ".postgresql/root.crl")
        {
            return Err(build_usage_error(format!(
                "the revocation list {} cannot be checked, because sslcrl is not supported; \
                 remove the file, or set HOME to another directory",
                path.display()
            )));
        }

        let negotiations = [("postgres", false), ("direct", true)];
        let is_direct = parameters.get_choice("sslnegotiation", &negotiations)?.unwrap_or(false);
        if is_direct && mode < TlsMode::Require {
            let problem = "is direct, which needs sslmode=require, verify-ca or verify-full";
            return Err(parameters.build_error("sslnegotiation", problem));
        }
        let channel_bindings = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        let channel_binding = parameters.get_choice("channel_binding", &channel_bindings)?;
        Ok(Self {
            mode,
            root_path,
            client_paths: get_client_paths(parameters)?.filter(|_| mode != TlsMode::Disable),
            versions: list_tls_versions(parameters)?,
            should_send_sni: parameters.get_integer::<i32>("sslsni")? != Some(0),
            is_direct,
            channel_binding: channel_binding.unwrap_or(ChannelBinding::Prefer),
        })
    }

    pub fn apply_to(&self, config: &mut Config) {
        config.channel_binding(self.channel_binding).ssl_mode(match self.mode {
            TlsMode::Disable => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        });
        if self.is_direct {
            config.ssl_negotiation(SslNegotiation::Direct);
        }
    }

    /// Reads the certificate files, and so blocks.
    pub fn load_connector(&self) -> Result<MakeRustlsConnect, StoreError> {
        let crypto_provider = crypto::aws_lc_rs::default_provider();
        let should_verify_chain = self.mode >= TlsMode::VerifyCa;
        let roots = should_verify_chain.then(|| load_trusted_roots(self.root_path.as_deref()));
        let verifier = SslModeVerifier {
            roots: roots.transpose()?,
            should_verify_name: self.mode == TlsMode::VerifyFull,
            should_verify_signature: should_verify_chain
                || self.channel_binding == ChannelBinding::Require,
            algorithms: crypto_provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(crypto_provider.into())
            .with_protocol_versions(&self.versions)
            .map_err(build_usage_error)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.client_paths {
            None => builder.with_no_client_auth(),
            Some((certificate_path, key_path)) => {
                let key = PrivateKeyDer::from_pem_file(key_path).map_err(|error| {
                    build_usage_error(format!("sslkey cannot be read: {error}"))
                })?;
                builder
                    .with_client_auth_cert(load_certificates("sslcert", certificate_path)?, key)
                    .map_err(|error| {
                        build_usage_error(format!("sslcert and sslkey cannot be used: {error}"))
                    })?
            }
        };
        config.enable_sni = self.should_send_sni;
        if self.is_direct {
            // The server rejects a direct handshake without this protocol.
            config.alpn_protocols = vec![b"postgresql".into()];
        }
        Ok(MakeRustlsConnect::new(config))
    }
}

fn get_client_paths(parameters: &Parameters) -> Result<Option<(PathBuf, PathBuf)>, StoreError> {
    // `require` is unsupported: the driver does not report whether the server asked for a
    // certificate.
    if parameters.get_choice("sslcertmode", &[("disable", false), ("allow", true)])? == Some(false)
    {
        return Ok(None);
    }
    let certificate_path = parameters.get_path("sslcert", ".postgresql/postgresql.crt");
    match (certificate_path, parameters.get_path("sslkey", ".postgresql/postgresql.key")) {
        (Some(certificate_path), Some(key_path)) => Ok(Some((certificate_path, key_path))),
        (None, _) if parameters.get_text("sslkey").is_none() => Ok(None),
        _ => Err(build_usage_error(
            "the database URL needs both sslcert and sslkey, or neither; for a certificate \
             authority, use sslrootcert",
        )),
    }
}

fn list_tls_versions(
    parameters: &Parameters,
) -> Result<Vec<&'static SupportedProtocolVersion>, StoreError> {
    let minor_versions = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
    let minimum = parameters.get_choice("ssl_min_protocol_version", &minor_versions)?.unwrap_or(2);
    let maximum = parameters.get_choice("ssl_max_protocol_version", &minor_versions)?.unwrap_or(3);
    if maximum < minimum.max(2) {
        let problem = "must be at least TLSv1.2, and at least ssl_min_protocol_version";
        return Err(parameters.build_error("ssl_max_protocol_version", problem));
    }
    let versions = [(3, &TLS13), (2, &TLS12)].into_iter();
    Ok(versions
        .filter(|entry| (minimum..=maximum).contains(&entry.0))
        .map(|entry| entry.1)
        .collect())
}

fn build_usage_error(message: impl ToString) -> StoreError {
    StoreError::Configuration(message.to_string())
}

fn load_certificates(
    param_name: &str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let result = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    result.map_err(|error| build_usage_error(format!("{param_name} cannot be read: {error}")))
}

fn load_trusted_roots(path: Option<&Path>) -> Result<TrustedRoots, StoreError> {
    let certificates = match path {
        None => rustls_native_certs::load_native_certs().certs,
        Some(path) => load_certificates("sslrootcert", path)?,
    };
    let mut anchors = RootCertStore::empty();
    anchors.add_parsable_certificates(certificates.iter().cloned());
    Ok(TrustedRoots { certificates, anchors })
}

#[derive(Debug)]
struct TrustedRoots {
    certificates: Vec<CertificateDer<'static>>,
    anchors: RootCertStore,
}

#[derive(Debug)]
struct SslModeVerifier {
    /// `None` encrypts without authenticating the server, as in `prefer` and `require`.
    roots: Option<TrustedRoots>,
    should_verify_name: bool,
    /// The handshake signature proves nothing if the certificate is unverified, and rustls cannot
    /// parse the X.509 v1 certificates that many servers use.
    should_verify_signature: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for SslModeVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let (cert, algorithms) =
                (ParsedCertificate::try_from(end_entity)?, self.algorithms.all);
            // Accept a pinned self-signed certificate, which chain verification would reject.
            if !roots.certificates.contains(end_entity) {
                let anchors = &roots.anchors;
                verify_server_cert_signed_by_trust_anchor(
                    &cert,
                    anchors,
                    intermediates,
                    now,
                    algorithms,
                )?;
            }
            if self.should_verify_name {
                verify_server_name(&cert, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if !self.should_verify_signature {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if !self.should_verify_signature {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
