use std::sync::Arc;

use hookrelay_model::{Secret, SettingsReader, Time, ValidationError};
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde_json::Value;
use x509_cert::{
    der::Decode,
    ext::pkix::{SubjectAltName, name::GeneralName},
};

/// A listener's TLS certificate and key. A `{ file = }` reference is watched, so a renewal reloads
/// it.
#[derive(Clone)]
pub struct Certificate {
    pub certified_key: Arc<CertifiedKey>,
    /// The host names that it is valid for, without wildcards.
    pub hosts: Vec<String>,
    pub issued_at: Time,
    pub expires_at: Time,
}

#[derive(Deserialize, schemars::JsonSchema)]
pub(super) struct CertificateSettings {
    cert: Secret,
    key: Secret,
}

impl Certificate {
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        let CertificateSettings { cert, key } = SettingsReader::new(table)?.take_all()?;
        let key = hookrelay_sinks::parse_certified_key(&cert, &key)?;

        let leaf = key.cert.first().and_then(|der| x509_cert::Certificate::from_der(der).ok());
        let leaf = leaf.ok_or_else(|| {
            ValidationError::new("the certificate is not valid X.509").prepend_path("cert")
        })?;
        let leaf = leaf.tbs_certificate();
        let names =
            leaf.filter_extensions::<SubjectAltName>().flatten().flat_map(|(_, names)| names.0);
        let hosts = names.filter_map(|name| match name {
            GeneralName::DnsName(host) if !host.as_str().contains('*') => Some(host.to_string()),
            _ => None,
        });
        let [issued_at, expires_at] = [leaf.validity().not_before, leaf.validity().not_after]
            .map(|time| Time(0) + time.to_unix_duration());
        Ok(Self { certified_key: key.into(), hosts: hosts.collect(), issued_at, expires_at })
    }
}
