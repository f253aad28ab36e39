//! Converts HTML embedded in Markdown to text.
//!
//! Only known HTML tags are removed: `Vec<String>`, `<nil>` and `<!channel>` stay as text.

use html5gum::{DefaultEmitter, Token, Tokenizer};

use super::{LineKind, ListMarker, builder::LineBuilder};

const HIDDEN_TAGS: &[&str] = &["head", "script", "style", "svg", "template"];
const LINE_TAGS: &[&str] = &["dd", "div", "dt", "figcaption", "summary", "tr"];
const BLOCK_TAGS: &[&str] = &[
    "article",
    "aside",
    "blockquote",
    "body",
    "caption",
    "center",
    "details",
    "dl",
    "figure",
    "footer",
    "header",
    "html",
    "main",
    "nav",
    "p",
    "section",
];
const INLINE_TAGS: &[&str] = &[
    "a",
    "abbr",
    "b",
    "big",
    "cite",
    "code",
    "col",
    "colgroup",
    "del",
    "em",
    "font",
    "g-emoji",
    "i",
    "img",
    "ins",
    "kbd",
    "mark",
    "meta",
    "picture",
    "q",
    "relative-time",
    "s",
    "samp",
    "small",
    "source",
    "span",
    "strike",
    "strong",
    "sub",
    "sup",
    "tbody",
    "tfoot",
    "thead",
    "time",
    "tt",
    "u",
    "var",
    "video",
    "wbr",
];

pub fn parse_html(source: &str, builder: &mut LineBuilder) {
    let slice_source = |start: usize, end: usize| source.get(start..end).unwrap_or("");
    // The name and start offset of a hidden element that is still open.
    let mut open_hidden_element: Option<(String, usize)> = None;
    let tokens = Tokenizer::new_with_emitter(source, DefaultEmitter::<usize>::new_with_span());
    for Ok(token) in tokens {
        let (name, is_start_tag, span) = match token {
            Token::StartTag(tag) => (tag.name, true, tag.span),
            Token::EndTag(tag) => (tag.name, false, tag.span),
            _ if open_hidden_element.is_some() => continue,
            Token::String(text) => {
                let text = String::from_utf8_lossy(&text.value);
                builder.push_text(if text.trim().is_empty() { " " } else { &text });
                continue;
            }
            Token::Comment(comment) => {
                let text = slice_source(comment.span.start, comment.span.end);
                builder.push_text(if text.ends_with("-->") { "" } else { text });
                continue;
            }
            Token::ProcessingInstruction(instruction) => {
                builder.push_text(slice_source(instruction.span.start, instruction.span.end));
                continue;
            }
            Token::Doctype(_) | Token::Error(_) => continue,
        };
        let name = String::from_utf8_lossy(&name);
        match &open_hidden_element {
            Some((open_name, _)) if !is_start_tag && *open_name == name => {
                open_hidden_element = None
            }
            Some(_) => {}
            None if is_start_tag && HIDDEN_TAGS.contains(&&*name) => {
                open_hidden_element = Some((name.into(), span.start))
            }
            None => handle_tag(&name, is_start_tag, slice_source(span.start, span.end), builder),
        }
    }
    // The element was never closed, so treat the tag as literal text.
    if let Some((_, start)) = open_hidden_element {
        builder.push_text(slice_source(start, source.len()));
    }
}

fn handle_tag(name: &str, is_start_tag: bool, source_text: &str, builder: &mut LineBuilder) {
    match (name, is_start_tag) {
        ("br", _) => builder.push_line_break(),
        ("hr", _) => builder.push_horizontal_rule(),
        ("ul", true) => builder.start_list(ListMarker::Bullet),
        ("ol", true) => builder.start_list(ListMarker::Number(1)),
        ("ul" | "ol", false) => builder.end_list(),
        ("li", true) => builder.start_list_item(),
        ("li", false) => builder.flush_line_if_nonempty(),
        ("td" | "th", true) => {}
        ("td" | "th", false) => builder.end_table_cell(),
        ("table", true) => builder.start_block(LineKind::TableRow),
        ("pre", true) => builder.start_block(LineKind::Code { language: "".into() }),
        ("h1" | "h2" | "h3" | "h4" | "h5" | "h6", true) => builder.start_block(LineKind::Heading),
        ("h1" | "h2" | "h3" | "h4" | "h5" | "h6" | "pre" | "table", false) => {
            builder.start_block(LineKind::Text)
        }
        _ if LINE_TAGS.contains(&name) => builder.flush_line_if_nonempty(),
        _ if BLOCK_TAGS.contains(&name) => builder.start_block(LineKind::Text),
        _ if INLINE_TAGS.contains(&name) => {}
        _ => builder.push_text(source_text),
    }
}
