//! The bodies and attachments of a message.

use hookrelay_model::hash_parts;
use mail_parser::{HeaderName, Message, MessageParser, MessagePart, PartFlags, decoders::charsets};
use serde::Serialize;

const MAX_HEADER_BYTES: usize = 256 << 10;
/// Maximum total size of the plain text parts that is decoded; `MAX_HTML_BYTES` is the same for
/// HTML parts. Only the first `MAX_TEXT_BYTES` of the text are used.
const MAX_PLAIN_BYTES: usize = 2 << 20;
const MAX_HTML_BYTES: usize = 6 << 20;
const MAX_DEPTH: usize = 64;
const MAX_PARTS: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Attachment {
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub content_type: String,
    /// Decoded size in bytes.
    pub size: usize,
}

#[derive(Default)]
pub(super) struct MimeContents<'a> {
    pub parsed_message: Message<'a>,
    /// All inline parts of each type, concatenated.
    pub plain_text: String,
    pub html: String,
    pub attachments: Vec<Attachment>,
    /// The hash of the name, type and encoded body of each of `attachments`.
    pub attachment_hashes: Vec<[u8; 32]>,
    /// Some content was omitted because it was malformed or exceeded a limit.
    pub is_malformed: bool,
    /// `plain_text` or `html` was truncated.
    pub is_truncated: bool,
    /// Why characters of a text part were replaced with U+FFFD.
    pub decoding_error: Option<&'static str>,
}

impl<'a> MimeContents<'a> {
    pub fn parse(raw: &'a [u8]) -> Self {
        let raw = raw.trim_prefix("\u{feff}".as_bytes());
        let parser = MessageParser::new()
            .max_header_size(MAX_HEADER_BYTES)
            .max_depth(MAX_DEPTH)
            .max_parts(MAX_PARTS)
            .max_encoded_nesting(0);
        let message = parser.parse(raw).unwrap_or_default();
        let limit_flags = PartFlags::LIMIT_REACHED | PartFlags::HEADER_LIMIT;
        let is_malformed = message.parts().any(|part| part.flags().intersects(limit_flags));
        let mut contents = Self { is_malformed, ..Self::default() };
        if has_email_headers(&message) {
            message.root().parts().for_each(|part| contents.add_part(part));
        } else if let Ok(text) = str::from_utf8(raw)
            && !text.contains('\0')
        {
            // Small devices and scripts send text with no headers at all.
            contents.plain_text = text[..text.floor_char_boundary(MAX_PLAIN_BYTES)].into();
        } else {
            contents.is_malformed = true;
        }
        Self { parsed_message: message, ..contents }
    }

    fn add_part(&mut self, part: MessagePart) {
        let content_type = part.content_type();
        // In `multipart/digest`, the default content type of a part is `message/rfc822`.
        let default_type =
            if part.is_message() { ("message", "rfc822") } else { ("text", "plain") };
        let is_inline = part.attachment_name().is_none()
            && !part.content_disposition().is_some_and(|disposition| disposition.is_attachment());
        let get_parameter =
            |name| content_type.and_then(|content_type| content_type.attribute(name));
        let has_parameter = |name, expected| {
            get_parameter(name).is_some_and(|value| value.eq_ignore_ascii_case(expected))
        };
        match content_type.map_or(default_type, |content_type| {
            (content_type.ctype(), content_type.subtype().unwrap_or("plain"))
        }) {
            ("multipart", _) => self.is_malformed |= part.children().len() == 0,
            ("text", "plain") if is_inline => {
                let text =
                    self.decode_text(part, MAX_PLAIN_BYTES.saturating_sub(self.plain_text.len()));
                let mut text = text.replace("\r\n", "\n");
                if has_parameter("format", "flowed") {
                    text =
                        text.replace(" \n", if has_parameter("delsp", "yes") { "" } else { " " });
                }
                self.plain_text.extend([&text, "\n\n"]);
            }
            ("text", "html") if is_inline => {
                let html = self.decode_text(part, MAX_HTML_BYTES.saturating_sub(self.html.len()));
                self.html.push_str(&html);
            }
            (main_type, subtype) => {
                let (name, content_type) =
                    (part.attachment_name(), format!("{main_type}/{subtype}"));
                self.attachment_hashes.push(hash_parts(&[
                    name.unwrap_or("").as_bytes(),
                    content_type.as_bytes(),
                    get_part_body(part),
                ]));
                let (name, size) = (name.map(String::from), part.decoded_len());
                self.attachments.push(Attachment { name, content_type, size });
            }
        }
    }

    fn decode_text(&mut self, part: MessagePart, max_bytes: usize) -> String {
        let bytes = part.encoding().decode(self.truncate_body(get_part_body(part), max_bytes));
        let charset =
            part.content_type().and_then(|content_type| content_type.attribute("charset"));
        let text = charsets::decode(charset.unwrap_or("utf-8").as_bytes(), &bytes);
        if text.contains(char::REPLACEMENT_CHARACTER) && text.as_bytes() != &*bytes {
            self.decoding_error = Some(match charset {
                Some(_) => "the text is not valid in its declared charset",
                None => "the text declares no charset, and is not valid UTF-8",
            });
        }
        text.into_owned()
    }

    /// Truncates `body` to `max_bytes`, at a line ending if possible, so that no escape sequence is
    /// split.
    fn truncate_body<'b>(&mut self, body: &'b [u8], max_bytes: usize) -> &'b [u8] {
        let Some(prefix) = body.get(..max_bytes).filter(|_| body.len() > max_bytes) else {
            return body;
        };
        self.is_truncated = true;
        let line_end_in_second_half =
            memchr::memrchr(b'\n', prefix).filter(|end| *end > max_bytes / 2);
        line_end_in_second_half.map_or(prefix, |end| &prefix[..=end])
    }
}

/// Whether `message` has a standard email header. A line such as `Priority: high` in a device's
/// plain text also parses as a header.
fn has_email_headers(message: &Message) -> bool {
    use HeaderName::{ContentType, Date, From, MessageId, Received, Subject, To};
    let common_headers = [Subject, From, To, Date, MessageId, Received, ContentType];
    common_headers.into_iter().any(|name| message.headers().contains(name))
}

/// Returns the body of `part`. Some scripts omit the blank line after the headers; the body then
/// starts at the first line that is not a header.
fn get_part_body<'a>(part: MessagePart<'a>) -> &'a [u8] {
    if !part.flags().contains(PartFlags::NO_BLANK_LINE) {
        return part.raw_body();
    }
    let is_header = |line: &&[u8]| {
        let first_word = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
        first_word.is_empty() || first_word.contains(&b':')
    };
    let header_lines = part.raw().split_inclusive(|byte| *byte == b'\n').take_while(is_header);
    &part.raw()[header_lines.map(<[u8]>::len).sum()..]
}
