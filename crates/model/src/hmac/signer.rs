use std::{fmt, sync::Arc, time::Duration};

use aws_lc_rs::{constant_time, hmac};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::HmacScheme;
use crate::{Secret, Time};

/// Why a request failed verification. Contains no secret and no text from the request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VerificationError {
    #[error("header {0} is missing")]
    MissingHeader(HeaderName),
    #[error("header {0} is malformed")]
    MalformedHeader(HeaderName),
    #[error("field {0} is missing or malformed")]
    InvalidField(&'static str),
    #[error("timestamp is {0} s old")]
    TimestampTooOld(u64),
    #[error("timestamp is {0} s ahead")]
    TimestampInFuture(u64),
    #[error("signature mismatch")]
    SignatureMismatch,
    #[error("wrong credentials")]
    WrongCredentials,
}

pub fn get_required_header<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<&'a str, VerificationError> {
    let value = headers.get(name).ok_or_else(|| VerificationError::MissingHeader(name.clone()))?;
    str::from_utf8(value.as_bytes()).map_err(|_| VerificationError::MalformedHeader(name.clone()))
}

/// Fails if `signed_at` differs from `now` by more than `tolerance`. Compares whole seconds, the
/// precision of most providers.
pub fn check_timestamp_age(
    signed_at: Time,
    now: Time,
    tolerance: Duration,
) -> Result<(), VerificationError> {
    match now.unix_seconds().abs_diff(signed_at.unix_seconds()) {
        skew_seconds if skew_seconds <= tolerance.as_secs() => Ok(()),
        skew_seconds if signed_at < now => Err(VerificationError::TimestampTooOld(skew_seconds)),
        skew_seconds => Err(VerificationError::TimestampInFuture(skew_seconds)),
    }
}

/// The parts of a request, apart from its headers, that a signature may cover.
#[derive(Clone, Copy, Default)]
pub struct SignedMessage<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub body: &'a [u8],
}

/// The result of a successful verification.
pub struct VerifiedSignature<'a> {
    /// The key that matched.
    pub key: &'a hmac::Key,
    /// The signed timestamp, if the scheme has one.
    pub signed_at: Option<Time>,
}

/// Signs and verifies messages with an HMAC scheme and its keys.
#[derive(Clone)]
pub struct HmacSigner {
    scheme: Arc<HmacScheme>,
    keys: Arc<[hmac::Key]>,
}

impl HmacScheme {
    /// Derives a key from each of `secrets`. Reuse the signer to avoid deriving keys for each
    /// event.
    pub fn to_signer(&self, secrets: &[Secret]) -> HmacSigner {
        let keys =
            secrets.iter().map(|secret| self.hash.create_key(&self.decode_key(secret))).collect();
        HmacSigner { scheme: Arc::new(self.clone()), keys }
    }
}

impl HmacSigner {
    pub fn scheme(&self) -> &HmacScheme {
        &self.scheme
    }

    /// Sets the scheme's signature, timestamp and id headers. If the scheme has a `separator`,
    /// every secret signs; otherwise only the first.
    pub fn sign(&self, message_id: &str, body: &[u8], now: Time, headers: &mut HeaderMap) {
        self.sign_message(
            message_id,
            SignedMessage { body, ..SignedMessage::default() },
            now,
            headers,
        );
    }

    pub fn sign_message(
        &self,
        message_id: &str,
        message: SignedMessage,
        now: Time,
        headers: &mut HeaderMap,
    ) {
        let scheme = self.scheme();
        let timestamp = scheme.timestamp_format.format_time(now);
        let mut header_value = String::with_capacity(96);
        if let Some(prefix) = &scheme.timestamp_prefix {
            header_value.extend([prefix.as_str(), &timestamp]);
        }
        let signature_count = if scheme.separator.is_some() { self.keys.len() } else { 1 };
        for key in self.keys.iter().take(signature_count) {
            header_value.extend(scheme.separator.filter(|_| !header_value.is_empty()));
            let tag = self.compute_tag(key, message_id, &timestamp, message);
            header_value.extend([scheme.prefix.as_str(), &scheme.encoding.encode(tag.as_ref())]);
        }
        for (name, value) in [
            (Some(&scheme.header), header_value.as_str()),
            (scheme.timestamp_header.as_ref(), &timestamp),
            (scheme.id_header.as_ref(), message_id),
        ] {
            if let Some(name) = name
                && let Ok(value) = HeaderValue::from_str(value)
            {
                headers.insert(name, value);
            }
        }
    }

    /// Succeeds if any signature in `headers` matches any key.
    pub fn verify(
        &self,
        headers: &HeaderMap,
        message: SignedMessage,
    ) -> Result<VerifiedSignature<'_>, VerificationError> {
        let scheme = self.scheme();
        let header_value = get_required_header(headers, &scheme.header)?;
        let build_malformed_error =
            |name: &HeaderName| VerificationError::MalformedHeader(name.clone());
        let iter_header_items =
            || header_value.split(|c| Some(c) == scheme.separator).map(str::trim_ascii);

        let (timestamp, signed_at) = if scheme.signed_template.contains("{timestamp}") {
            let timestamp_header = scheme.timestamp_header.as_ref().unwrap_or(&scheme.header);
            let timestamp_text = match &scheme.timestamp_prefix {
                Some(prefix) => {
                    iter_header_items().find_map(|item| item.strip_prefix(prefix)).unwrap_or("")
                }
                None => get_required_header(headers, timestamp_header)?,
            };
            (
                timestamp_text,
                Some(
                    scheme
                        .timestamp_format
                        .parse_time(timestamp_text)
                        .ok_or_else(|| build_malformed_error(timestamp_header))?,
                ),
            )
        } else {
            ("", None)
        };
        let message_id =
            scheme.id_header.as_ref().map_or(Ok(""), |name| get_required_header(headers, name))?;

        let signatures: Vec<_> = iter_header_items()
            .filter_map(|item| {
                item.strip_prefix(&scheme.prefix).or(scheme.prefix_optional.then_some(item))
            })
            // Supabase joins its space-separated list with ", ".
            .filter_map(|text| scheme.encoding.decode(text.trim_end_matches(',')))
            .collect();
        if signatures.is_empty() {
            return Err(build_malformed_error(&scheme.header));
        }
        let key_matches = |key: &&hmac::Key| {
            let tag = self.compute_tag(key, message_id, timestamp, message);
            let equals_tag =
                |signature| constant_time::verify_slices_are_equal(tag.as_ref(), signature).is_ok();
            signatures.iter().map(Vec::as_slice).any(equals_tag)
        };
        self.keys
            .iter()
            .find(key_matches)
            .map(|key| VerifiedSignature { key, signed_at })
            .ok_or(VerificationError::SignatureMismatch)
    }

    fn compute_tag(
        &self,
        key: &hmac::Key,
        message_id: &str,
        timestamp: &str,
        message: SignedMessage,
    ) -> hmac::Tag {
        let mut context = hmac::Context::with_key(key);
        // After splitting at braces, even segments are literal text and odd segments are
        // placeholder names.
        for (index, segment) in self.scheme.signed_template.split(['{', '}']).enumerate() {
            context.update(match (index % 2, segment) {
                (0, "") => continue,
                (1, "body") => message.body,
                (1, "timestamp") => timestamp.as_bytes(),
                (1, "id") => message_id.as_bytes(),
                (1, "url") => message.url.as_bytes(),
                (1, "method") => message.method.as_bytes(),
                _ => segment.as_bytes(),
            });
        }
        context.sign()
    }
}

impl fmt::Debug for HmacSigner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HmacSigner").field("scheme", &self.scheme).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time(1_800_000_000_000);

    fn sign_headers(scheme: &HmacScheme, secrets: &[&str]) -> HeaderMap {
        let secrets: Vec<_> = secrets.iter().copied().map(Secret::new).collect();
        let mut headers = HeaderMap::new();
        scheme.to_signer(&secrets).sign("id", b"body", NOW, &mut headers);
        headers
    }

    fn verify_headers(
        scheme: &HmacScheme,
        secret: &str,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<(), VerificationError> {
        let signer = scheme.to_signer(&[Secret::new("unrelated"), Secret::new(secret)]);
        signer.verify(headers, SignedMessage { body, ..SignedMessage::default() }).map(|_| ())
    }

    #[test]
    fn verification_requires_matching_secret_and_body() {
        for scheme in [
            HmacScheme::standard(),
            HmacScheme::hex(),
            HmacScheme::timestamped(),
            HmacScheme::sha256(),
        ] {
            let headers = sign_headers(&scheme, &["new", "old"]);
            assert_eq!(verify_headers(&scheme, "new", &headers, b"body"), Ok(()));
            assert_eq!(
                verify_headers(&scheme, "old", &headers, b"body").is_ok(),
                scheme.separator.is_some()
            );
            assert_eq!(
                verify_headers(&scheme, "other", &headers, b"body"),
                Err(VerificationError::SignatureMismatch)
            );
            assert_eq!(
                verify_headers(&scheme, "new", &headers, b"bodY"),
                Err(VerificationError::SignatureMismatch)
            );
        }
    }

    #[test]
    fn standard_secret_is_decoded_only_with_prefix_and_valid_base64() {
        let sign_standard = |secret| sign_headers(&HmacScheme::standard(), &[secret]);
        assert_eq!(sign_standard("whsec_c2VjcmV0IQ=="), sign_standard("secret!"));
        assert_eq!(sign_standard("whsec_c2VjcmV0IQ"), sign_standard("secret!"));
        assert_ne!(sign_standard("c2VjcmV0IQ=="), sign_standard("secret!"));
        assert_ne!(sign_standard("whsec_"), sign_standard(""));
    }

    #[test]
    fn timestamp_tolerance_applies_to_past_and_future() {
        let check_offset = |offset_ms: i64| {
            check_timestamp_age(Time(NOW.0 + offset_ms), NOW, Duration::from_secs(300))
        };
        assert_eq!([check_offset(-300_000), check_offset(300_000)], [Ok(()), Ok(())]);
        assert_eq!(
            [check_offset(-301_000), check_offset(301_000)],
            [
                Err(VerificationError::TimestampTooOld(301)),
                Err(VerificationError::TimestampInFuture(301))
            ]
        );
    }
}
