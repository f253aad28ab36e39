//! The credentials of one sink, which the relay redacts from everything that it records.

use std::{borrow::Cow, cmp::Reverse};

use base64::{Engine, prelude::BASE64_STANDARD};
use hookrelay_model::Secret;
use percent_encoding::percent_decode_str;
use url::Url;

/// Shorter URL parts are treated as ordinary words: redacting them would garble responses.
pub const MIN_TOKEN_LENGTH: usize = 8;

/// Credentials in each encoding that a response might echo. Sorted longest first, so that redacting
/// them in order leaves no fragment of a longer one.
#[derive(Default)]
pub struct RedactionList(Vec<Secret>);

impl RedactionList {
    pub fn as_slice(&self) -> &[Secret] {
        &self.0
    }

    pub fn add(&mut self, text: &str) {
        let search_result = self.0.binary_search_by_key(&(Reverse(text.len()), text), |secret| {
            (Reverse(secret.expose().len()), secret.expose())
        });
        if let (Err(index), false) = (search_result, text.is_empty()) {
            self.0.insert(index, Secret::new(text));
        }
    }

    /// Adds `credential` without surrounding whitespace, and returns that value for use in a
    /// request body.
    pub fn add_trimmed(&mut self, credential: &Secret) -> Secret {
        self.add(credential.expose().trim());
        Secret::new(credential.expose().trim())
    }

    /// Adds the credentials and returns their base64 encoding for Basic authentication.
    pub fn add_basic_credentials(&mut self, user: &str, password: &str) -> String {
        // Some services take an API key as the user, with no password.
        self.add(if password.is_empty() { user } else { password });
        let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
        self.add(&encoded);
        encoded
    }

    /// Adds `password` and the encoded forms that AUTH PLAIN and AUTH LOGIN send.
    pub fn add_smtp_credentials(&mut self, user: &str, password: &str) {
        self.add(password);
        self.add(&BASE64_STANDARD.encode(password));
        self.add(&BASE64_STANDARD.encode(format!("\0{user}\0{password}")));
    }

    /// Adds every part of `url` that could be a credential, since it is unknown which one is.
    pub fn add_url(&mut self, url: &Url) {
        let parameters = url.query().into_iter().flat_map(|query| query.split('&'));
        let values =
            parameters.clone().map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        let is_word =
            |part: &&str| part.len() < 16 && part.bytes().all(|byte| byte.is_ascii_lowercase());
        let segments = url.path().split('/').filter(|segment| !is_word(segment));
        let parts = segments.chain([url.path()]).chain(parameters).chain(values);
        for part in parts.filter(|part| part.len() >= MIN_TOKEN_LENGTH) {
            self.add(part);
            self.add(&percent_decode(part));
        }
        if url.path() != "/" || url.query().is_some() {
            self.add(url.as_str());
        }
    }
}

pub fn percent_decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}
