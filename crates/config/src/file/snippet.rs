//! Extracts one line of a file for a diagnostic. Every token that is not known to be non-secret is
//! masked.

use std::ops::Range;

use toml_parser::lexer::TokenKind;

pub const MASK: &str = "***";

#[derive(Clone, Debug)]
pub struct SourceSnippet {
    /// The 1-based line number.
    pub line_number: usize,
    pub text: String,
    /// The part of `text` to underline.
    pub highlight: Range<usize>,
}

/// A TOML file, valid or not, split into tokens and lines.
pub struct TokenizedSource<'a> {
    text: &'a str,
    line_offsets: Vec<usize>,
    tokens: Vec<(TokenKind, Range<usize>)>,
}

impl<'a> TokenizedSource<'a> {
    pub fn new(text: &'a str) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset + 1);
        let tokens = toml_parser::Source::new(text).lex();
        let tokens = tokens.map(|token| (token.kind(), token.span().start()..token.span().end()));
        Self {
            text,
            line_offsets: [0].into_iter().chain(line_ends).collect(),
            tokens: tokens.collect(),
        }
    }

    /// Returns the line on which `highlight` starts. Keys and values are masked unless `is_visible`
    /// accepts their offset.
    pub fn build_snippet(
        &self,
        highlight: Range<usize>,
        is_visible: impl Fn(usize) -> bool,
    ) -> SourceSnippet {
        let (line_number, tokens) = self.find_line(highlight.start);
        let mut text = String::new();
        let mut output_highlight = 0..0;
        let mut is_after_mask = false;
        for (kind, span) in tokens {
            let token_text = self.text.get(span.clone()).unwrap_or_default();
            let output = match kind {
                TokenKind::Comment | TokenKind::Newline | TokenKind::Eof => "",
                TokenKind::Dot | TokenKind::Equals if is_after_mask => "",
                TokenKind::Atom if is_visible(span.start) => token_text,
                TokenKind::Atom if is_after_mask => "",
                TokenKind::Atom => MASK,
                _ if kind.encoding().is_none() => token_text,
                _ if is_visible(span.start) && !token_text.contains('\n') => token_text,
                _ => "\"***\"",
            };
            is_after_mask = output == MASK || is_after_mask && output.is_empty();
            text.push_str(output);
            if span.end <= highlight.start {
                output_highlight = text.len()..text.len();
            } else if span.start < highlight.end.max(highlight.start + 1) {
                output_highlight.end = text.len();
            }
        }
        text.truncate(text.trim_end().len());
        let highlight =
            output_highlight.start.min(text.len())..output_highlight.end.min(text.len());
        SourceSnippet { line_number, text, highlight }
    }

    /// Like `build_snippet`, for a file that does not parse, in which values cannot be identified.
    /// Shows only what looks like a table header, or like a config key before `=`.
    pub fn build_syntax_error_snippet(&self, highlight: Range<usize>) -> SourceSnippet {
        let (_, tokens) = self.find_line(highlight.start);
        let significant_tokens: Vec<_> =
            tokens.iter().filter(|(kind, _)| *kind != TokenKind::Whitespace).collect();
        let get_text = |span: &Range<usize>| self.text.get(span.clone()).unwrap_or_default();
        let is_header = significant_tokens
            .first()
            .is_some_and(|(kind, _)| *kind == TokenKind::LeftSquareBracket)
            && significant_tokens
                .iter()
                .take(3)
                .any(|(_, span)| matches!(get_text(span), "sources" | "sinks" | "ingest"));
        let mut visible_offsets = Vec::new();
        let mut is_key_position = true;
        let mut is_in_braces = false;
        for pair in significant_tokens.windows(2) {
            let [(kind, span), (next_kind, _)] = pair else { continue };
            let word = get_text(span);
            let is_key = is_key_position
                && *next_kind == TokenKind::Equals
                && word.len() <= 20
                && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
            let is_table_name = matches!(next_kind, TokenKind::Dot | TokenKind::RightSquareBracket);
            if is_key || is_header && is_table_name && *kind == TokenKind::Atom {
                visible_offsets.push(span.start);
            }
            is_in_braces |= *kind == TokenKind::LeftCurlyBracket;
            is_key_position =
                is_in_braces && matches!(kind, TokenKind::LeftCurlyBracket | TokenKind::Comma);
        }
        self.build_snippet(highlight, |offset| visible_offsets.binary_search(&offset).is_ok())
    }

    /// Returns the 1-based number and the tokens of the line that contains `offset`.
    fn find_line(&self, offset: usize) -> (usize, &[(TokenKind, Range<usize>)]) {
        // An error at the end of the file is attributed to the last non-blank line.
        let offset = offset.min(self.text.trim_end().len());
        let line_number = self.line_offsets.partition_point(|start| *start <= offset);
        let start_offset = self.line_offsets.get(line_number - 1).copied().unwrap_or(0);
        let end_offset = self.line_offsets.get(line_number).copied().unwrap_or(usize::MAX);
        let first_token_index = self.tokens.partition_point(|(_, span)| span.end <= start_offset);
        let end_token_index = self.tokens.partition_point(|(_, span)| span.start < end_offset);
        (line_number, self.tokens.get(first_token_index..end_token_index).unwrap_or_default())
    }
}
