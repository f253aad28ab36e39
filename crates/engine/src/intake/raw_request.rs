//! A request exactly as received, including credentials, and its encryption for the quarantine.

use std::net::IpAddr;

use bytes::Bytes;
use hookrelay_config::Config;
use hookrelay_model::{Headers, Payload, Time};
use hookrelay_providers::{ReceiveError, ReceiveOutcome, Request, Verifier};
use hookrelay_registry::{CompiledSource, Keyring};
use hookrelay_store::{
    CHUNKED_BODY_THRESHOLD_BYTES, CiphertextLocation, CompressedPayload, RejectedRecord, Store,
    StoreError,
};
use http::{HeaderMap, HeaderName, Method};

use crate::cpu_bound::run_cpu_bound;

#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    pub method: &'a Method,
    /// Without the prefix of `public_url`.
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
}

impl RequestHead<'_> {
    /// `compressed_body` is the body as received, if `body` was decompressed from it.
    pub fn verify(
        self,
        source: &CompiledSource,
        verifier: &Verifier,
        (body, compressed_body): (&Bytes, Option<&Bytes>),
        config: &Config,
        now: Time,
    ) -> Result<ReceiveOutcome, ReceiveError> {
        let url = if verifier.signs_url() { self.build_public_url(config) } else { String::new() };
        let Self { method, headers, query, .. } = self;
        let request = Request { method, url: &url, query: query.unwrap_or(""), headers, body };
        let outcome = run_cpu_bound(body.len(), || {
            verifier.receive_decompressed(&request, compressed_body, now)
        })?;
        source.record_secret_use(&request, compressed_body, now);
        Ok(outcome)
    }

    /// Returns the URL that the provider requested, which a reverse proxy may have rewritten.
    fn build_public_url(self, config: &Config) -> String {
        let url = config.build_public_url(self.path).unwrap_or_default();
        self.query.map(|query| format!("{url}?{query}")).unwrap_or(url)
    }
}

pub struct RawRequest {
    pub(super) client_ip: IpAddr,
    /// The request headers, plus pseudo-headers starting with `@` for the method, path, query and
    /// source.
    head: Headers,
    pub(super) body: Bytes,
    pub(super) compressed_body: Option<Bytes>,
}

impl RawRequest {
    /// `source_name` is the source name that the request's events would have. `had_secret` is
    /// whether the source had a secret.
    pub fn new(
        client_ip: IpAddr,
        source_name: &str,
        had_secret: bool,
        RequestHead { method, path, query, headers }: RequestHead<'_>,
        (body, compressed_body): (&Bytes, Option<&Bytes>),
    ) -> Self {
        let pseudo_headers =
            [("@name", source_name), ("@method", method.as_str()), ("@path", path)];
        let optional_headers =
            [query.map(|query| ("@query", query)), had_secret.then_some(("@secret", ""))];
        // Copy the headers, because a reference would keep the connection's whole read buffer
        // alive.
        let mut head: Headers =
            pseudo_headers.into_iter().chain(optional_headers.into_iter().flatten()).collect();
        for (name, value) in headers {
            head.push(name.as_str(), &String::from_utf8_lossy(value.as_bytes()));
        }
        Self { client_ip, head, body: body.clone(), compressed_body: compressed_body.cloned() }
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.head.as_lines().len()
            + self.body.len()
            + self.compressed_body.as_ref().map_or(0, Bytes::len)
    }

    pub(super) fn needs_chunking(&self) -> bool {
        self.size_bytes() > CHUNKED_BODY_THRESHOLD_BYTES
    }

    pub(super) fn source_name(&self) -> &str {
        self.head.get("@name").unwrap_or_default()
    }

    pub(super) fn had_secret(&self) -> bool {
        self.head.get("@secret").is_some()
    }

    pub(super) fn verify(
        &self,
        source: &CompiledSource,
        verifier: &Verifier,
        config: &Config,
        received_at: Time,
    ) -> Result<ReceiveOutcome, ReceiveError> {
        let get_header = |name| self.head.get(name);
        let method =
            get_header("@method").and_then(|name| name.parse().ok()).unwrap_or(Method::POST);
        let parse_header = |(name, value): (&str, &str)| {
            Some((name.parse::<HeaderName>().ok()?, value.as_bytes().try_into().ok()?))
        };
        let headers = self.head.iter().filter_map(parse_header).collect();
        let (path, query) = (get_header("@path").unwrap_or_default(), get_header("@query"));
        let head = RequestHead { method: &method, path, query, headers: &headers };
        head.verify(
            source,
            verifier,
            (&self.body, self.compressed_body.as_ref()),
            config,
            received_at,
        )
    }

    /// Encrypts the whole request, because any part may contain a credential. A chunked body is
    /// written immediately under `row_id` with its own random key, so that key rotation does not
    /// have to rewrite it.
    pub(super) async fn encrypt(
        &self,
        row_id: i64,
        store: &Store,
        keyring: &Keyring,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let mut headers = self.head.clone();
        if self.compressed_body.is_some() {
            headers.push("@inflated", &self.body.len().to_string());
        }
        let body_parts = [&self.body[..], self.compressed_body.as_deref().unwrap_or_default()];
        let body = if self.needs_chunking() {
            let mut body_key = [0; 32];
            let body_keyring =
                aws_lc_rs::rand::fill(&mut body_key).and_then(|()| Keyring::new(&body_key));
            let Ok(body_keyring) = body_keyring else { return Ok(None) };
            store
                .chunked_bodies()
                .write_chunked_body(row_id, &body_parts, |location, chunk| {
                    body_keyring.encrypt_bytes(location, &chunk).ok()
                })
                .await?;
            headers.push("@large", "");
            body_key.to_vec()
        } else {
            body_parts.concat()
        };
        let compressed_payload =
            CompressedPayload::new(&Payload { headers, query: String::new(), body: body.into() });
        let location = CiphertextLocation::for_rejected_request(row_id);
        Ok(keyring.encrypt_bytes(&location, compressed_payload.as_bytes()).ok())
    }

    /// Returns `None` if `ciphertext` cannot be decrypted.
    pub(super) async fn decrypt(
        record: &RejectedRecord,
        ciphertext: &[u8],
        store: &Store,
        keyring: &Keyring,
    ) -> Result<Option<Self>, StoreError> {
        let location = CiphertextLocation::for_rejected_request(record.row_id);
        let compressed_payload =
            keyring.decrypt_bytes(&location, ciphertext).map(CompressedPayload::from_bytes);
        let payload =
            compressed_payload.and_then(|compressed_payload| compressed_payload.decompress().ok());
        let Some(Payload { headers: head, body, .. }) = payload else { return Ok(None) };
        let body = if head.get("@large").is_some() {
            let body_keyring = body.first_chunk().and_then(|body_key| Keyring::new(body_key).ok());
            store
                .chunked_bodies()
                .read_chunked_body(record.row_id, |location, chunk| {
                    body_keyring.as_ref()?.decrypt_bytes(location, &chunk)
                })
                .await?
        } else {
            Some(body)
        };
        Ok(body.zip(record.client_ip.parse().ok()).map(|(mut body, client_ip)| {
            let decompressed_length =
                head.get("@inflated").and_then(|length| length.parse::<usize>().ok());
            let compressed_body =
                decompressed_length.map(|length| body.split_off(length.min(body.len())));
            Self { client_ip, head, body, compressed_body }
        }))
    }
}
