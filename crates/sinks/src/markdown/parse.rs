//! Parses Markdown like a GitHub comment, where a single newline is a line break.

use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd};

use super::{Line, LineKind, ListMarker, Style, builder::LineBuilder, html, sanitize_link};

const OPTIONS: Options =
    Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH).union(Options::ENABLE_TASKLISTS);

/// Parses about the first `max_bytes` bytes. Returns the lines, and whether all of `markdown` was
/// parsed.
pub fn parse_markdown(markdown: &str, max_bytes: usize) -> (Vec<Line>, bool) {
    let markdown = markdown.trim_start_matches('\u{feff}');
    let prefix = &markdown[..markdown.floor_char_boundary(max_bytes)];
    let mut handler = EventHandler::default();
    for (event, range) in Parser::new_ext(prefix, OPTIONS).into_offset_iter() {
        // The output can outgrow the input: a multi-line link repeats its target on each line.
        if handler.builder.estimated_size() > 2 * max_bytes {
            return (handler.builder.finish(), false);
        }
        handler.handle_event(event, prefix.get(range).unwrap_or(""));
    }
    (handler.builder.finish(), prefix.len() == markdown.len())
}

#[derive(Default)]
struct EventHandler {
    builder: LineBuilder,
    open_spans: Vec<OpenSpan>,
    html_block: String,
}

/// An emphasis or link whose end tag has not been reached.
struct OpenSpan {
    outer_style: Style,
    /// The builder's estimated size when the span started.
    size_at_start: usize,
    /// Text to append when the span ends.
    closing_text: &'static str,
}

impl EventHandler {
    fn handle_event(&mut self, event: Event<'_>, source: &str) {
        let builder = &mut self.builder;
        match event {
            // `__init__` inside a bare URL is part of the URL, not emphasis.
            Event::Start(tag @ (Tag::Strong | Tag::Emphasis))
                if source.starts_with('_') && builder.is_inside_url() =>
            {
                let delimiter = if tag == Tag::Strong { "__" } else { "_" };
                builder.push_text(delimiter);
                self.open_spans.push(OpenSpan {
                    outer_style: builder.style.clone(),
                    size_at_start: 0,
                    closing_text: delimiter,
                });
            }
            Event::Start(tag) => self.handle_start_tag(tag),
            Event::End(tag) => self.handle_end_tag(tag),
            Event::Text(text)
            | Event::InlineMath(text)
            | Event::DisplayMath(text)
            | Event::FootnoteReference(text) => builder.push_text(&text),
            Event::Code(text) => {
                builder.style.is_code = true;
                builder.push_text(&text);
                builder.style.is_code = false;
            }
            Event::Html(source) => self.html_block.push_str(&source),
            Event::InlineHtml(source) => html::parse_html(&source, builder),
            Event::SoftBreak | Event::HardBreak => builder.push_line_break(),
            Event::Rule => builder.push_horizontal_rule(),
            Event::TaskListMarker(is_checked) => {
                builder.push_text(if is_checked { "☑ " } else { "☐ " })
            }
        }
    }

    fn handle_start_tag(&mut self, tag: Tag<'_>) {
        match tag {
            Tag::Paragraph | Tag::HtmlBlock => self.builder.start_block(LineKind::Text),
            Tag::Heading { .. } => self.builder.start_block(LineKind::Heading),
            Tag::CodeBlock(kind) => self
                .builder
                .start_block(LineKind::Code { language: get_code_language(&kind).into() }),
            Tag::Table(_) => self.builder.start_block(LineKind::TableRow),
            Tag::BlockQuote(_) => {
                self.builder.start_block(LineKind::Text);
                self.builder.quote_depth += 1;
            }
            Tag::List(first_number) => {
                self.builder.start_list(first_number.map_or(ListMarker::Bullet, ListMarker::Number))
            }
            Tag::Item => self.builder.start_list_item(),
            Tag::Strong | Tag::TableHead => self.start_span().is_bold = true,
            Tag::Emphasis => self.start_span().is_italic = true,
            Tag::Strikethrough => self.start_span().is_strikethrough = true,
            Tag::Link { link_type: LinkType::Email, dest_url, .. } => {
                self.start_link(&format!("mailto:{dest_url}"));
            }
            // An image becomes a link, because loading it would let its host track the reader.
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => self.start_link(&dest_url),
            _ => {}
        }
    }

    fn handle_end_tag(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Paragraph | TagEnd::Heading(_) | TagEnd::CodeBlock | TagEnd::Table => {
                self.builder.start_block(LineKind::Text);
            }
            TagEnd::HtmlBlock => {
                html::parse_html(&std::mem::take(&mut self.html_block), &mut self.builder);
                self.builder.start_block(LineKind::Text);
            }
            TagEnd::BlockQuote(_) => {
                self.builder.start_block(LineKind::Text);
                self.builder.quote_depth = self.builder.quote_depth.saturating_sub(1);
            }
            TagEnd::List(_) => self.builder.end_list(),
            TagEnd::TableCell => self.builder.end_table_cell(),
            TagEnd::TableRow => self.builder.flush_line_if_nonempty(),
            TagEnd::TableHead => {
                self.builder.flush_line_if_nonempty();
                self.end_span("");
            }
            TagEnd::Strong | TagEnd::Emphasis | TagEnd::Strikethrough => self.end_span(""),
            TagEnd::Link => self.end_span("link"),
            TagEnd::Image => self.end_span("image"),
            _ => {}
        }
    }

    fn start_span(&mut self) -> &mut Style {
        self.open_spans.push(OpenSpan {
            outer_style: self.builder.style.clone(),
            size_at_start: self.builder.estimated_size(),
            closing_text: "",
        });
        &mut self.builder.style
    }

    fn start_link(&mut self, target: &str) {
        let style = self.start_span();
        style.link = style.link.take().or_else(|| sanitize_link(target).map(Into::into));
    }

    fn end_span(&mut self, text_if_empty: &str) {
        if let Some(OpenSpan { outer_style, size_at_start, closing_text }) = self.open_spans.pop() {
            self.builder.push_text(if size_at_start == self.builder.estimated_size() {
                text_if_empty
            } else {
                closing_text
            });
            self.builder.style = outer_style;
        }
    }
}

fn get_code_language<'a>(kind: &'a CodeBlockKind<'_>) -> &'a str {
    match kind {
        CodeBlockKind::Fenced(name)
            if name.len() <= 20 && name.bytes().all(|byte| byte.is_ascii_alphanumeric()) =>
        {
            name
        }
        _ => "",
    }
}
