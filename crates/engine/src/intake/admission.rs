//! Decides whether a source accepts a request. HTTP, SMTP, re-verification and `hookrelay send` all
//! call [`admit_request`].

use std::{net::IpAddr, time::Duration};

use hookrelay_model::Time;
use hookrelay_providers::{ReceiveOutcome, ReceivedEvent};
use hookrelay_registry::CompiledSource;

/// Where a request comes from, which determines the checks that apply to it.
#[derive(Clone, Copy)]
pub enum RequestOrigin {
    /// An HTTP client at this address.
    HttpClient(IpAddr),
    /// The envelope from an SMTP client at this address. Only the message counts towards `rate`.
    SmtpEnvelope(IpAddr),
    /// The message of an SMTP envelope that has passed `allow_from`.
    SmtpMessage,
    /// The quarantine, which received the request from this address. `rate` does not apply, because
    /// an operator admits these requests in bulk.
    Quarantine(IpAddr),
    /// An admin who sends a sample. Neither `allow_from` nor `rate` applies.
    Operator,
}

/// Why a request is not admitted. `E` is the error of the verification function.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AdmissionError<E> {
    #[error("the source has `enabled = false`")]
    Disabled,
    #[error("the address is not in `allow_from`")]
    AddressNotAllowed,
    #[error("{0}")]
    Verification(E),
    /// Contains the delay until the source accepts another request.
    #[error("this source's rate limit was exceeded")]
    RateLimited(Duration),
}

/// The result of a successful verification.
pub trait VerificationOutcome {
    fn counts_towards_rate(&self) -> bool {
        true
    }
}

impl VerificationOutcome for ReceiveOutcome {
    fn counts_towards_rate(&self) -> bool {
        !matches!(self, Self::Handshake(_))
    }
}

impl VerificationOutcome for ReceivedEvent {}

impl VerificationOutcome for Vec<ReceivedEvent> {}

impl VerificationOutcome for () {}

/// Checks, in this order, that `source` is enabled, that it allows the client IP of `origin`, that
/// `verify` succeeds, and that the request is within the source's `rate`. The rate comes last, so
/// that forged requests cannot exhaust it.
pub fn admit_request<T: VerificationOutcome, E>(
    source: &CompiledSource,
    origin: RequestOrigin,
    now: Time,
    verify: impl FnOnce() -> Result<T, E>,
) -> Result<T, AdmissionError<E>> {
    if !source.config.is_enabled {
        return Err(AdmissionError::Disabled);
    }
    if let RequestOrigin::HttpClient(client_ip)
    | RequestOrigin::SmtpEnvelope(client_ip)
    | RequestOrigin::Quarantine(client_ip) = origin
        && !source.config.allows_client_ip(client_ip)
    {
        return Err(AdmissionError::AddressNotAllowed);
    }
    let verified_request = verify().map_err(AdmissionError::Verification)?;
    if let (RequestOrigin::HttpClient(_) | RequestOrigin::SmtpMessage, Some(rate)) =
        (origin, source.config.rate)
        && verified_request.counts_towards_rate()
    {
        source.rate_limiter.lock().try_acquire(rate, now).map_err(AdmissionError::RateLimited)?;
    }
    Ok(verified_request)
}
