//! The error for an invalid setting.

use std::fmt;

/// The maximum edit distance for a "did you mean" suggestion.
const MAX_EDIT_DISTANCE: usize = 2;
const MAX_LISTED_NAMES: usize = 100;

/// An invalid setting, with an optional hint on how to fix it. Never contains a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ValidationError {
    /// The keys and list indexes from the root to the setting.
    pub path: Vec<String>,
    pub message: String,
    pub hint: Option<String>,
    pub kind: ValidationErrorKind,
    pub detail: Option<ValidationErrorDetail>,
}

/// The class of a [`ValidationError`], so that no code has to read its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValidationErrorKind {
    /// A key that no settings struct has taken.
    UnknownKey,
    /// A name that is not one of the accepted ones, such as a provider or a sink type.
    UnknownValue,
    WrongType,
    /// A required key is absent.
    Missing,
    /// Any other error.
    Invalid,
}

/// Data from the message or hint of a [`ValidationError`], for code that rewords or ranks errors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ValidationErrorDetail {
    /// The known name that is nearest to an unknown one.
    Suggestion(String),
    /// The name of a required key that is absent.
    MissingField(String),
    ExpectedString,
    ExpectedFloat,
    ExpectedSequence,
    ExpectedMap,
}

impl ValidationError {
    /// Creates an error with an empty `path`. [`ValidationError::prepend_path`] attributes it to a
    /// key.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            path: Vec::new(),
            message: message.into(),
            hint: None,
            kind: ValidationErrorKind::Invalid,
            detail: None,
        }
    }

    /// The error that serde reports for an absent `key`.
    pub fn missing_field(key: &str) -> Self {
        Self::new(format!("missing field `{key}`"))
            .with_kind(ValidationErrorKind::Missing)
            .with_detail(ValidationErrorDetail::MissingField(key.into()))
    }

    pub fn with_kind(self, kind: ValidationErrorKind) -> Self {
        Self { kind, ..self }
    }

    fn with_detail(self, detail: ValidationErrorDetail) -> Self {
        Self { detail: Some(detail), ..self }
    }

    /// Inserts `key` at the start of `path`. Call it for the innermost key first.
    pub fn prepend_path(mut self, key: impl Into<String>) -> Self {
        self.path.insert(0, key.into());
        self
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// An error for a `name` that is not in `known_names`. The hint suggests the nearest name, or
    /// lists them all.
    pub fn unknown_name<'a>(
        noun: &str,
        name: &str,
        known_names: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let known_names: Vec<_> = known_names.into_iter().collect();
        let lowercase_name = name.to_lowercase();
        // Edit distance costs the product of both lengths, and `name` can be as long as a request.
        let candidates = known_names
            .iter()
            .filter(|candidate| lowercase_name.len() <= candidate.len() + 4 * MAX_EDIT_DISTANCE);
        let distances = candidates
            .map(|candidate| (strsim::osa_distance(&lowercase_name, candidate), candidate));
        let nearest_name = distances
            .min_by_key(|entry| entry.0)
            .filter(|entry| entry.0 <= MAX_EDIT_DISTANCE)
            .map(|entry| entry.1);
        let error = Self::new(format!("unknown {noun} `{name}`"))
            .with_kind(ValidationErrorKind::UnknownValue);
        match nearest_name {
            Some(nearest_name) => error
                .with_hint(format!("did you mean `{nearest_name}`?"))
                .with_detail(ValidationErrorDetail::Suggestion((*nearest_name).into())),
            None if !(1..=MAX_LISTED_NAMES).contains(&known_names.len()) => error,
            None => error.with_hint(format!("use one of: {}", known_names.join(", "))),
        }
    }
}

impl fmt::Display for ValidationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path.join("."))?;
        }
        f.write_str(&self.message)?;
        self.hint.as_ref().map_or(Ok(()), |hint| write!(f, " ({hint})"))
    }
}

impl<E: fmt::Display> From<serde_path_to_error::Error<E>> for ValidationError {
    fn from(error: serde_path_to_error::Error<E>) -> Self {
        use serde_path_to_error::Segment;
        let path = error.path().iter().filter_map(|segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } => Some(key.clone()),
            Segment::Enum { .. } | Segment::Unknown => None,
        });
        Self { path: path.collect(), ..parse_serde_message(error.inner().to_string()) }
    }
}

/// serde's errors have no structure, so this is the one function that interprets their text.
fn parse_serde_message(message: String) -> ValidationError {
    // The message includes the unexpected value, which may be a misplaced secret.
    if message.starts_with("invalid type: ")
        && let Some((_, expected_type)) = message.rsplit_once(", expected ")
    {
        let detail = match expected_type {
            "a string" => Some(ValidationErrorDetail::ExpectedString),
            "f64" => Some(ValidationErrorDetail::ExpectedFloat),
            "a sequence" => Some(ValidationErrorDetail::ExpectedSequence),
            "a map" => Some(ValidationErrorDetail::ExpectedMap),
            _ => None,
        };
        let error = ValidationError::new(format!("wrong type, expected {expected_type}"));
        return ValidationError { detail, ..error.with_kind(ValidationErrorKind::WrongType) };
    }
    match message
        .strip_prefix("missing field `")
        .and_then(|quoted_key| quoted_key.strip_suffix('`'))
    {
        Some(key) => ValidationError::missing_field(key),
        None => ValidationError::new(message),
    }
}

/// Returns the value in `choices` that is named `text`, ignoring case and surrounding whitespace.
pub fn parse_choice<T: Clone>(
    noun: &str,
    text: &str,
    choices: &[(&str, T)],
) -> Result<T, ValidationError> {
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    choice.map(|(_, value)| value.clone()).ok_or_else(|| {
        ValidationError::unknown_name(noun, text, choices.iter().map(|(name, _)| *name))
    })
}
