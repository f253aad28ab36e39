use std::{
    fmt,
    path::{Path, PathBuf},
};

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use hookrelay_model::ValidationError;

use super::snippet::SourceSnippet;

/// All errors in a configuration. `Display` shows each offending line, with secrets masked.
#[derive(Clone)]
pub struct ConfigError {
    diagnostics: Vec<Diagnostic>,
    watched_files: Vec<PathBuf>,
}

#[derive(Clone)]
pub(super) struct Diagnostic {
    file: String,
    error: ValidationError,
    snippet: Option<SourceSnippet>,
}

impl Diagnostic {
    pub fn new(file: &Path, error: ValidationError) -> Self {
        Self { file: file.display().to_string(), error, snippet: None }
    }

    pub fn with_snippet(self, snippet: Option<SourceSnippet>) -> Self {
        Self { snippet, ..self }
    }

    fn line_number(&self) -> Option<usize> {
        self.snippet.as_ref().map(|snippet| snippet.line_number)
    }

    fn build_report(&self) -> Group<'_> {
        let title = ValidationError { hint: None, ..self.error.clone() }.to_string();
        let title = Level::ERROR.primary_title(title);
        let group = match &self.snippet {
            Some(snippet) => title.element(
                Snippet::source(&snippet.text)
                    .path(&self.file)
                    .line_start(snippet.line_number)
                    .annotation(AnnotationKind::Primary.span(snippet.highlight.clone())),
            ),
            None => title.element(Origin::path(&self.file)),
        };
        group.elements(self.error.hint.iter().map(|hint| Level::HELP.message(hint)))
    }
}

impl ConfigError {
    pub(super) fn new(mut diagnostics: Vec<Diagnostic>) -> Self {
        diagnostics.sort_by_key(Diagnostic::line_number);
        Self { diagnostics, watched_files: Vec::new() }
    }

    /// Creates a `ConfigError` from `errors` that have no source line.
    pub(crate) fn from_errors(
        file: &Path,
        errors: impl IntoIterator<Item = ValidationError>,
    ) -> Self {
        Self::new(errors.into_iter().map(|error| Diagnostic::new(file, error)).collect())
    }

    pub(super) fn with_watched_files(self, watched_files: Vec<PathBuf>) -> Self {
        Self { watched_files, ..self }
    }

    /// The files that the failed load read or looked for. A change to one of them may fix the
    /// error.
    pub fn watched_files(&self) -> &[PathBuf] {
        &self.watched_files
    }

    /// Formats the location, message and hint of the first error as one line.
    pub fn to_log_line(&self) -> String {
        let Some(first_diagnostic) = self.diagnostics.first() else { return String::new() };
        let line_suffix = first_diagnostic
            .line_number()
            .map(|line_suffix| format!(":{line_suffix}"))
            .unwrap_or_default();
        let suffix = match self.diagnostics.len() - 1 {
            0 => String::new(),
            other_count => format!("; and {other_count} more"),
        };
        format!("{}{line_suffix}: {}{suffix}", first_diagnostic.file, first_diagnostic.error)
            .replace(char::is_control, " ")
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let render_diagnostic =
            |diagnostic: &Diagnostic| Renderer::plain().render(&[diagnostic.build_report()]);
        f.write_str(
            &self.diagnostics.iter().map(render_diagnostic).collect::<Vec<_>>().join("\n\n"),
        )
    }
}

// Not derived: an entry of `watched_files` may be a secret that was written in place of a path.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ConfigError {}
