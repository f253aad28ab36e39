//! Fuzz tests for JSON, units, ids and HMAC schemes.
#![cfg(test)]

use std::{fmt::Debug, str::FromStr};

use bytes::Bytes;
use hookrelay_fuzz::{fuzz_bytes, fuzz_text};
use hookrelay_model::{
    ByteSize, EventId, Interval, Json, JsonKind, Rate, Secret, Time,
    hmac::{HmacScheme, SignedMessage},
};
use serde_json::{Value, value::RawValue};

const ORDER_JSON: &str = r#"{"id": 9007199254740993, "total": 1250, "price": "5.00", "note": null,
    "huge": 1234567890123456789012345678901234567890123, "paid": true, "currency": "usd",
    "created": 1798902245, "tags": ["a", "b"], "link": "https://a.example/x y", "rate": -1.5e3,
    "customer": {"name": "A *b* \"c\"\n\u00e9\ud83d\ude00"}, "items": [{"n": 1}, {"n": 7}, {}]}"#;

fn assert_json_matches(json: &Json, expected: &Value) {
    match expected {
        Value::Null => assert_eq!(json.kind(), JsonKind::Null),
        Value::Bool(_) => assert_eq!(json.as_text().unwrap(), expected.to_string()),
        Value::Number(number) => {
            assert_eq!(json.as_text().unwrap().parse().ok().as_ref(), Some(number))
        }
        Value::String(text) => assert_eq!(json.as_text().unwrap(), *text),
        Value::Array(items) => {
            assert_eq!((json.kind(), json.items().len()), (JsonKind::Array, items.len()));
            items.iter().enumerate().for_each(|(index, item)| {
                assert_json_matches(json.get_path(&index.to_string()), item)
            });
        }
        Value::Object(members) => {
            assert_eq!(json.kind(), JsonKind::Object);
            assert!(json.members().all(|(key, _)| members.contains_key(&*key)));
            for (key, member) in members {
                assert_json_matches(json.get(key), member);
                let suffixed_key = format!("{key}\\");
                let is_present = json.get(&suffixed_key).kind() != JsonKind::Missing;
                assert_eq!(is_present, members.contains_key(&suffixed_key));
            }
        }
    }
}

fn assert_valid_recursively(json: &Json) {
    assert!(serde_json::from_slice::<&RawValue>(json.raw()).is_ok());
    json.as_text();
    json.items().chain(json.members().map(|(_, member)| member)).for_each(assert_valid_recursively);
}

#[test]
fn fuzz_lazy_json_matches_serde_json() {
    let samples =
        [ORDER_JSON, r#"{"a":1,"\u0061":[2],"a\\":{"":"\/"}}"#, " [[],1e2,\"\"]\n", "\u{feff}-0.1"];
    fuzz_bytes(10_000, &samples, |input| {
        let json = Json::parse(Bytes::copy_from_slice(input));
        let text = str::from_utf8(input).unwrap_or_default().trim_start_matches('\u{feff}');
        let text = text.trim_ascii();
        assert_eq!(json.is_some(), serde_json::from_str::<&RawValue>(text).is_ok());
        // `Json` also accepts input that `Value` rejects: lone surrogates, huge numbers and deep
        // nesting.
        json.inspect(|json| match serde_json::from_str(text) {
            Ok(expected) => assert_json_matches(json, &expected),
            Err(_) => assert_valid_recursively(json),
        })
        .is_some()
    });
}

/// Asserts that any parsed value formats to a string that is unchanged by parsing and formatting
/// again.
fn assert_round_trips<T: FromStr<Err: Debug> + ToString>(samples: &[&str]) {
    fuzz_text(5000, samples, |text| {
        let Ok(formatted_text) = text.parse::<T>().map(|value| value.to_string()) else {
            return false;
        };
        assert_eq!(formatted_text.parse::<T>().unwrap().to_string(), formatted_text);
        true
    });
}

#[test]
fn fuzz_units_times_and_ids_round_trip() {
    assert_round_trips::<Interval>(&["250ms", "1h 30m", "1.5s", "PT5M", "3 days", "2w"]);
    assert_round_trips::<ByteSize>(&["25MiB", "100 kB", "4096", "1.5 GB"]);
    assert_round_trips::<Rate>(&["2/s", "30 / min", "25/5m", "1/1h 30m"]);
    assert_round_trips::<Time>(&["2027-01-02T15:04:05Z", "1969-12-31 23:59:59.9999+05:30"]);
    assert_round_trips::<EventId>(&["evt_0e0123456789abcd0123456789ab"]);
}

#[test]
fn fuzz_hmac_scheme_verifies_only_signed_body() {
    let samples = [
        r#"{"header":"x-sig","prefix":"v1=","timestamp_prefix":"t=","signed":"{timestamp}.{body}"}"#,
        r#"{"header":"x-sig","hash":"sha1","encoding":"base64","separator":" ","prefix":"v1,"}"#,
        r#"{"header":"x-sig","id_header":"x-id","timestamp_header":"x-time","separator":";",
            "timestamp_format":"rfc3339","signed":"{id}:{timestamp}:{body}","encoding":"base64url"}"#,
    ];
    fuzz_text(20_000, &samples, |text| {
        let Ok(scheme) = serde_json::from_str::<HmacScheme>(text) else { return false };
        let (signer, mut headers) =
            (scheme.to_signer(&["a", "b"].map(Secret::new)), Default::default());
        signer.sign("id", b"body", Time(1_800_000_000_000), &mut headers);
        let get_verification_error = |body| {
            signer.verify(&headers, SignedMessage { body, ..SignedMessage::default() }).err()
        };
        assert_eq!(get_verification_error(b"body"), None);
        assert!(get_verification_error(b"bodY").is_some());
        true
    });
}
