//! Pre-generated request bodies and signed headers, used round-robin.

use std::{
    path::Path,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use serde::Deserialize;

use super::{email, orders::generate_order};

/// The secret of every source and sink. They exist for one run and only on loopback.
pub const SECRET: &str = "a-secret-for-the-benchmark";

/// Samples are signed again after this time, well within the five-minute timestamp tolerance.
const SIGNATURE_TTL: Duration = Duration::from_secs(120);

pub struct Corpus(Vec<Sample>);

struct Sample {
    body: Vec<u8>,
    github_event_type: Option<String>,
    /// For email, the expected `body` field of the delivered JSON. Other samples are compared byte
    /// for byte.
    expected_text: Option<String>,
    /// Header lines, ending with the name of the event id header. The sender appends the id.
    headers: String,
    signed_at: Instant,
}

impl Corpus {
    pub fn generate_orders() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        Self((0..4096).map(|_| Sample::new(generate_order(&mut rng), None)).collect())
    }

    pub fn from_bodies(bodies: Vec<Vec<u8>>) -> Self {
        Self(bodies.into_iter().map(|body| Sample::new(body, None)).collect())
    }

    /// Returns one JSON body of at least `min_bytes` bytes.
    pub fn generate_order_list(min_bytes: usize) -> Vec<u8> {
        let (mut rng, mut body) = (fastrand::Rng::with_seed(1), br#"{"orders":[null"#.to_vec());
        while body.len() < min_bytes {
            body.push(b',');
            body.extend(generate_order(&mut rng));
        }
        [&body[..], b"]}"].concat()
    }

    /// Generates `count` messages of about 10 KB, each with an attachment of `attachment_bytes`.
    pub fn generate_emails(count: usize, attachment_bytes: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let messages = (0..count).map(|_| email::generate_message(&mut rng, attachment_bytes));
        Self(
            messages
                .map(|(raw_message, text)| Sample {
                    expected_text: Some(text),
                    ..Sample::new(raw_message, None)
                })
                .collect(),
        )
    }

    /// Loads the examples from index.json of the npm package @octokit/webhooks-examples.
    pub fn load_github_examples(index_path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct EventExamples {
            name: String,
            examples: Vec<serde_json::Value>,
        }

        let text = std::fs::read(index_path).with_context(|| {
            format!("cannot read {}: run scripts/bench github", index_path.display())
        })?;
        let mut samples = Vec::new();
        for EventExamples { name, examples } in serde_json::from_slice::<Vec<_>>(&text)? {
            let bodies = examples.iter().map(|example| example.to_string().into_bytes());
            samples.extend(bodies.map(|body| Sample::new(body, Some(name.clone()))));
        }
        ensure!(!samples.is_empty(), "{} has no examples", index_path.display());
        fastrand::Rng::with_seed(1).shuffle(&mut samples);
        Ok(Self(samples))
    }

    pub fn sample_count(&self) -> usize {
        self.0.len()
    }

    pub fn compute_mean_bytes(&self) -> usize {
        self.0.iter().map(|sample| sample.body.len()).sum::<usize>() / self.0.len()
    }

    pub fn get_body(&self, event_number: usize) -> &[u8] {
        &self.0[event_number % self.0.len()].body
    }

    pub fn is_intact(&self, event_number: usize, body: &[u8]) -> bool {
        match &self.0[event_number % self.0.len()].expected_text {
            Some(text) => serde_json::from_slice(body)
                .is_ok_and(|json: serde_json::Value| json["body"] == **text),
            None => body == self.get_body(event_number),
        }
    }

    pub fn get_signed_headers(&mut self, event_number: usize, now: Instant) -> &str {
        let index = event_number % self.0.len();
        let sample = &mut self.0[index];
        if now - sample.signed_at > SIGNATURE_TTL {
            *sample =
                Sample::new(std::mem::take(&mut sample.body), sample.github_event_type.take());
        }
        &sample.headers
    }
}

impl Sample {
    fn new(body: Vec<u8>, github_event_type: Option<String>) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes());
        let sign_body =
            |prefix: &str| hex::encode(hmac::sign(&key, &[prefix.as_bytes(), &body].concat()));
        let signature_headers = match &github_event_type {
            Some(event_type) => format!(
                "x-github-event: {event_type}\r\nx-hub-signature-256: sha256={}\r\nx-github-delivery: ",
                sign_body("")
            ),
            None => {
                let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
                format!("x-signature: t={now},v1={}\r\nx-event-id: ", sign_body(&format!("{now}.")))
            }
        };
        let headers = format!("content-length: {}\r\n{signature_headers}", body.len());
        Self { body, github_event_type, expected_text: None, headers, signed_at: Instant::now() }
    }
}
