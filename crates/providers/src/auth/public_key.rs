//! Asymmetric signatures, verified with the provider's public key.

use std::{sync::OnceLock, time::Duration};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{
        ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, ED25519, EcdsaKeyPair,
        Ed25519KeyPair, KeyPair, ParsedPublicKey, UnparsedPublicKey, VerificationAlgorithm,
    },
};
use hookrelay_model::{
    Secret, Secrets, Time, ValidationError, declare_settings,
    hmac::{Encoding, TimestampFormat, get_required_header},
};
use http::HeaderName;
use serde::Deserialize;

use super::{
    AuthOutcome, Authenticator, AuthenticatorResult, ConfigContext, OutgoingRequest,
    check_timestamp_tolerance,
};
use crate::{Request, VerificationError};

#[derive(Clone, Copy)]
pub(crate) enum SignatureAlgorithm {
    Ed25519,
    EcdsaP256,
}

impl SignatureAlgorithm {
    fn verification_algorithm(self) -> &'static dyn VerificationAlgorithm {
        match self {
            Self::Ed25519 => &ED25519,
            Self::EcdsaP256 => &ECDSA_P256_SHA256_ASN1,
        }
    }
}

pub(crate) struct PublicKeys {
    algorithm: SignatureAlgorithm,
    keys: Vec<ParsedPublicKey>,
    /// Signs sample requests, because the provider's private key is unavailable. Generated on first
    /// use and never exported.
    sample_key_pair: OnceLock<Option<SampleKeyPair>>,
}

enum SampleKeyPair {
    Ed25519(Ed25519KeyPair),
    EcdsaP256(EcdsaKeyPair),
}

impl PublicKeys {
    /// Returns `None` if any of `keys` is missing or invalid.
    pub fn new(
        algorithm: SignatureAlgorithm,
        keys: impl Iterator<Item = Option<Vec<u8>>>,
    ) -> Option<Self> {
        let keys =
            keys.map(|key| ParsedPublicKey::new(algorithm.verification_algorithm(), key?).ok());
        Some(Self {
            algorithm,
            keys: keys.collect::<Option<_>>()?,
            sample_key_pair: OnceLock::new(),
        })
    }

    /// Returns the public key that verifies `signature` for `message`.
    pub fn find_verifying_key(&self, message: &[u8], signature: &[u8]) -> Option<&[u8]> {
        let configured_key =
            self.keys.iter().find(|key| key.verify_sig(message, signature).is_ok());
        configured_key.map(AsRef::as_ref).or_else(|| {
            let key = match self.sample_key_pair.get()?.as_ref()? {
                SampleKeyPair::Ed25519(key_pair) => key_pair.public_key().as_ref(),
                SampleKeyPair::EcdsaP256(key_pair) => key_pair.public_key().as_ref(),
            };
            let public_key = UnparsedPublicKey::new(self.algorithm.verification_algorithm(), key);
            public_key.verify(message, signature).ok().map(|()| key)
        })
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, ValidationError> {
        let sample_key_pair = self.sample_key_pair.get_or_init(|| match self.algorithm {
            SignatureAlgorithm::Ed25519 => {
                Ed25519KeyPair::generate().ok().map(SampleKeyPair::Ed25519)
            }
            SignatureAlgorithm::EcdsaP256 => {
                EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)
                    .ok()
                    .map(SampleKeyPair::EcdsaP256)
            }
        });
        let signature =
            sample_key_pair.as_ref().and_then(|sample_key_pair| match sample_key_pair {
                SampleKeyPair::Ed25519(key_pair) => Some(key_pair.sign(message)),
                SampleKeyPair::EcdsaP256(key_pair) => {
                    key_pair.sign(&SystemRandom::new(), message).ok()
                }
            });
        let signature = signature.ok_or_else(|| {
            ValidationError::new("failed to generate a key pair for signing the sample request")
        })?;
        Ok(signature.as_ref().to_vec())
    }
}

impl ConfigContext<'_> {
    /// Consumes the `public_key` setting, an alias of `secret`. Returns the name of the setting
    /// that was used.
    pub fn take_public_key(&mut self) -> Result<&'static str, ValidationError> {
        declare_settings! {
            #[derive(Deserialize, schemars::JsonSchema)]
            struct PublicKeySettings {
                #[setting(WriteOnly, role = Credential)]
                public_key: Option<Secrets>,
            }
        }
        let Some(keys) = self.settings.take_declared::<PublicKeySettings>()?.public_key else {
            return Ok("secret");
        };
        self.secrets.extend(keys.0);
        Ok("public_key")
    }
}

/// A signature over the timestamp followed by the body. The signature and the timestamp are in
/// separate headers.
pub(crate) struct PublicKeyScheme {
    pub algorithm: SignatureAlgorithm,
    /// Encoding of both the key and the signature.
    pub encoding: Encoding,
    pub signature_header: HeaderName,
    pub timestamp_header: HeaderName,
    /// Where to find the public key. Shown when the configured value is not a valid key.
    pub key_hint: &'static str,
}

impl PublicKeyScheme {
    pub fn build_authenticator(self, context: &mut ConfigContext) -> AuthenticatorResult {
        let setting_name = context.take_public_key()?;
        let decode_key = |key: &Secret| {
            // A PEM key is the same base64 between `-----BEGIN` and `-----END` lines.
            let lines =
                key.expose().lines().map(str::trim).filter(|line| !line.starts_with("-----"));
            self.encoding.decode(&lines.collect::<String>())
        };
        let keys = PublicKeys::new(self.algorithm, context.secrets.iter().map(decode_key));
        let keys = keys.ok_or_else(|| {
            ValidationError::new("the value is not a valid public key")
                .prepend_path(setting_name)
                .with_hint(self.key_hint)
        })?;
        Ok(Box::new(PublicKeyAuthenticator {
            scheme: self,
            keys,
            tolerance: context.take_tolerance(None)?,
        }))
    }
}

struct PublicKeyAuthenticator {
    scheme: PublicKeyScheme,
    keys: PublicKeys,
    tolerance: Option<Duration>,
}

impl Authenticator for PublicKeyAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        let PublicKeyScheme { encoding, signature_header, timestamp_header, .. } = &self.scheme;
        let build_malformed_error =
            |name: &HeaderName| VerificationError::MalformedHeader(name.clone());
        let signature = encoding.decode(get_required_header(request.headers, signature_header)?);
        let signature = signature.ok_or_else(|| build_malformed_error(signature_header))?;
        let timestamp = get_required_header(request.headers, timestamp_header)?;
        let sent_at = TimestampFormat::Seconds
            .parse_time(timestamp)
            .ok_or_else(|| build_malformed_error(timestamp_header))?;
        let message = [timestamp.as_bytes(), request.body].concat();
        self.keys
            .find_verifying_key(&message, &signature)
            .ok_or(VerificationError::SignatureMismatch)?;
        check_timestamp_tolerance(sent_at, now, self.tolerance).map(|()| AuthOutcome::Authenticated)
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        let timestamp = TimestampFormat::Seconds.format_time(now);
        let signature = self.keys.sign(&[timestamp.as_bytes(), &outgoing.body].concat())?;
        outgoing.set_header(self.scheme.timestamp_header.as_str(), &timestamp)?;
        outgoing.set_header(
            self.scheme.signature_header.as_str(),
            &self.scheme.encoding.encode(&signature),
        )
    }
}
