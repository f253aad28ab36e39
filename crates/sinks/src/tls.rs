//! The `tls` setting. It is validated on load, so that an invalid file is reported before a
//! delivery fails.

use base64::{Engine, prelude::BASE64_STANDARD};
use hookrelay_model::{Secret, ValidationError};
use rustls::{
    RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use serde::Deserialize;

use crate::{SinkTlsConfig, redaction::RedactionList, validation::AtKey};

const PEM_HINT: &str = "use PEM text, or `{ file = \"path.pem\" }`";

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsSettings {
    ca: Option<Secret>,
    cert: Option<Secret>,
    key: Option<Secret>,
}

impl TlsSettings {
    /// Parses `settings`, and adds the client's private key to `redaction_list`.
    pub fn parse_and_register_secrets(
        settings: Option<Self>,
        redaction_list: &mut RedactionList,
    ) -> Result<Option<SinkTlsConfig>, ValidationError> {
        let tls = settings.map(Self::parse).transpose().at_key("tls")?;
        if let Some(SinkTlsConfig { client_identity: Some((_, key)), .. }) = &tls {
            redaction_list.add(key.expose());
        }
        Ok(tls)
    }

    fn parse(self) -> Result<SinkTlsConfig, ValidationError> {
        let ca_pem = self.ca.map(|ca| normalize_ca_pem(&ca).at_key("ca")).transpose()?;
        let client_identity = match (self.cert, self.key) {
            (Some(cert), Some(key)) => Some(normalize_identity_pem(&cert, &key)?),
            (None, None) => None,
            _ => {
                return Err(ValidationError::new(
                    "a client certificate needs both `cert` and `key`",
                ));
            }
        };
        Ok(SinkTlsConfig { ca_pem, client_identity })
    }
}

fn normalize_ca_pem(text: &Secret) -> Result<String, ValidationError> {
    let certificates = parse_certificates(text)?;
    match RootCertStore::empty().add_parsable_certificates(certificates.iter().cloned()) {
        (_, 0) => Ok(encode_pem(&certificates)),
        (valid_count, invalid_count) => Err(ValidationError::new(format!(
            "malformed CA certificates: {invalid_count} of {}",
            valid_count + invalid_count
        ))),
    }
}

/// Validates `cert` and `key`, and returns the certificate chain and the private key as PEM.
fn normalize_identity_pem(
    cert: &Secret,
    key: &Secret,
) -> Result<(String, Secret), ValidationError> {
    Ok((encode_pem(&parse_certified_key(cert, key)?.cert), Secret::new(expose_trimmed_pem(key))))
}

/// Parses a PEM certificate chain and its private key. An error refers to the setting `cert` or
/// `key`.
pub fn parse_certified_key(cert: &Secret, key: &Secret) -> Result<CertifiedKey, ValidationError> {
    let chain = parse_certificates(cert).at_key("cert")?;
    let der = PrivateKeyDer::from_pem_slice(expose_trimmed_pem(key).as_bytes()).map_err(|_| {
        ValidationError::new("no unencrypted private key found")
            .with_hint(PEM_HINT)
            .prepend_path("key")
    })?;
    CertifiedKey::from_der(chain, der, &aws_lc_rs::default_provider()).map_err(|error| {
        ValidationError::new(format!(
            "the private key is unsupported or does not match `cert`: {error}"
        ))
        .prepend_path("key")
    })
}

fn parse_certificates(text: &Secret) -> Result<Vec<CertificateDer<'static>>, ValidationError> {
    match CertificateDer::pem_slice_iter(expose_trimmed_pem(text).as_bytes()).collect() {
        Ok(certificates) if !Vec::is_empty(&certificates) => Ok(certificates),
        _ => Err(ValidationError::new("no certificate found, or the PEM syntax is invalid")
            .with_hint(PEM_HINT)),
    }
}

/// Returns the secret `text` without its byte order mark and leading whitespace.
fn expose_trimmed_pem(text: &Secret) -> &str {
    text.expose().trim_start_matches('\u{feff}').trim_start()
}

/// Re-encodes the certificates, because the input may also contain a private key and certificates
/// are not treated as secrets.
fn encode_pem(certificates: &[CertificateDer<'_>]) -> String {
    let encode_block = |der| {
        let base64 = BASE64_STANDARD.encode(der);
        format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n")
    };
    certificates.iter().map(encode_block).collect()
}
