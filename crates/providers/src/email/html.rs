//! Extracts the text and links of an HTML body in one pass, without building a DOM.

use html5gum::{
    Span, Tokenizer,
    emitters::callback::{CallbackEmitter, CallbackEvent},
};

use super::links::{
    EmailLink, INVISIBLE_CHARS, MAX_LINKS, MAX_TEXT_BYTES, is_web_url, truncate_text,
};

const HIDDEN_TAGS: &[&str] =
    &["iframe", "noscript", "script", "style", "svg", "template", "title", "xml"];
const LINE_TAGS: &[&str] =
    &["article", "dd", "div", "dt", "footer", "header", "li", "section", "tr"];
const PARAGRAPH_TAGS: &[&str] =
    &["blockquote", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "ol", "p", "pre", "table", "ul"];

#[derive(Default)]
struct TextExtractor {
    text: String,
    links: Vec<EmailLink>,
    /// The name of the current start tag. `attribute_name` names the attribute whose value comes
    /// next.
    tag_name: String,
    attribute_name: Vec<u8>,
    open_hidden_tag: Option<String>,
    is_in_head: bool,
    is_preformatted: bool,
    /// The anchor of the last link is open, so text is appended to its label.
    is_in_anchor: bool,
    /// Used as the label if the anchor contains only an image.
    image_alt: String,
}

/// Returns the text and the anchors of `html`. URLs that are written in the text are not removed.
pub(super) fn extract_text(html: &str) -> (String, Vec<EmailLink>) {
    let mut extractor = TextExtractor::default();
    let mut emitter = CallbackEmitter::new(|event: CallbackEvent<'_>, _: Span<()>| {
        extractor.handle_event(event);
        (extractor.text.len() > MAX_TEXT_BYTES).then_some(())
    });
    emitter.naively_switch_states(true);
    // The tokenizer yields only when the text exceeds `MAX_TEXT_BYTES`.
    Tokenizer::new_with_emitter(html, emitter).next();
    extractor.close_anchor();
    (extractor.text, extractor.links)
}

impl TextExtractor {
    fn handle_event(&mut self, event: CallbackEvent<'_>) {
        let to_text = String::from_utf8_lossy;
        match event {
            CallbackEvent::EndTag { name } if self.open_hidden_tag.is_some() => {
                self.open_hidden_tag.take_if(|open_tag| open_tag.as_bytes() == name);
            }
            _ if self.open_hidden_tag.is_some() => {}
            CallbackEvent::OpenStartTag { name } => {
                self.handle_tag(&to_text(name), true);
                self.tag_name.replace_range(.., &to_text(name));
            }
            CallbackEvent::AttributeName { name } => name.clone_into(&mut self.attribute_name),
            CallbackEvent::AttributeValue { value } => {
                match (&*self.tag_name, &*self.attribute_name) {
                    ("a", b"href") => self.open_anchor(to_text(value).trim()),
                    ("img", b"alt") if self.is_in_anchor => self.image_alt = to_text(value).into(),
                    _ => {}
                }
            }
            CallbackEvent::CloseStartTag { self_closing } => {
                let is_empty_svg = self_closing && self.tag_name == "svg";
                if HIDDEN_TAGS.contains(&&*self.tag_name) && !is_empty_svg {
                    self.open_hidden_tag = Some(self.tag_name.clone());
                }
            }
            CallbackEvent::EndTag { name } => self.handle_tag(&to_text(name), false),
            CallbackEvent::String { .. } if self.is_in_head => {}
            CallbackEvent::String { value } => {
                self.append_text(truncate_text(&to_text(value), MAX_TEXT_BYTES))
            }
            _ => {}
        }
    }

    fn handle_tag(&mut self, name: &str, is_start_tag: bool) {
        // `</head>` is optional: the first tag that is not valid in `<head>` closes it.
        let belongs_in_head =
            || ["base", "link", "meta"].contains(&name) || HIDDEN_TAGS.contains(&name);
        self.is_in_head =
            if name == "head" { is_start_tag } else { self.is_in_head && belongs_in_head() };
        match name {
            "a" => return self.close_anchor(),
            "br" => self.text.push('\n'),
            "td" | "th" => self.append_text(" "),
            _ if LINE_TAGS.contains(&name) => self.ensure_trailing_newlines(1),
            _ if PARAGRAPH_TAGS.contains(&name) => self.ensure_trailing_newlines(2),
            _ => return,
        }
        self.append_to_label(" ");
        match name {
            "pre" => self.is_preformatted = is_start_tag,
            "li" if is_start_tag => self.text.push_str("• "),
            _ => {}
        }
    }

    fn ensure_trailing_newlines(&mut self, newline_count: usize) {
        self.text.truncate(self.text.trim_end_matches(' ').len());
        let existing_count =
            self.text.bytes().rev().take(newline_count).take_while(|b| *b == b'\n').count();
        self.text.push_str(&"\n\n"[existing_count..newline_count]);
    }

    fn append_text(&mut self, text: &str) {
        self.append_to_label(text);
        for c in text.chars().filter(|c| !INVISIBLE_CHARS.contains(c)) {
            // A zero-width non-joiner is significant inside a word, but is padding after a space.
            let is_padding = c == '\u{200c}' && self.text.ends_with([' ', '\n']);
            if self.is_preformatted || !(c.is_whitespace() || is_padding) {
                self.text.push(c);
            } else if !self.text.ends_with([' ', '\n']) {
                self.text.push(' ');
            }
        }
    }

    fn append_to_label(&mut self, text: &str) {
        if let Some(link) = self.links.last_mut().filter(|_| self.is_in_anchor) {
            link.label.push_str(text);
        }
    }

    fn open_anchor(&mut self, href: &str) {
        if !self.is_in_anchor && is_web_url(href) && self.links.len() < MAX_LINKS {
            self.links.push(EmailLink { label: String::new(), url: href.into() });
            self.is_in_anchor = true;
        }
    }

    fn close_anchor(&mut self) {
        let image_alt = std::mem::take(&mut self.image_alt);
        if self.is_in_anchor && self.links.last().is_some_and(|link| link.label.trim().is_empty()) {
            self.append_to_label(&image_alt);
        }
        self.is_in_anchor = false;
    }
}
