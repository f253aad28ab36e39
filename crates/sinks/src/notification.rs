//! The content that every notification sink shows for an event: title, body, link and footer.

use std::rc::Rc;

use hookrelay_model::{Description, Severity, Time, ValidationError};
use url::Url;

use crate::{
    Message,
    markdown::{self, Dialect, Line, Style, sanitize_link},
    text::{SizeLimit, truncate_to_line},
};

pub const DIGEST_EVENT_TYPE: &str = "digest";
const TITLE_LIMIT: SizeLimit = SizeLimit::utf16(256);
pub const NAME_LIMIT: SizeLimit = SizeLimit::utf16(80);
const TRUNCATION_NOTICE: &str = "… truncated";
const TRUNCATION_NOTICE_WITH_LINK: &str = "… truncated; open the title for the rest";

pub struct NotificationContent<'a> {
    pub message: &'a Message<'a>,
    /// The event's URL, if it is a safe HTTP or HTTPS URL.
    pub link: Option<String>,
    /// Whether the sink renders the title as a link.
    pub is_title_link: bool,
}

impl<'a> NotificationContent<'a> {
    pub fn new(message: &'a Message<'a>) -> Self {
        let link = message.description.url.as_deref().and_then(sanitize_link);
        Self { message, link: link.filter(|link| link.starts_with("http")), is_title_link: false }
    }

    pub fn severity(&self) -> Severity {
        self.message.description.severity
    }

    pub fn format_title(&self, limit: SizeLimit) -> String {
        format_event_title(self.message.description, limit)
    }

    /// Returns `provider / source / type`.
    pub fn format_provider_source_and_type(&self) -> String {
        let message = self.message;
        let names = [message.provider_name, message.source_name, &message.description.event_type];
        let names = names
            .into_iter()
            .map(|name| truncate_to_line(name, NAME_LIMIT))
            .filter(|name| !name.is_empty());
        names.collect::<Vec<_>>().join(" / ")
    }

    /// Returns the severity label and `provider / source / type`, for services that cannot show
    /// severity as a colour or priority.
    pub fn format_footer(&self) -> String {
        match get_severity_label(self.severity()) {
            Some(label) => format!("{label} · {}", self.format_provider_source_and_type()),
            None => self.format_provider_source_and_type(),
        }
    }

    /// Includes the link's host, because the URL comes from the event and is untrusted.
    pub fn format_link_label(&self) -> String {
        let url = self.link.as_deref().and_then(|link| Url::parse(link).ok());
        format!(
            "Open on {}",
            truncate_to_line(url.as_ref().and_then(Url::host_str).unwrap_or(""), NAME_LIMIT)
        )
    }

    pub fn build_link_line(&self) -> Option<Line> {
        let link = Some(Rc::from(self.link.as_deref()?));
        Some(Line::from_text(self.format_link_label(), Style { link, ..Style::default() }))
    }

    pub fn event_time(&self) -> Time {
        self.message.event_time()
    }

    pub fn color(&self) -> u32 {
        match self.severity() {
            Severity::Debug => 0x99AAB5,
            Severity::Info => 0x3498DB,
            Severity::Warning => 0xFEE75C,
            Severity::Error => 0xED4245,
            Severity::Critical => 0x8B0000,
        }
    }

    /// The key is stable across retries and changes on a replay, so that the service does not
    /// deduplicate the replay.
    pub fn build_idempotency_key(&self) -> String {
        let Message { delivery_id, generation, description, .. } = self.message;
        if description.event_type != DIGEST_EVENT_TYPE {
            return format!("{delivery_id}-{generation}");
        }
        // Before a crash, the digest leader may have been sent alone with the key above. The title
        // contains the event count, so its hash distinguishes the two messages.
        let title_hash = hookrelay_model::hash_parts(&[description.title.as_bytes()]);
        format!("{delivery_id}-{generation}-{}", hex::encode(&title_hash[..4]))
    }

    /// Renders the longest prefix of the body for which `render` returns `Some`. See
    /// [`markdown::render_to_fit`].
    pub fn render_to_fit<T>(
        &self,
        max_bytes: usize,
        render: impl Fn(&[Line]) -> Option<T>,
    ) -> Result<T, ValidationError> {
        let notice = if self.is_title_link && self.link.is_some() {
            TRUNCATION_NOTICE_WITH_LINK
        } else {
            TRUNCATION_NOTICE
        };
        markdown::render_to_fit(&self.message.description.body, max_bytes, notice, render)
    }

    pub fn render_body(
        &self,
        dialect: &Dialect,
        limit: SizeLimit,
    ) -> Result<String, ValidationError> {
        self.render_to_fit(limit.max_bytes(), |body| {
            limit.filter_within_limit(dialect.render(body))
        })
    }

    /// Renders the title, body, link and footer as one string, for services with a single text
    /// field.
    pub fn render_full_message(
        &self,
        dialect: &Dialect,
        limit: SizeLimit,
    ) -> Result<String, ValidationError> {
        self.render_to_fit(limit.max_bytes(), |body| {
            limit.filter_within_limit(dialect.render(&self.build_message_lines(body)))
        })
    }

    /// Returns the lines of the title, `body`, the link and the footer.
    pub fn build_message_lines(&self, body: &[Line]) -> Vec<Line> {
        let mut lines = vec![Line::from_text(
            self.format_title(TITLE_LIMIT),
            Style { is_bold: true, ..Style::default() },
        )];
        lines.extend_from_slice(body);
        if let Some(first_body_line) = lines.get_mut(1) {
            first_body_line.has_blank_line_before = true;
        }
        lines.extend(self.build_link_line());
        let footer_line =
            Line::from_text(self.format_footer(), Style { is_italic: true, ..Style::default() });
        lines.push(Line { has_blank_line_before: self.link.is_none(), ..footer_line });
        lines
    }

    /// Returns `text`, or `provider / source / type` if it is blank. Push services reject an empty
    /// message or substitute their own.
    pub fn replace_blank_text(&self, text: String) -> String {
        if text.trim().is_empty() { self.format_provider_source_and_type() } else { text }
    }
}

/// Returns a single-line title. It is never empty, because many services reject an empty title.
pub fn format_event_title(event: &Description, limit: SizeLimit) -> String {
    let candidates = [&event.title, &event.event_type].into_iter();
    let mut lines = candidates.map(|text| truncate_to_line(text, limit));
    lines.find(|title| !title.is_empty()).unwrap_or_else(|| "Event".into())
}

/// Returns a label for `Warning` and above.
pub fn get_severity_label(severity: Severity) -> Option<&'static str> {
    match severity {
        Severity::Debug | Severity::Info => None,
        Severity::Warning => Some("🟡 warning"),
        Severity::Error => Some("🔴 error"),
        Severity::Critical => Some("🚨 critical"),
    }
}
