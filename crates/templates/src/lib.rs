//! Filters, expressions and templates, all written in Jinja over `payload`, `headers`,
//! `query` and `event`.
//!
//! minijinja parses and runs them. Between those steps, [`program`] validates their names and
//! patches their bytecode, so that operators follow [`operators`] and values are escaped for their
//! [`escape_context`].

mod builtins;
mod date;
mod environment;
mod escape_context;
mod expression;
mod filter;
mod memory_limit;
mod operators;
mod output;
mod program;
mod rule_context;
mod rule_kind;
mod template;
#[cfg(test)]
mod tests;
mod unreadable_body;

pub use expression::Expression;
pub use filter::Filter;
pub use rule_context::RuleContext;
pub use template::{AppliedTemplates, PayloadTemplate, Templates};
pub use unreadable_body::UnreadableBody;

/// A rule failed on an event. The message says what failed and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{config_key}: {message}")]
pub struct RuleError {
    /// The rule's key in the configuration.
    config_key: &'static str,
    message: String,
    /// Whether the rule read a value that is unknown because the body cannot be parsed.
    pub is_caused_by_unreadable_body: bool,
}

/// Builds the error for a built-in filter, function or operator.
fn build_operation_error(message: impl Into<std::borrow::Cow<'static, str>>) -> minijinja::Error {
    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message)
}

/// Whether `value` is undefined or null.
fn is_absent(value: &minijinja::Value) -> bool {
    value.is_undefined() || value.is_none()
}
