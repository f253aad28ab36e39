//! Interprets a mail server's replies.

use hookrelay_model::ResponseClass::{
    self, Busy, Delivered, EndpointRejected, PayloadRejected, Throttled, Unavailable,
};

use crate::SinkResponse;

const QUOTA_PHRASES: &[&str] =
    &["submissionquotaexceeded", "sending limit", "sending quota", "rate limit"];
const BLOCKLIST_PHRASES: &[&str] = &[
    "blocked using",
    "blocklist",
    "block list",
    "blacklist",
    "dnsbl",
    "spamhaus",
    "spamcop",
    "reputation",
];
/// `spam` alone is not among them, because it also occurs in refusals of an account or a network.
const CONTENT_PHRASES: &[&str] = &[
    "as spam",
    "spam message",
    "spam detected",
    "virus",
    "content rejected",
    "message size",
    "too big",
    "too large",
];

/// Returns the class of `response`, and advice unless it is a success.
///
/// A 5xx reply is blamed on the message only if it follows the message data and names the content
/// or the size. The addresses come from the settings, so other refusals affect every message.
pub fn interpret_reply(response: &SinkResponse) -> (ResponseClass, Option<&'static str>) {
    let contains_any = |phrases: &[&str]| phrases.iter().any(|text| response.body_contains(text));
    let (response_class, hint) = match (response.status, &parse_enhanced_code(response)[..]) {
        (200..=299, _) => return (Delivered, None),
        (400..=499, _) => (
            if matches!(response.status, 421 | 454) { Unavailable } else { Busy },
            "The server is temporarily unable to accept email.",
        ),
        (..500 | 600.., _) => return (Unavailable, None),
        (530 | 534 | 535 | 538, _) => {
            (EndpointRejected, "Check the credentials. Many providers require an app password.")
        }
        (_, code) if code == [5, 4, 5] || contains_any(QUOTA_PHRASES) => {
            (Throttled, "The sending quota is exhausted. Use a `digest`.")
        }
        (_, code) if code == [5, 2, 2] || contains_any(&["quota", "mailbox full"]) => {
            (Unavailable, "A mailbox is full, or the account has exceeded a quota.")
        }
        _ if contains_any(BLOCKLIST_PHRASES) => (
            Unavailable,
            "The server has this host on a blocklist. Request its removal, or use another server.",
        ),
        (552, _) if contains_any(&["too many recipients"]) => {
            (Busy, "Split `to` among several sinks.")
        }
        (_, code)
            if !response.is_before_message_data
                && (matches!(code, [5, 6, _] | [5, 3, 4] | [5, 2, 3])
                    || contains_any(CONTENT_PHRASES)) =>
        {
            (PayloadRejected, "The server rejected the content or the size of this message.")
        }
        _ if contains_any(&["helo", "ehlo"]) => {
            (EndpointRejected, "Set `ehlo_name` to the public DNS name of this host.")
        }
        (550 | 551 | 553, _) => {
            (EndpointRejected, "Check `to`, and that this login may send as `from`.")
        }
        (554, _) if contains_any(&["denied"]) => {
            (EndpointRejected, "The server denied relaying. Check the credentials and `from`.")
        }
        (554, _) if response.is_before_message_data => {
            (Unavailable, "The server refuses email from this host or account.")
        }
        (500..=504 | 521 | 555 | 556, _) => {
            (EndpointRejected, "Check the scheme and port in `url`.")
        }
        _ => (EndpointRejected, "If every email is refused, check that the account is active."),
    };
    (response_class, Some(hint))
}

/// Returns the numbers of the RFC 3463 status code that starts the reply text, or none. A substring
/// search would also match inside an IP address.
fn parse_enhanced_code(response: &SinkResponse) -> Vec<u16> {
    let text = String::from_utf8_lossy(&response.body);
    let numbers = text.split_whitespace().next().unwrap_or_default().split('.');
    numbers.map_while(|number| number.parse().ok()).collect()
}
