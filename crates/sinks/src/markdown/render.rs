//! Renders lines in a service's markup dialect.

use super::{Line, LineKind, ListMarker, Style, TextRun, split_into_blocks};

/// Breaks up a markup sequence without changing its appearance.
const ZERO_WIDTH_SPACE: char = '\u{200b}';

/// An opening and a closing delimiter.
type Delimiters = [&'static str; 2];

/// A service's markup syntax. Each function receives unescaped text and escapes it.
pub struct Dialect {
    pub format_text: fn(&str) -> String,
    pub format_inline_code: fn(&str) -> String,
    pub format_code_block: fn(language: &str, code: &str) -> String,
    pub format_link: fn(label: &str, target: &str) -> String,
    pub bold: Delimiters,
    pub italic: Delimiters,
    pub strikethrough: Delimiters,
    /// Surrounds a whole quotation.
    pub quote: Delimiters,
    /// Precedes each line of a quotation.
    pub quote_line_prefix: &'static str,
    pub bullet: &'static str,
    pub indent: &'static str,
    pub newline: &'static str,
}

impl Dialect {
    pub fn render(&self, lines: &[Line]) -> String {
        let mut output = String::new();
        let mut previous_line: Option<&Line> = None;
        for block in split_into_blocks(lines) {
            let first_line = &block[0];
            if let Some(previous_line) = previous_line {
                // Without a blank line, Markdown would continue the previous quotation.
                output += &self.newline.repeat(
                    if first_line.has_blank_line_before || previous_line.is_quoted { 2 } else { 1 },
                );
            }
            output += &self.render_block(block);
            previous_line = Some(first_line);
        }
        output
    }

    /// Renders one block from [`split_into_blocks`].
    pub fn render_block(&self, lines: &[Line]) -> String {
        let join_lines = |render_line: &dyn Fn(&Line) -> String, newline| {
            lines.iter().map(render_line).collect::<Vec<_>>().join(newline)
        };
        match lines.first() {
            Some(Line { kind: LineKind::Code { language }, .. }) => {
                (self.format_code_block)(language, &join_lines(&Line::to_plain_text, "\n"))
            }
            Some(Line { is_quoted: true, .. }) => {
                let render_quoted_line =
                    |line: &Line| [self.quote_line_prefix, &self.render_line(line)].concat();
                [self.quote[0], &join_lines(&render_quoted_line, self.newline), self.quote[1]]
                    .concat()
            }
            _ => join_lines(&|line| self.render_line(line), self.newline),
        }
    }

    fn render_line(&self, line: &Line) -> String {
        let text = match line.kind {
            LineKind::Heading => wrap_in_delimiters(self.bold, self.render_styled(&line.runs, 1)),
            _ => self.render_inline(&line.runs),
        };
        self.render_list_prefix(line) + &text
    }

    pub fn render_list_prefix(&self, line: &Line) -> String {
        let outer_indent = self.indent.repeat(line.list_depth.saturating_sub(1));
        match line.list_marker {
            Some(ListMarker::Bullet) => outer_indent + self.bullet,
            Some(ListMarker::Number(number)) => format!("{outer_indent}{number}. "),
            None => self.indent.repeat(line.list_depth),
        }
    }

    pub fn render_inline(&self, runs: &[TextRun]) -> String {
        self.render_styled(runs, 0)
    }

    /// Applies bold (`level` 0), italic (1) and strikethrough (2) recursively, starting at `level`.
    fn render_styled(&self, runs: &[TextRun], level: usize) -> String {
        let has_style =
            |style: &Style| [style.is_bold, style.is_italic, style.is_strikethrough][level];
        let Some(&delimiters) = [self.bold, self.italic, self.strikethrough].get(level) else {
            let link_groups = runs.chunk_by(|left, right| {
                left.style.link.is_some() && left.style.link == right.style.link
            });
            return link_groups.map(|runs| self.render_unstyled(runs)).collect();
        };
        let mut output = String::new();
        for runs in runs.chunk_by(|left, right| has_style(&left.style) == has_style(&right.style)) {
            let inner_text = self.render_styled(runs, level + 1);
            let segment = if has_style(&runs[0].style) {
                wrap_in_delimiters(delimiters, inner_text)
            } else {
                inner_text
            };
            // Two adjacent delimiters would be parsed as a different delimiter.
            if delimiters[0].starts_with('*') && output.ends_with('*') && segment.starts_with('*') {
                output.push(ZERO_WIDTH_SPACE);
            }
            output += &segment;
        }
        output
    }

    /// Renders one run, or all the runs of one link.
    fn render_unstyled(&self, runs: &[TextRun]) -> String {
        let text: String = runs.iter().map(|run| run.text.as_str()).collect();
        match &runs[0].style {
            _ if text.trim().is_empty() => text,
            Style { link: Some(target), .. } => {
                map_trimmed(&text, |trimmed| (self.format_link)(trimmed, target))
            }
            Style { is_code: true, .. } => map_trimmed(&text, self.format_inline_code),
            _ => (self.format_text)(&text),
        }
    }
}

fn wrap_in_delimiters([open, close]: Delimiters, text: String) -> String {
    if text.trim().is_empty() {
        text
    } else {
        map_trimmed(&text, |trimmed| [open, trimmed, close].concat())
    }
}

/// Applies `transform` to the trimmed `text` and keeps the surrounding whitespace outside, because
/// most dialects ignore a delimiter with a space on its inner side.
fn map_trimmed(text: &str, transform: impl Fn(&str) -> String) -> String {
    let (start, end) = (text.len() - text.trim_start().len(), text.trim_end().len());
    [&text[..start], &transform(text.trim()), &text[end..]].concat()
}
