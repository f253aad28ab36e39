//! Determines at compile time the context of each placeholder: inside or outside a JSON string; in
//! Markdown text, code or a link; at the start of a URL or later.

use std::collections::{BTreeMap, HashSet};

use minijinja::machinery::{Instruction, Instructions};

use crate::output::EscapeMode;
use hookrelay_model::ValidationError;

/// The format of a template's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutputFormat {
    Text,
    Markdown,
    Url,
    Json,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum EscapeContext {
    Text,
    Prose { is_line_start: bool },
    CodeSpan { backtick_count: usize },
    CodeBlock { backtick_count: usize },
    Link { has_content: bool },
    Url { has_content: bool },
    Json,
    JsonString,
    JsonEscape,
}

impl OutputFormat {
    fn initial_context(self) -> EscapeContext {
        match self {
            Self::Text => EscapeContext::Text,
            Self::Markdown => EscapeContext::Prose { is_line_start: true },
            Self::Url => EscapeContext::Url { has_content: false },
            Self::Json => EscapeContext::Json,
        }
    }
}

/// Returns the escape mode of every `Emit` instruction, by following every control-flow path of the
/// template.
pub(crate) fn compute_escape_modes(
    instructions: &Instructions,
    format: OutputFormat,
) -> Result<BTreeMap<u32, EscapeMode>, ValidationError> {
    let has_table = (0..)
        .map_while(|index| instructions.get(index))
        .any(|instruction| matches!(instruction, Instruction::EmitRaw(text) if text.contains('|')));
    let mut escape_modes = BTreeMap::new();
    let mut visited_states = HashSet::new();
    let mut worklist = vec![(0, format.initial_context())];
    while let Some((index, mut context)) = worklist.pop() {
        if !visited_states.insert((index, context)) {
            continue;
        }
        let Some(instruction) = instructions.get(index) else {
            context.validate_end_of_template()?;
            continue;
        };
        match instruction {
            Instruction::EmitRaw(text) => context = context.advance_past_text(text)?,
            Instruction::Emit => {
                let mode = context.get_escape_mode(has_table)?;
                if escape_modes
                    .insert(index, mode)
                    .is_some_and(|previous_mode| previous_mode != mode)
                {
                    return Err(ValidationError::new(
                        "a placeholder needs different escaping in different branches",
                    )
                    .with_hint("open and close quotes, code and URLs in the same branch"));
                }
                context = context.advance_past_value();
            }
            Instruction::Jump(target) => {
                worklist.push((*target, context));
                continue;
            }
            Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::Iterate(target) => worklist.push((*target, context)),
            Instruction::BeginCapture(_) | Instruction::EndCapture => context.validate_capture()?,
            _ => {}
        }
        worklist.push((index + 1, context));
    }
    Ok(escape_modes)
}

impl EscapeContext {
    fn get_escape_mode(self, has_table: bool) -> Result<EscapeMode, ValidationError> {
        Ok(match self {
            Self::Text | Self::Prose { .. } => EscapeMode::Prose,
            Self::CodeSpan { .. } if has_table => EscapeMode::CodeSpanInTable,
            Self::CodeSpan { .. } => EscapeMode::CodeSpan,
            Self::CodeBlock { .. } => EscapeMode::CodeBlock,
            Self::Link { has_content: false } | Self::Url { has_content: false } => {
                EscapeMode::WholeUrl
            }
            Self::Link { .. } | Self::Url { .. } => EscapeMode::UrlPart,
            Self::Json => EscapeMode::JsonValue,
            Self::JsonString => EscapeMode::JsonString,
            Self::JsonEscape => {
                return Err(ValidationError::new("a placeholder follows a backslash")
                    .with_hint(r"write a backslash in JSON as \\"));
            }
        })
    }

    fn advance_past_value(self) -> Self {
        match self {
            Self::Link { .. } => Self::Link { has_content: true },
            Self::Url { .. } => Self::Url { has_content: true },
            other => other.with_line_start(false),
        }
    }

    fn with_line_start(self, is_line_start: bool) -> Self {
        match self {
            Self::Prose { .. } => Self::Prose { is_line_start },
            other => other,
        }
    }

    fn advance_past_text(mut self, text: &str) -> Result<Self, ValidationError> {
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            self = match (self, character) {
                (Self::Json, '"') | (Self::JsonEscape, _) => Self::JsonString,
                (Self::JsonString, '"') => Self::Json,
                (Self::JsonString, '\\') => Self::JsonEscape,
                (Self::Link { .. } | Self::Url { .. }, ' ' | '\t') => self,
                (Self::Link { .. }, ')' | '\n') => Self::Prose { is_line_start: character == '\n' },
                (Self::Url { .. }, '\r' | '\n') => self,
                (Self::Prose { .. }, '\\') => {
                    characters.next_if(char::is_ascii_punctuation);
                    self.advance_past_value()
                }
                (Self::Prose { .. }, ']') if characters.next_if_eq(&'(').is_some() => {
                    Self::Link { has_content: false }
                }
                (_, '`') => {
                    let extra_count = std::iter::from_fn(|| characters.next_if_eq(&'`')).count();
                    self.advance_past_backticks(1 + extra_count)
                }
                (Self::CodeSpan { backtick_count: ..3 }, '\n') => {
                    return Err(build_unclosed_code_error());
                }
                (_, '\n') => self.with_line_start(true),
                _ => self.advance_past_value(),
            };
        }
        Ok(self)
    }

    fn advance_past_backticks(self, run_length: usize) -> Self {
        let prose_context = Self::Prose { is_line_start: false };
        match self {
            Self::Prose { is_line_start: true } if run_length >= 3 => {
                Self::CodeBlock { backtick_count: run_length }
            }
            Self::Prose { .. } => Self::CodeSpan { backtick_count: run_length },
            Self::CodeSpan { backtick_count } if run_length == backtick_count => prose_context,
            // Also applies mid-line: if it is unclear whether the block has ended, escaping is
            // safer.
            Self::CodeBlock { backtick_count } if run_length >= backtick_count => prose_context,
            other => other.advance_past_value(),
        }
    }

    fn validate_end_of_template(self) -> Result<(), ValidationError> {
        match self {
            Self::CodeSpan { .. } => Err(build_unclosed_code_error()),
            Self::JsonString | Self::JsonEscape => {
                Err(ValidationError::new("a JSON string is not closed")
                    .with_hint("add the missing `\"`"))
            }
            _ => Ok(()),
        }
    }

    /// The output of a capturing block is emitted later, in an unknown context.
    fn validate_capture(self) -> Result<(), ValidationError> {
        match self {
            Self::Text | Self::Prose { .. } => Ok(()),
            _ => Err(ValidationError::new(
                "a `set` or `filter` block cannot be used in JSON, a URL or code",
            )
            .with_hint("use `{% set name = value %}`")),
        }
    }
}

fn build_unclosed_code_error() -> ValidationError {
    ValidationError::new("a backtick opens code that is not closed on its line")
        .with_hint(r"close it, or write a plain backtick as \`")
}
