//! Accumulates text into lines. Used by both the Markdown and the HTML parser.

use std::mem::take;

use hookrelay_model::text::is_control;
use linkify::{LinkFinder, LinkKind};

use super::{Line, LineKind, ListMarker, MAX_LINK_LENGTH, Style, TextRun, sanitize_link};

/// Deeper indentation would leave too little width for text on a phone.
const MAX_LIST_DEPTH: usize = 4;

#[derive(Default)]
pub struct LineBuilder {
    pub style: Style,
    pub quote_depth: usize,
    line_kind: LineKind,
    /// For each open list, the marker of its next item.
    open_lists: Vec<ListMarker>,
    /// The marker that the next line gets, if it starts a list item.
    pending_list_marker: Option<ListMarker>,
    needs_blank_line: bool,
    runs: Vec<TextRun>,
    lines: Vec<Line>,
    estimated_size: usize,
}

impl LineBuilder {
    /// Approximate rendered size of the lines so far, in bytes.
    pub fn estimated_size(&self) -> usize {
        self.estimated_size
    }

    pub fn finish(mut self) -> Vec<Line> {
        self.flush_line_if_nonempty();
        self.lines
    }

    pub fn push_text(&mut self, text: &str) {
        for (index, part) in text.split('\n').enumerate() {
            if index > 0 {
                self.push_line_break();
            }
            let mut part = part.replace('\t', if self.is_in_code_block() { "    " } else { " " });
            part.retain(|character| !is_control(character));
            let is_after_space = self.runs.last().is_none_or(|run| run.text.ends_with(' '));
            let part =
                if is_after_space && !self.is_in_code_block() { part.trim_start() } else { &part };
            self.push_run(part, self.style.clone());
        }
    }

    fn push_run(&mut self, text: &str, style: Style) {
        self.estimated_size += text.len();
        match self.runs.last_mut() {
            _ if text.is_empty() => {}
            Some(last_run) if last_run.style == style && !style.is_cell_separator => {
                last_run.text.push_str(text)
            }
            _ => {
                self.estimated_size += style.link.as_ref().map_or(0, |link| link.len());
                self.runs.push(TextRun { text: text.into(), style });
            }
        }
    }

    /// Whether the text so far ends inside a bare URL.
    pub fn is_inside_url(&self) -> bool {
        let text =
            self.runs.last().filter(|run| run.style == self.style).map_or("", |run| &run.text);
        let tail = &text[text.floor_char_boundary(text.len().saturating_sub(MAX_LINK_LENGTH))..];
        tail.rsplit(' ').next().is_some_and(|word| word.contains("://"))
    }

    fn is_in_code_block(&self) -> bool {
        matches!(self.line_kind, LineKind::Code { .. })
    }

    pub fn push_line_break(&mut self) {
        match self.line_kind {
            LineKind::TableRow => self.push_text(" "),
            // Empty lines are kept only in code blocks.
            LineKind::Code { .. } if !self.runs.is_empty() || !self.needs_blank_line => {
                self.flush_line()
            }
            _ => self.flush_line_if_nonempty(),
        }
    }

    pub fn flush_line_if_nonempty(&mut self) {
        while let Some(last_run) = self.runs.last_mut() {
            last_run.text.truncate(last_run.text.trim_end().len());
            if !last_run.text.is_empty() && !last_run.style.is_cell_separator {
                return self.flush_line();
            }
            self.runs.pop();
        }
    }

    fn flush_line(&mut self) {
        let (runs, is_code) = (take(&mut self.runs), self.is_in_code_block());
        self.estimated_size += 1;
        self.lines.push(Line {
            kind: self.line_kind.clone(),
            has_blank_line_before: take(&mut self.needs_blank_line),
            is_quoted: self.quote_depth > 0 && !is_code,
            list_depth: if is_code { 0 } else { self.open_lists.len().min(MAX_LIST_DEPTH) },
            list_marker: self.pending_list_marker.take().filter(|_| !is_code),
            runs: if is_code { runs } else { runs.into_iter().flat_map(linkify_urls).collect() },
        });
    }

    /// Ends the current block and sets the `kind` of the following lines. Inside a list, only code
    /// blocks are separated by blank lines.
    pub fn start_block(&mut self, kind: LineKind) {
        self.flush_line_if_nonempty();
        self.needs_blank_line |= self.open_lists.is_empty() || self.is_in_code_block();
        self.line_kind = kind;
        self.needs_blank_line |= self.is_in_code_block();
    }

    pub fn push_horizontal_rule(&mut self) {
        self.start_block(LineKind::HorizontalRule);
        self.push_text("———");
        self.start_block(LineKind::Text);
    }

    pub fn start_list(&mut self, first_marker: ListMarker) {
        self.start_block(LineKind::Text);
        self.open_lists.push(first_marker);
    }

    pub fn end_list(&mut self) {
        self.flush_line_if_nonempty();
        self.open_lists.pop();
        self.pending_list_marker = None;
        self.start_block(LineKind::Text);
    }

    pub fn start_list_item(&mut self) {
        self.flush_line_if_nonempty();
        self.pending_list_marker =
            Some(self.open_lists.last().copied().unwrap_or(ListMarker::Bullet));
        if let Some(ListMarker::Number(next_number)) = self.open_lists.last_mut() {
            *next_number += 1;
        }
    }

    pub fn end_table_cell(&mut self) {
        if let Some(last_run) = self.runs.pop_if(|last_run| !last_run.style.is_cell_separator) {
            self.push_run(last_run.text.trim_end(), last_run.style);
        }
        self.push_run(" | ", Style { is_cell_separator: true, ..Style::default() });
    }
}

/// Converts bare URLs to links, so that no dialect escapes their characters.
fn linkify_urls(run: TextRun) -> Vec<TextRun> {
    if run.style.is_code || run.style.link.is_some() || !run.text.contains("://") {
        return vec![run];
    }
    let mut finder = LinkFinder::new();
    let spans = finder.kinds(&[LinkKind::Url]).spans(&run.text).map(|span| {
        let link = span.kind().and_then(|_| sanitize_link(span.as_str())).map(Into::into);
        TextRun { text: span.as_str().into(), style: Style { link, ..run.style.clone() } }
    });
    spans.collect()
}
