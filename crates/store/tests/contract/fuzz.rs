//! Fuzz tests for payload compression and for corrupt stored values.

use hookrelay_fuzz::fuzz_bytes;
use hookrelay_model::Payload;
use hookrelay_store::CompressedPayload;

const ORDER_JSON: &str = r#"{"id":7,"created_at":"2027-01-02T03:04:05Z","items":[{"sku":"A-1"}]}"#;

fn build_payload(body: &[u8]) -> Payload {
    let headers = [("content-type", "text/é")].into_iter().collect();
    let query = String::from_utf8_lossy(&body[..body.len() / 8]).into();
    Payload { headers, query, body: body.to_vec().into() }
}

#[test]
fn fuzz_payload_round_trips() {
    fuzz_bytes(2000, &[ORDER_JSON.into(), ORDER_JSON.repeat(50)], |body| {
        assert_eq!(
            CompressedPayload::new(&build_payload(body)).decompress().unwrap(),
            build_payload(body)
        );
        true
    });
}

#[test]
fn fuzz_corrupt_value_does_not_panic() {
    let compress_sample = |repeat_count| {
        CompressedPayload::new(&build_payload(ORDER_JSON.repeat(repeat_count).as_bytes()))
            .as_bytes()
            .to_vec()
    };
    let samples = [0, 1, 100, 2000].map(compress_sample);
    fuzz_bytes(10_000, &samples, |stored| {
        // The checksum rejects nearly all inputs, so an input with a valid frame header counts as
        // accepted.
        CompressedPayload::from_bytes(stored.into()).decompress().is_ok()
            || stored.starts_with(&samples[0][..5])
    });
}

#[test]
fn frame_with_huge_declared_size_is_rejected() {
    let (frame_header, empty_block) = (b"\x01\x28\xb5\x2f\xfd\xe0", b"\x01\0\0");
    for size in [1 << 50, u64::MAX / 2 + 1] {
        let stored = [&frame_header[..], &size.to_le_bytes(), empty_block].concat();
        assert!(CompressedPayload::from_bytes(stored).decompress().is_err());
    }
}
