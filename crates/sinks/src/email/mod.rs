//! Addresses and email content, shared by the `smtp` and `resend` sinks.

mod addresses;
mod html_body;
mod smtp_replies;

pub use addresses::{AddressSettings, Addresses};
use hookrelay_model::ValidationError;
pub use smtp_replies::interpret_reply;

use crate::{markdown::dialects::PLAIN, notification::NotificationContent, text::SizeLimit};

const SUBJECT_LIMIT: SizeLimit = SizeLimit::utf16(250);
/// Gmail clips messages larger than 102 KB.
const HTML_LIMIT: SizeLimit = SizeLimit::bytes(90_000);

/// Depends only on the event, so every attempt sends the same content.
pub struct EmailContent {
    pub subject: String,
    pub text: String,
    pub html: String,
}

impl EmailContent {
    pub fn new(content: &NotificationContent<'_>) -> Result<Self, ValidationError> {
        let title = content.format_title(SUBJECT_LIMIT);
        content.render_to_fit(HTML_LIMIT.max, |body| {
            Some(Self {
                html: HTML_LIMIT
                    .filter_within_limit(html_body::render_html_body(content, &title, body))?,
                text: PLAIN.render(&content.build_message_lines(body)) + "\n",
                // An email client would decode `=?…?=` (RFC 2047) into arbitrary bytes chosen by
                // the event's author.
                subject: title.replace("=?", "=\u{200b}?"),
            })
        })
    }
}
