//! Which checks `admit` applies to each `RequestOrigin`, and in which order.

use std::{cell::Cell, net::IpAddr, time::Duration};

use hookrelay_engine::admission::{
    AdmissionError::{self, *},
    RequestOrigin::{self, *},
    VerificationOutcome, admit_request,
};
use hookrelay_model::Time;
use hookrelay_providers::ReceiveOutcome;
use serde_json::json;

use crate::harness::TestRelay;

const NOW: Time = Time(1_800_000_000_000);
const VALID: Result<(), &str> = Ok(());
const FORGED: Result<(), &str> = Err("forged");

/// A source that accepts one request per hour, from 127.0.0.1 only.
struct TestSource(TestRelay);

impl TestSource {
    async fn start(enabled: bool) -> Self {
        let source = json!({
            "unauthenticated": true, "enabled": enabled, "allow_from": ["127.0.0.1/32"], "rate": "1/h",
        });
        Self(TestRelay::start(json!({ "sources": { "in": source } }), Vec::new()).await)
    }

    /// Returns the error, if any, and whether verification ran.
    fn admit_request<T: VerificationOutcome>(
        &self,
        origin: RequestOrigin,
        now: Time,
        verification: Result<T, &'static str>,
    ) -> (Option<AdmissionError<&'static str>>, bool) {
        let (snapshot, was_verified) = (self.0.engine.registry.snapshot(), Cell::new(false));
        let source = snapshot.get_source_by_name("in").unwrap();
        let result = admit_request(source, origin, now, || {
            was_verified.set(true);
            verification
        });
        (result.err(), was_verified.get())
    }
}

/// Returns each origin with its name, whether `allow_from` applies, and whether `rate` applies.
fn list_origins(address: [u8; 4]) -> [(&'static str, RequestOrigin, bool, bool); 5] {
    let address = IpAddr::from(address);
    [
        ("HttpClient", HttpClient(address), true, true),
        ("SmtpEnvelope", SmtpEnvelope(address), true, false),
        ("SmtpMessage", SmtpMessage, false, true),
        ("Quarantine", Quarantine(address), true, false),
        ("Operator", Operator, false, false),
    ]
}

#[tokio::test]
async fn enabled_is_checked_first_for_every_origin() {
    let source = TestSource::start(false).await;
    for (name, origin, ..) in list_origins([127, 0, 0, 2]) {
        assert_eq!(source.admit_request(origin, NOW, FORGED), (Some(Disabled), false), "{name}");
    }
}

#[tokio::test]
async fn address_is_checked_before_verification_for_origins_that_have_one() {
    let source = TestSource::start(true).await;
    for (name, origin, checks_address, _) in list_origins([127, 0, 0, 2]) {
        let expected = if checks_address { AddressNotAllowed } else { Verification("forged") };
        assert_eq!(
            source.admit_request(origin, NOW, FORGED),
            (Some(expected), !checks_address),
            "{name}"
        );
    }
}

#[tokio::test]
async fn rate_is_checked_last_and_only_for_http_requests_and_smtp_messages() {
    for (name, origin, _, checks_rate) in list_origins([127, 0, 0, 1]) {
        let source = TestSource::start(true).await;
        let is_rate_limited = |origin, now| match source.admit_request(origin, now, VALID) {
            (None, true) => false,
            (Some(RateLimited(delay)), true) if !delay.is_zero() => true,
            other => panic!("{name}: {other:?}"),
        };
        assert!(!is_rate_limited(origin, NOW), "{name}");
        // Shows whether the first request used the rate. Afterwards, the rate is exhausted.
        assert_eq!(is_rate_limited(SmtpMessage, NOW), checks_rate, "{name}");
        assert_eq!(is_rate_limited(origin, NOW), checks_rate, "{name}");
        assert_eq!(
            source.admit_request(origin, NOW, FORGED).0,
            Some(Verification("forged")),
            "{name}"
        );
        assert!(!is_rate_limited(origin, NOW + Duration::from_hours(1)), "{name}");
    }
}

#[tokio::test]
async fn rejected_requests_and_handshakes_do_not_use_the_rate() {
    let source = TestSource::start(true).await;
    let [allowed, denied] = [1, 2].map(|host| HttpClient(IpAddr::from([127, 0, 0, host])));
    let send_handshake =
        || source.admit_request(allowed, NOW, Ok(ReceiveOutcome::Handshake(Default::default()))).0;
    for _ in 0..3 {
        assert_eq!(source.admit_request(denied, NOW, VALID).0, Some(AddressNotAllowed));
        assert_eq!(source.admit_request(allowed, NOW, FORGED).0, Some(Verification("forged")));
        assert_eq!(send_handshake(), None);
    }
    assert_eq!(source.admit_request(allowed, NOW, VALID).0, None);
    assert!(matches!(source.admit_request(allowed, NOW, VALID).0, Some(RateLimited(_))));
    assert_eq!(send_handshake(), None);
}
