//! Converts an event's Markdown to a service's markup in three steps: parse, truncate, render.
//!
//! A body is parsed into flat [`Line`]s that contain no markup. It is truncated in that form and
//! then rendered in a dialect, so truncation cannot break markup and text cannot become markup.

mod builder;
pub mod dialects;
mod html;
mod parse;
mod render;
mod truncate;

use std::rc::Rc;

pub use render::Dialect;
pub use truncate::render_to_fit;
use url::Url;

/// Every service accepts a link of this length, measured after escaping.
const MAX_LINK_LENGTH: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    pub kind: LineKind,
    pub has_blank_line_before: bool,
    pub is_quoted: bool,
    /// Number of enclosing lists.
    pub list_depth: usize,
    /// Set if the line starts a list item.
    pub list_marker: Option<ListMarker>,
    pub runs: Vec<TextRun>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum LineKind {
    #[default]
    Text,
    Heading,
    Code {
        language: Rc<str>,
    },
    /// Cells are separated by runs with [`Style::is_cell_separator`].
    TableRow,
    HorizontalRule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListMarker {
    Bullet,
    Number(u64),
}

/// Text in one style, with no line break or control character.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TextRun {
    pub text: String,
    pub style: Style,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Style {
    pub is_bold: bool,
    pub is_italic: bool,
    pub is_strikethrough: bool,
    pub is_code: bool,
    pub is_cell_separator: bool,
    /// A target returned by [`sanitize_link`].
    pub link: Option<Rc<str>>,
}

impl Line {
    /// Creates a paragraph with a single run.
    pub fn from_text(text: impl Into<String>, style: Style) -> Self {
        Self {
            has_blank_line_before: true,
            runs: vec![TextRun { text: text.into(), style }],
            ..Self::default()
        }
    }

    pub fn is_code(&self) -> bool {
        matches!(self.kind, LineKind::Code { .. })
    }

    pub fn to_plain_text(&self) -> String {
        self.runs.iter().map(|run| run.text.as_str()).collect()
    }
}

/// Splits `lines` into blocks: each is one code block, table, paragraph or list.
pub fn split_into_blocks(lines: &[Line]) -> impl Iterator<Item = &[Line]> {
    lines.chunk_by(|previous, next| {
        !next.has_blank_line_before
            && previous.kind == next.kind
            && previous.is_quoted == next.is_quoted
    })
}

/// Renders about the first 32 KiB of `markdown` for a web page. The result contains no HTML from
/// the input, and only sanitized links.
pub fn render_markdown_as_html(markdown: &str) -> String {
    let (lines, is_complete) = parse::parse_markdown(markdown, 32 << 10);
    dialects::HTML.render(&lines) + if is_complete { "" } else { " … truncated" }
}

/// Returns `target` if it is an `http`, `https` or `mailto` URL, with the characters that could end
/// a link early percent-encoded.
pub fn sanitize_link(target: &str) -> Option<String> {
    let url = Url::parse(target.get(..target.len().min(MAX_LINK_LENGTH + 1))?).ok()?;
    // Credentials can disguise the host, as in `https://bank.example@evil.example`.
    let has_credentials = !url.username().is_empty() || url.password().is_some();
    if has_credentials || !matches!(url.scheme(), "http" | "https" | "mailto") {
        return None;
    }
    let link = percent_encode(url.as_str(), " \"<>\\`|");
    let escape_count = link.matches(['&', '(', ')']).count();
    (target.len().max(link.len() + 4 * escape_count) <= MAX_LINK_LENGTH).then_some(link)
}

fn percent_encode(url: &str, characters: &str) -> String {
    characters.chars().fold(url.to_owned(), |url, character| {
        url.replace(character, percent_encoding::percent_encode_byte(character as u8))
    })
}
