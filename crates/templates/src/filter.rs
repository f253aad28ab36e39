use serde::Deserialize;
use serde_json::Value;

use crate::{RuleContext, RuleError, program::Program};
use hookrelay_model::{SettingsGroup, SettingsReader, Severity, ValidationError, declare_settings};

const SEVERITY_NAMES: [&str; 5] = ["debug", "info", "warning", "error", "critical"];

/// Selects the events to deliver. The default accepts every event.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    types: Vec<TypePattern>,
    exclude_types: Vec<TypePattern>,
    severities: Vec<Severity>,
    exclude_severities: Vec<Severity>,
    /// The compiled condition and its source text.
    condition: Option<(Program, String)>,
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct FilterSettings {
        #[setting(
            Public,
            label = "Only these types",
            hint = "Such as order.*, refund.created",
            input = List,
        )]
        types: Option<Vec<String>>,
        #[setting(Public, label = "Not these types", input = List)]
        #[serde(default)]
        exclude_types: Vec<String>,
        #[setting(Public)]
        severities: Option<Vec<String>>,
        #[setting(Public)]
        #[serde(default)]
        exclude_severities: Vec<String>,
        #[setting(
            Public,
            role = Rule,
            label = "Only when",
            hint = "An expression, such as payload.total > 1000",
        )]
        when: Option<String>,
    }
}

impl Filter {
    pub const SETTINGS: SettingsGroup = SettingsGroup::of::<FilterSettings>();

    /// Parses a `filter` table.
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        let reader = SettingsReader::new(table)
            .map_err(|error| error.with_hint(r#"write `{ types = ["…"] }` or `{ when = "…" }`"#))?;
        let filter_settings: FilterSettings = reader.take_all()?;
        let condition = filter_settings
            .when
            .map(|text| Ok::<_, ValidationError>((Program::compile("when", &text, None)?, text)));
        Ok(Self {
            types: parse_include_list("types", filter_settings.types, TypePattern::new)?,
            exclude_types: parse_list(
                "exclude_types",
                &filter_settings.exclude_types,
                TypePattern::new,
            )?,
            severities: parse_include_list(
                "severities",
                filter_settings.severities,
                parse_severity,
            )?,
            exclude_severities: parse_list(
                "exclude_severities",
                &filter_settings.exclude_severities,
                parse_severity,
            )?,
            condition: condition.transpose()?,
        })
    }

    /// Returns a description of the rule that rejects the event, or `None` if the event is
    /// accepted.
    pub fn find_rejection_reason(
        &self,
        rule_context: &RuleContext,
    ) -> Result<Option<String>, RuleError> {
        self.require_known_fields(rule_context)?;
        let (event_type, severity) =
            (&rule_context.description.event_type, rule_context.description.severity);
        let severity_name = <&str>::from(severity);
        let matches_type = |pattern: &&TypePattern| pattern.matches(event_type);
        Ok(if let Some(TypePattern(pattern)) = self.exclude_types.iter().find(matches_type) {
            Some(format!("type `{event_type}` matches `{pattern}` in exclude_types"))
        } else if !self.types.is_empty() && !self.types.iter().any(|pattern| matches_type(&pattern))
        {
            Some(format!("type `{event_type}` is not in types"))
        } else if self.exclude_severities.contains(&severity) {
            Some(format!("severity `{severity_name}` is in exclude_severities"))
        } else if !self.severities.is_empty() && !self.severities.contains(&severity) {
            Some(format!("severity `{severity_name}` is not in severities"))
        } else if let Some((condition, text)) = &self.condition
            && !condition.evaluate(rule_context)?.is_true()
        {
            Some(format!("`{}` is false", text.trim()))
        } else {
            None
        })
    }

    /// Fails if a list would be matched against a type or a severity that is unknown.
    fn require_known_fields(&self, rule_context: &RuleContext) -> Result<(), RuleError> {
        let Some(unreadable_body) = rule_context.unreadable_body else { return Ok(()) };
        let depends_on_type = |patterns: &[TypePattern]| {
            !patterns.is_empty() && !patterns.iter().any(|TypePattern(pattern)| pattern == "*")
        };
        for (config_key, field, depends_on_field) in [
            ("exclude_types", "type", depends_on_type(&self.exclude_types)),
            ("types", "type", depends_on_type(&self.types)),
            ("exclude_severities", "severity", !self.exclude_severities.is_empty()),
            ("severities", "severity", !self.severities.is_empty()),
        ] {
            if depends_on_field && unreadable_body.is_field_unknown(field, true) {
                let message = unreadable_body.describe_unknown_value(&format!("event.{field}"));
                return Err(RuleError { config_key, message, is_caused_by_unreadable_body: true });
            }
        }
        Ok(())
    }

    pub fn reads_description_body(&self) -> bool {
        self.condition.as_ref().is_some_and(|(condition, _)| condition.reads_description_body())
    }
}

type ParseFn<T> = fn(&str) -> Result<T, ValidationError>;

fn parse_include_list<T>(
    key: &str,
    list: Option<Vec<String>>,
    parse: ParseFn<T>,
) -> Result<Vec<T>, ValidationError> {
    if list.as_ref().is_some_and(Vec::is_empty) {
        let error =
            ValidationError::new("an empty list is ambiguous: it could mean every event or none");
        return Err(error
            .with_hint(format!("omit `{key}` to accept every event"))
            .prepend_path(key));
    }
    parse_list(key, &list.unwrap_or_default(), parse)
}

fn parse_list<T>(key: &str, list: &[String], parse: ParseFn<T>) -> Result<Vec<T>, ValidationError> {
    let parse_results = list.iter().enumerate().map(|(index, text)| {
        parse(text.trim()).map_err(|error| error.prepend_path(index.to_string()).prepend_path(key))
    });
    parse_results.collect()
}

pub(crate) fn parse_severity(text: &str) -> Result<Severity, ValidationError> {
    text.parse().map_err(|_| ValidationError::unknown_name("severity", text, SEVERITY_NAMES))
}

/// `order.paid`, `order.*` or `*`, in lowercase.
#[derive(Clone, Debug)]
struct TypePattern(String);

impl TypePattern {
    fn new(text: &str) -> Result<Self, ValidationError> {
        let stem = text.strip_suffix('*').and_then(|stem| stem.strip_suffix(['.', '/', ':']));
        let stem = stem.unwrap_or(text);
        if text != "*" && (stem.is_empty() || stem.contains(['*', ','])) {
            return Err(ValidationError::new("invalid event type pattern").with_hint(
                r#"list each pattern separately, such as "order.paid", "order.*" or "*""#,
            ));
        }
        Ok(Self(text.to_lowercase()))
    }

    fn matches(&self, event_type: &str) -> bool {
        let lowercase_type;
        let mut event_type = event_type.as_bytes();
        if !event_type.is_ascii() {
            lowercase_type = String::from_utf8_lossy(event_type).to_lowercase();
            event_type = lowercase_type.as_bytes();
        }
        match self.0.as_bytes().strip_suffix(b"*") {
            Some(prefix) => event_type
                .get(..prefix.len())
                .is_some_and(|type_prefix| type_prefix.eq_ignore_ascii_case(prefix)),
            None => event_type.eq_ignore_ascii_case(self.0.as_bytes()),
        }
    }
}
