//! Tracks the values that are unknown because an event's body cannot be parsed, so that a rule
//! fails instead of reading a default.

use crate::{RuleError, build_operation_error};

/// The source of every minijinja error that an unreadable body causes.
#[derive(Debug, thiserror::Error)]
#[error("the body cannot be read")]
pub(crate) struct UnreadableBodyError;

#[derive(Clone, Debug)]
pub struct UnreadableBody {
    cause: String,
    /// The fields of `event` that the provider would have read from the body.
    defaulted_fields: Vec<&'static str>,
    /// The errors of the description templates that read the body.
    template_errors: Vec<RuleError>,
}

impl UnreadableBody {
    /// `cause` completes the sentence "the body cannot be read: …".
    pub fn new(cause: String, defaulted_fields: Vec<&'static str>) -> Self {
        Self { cause, defaulted_fields, template_errors: Vec::new() }
    }

    /// Returns an error if a template of the description needs the body.
    pub fn get_template_error(&self) -> Option<&RuleError> {
        self.template_errors.first()
    }

    /// Records that a template has set `field`, or has failed with `error` because of the body.
    pub(crate) fn record_template_result(&mut self, field: &str, error: Option<&RuleError>) {
        self.defaulted_fields.retain(|name| *name != field);
        self.template_errors.retain(|error| error.config_key != field);
        self.template_errors.extend(error.cloned());
    }

    /// Whether the value of `event.<field>` is unknown. A template can use a default title or URL,
    /// which a message would otherwise show, but an expression cannot decide by them.
    pub(crate) fn is_field_unknown(&self, field: &str, is_expression: bool) -> bool {
        self.template_errors.iter().any(|error| error.config_key == field)
            || self.defaulted_fields.contains(&field)
                && (is_expression || matches!(field, "type" | "severity"))
    }

    /// Says that the value `name` is unknown, and why.
    pub(crate) fn describe_unknown_value(&self, name: &str) -> String {
        format!("`{name}` is unknown, because the body cannot be read: {}", self.cause)
    }

    /// Builds a value that fails the rule that reads it.
    pub(crate) fn build_error_value(&self, name: &str) -> minijinja::Value {
        let error = build_operation_error(self.describe_unknown_value(name));
        error.with_source(UnreadableBodyError).into()
    }
}
