//! Distinguishes expressions from templates, which treat absent values differently.

use minijinja::State;

/// The name under which expressions, as opposed to templates, are compiled.
pub(crate) const EXPRESSION_NAME: &str = "<expression>";

pub(crate) fn is_expression(state: &State) -> bool {
    state.name() == EXPRESSION_NAME
}
