use minijinja::{Value, value::ValueKind};

use crate::{RuleContext, RuleError, is_absent, program::Program, rule_context::JsonValue};
use hookrelay_model::{ValidationError, hash_parts};

/// An expression that computes a key, as for `order_by` and `dedupe`.
#[derive(Clone, Debug)]
pub struct Expression {
    program: Program,
    source_hash: u32,
}

impl Expression {
    /// Compiles `source`. Error messages name `config_key`.
    pub fn new(config_key: &'static str, source: &str) -> Result<Self, ValidationError> {
        let hash = hash_parts(&[source.as_bytes()]);
        let source_hash = u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]).max(1);
        Ok(Self { program: Program::compile(config_key, source, None)?, source_hash })
    }

    /// A nonzero hash of the source text, which is the same in every process.
    pub fn source_hash(&self) -> u32 {
        self.source_hash
    }

    /// Returns `None` if the value is missing, null or empty. A list built in the expression, such
    /// as `[a, b]`, is a composite key, and gives `None` if any of its items does.
    pub fn evaluate_key(&self, rule_context: &RuleContext) -> Result<Option<String>, RuleError> {
        let value = self.program.evaluate(rule_context)?;
        let is_composite_key = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
            && value.downcast_object_ref::<JsonValue>().is_none();
        if !is_composite_key {
            return Ok(to_key_part(&value));
        }
        let parts: Option<Vec<_>> =
            value.try_iter().into_iter().flatten().map(|part| to_key_part(&part)).collect();
        Ok(parts
            .filter(|parts| !parts.is_empty())
            .map(|parts| serde_json::json!(parts).to_string()))
    }

    pub fn reads_description_body(&self) -> bool {
        self.program.reads_description_body()
    }
}

/// `7` and `"7"` give the same key, because providers use both forms.
fn to_key_part(value: &Value) -> Option<String> {
    (!is_absent(value) && value.len() != Some(0)).then(|| value.to_string())
}
