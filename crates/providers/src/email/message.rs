//! A parsed email message.

use std::collections::HashSet;

use bytes::Bytes;
use hookrelay_model::{Json, Payload, Time, hmac::Encoding, text::to_single_line};
use mail_parser::{AddressList, HeaderName, Message, PartFlags};
use serde_json::json;

use super::{
    ENVELOPE_FROM_HEADER, EmailLink, EmailSettings, PRIMARY_LINK_HEADER, SLUG_HASHES_HEADER, html,
    links::{self, truncate_text},
    mime::{Attachment, MimeContents},
    token::redact_tokens,
};
use crate::{
    DedupeRule, ReceiveError, ReceivedEvent, dedupe_key::build_content_rule,
    describe::parse_web_url, parse_body,
};

const MAX_LINE_CHARS: usize = 998;
const MAX_URL_BYTES: usize = 8192;
const MAX_ADDRESSES: usize = 100;

/// Does not implement `Debug`, because its fields contain the route token. Its methods redact the
/// token.
pub struct ParsedEmail {
    raw: Bytes,
    token_hashes: TokenHashes,
    /// The envelope sender, and then every From and Sender address.
    senders: Vec<String>,
    plain_links: Vec<EmailLink>,
    /// Searched for links only on demand.
    html: String,
    attachments: Vec<Attachment>,
    summary: Json,
    dedupe_rule: DedupeRule,
}

/// The hashes of the route tokens to redact.
struct TokenHashes(Vec<[u8; 32]>);

impl TokenHashes {
    /// Collapses `text` to one line, removes URLs and redacts tokens.
    fn sanitize_line(&self, text: &str) -> String {
        let (text, _) = links::extract_links(truncate_text(text, 4 * MAX_LINE_CHARS));
        to_single_line(redact_tokens(&text, &self.0), MAX_LINE_CHARS)
    }
}

impl ParsedEmail {
    /// Parses the message `raw`. `recipients` are the settings of every source that it is addressed
    /// to.
    pub fn parse<'a>(
        raw: &Bytes,
        envelope_sender: &str,
        recipients: impl IntoIterator<Item = &'a EmailSettings>,
    ) -> Self {
        let hashes = recipients.into_iter().flat_map(|settings| &settings.redacted_slug_hashes);
        Self::parse_with_hashes(raw, envelope_sender, TokenHashes(hashes.copied().collect()))
    }

    /// Parses the message of a stored event. Does not need the source, which may have been changed
    /// or deleted.
    pub fn from_stored_payload(payload: &Payload) -> Self {
        let get_header = |name| payload.headers.get(name).unwrap_or("");
        let hashes = get_header(SLUG_HASHES_HEADER).split(' ');
        let hashes = hashes.filter_map(|hash| Encoding::Hex.decode(hash)?.try_into().ok());
        Self::parse_with_hashes(
            &payload.body,
            get_header(ENVELOPE_FROM_HEADER),
            TokenHashes(hashes.collect()),
        )
    }

    fn parse_with_hashes(raw: &Bytes, envelope_sender: &str, token_hashes: TokenHashes) -> Self {
        let MimeContents {
            parsed_message,
            plain_text,
            html,
            mut attachments,
            attachment_hashes,
            is_malformed,
            is_truncated,
            decoding_error,
        } = MimeContents::parse(raw);
        let (mut text, plain_links) = links::extract_links(&plain_text);
        if plain_text.trim().is_empty() {
            (text, _) = links::extract_links(&html::extract_text(&html).0);
        }
        for Attachment { name, content_type, .. } in &mut attachments {
            *name = name.as_deref().map(|name| token_hashes.sanitize_line(name));
            *content_type = token_hashes.sanitize_line(content_type);
        }
        let envelope_sender = envelope_sender.trim().trim_start_matches('<').trim_end_matches('>');
        let (subject, from) = (
            parsed_message.subject().unwrap_or(""),
            parsed_message.from().and_then(|addresses| addresses.first()),
        );
        let date = parsed_message.date().filter(|date| date.is_valid());
        let sanitize_optional_line =
            |text: Option<&str>| text.map(|text| token_hashes.sanitize_line(text));
        let list_addresses = |list: Option<AddressList>| -> Vec<_> {
            let addresses = list.into_iter().flat_map(|list| list.mailboxes()).take(MAX_ADDRESSES);
            addresses.filter_map(|mailbox| sanitize_optional_line(mailbox.address())).collect()
        };
        let mut summary = json!({
            "from": sanitize_optional_line(from.and_then(|from| from.address())),
            "from_name": sanitize_optional_line(from.and_then(|from| from.name())),
            "envelope_from": token_hashes.sanitize_line(envelope_sender),
            "to": list_addresses(parsed_message.to()),
            "cc": list_addresses(parsed_message.cc()),
            "subject": token_hashes.sanitize_line(subject),
            "text": redact_tokens(&text, &token_hashes.0),
            "date": date.map(|date| Time::from_unix_seconds(date.to_timestamp())),
            "message_id": sanitize_optional_line(parsed_message.message_id()),
            "attachments": attachments,
            "readable": !is_malformed,
        });
        let subject_error = (subject.contains(char::REPLACEMENT_CHARACTER))
            .then_some("the subject is neither valid UTF-8 nor a valid encoded word");
        if let Some(error) = decoding_error.or(subject_error) {
            summary["decoding_error"] = error.into();
        }
        let dedupe_rule = match (parsed_message.message_id(), date) {
            (Some(id), _) if !is_malformed && !is_truncated => {
                // The raw value, because a device may send a date that cannot be parsed.
                let date_header = parsed_message
                    .headers()
                    .iter()
                    .find(|header| matches!(header.name(), HeaderName::Date));
                build_content_rule(&[
                    id.as_bytes(),
                    date_header.map(|header| header.raw_value().trim_ascii()).unwrap_or_default(),
                    subject.as_bytes(),
                    plain_text.trim().as_bytes(),
                    html.trim().as_bytes(),
                    attachment_hashes.as_flattened(),
                ])
            }
            // Without a Message-ID or a Date, separate alerts from a device can be byte-identical.
            (None, None) => DedupeRule::Unique,
            _ => build_content_rule(&[raw]),
        };
        Self {
            raw: raw.clone(),
            senders: [envelope_sender]
                .into_iter()
                .chain(extract_authors(&parsed_message))
                .map(Into::into)
                .collect(),
            summary: parse_body::parse_json(summary.to_string().into()),
            token_hashes,
            plain_links,
            html,
            attachments,
            dedupe_rule,
        }
    }

    /// The value of `payload` in filters and templates.
    pub(crate) fn summary(&self) -> &Json {
        &self.summary
    }

    pub fn attachments(&self) -> &[Attachment] {
        &self.attachments
    }

    /// Returns the distinct links of the plain text and HTML bodies, with tokens redacted.
    pub fn list_links(&self) -> Vec<EmailLink> {
        let mut seen_links = HashSet::new();
        let redact_link = |link: EmailLink| EmailLink {
            url: redact_tokens(&link.url, &self.token_hashes.0),
            ..link
        };
        self.extract_unredacted_links()
            .map(redact_link)
            .filter(|link| seen_links.insert(link.clone()))
            .collect()
    }

    fn extract_unredacted_links(&self) -> impl Iterator<Item = EmailLink> {
        let (text, anchors) = html::extract_text(&self.html);
        let all_links =
            self.plain_links.iter().cloned().chain(anchors).chain(links::extract_links(&text).1);
        all_links
            .filter(|link| link.url.len() <= MAX_URL_BYTES)
            .map(|link| EmailLink { label: self.token_hashes.sanitize_line(&link.label), ..link })
    }

    /// Returns the URL of the links whose label is in `primary_link_labels`, if they all have the
    /// same URL and it contains no token.
    fn find_primary_link(&self, settings: &EmailSettings) -> Option<String> {
        if !settings.has_primary_link_labels() {
            return None;
        }
        let matching_links = self
            .extract_unredacted_links()
            .filter(|link| settings.is_primary_link_label(&link.label));
        let mut urls = matching_links.filter_map(|link| parse_web_url(&link.url)).map(String::from);
        let first_url = urls.next()?;
        let is_unambiguous = urls.all(|url| url == first_url);
        (is_unambiguous && redact_tokens(&first_url, &self.token_hashes.0) == first_url)
            .then_some(first_url)
    }

    fn to_event(&self, primary_link: Option<&str>) -> ReceivedEvent {
        let hashes: Vec<_> =
            self.token_hashes.0.iter().map(|hash| Encoding::Hex.encode(hash)).collect();
        let (hashes, get_field) = (hashes.join(" "), |name| self.summary.get(name).as_text());
        let sender = get_field("envelope_from").unwrap_or_default();
        let headers = [
            ("content-type", "message/rfc822"),
            (ENVELOPE_FROM_HEADER, &sender),
            (SLUG_HASHES_HEADER, &hashes),
            (PRIMARY_LINK_HEADER, primary_link.unwrap_or("")),
        ];
        let headers = headers.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        ReceivedEvent {
            payload: Payload { headers, query: String::new(), body: self.raw.clone() },
            json: self.summary.clone(),
            provider_event_id: get_field("message_id").map(String::from),
            dedupe_rule: self.dedupe_rule.clone(),
            single_use_token: None,
        }
    }
}

impl EmailSettings {
    /// Checks `allowed_senders` and converts `email` to an event of this source.
    pub fn receive(&self, email: &ParsedEmail) -> Result<ReceivedEvent, ReceiveError> {
        if !email.senders.iter().all(|sender| self.allows_sender(sender)) {
            return Err(ReceiveError::SenderNotAllowed);
        }
        Ok(email.to_event(email.find_primary_link(self).as_deref()))
    }
}

/// Returns every From and Sender address. A header without an address yields an empty string, which
/// no allowlist matches. Headers that exceed the size limit also yield one, because they could hide
/// another author.
fn extract_authors<'a>(parsed_message: &'a Message) -> impl Iterator<Item = &'a str> {
    let unparsed_marker =
        parsed_message.root_part().flags().contains(PartFlags::HEADER_LIMIT).then_some("");
    let headers = parsed_message
        .headers()
        .iter()
        .filter(|header| matches!(header.name(), HeaderName::From | HeaderName::Sender));
    let author_addresses = headers.flat_map(|header| {
        let addresses = header.value().as_address().into_iter().flat_map(|list| list.mailboxes());
        let header_addresses: Vec<_> =
            addresses.map(|mailbox| mailbox.address().unwrap_or("")).collect();
        if header_addresses.is_empty() { vec![""] } else { header_addresses }
    });
    author_addresses.chain(unparsed_marker)
}
