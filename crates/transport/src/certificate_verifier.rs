//! Verifies a server's certificate. In addition to the Web PKI, it accepts certificates that
//! `openssl` creates by default and that curl accepts:
//!
//! - a certificate that is itself trusted, even if it is marked as a CA;
//! - a private certificate whose host name is only in its common name;
//! - a private X.509 version 1 certificate, which has no extensions.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{
        CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
        UnixTime,
    },
    server::ParsedCertificate,
};
use webpki::RawPublicKeyEntity;
use x509_cert::{
    Certificate, TbsCertificate, Version,
    der::{Decode, Encode, oid::db::rfc5280::ID_KP_SERVER_AUTH},
    ext::pkix::{ExtendedKeyUsage, NameConstraints, SubjectAltName, name::GeneralName},
};

#[derive(Debug)]
pub struct TrustStore {
    roots: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
    /// Whether the certificates come from `tls.ca` instead of the system.
    is_private: bool,
}

impl TrustStore {
    pub fn new(certificates: Vec<CertificateDer<'static>>, is_private: bool) -> Arc<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Arc::new(Self { roots, certificates, is_private })
    }

    /// Whether a certificate that these roots issued may have its host name in its common name.
    /// Chain validation does not apply name constraints to that field, so there must be none.
    fn allows_common_name(&self, intermediates: &[CertificateDer<'_>]) -> bool {
        let is_unconstrained = |der| {
            parse_certificate(der)
                .is_ok_and(|fields| matches!(fields.get_extension::<NameConstraints>(), Ok(None)))
        };
        self.is_private
            && self.roots.roots.iter().all(|root| root.name_constraints.is_none())
            && intermediates.iter().all(is_unconstrained)
    }

    /// Whether one of these certificates signed `certificate` directly.
    fn contains_issuer(
        &self,
        certificate: &Certificate,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let fields = certificate.tbs_certificate();
        let (Ok(message), Some(signature)) = (fields.to_der(), certificate.signature().as_bytes())
        else {
            return false;
        };
        let candidates = self.certificates.iter().filter_map(|der| parse_certificate(der).ok());
        candidates
            .filter(|candidate| candidate.subject() == fields.issuer())
            .any(|issuer| verify_signature(&issuer, algorithms, &message, signature).is_ok())
    }
}

/// Accepts a certificate that any of `trust_stores` accepts.
#[derive(Debug)]
pub struct CertificateVerifier {
    pub trust_stores: Vec<Arc<TrustStore>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl CertificateVerifier {
    fn verify_with_store(
        &self,
        store: &TrustStore,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let is_in_store = store.certificates.iter().any(|trusted| trusted == end_entity);
        let verify_common_name = |name_error: Error| {
            let is_match = (is_in_store || store.allows_common_name(intermediates))
                && matches_common_name(&parse_certificate(end_entity)?, server_name);
            if is_match { Ok(()) } else { Err(name_error) }
        };
        if let Some(certificate) = parse_version_1_certificate(end_entity) {
            if !is_in_store
                && !(store.is_private && store.contains_issuer(&certificate, self.algorithms.all))
            {
                return Err(CertificateError::UnknownIssuer.into());
            }
            verify_validity_and_purpose(certificate.tbs_certificate(), now)?;
            return verify_common_name(CertificateError::NotValidForName.into());
        }
        let certificate = ParsedCertificate::try_from(end_entity)?;
        if is_in_store {
            verify_validity_and_purpose(&parse_certificate(end_entity)?, now)?;
        } else {
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                &store.roots,
                intermediates,
                now,
                self.algorithms.all,
            )
            .map_err(|error| clarify_chain_error(error, end_entity))?;
        }
        verify_server_name(&certificate, server_name).or_else(verify_common_name)
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let unknown_issuer = Error::from(CertificateError::UnknownIssuer);
        let mut most_specific_error = unknown_issuer.clone();
        for store in &self.trust_stores {
            match self.verify_with_store(store, end_entity, intermediates, server_name, now) {
                Ok(()) => return Ok(ServerCertVerified::assertion()),
                Err(error) if error != unknown_issuer => most_specific_error = error,
                Err(_) => {}
            }
        }
        Err(most_specific_error)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(certificate) = parse_version_1_certificate(certificate) else {
            return crypto::verify_tls12_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            );
        };
        let mapping =
            self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signature.scheme);
        let (_, algorithms) = mapping.ok_or(CertificateError::BadSignature)?;
        verify_signature(
            certificate.tbs_certificate(),
            algorithms,
            message,
            signature.signature(),
        )?;
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(certificate) = parse_version_1_certificate(certificate) else {
            return crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            );
        };
        let key = encode_public_key(certificate.tbs_certificate())?;
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse_certificate(der: &CertificateDer<'_>) -> Result<TbsCertificate, Error> {
    let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    Ok(certificate.tbs_certificate().clone())
}

/// Returns `None` unless `der` is a version 1 certificate, which rustls cannot parse.
fn parse_version_1_certificate(der: &CertificateDer<'_>) -> Option<Certificate> {
    ParsedCertificate::try_from(der).err()?;
    let certificate = Certificate::from_der(der).ok()?;
    (certificate.tbs_certificate().version() == Version::V1).then_some(certificate)
}

fn encode_public_key(fields: &TbsCertificate) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let der = fields.subject_public_key_info().to_der();
    Ok(der.map_err(|_| CertificateError::BadEncoding)?.into())
}

/// Verifies that the key of `signer` signed `message` with one of `algorithms`.
fn verify_signature(
    signer: &TbsCertificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> Result<(), Error> {
    let key_der = encode_public_key(signer)?;
    let key = RawPublicKeyEntity::try_from(&key_der).map_err(|_| CertificateError::BadEncoding)?;
    let is_valid = algorithms
        .iter()
        .any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok());
    if is_valid { Ok(()) } else { Err(CertificateError::BadSignature.into()) }
}

/// Reports an untrusted self-signed certificate as `UnknownIssuer`. Chain validation reports it as
/// `CaUsedAsEndEntity`, although adding it to `tls.ca` is enough.
fn clarify_chain_error(error: Error, end_entity: &CertificateDer<'_>) -> Error {
    match parse_certificate(end_entity) {
        Ok(fields) if fields.issuer() == fields.subject() => CertificateError::UnknownIssuer.into(),
        _ => error,
    }
}

/// The checks of chain validation that apply to a certificate that is itself trusted.
fn verify_validity_and_purpose(fields: &TbsCertificate, time: UnixTime) -> Result<(), Error> {
    let [not_before, not_after] = [fields.validity().not_before, fields.validity().not_after]
        .map(|bound| UnixTime::since_unix_epoch(bound.to_unix_duration()));
    let error = match fields.get_extension::<ExtendedKeyUsage>() {
        _ if time < not_before => CertificateError::NotValidYetContext { time, not_before },
        _ if time > not_after => CertificateError::ExpiredContext { time, not_after },
        Ok(None) => return Ok(()),
        Ok(Some((_, purposes))) if purposes.0.contains(&ID_KP_SERVER_AUTH) => return Ok(()),
        _ => CertificateError::InvalidPurpose,
    };
    Err(error.into())
}

/// Whether the common name matches `server_name`. It is ignored if the certificate has a DNS name
/// or an IP address as a subject alternative name.
fn matches_common_name(fields: &TbsCertificate, server_name: &ServerName<'_>) -> bool {
    let is_host =
        |name: &GeneralName| matches!(name, GeneralName::DnsName(_) | GeneralName::IpAddress(_));
    let (Ok(alternative_names), Ok(Some(common_name))) =
        (fields.get_extension::<SubjectAltName>(), fields.subject().common_name())
    else {
        return false;
    };
    if alternative_names.is_some_and(|(_, names)| names.0.iter().any(is_host)) {
        return false;
    }
    let (common_name, host) = (common_name.value(), server_name.to_str());
    match (common_name.strip_prefix("*."), server_name) {
        (Some(domain), ServerName::DnsName(_)) => {
            domain.contains('.')
                && host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
        }
        _ => common_name.eq_ignore_ascii_case(&host),
    }
}
