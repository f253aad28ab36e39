//! Generates signed requests for any provider.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair},
};
use hookrelay_model::{Payload, SettingsReader, Time, hmac::Encoding};
use hookrelay_providers::{Provider, Verifier};
use serde_json::{Value, json};

use super::{SECRET, prepared_requests::build_post_request};

/// The public URL, for providers whose signature covers the URL.
pub const PUBLIC_URL: &str = "https://hooks.example.test";

pub struct RequestGenerator {
    settings: Value,
    verifier: Verifier,
    private_key: Option<PrivateKey>,
}

/// The signing key for providers with asymmetric signatures. A sample signed by [`Verifier::sign`]
/// is accepted only by that verifier instance, so it is signed again with this key.
enum PrivateKey {
    Ed25519(Ed25519KeyPair),
    Ecdsa(EcdsaKeyPair),
}

impl RequestGenerator {
    /// Uses the first candidate secret type that `provider` accepts.
    pub fn new(provider: &'static Provider) -> Result<Self> {
        let ed25519 = Ed25519KeyPair::generate()?;
        let ecdsa = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)?;
        let ecdsa_public_key = Encoding::Base64.encode(ecdsa.public_key().as_der()?.as_ref());
        let candidates = [
            (json!({ "secret": SECRET }), None),
            (json!({ "secret": SECRET, "scheme": "basic" }), None),
            (
                json!({ "secret": hex::encode(ed25519.public_key()) }),
                Some(PrivateKey::Ed25519(ed25519)),
            ),
            (json!({ "secret": ecdsa_public_key }), Some(PrivateKey::Ecdsa(ecdsa))),
        ];
        let mut generators = candidates.into_iter().filter_map(|(settings, private_key)| {
            let verifier =
                provider.configure(&mut SettingsReader::new(settings.clone()).ok()?).ok()?;
            Some(Self { settings, verifier, private_key })
        });
        generators.next().with_context(|| {
            format!("provider {} accepts none of the candidate secret types", provider.name())
        })
    }

    pub fn for_github() -> Result<Self> {
        Self::new(Provider::find("github").context("provider `github` was not found")?)
    }

    pub fn provider_name(&self) -> &'static str {
        self.verifier.provider().name()
    }

    /// Returns the TOML for a source called `name` that routes to `sink`.
    pub fn build_source_config(&self, name: &str, sink: &str) -> String {
        let settings = self.settings.as_object().into_iter().flatten();
        let settings: String = settings.map(|(key, value)| format!("{key} = {value}\n")).collect();
        format!(
            "[sources.{name}]\nprovider = '{}'\nsinks = ['{sink}']\n{settings}",
            self.provider_name()
        )
    }

    /// Returns `count` raw HTTP requests for `source`, each with a unique event id.
    pub fn generate_requests(&self, source: &str, count: usize) -> Result<Vec<Vec<u8>>> {
        let path = format!("/hooks/{source}");
        let (now, url) =
            (Time(UNIX_EPOCH.elapsed()?.as_millis() as i64), [PUBLIC_URL, &path].concat());
        let build_request = |_| {
            let signed_payload =
                self.verifier.sign(self.verifier.provider().build_sample(now), &url, now)?;
            Ok(build_post_request(&path, &self.sign_with_private_key(signed_payload, now)?))
        };
        (0..count).map(build_request).collect()
    }

    fn sign_with_private_key(&self, payload: Payload, now: Time) -> Result<Payload> {
        let Some(key) = &self.private_key else { return Ok(payload) };
        let message = [now.unix_seconds().to_string().as_bytes(), &payload.body].concat();
        let signature = match key {
            PrivateKey::Ed25519(key) => hex::encode(key.sign(&message)),
            PrivateKey::Ecdsa(key) => {
                Encoding::Base64.encode(key.sign(&SystemRandom::new(), &message)?.as_ref())
            }
        };
        let headers = payload.headers.iter().map(|(name, value)| {
            let is_signature = name.contains("signature") && !name.ends_with("timestamp");
            (name, if is_signature { &*signature } else { value })
        });
        Ok(Payload { headers: headers.collect(), ..payload.clone() })
    }
}
