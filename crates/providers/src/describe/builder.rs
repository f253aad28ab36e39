use hookrelay_model::{
    Description, Json, Severity, Time, hmac::TimestampFormat, text::to_single_line,
};

use super::{
    DescribedEvent, EventContext, MAX_BODY_BYTES, code_block,
    format_string::{OutputMode, render_format},
    parse_web_url,
};

const MAX_TITLE_CHARS: usize = 250;
const MAX_TYPE_CHARS: usize = 500;
const MAX_LIST_ITEMS: usize = 10;
/// Upper bound for event times: RFC 3339 cannot represent the year 10000.
const MAX_TIME: Time = Time(253_402_000_000_000);

/// A declarative description: one format string for each part. Only `title` must render to
/// non-empty text.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub title: &'static str,
    /// Pairs of a label and a format string, rendered as a list.
    pub fields: &'static [(&'static str, &'static str)],
    pub body: &'static str,
    pub url: &'static str,
}

impl Layout {
    pub const fn with_title(title: &'static str) -> Self {
        Self { title, fields: &[], body: "", url: "" }
    }

    pub const fn fields(self, fields: &'static [(&'static str, &'static str)]) -> Self {
        Self { fields, ..self }
    }

    pub const fn body(self, body: &'static str) -> Self {
        Self { body, ..self }
    }

    pub const fn url(self, url: &'static str) -> Self {
        Self { url, ..self }
    }

    /// Renders the layout for `event`. `fields` precede `body`, so that an unclosed block in the
    /// provider's Markdown cannot include them.
    pub fn to_builder(self, event: EventContext<'_>) -> Option<DescriptionBuilder<'_>> {
        Some(
            event
                .start_description(self.title)?
                .add_fields(self.fields)
                .add_paragraph(self.body)
                .url_if_unset(self.url),
        )
    }
}

/// Builds a description. A part whose format string renders to nothing is omitted.
pub(crate) struct DescriptionBuilder<'a> {
    event: EventContext<'a>,
    described_event: DescribedEvent,
    is_in_list: bool,
}

impl<'a> DescriptionBuilder<'a> {
    pub fn new(event: EventContext<'a>, title: String) -> Self {
        let description = Description { title, ..Description::default() };
        Self {
            event,
            described_event: DescribedEvent { description, ..DescribedEvent::default() },
            is_in_list: false,
        }
    }

    /// Resolves subsequent paths relative to `json`.
    pub fn with_root(self, json: &'a Json) -> Self {
        Self { event: EventContext { json, ..self.event }, ..self }
    }

    /// Prepends the rendered `format` to the title.
    pub fn add_title_prefix(mut self, format: &str) -> Self {
        self.described_event
            .description
            .title
            .insert_str(0, &self.event.render(format).unwrap_or_default());
        self
    }

    /// Appends a paragraph.
    pub fn add_paragraph(self, format: &str) -> Self {
        let event = self.event;
        self.add_paragraph_from(event, format)
    }

    /// Appends a paragraph whose paths are resolved relative to `event`.
    pub fn add_paragraph_from(mut self, event: EventContext, format: &str) -> Self {
        let is_below_limit = self.described_event.description.body.len() <= MAX_BODY_BYTES;
        if let Some(text) = (event.include_body && is_below_limit)
            .then(|| render_format(event, format, OutputMode::Markdown))
            .flatten()
        {
            self.push_block(&text, false);
        }
        self
    }

    /// Appends a list item for each pair of a label and a format string.
    pub fn add_fields(mut self, labeled_formats: &[(&str, &str)]) -> Self {
        let labeled_formats = if self.event.include_body { labeled_formats } else { &[] };
        for (label, format) in labeled_formats {
            if let Some(value) = render_format(self.event, format, OutputMode::MarkdownLine) {
                self.push_block(&format!("- **{label}:** {value}"), true);
            }
        }
        self
    }

    /// Appends `fields` if the body is still empty.
    pub fn add_fields_if_body_empty(self, fields: &[(&str, &str)]) -> Self {
        if self.described_event.description.body.is_empty() {
            self.add_fields(fields)
        } else {
            self
        }
    }

    /// Appends the first `MAX_LIST_ITEMS` items of the array at `path`. Paths in `format` are
    /// relative to each item.
    pub fn add_list(mut self, path: &str, format: &str) -> Self {
        if !self.event.include_body {
            return self;
        }
        let items = self.event.json.get_path(path).items();
        let omitted_count = items.len().saturating_sub(MAX_LIST_ITEMS);
        for json in items.take(MAX_LIST_ITEMS) {
            if let Some(item) =
                render_format(EventContext { json, ..self.event }, format, OutputMode::MarkdownLine)
            {
                self.push_block(&format!("- {item}"), true);
            }
        }
        if omitted_count > 0 {
            self.push_block(&format!("- and {omitted_count} more"), true);
        }
        self
    }

    /// Appends `json`, indented, in a code block.
    pub fn add_json_code_block(self, json: &Json) -> Self {
        self.add_code_block(|max_bytes| code_block::render_json(json.raw(), max_bytes))
    }

    /// Appends the current JSON root in a code block, or the raw body if it is not JSON.
    pub fn add_payload_code_block(self) -> Self {
        let EventContext { json, payload, .. } = self.event;
        if json.raw().is_empty() {
            self.add_code_block(|max_bytes| {
                let text = crate::parse_body::decode_body(payload);
                code_block::render_bytes(text.as_ref().unwrap_or(&payload.body), max_bytes)
            })
        } else {
            self.add_json_code_block(json)
        }
    }

    /// Appends the payload if the body is still empty.
    pub fn add_payload_code_block_if_body_empty(self) -> Self {
        if self.described_event.description.body.is_empty() {
            self.add_payload_code_block()
        } else {
            self
        }
    }

    /// Sets the URL to the first alternative in `format` that is a valid web URL, unless a URL is
    /// already set.
    pub fn url_if_unset(mut self, format: &str) -> Self {
        let url = &mut self.described_event.description.url;
        if url.is_none() {
            let render_url = |alternative| parse_web_url(&self.event.render(alternative)?);
            *url = format.split(" || ").find_map(render_url).map(String::from);
        }
        self
    }

    pub fn severity(mut self, severity: Severity) -> Self {
        self.described_event.description.severity = severity;
        self
    }

    /// Sets the event's time, unless an earlier call has set it.
    pub fn time(mut self, format: &str, timestamp_format: TimestampFormat) -> Self {
        let time = self.event.render(format).and_then(|text| timestamp_format.parse_time(&text));
        let description = &mut self.described_event.description;
        description.time =
            description.time.or(time.filter(|time| (Time(1)..MAX_TIME).contains(time)));
        self
    }

    pub fn build(self) -> DescribedEvent {
        let Self { event, mut described_event, .. } = self;
        let Description { event_type, title, body, .. } = &mut described_event.description;
        let to_single_line_or_fallback =
            |text, max_chars, fallback: &str| match to_single_line(text, max_chars) {
                line if line.is_empty() => to_single_line(fallback.into(), max_chars),
                line => line,
            };
        *event_type =
            to_single_line_or_fallback(event.event_type.to_owned(), MAX_TYPE_CHARS, "webhook");
        *title = to_single_line_or_fallback(std::mem::take(title), MAX_TITLE_CHARS, event_type);
        if body.len() > MAX_BODY_BYTES {
            body.truncate(body.floor_char_boundary(MAX_BODY_BYTES - '…'.len_utf8()));
            body.push('…');
        }
        described_event
    }

    fn add_code_block(mut self, render: impl FnOnce(usize) -> String) -> Self {
        if self.event.include_body {
            let max_bytes =
                MAX_BODY_BYTES.saturating_sub(self.described_event.description.body.len() + 2);
            self.push_block(&render(max_bytes), false);
        }
        self
    }

    fn push_block(&mut self, block: &str, is_list_item: bool) {
        let body = &mut self.described_event.description.body;
        if !body.is_empty() {
            body.push_str(if is_list_item && self.is_in_list { "\n" } else { "\n\n" });
        }
        // Control characters are replaced, since removing one could join two runs of backticks.
        body.extend(block.replace("\r\n", "\n").chars().map(|c| match c {
            '\r' | '\n' => '\n',
            _ if c.is_control() && c != '\t' => '?',
            _ => c,
        }));
        self.is_in_list = is_list_item;
    }
}
