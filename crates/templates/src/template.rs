use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    RuleContext, RuleError, UnreadableBody, escape_context::OutputFormat, filter::parse_severity,
    program::Program,
};
use hookrelay_model::{
    Description, SettingsGroup, SettingsReader, ValidationError, declare_settings,
    text::{parse_http_url, to_single_line, truncate},
};

const MAX_TITLE_CHARS: usize = 1000;

/// Writes a template's output to one field of a description.
type FieldSetter = fn(&mut Description, &str) -> Result<(), ValidationError>;

/// Templates that override the `title`, `body`, `url` and `severity` of a description.
#[derive(Clone, Debug, Default)]
pub struct Templates(Vec<(Program, FieldSetter)>);

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct TemplateSettings {
        #[setting(
            Public,
            grant = Configure,
            role = Rule,
            label = "Title",
            hint = "Such as Order {{ payload.id }}",
        )]
        title: Option<String>,
        #[setting(
            Readable,
            grant = Configure,
            role = Rule,
            label = "Body",
            hint = "Markdown, with payload, headers and event.",
            input = MultiLine,
        )]
        body: Option<String>,
        #[setting(Readable, grant = Configure, role = Rule)]
        url: Option<String>,
        #[setting(Public, grant = Configure, role = Rule)]
        severity: Option<String>,
    }
}

impl Templates {
    pub const SETTINGS: SettingsGroup = SettingsGroup::of::<TemplateSettings>();

    /// Takes the keys `title`, `body`, `url` and `severity` from `reader` and compiles them.
    pub fn configure(reader: &mut SettingsReader) -> Result<Self, ValidationError> {
        let template_settings: TemplateSettings = reader.take_declared()?;
        let fields: [(_, _, _, FieldSetter); 4] = [
            ("title", template_settings.title, OutputFormat::Text, set_title),
            ("body", template_settings.body, OutputFormat::Markdown, set_body),
            ("url", template_settings.url, OutputFormat::Url, set_url),
            ("severity", template_settings.severity, OutputFormat::Text, set_severity),
        ];
        let mut templates = Vec::new();
        for (config_key, source, format, setter) in fields {
            let Some(source) = source else { continue };
            if is_constant(&source) {
                setter(&mut Description::default(), source.trim())
                    .map_err(|error| error.prepend_path(config_key))?;
            }
            templates.push((Program::compile(config_key, &source, Some(format))?, setter));
        }
        Ok(Self(templates))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn reads_description_body(&self) -> bool {
        self.0.iter().any(|(template, _)| template.reads_description_body())
    }

    /// Returns `None` if a template called `skip()`. Empty output clears `body`, but leaves any
    /// other field unchanged.
    pub fn apply(&self, rule_context: &RuleContext) -> Option<AppliedTemplates> {
        let mut description = rule_context.description.clone();
        let mut unreadable_body = rule_context.unreadable_body.cloned();
        let mut first_error = None;
        for (template, setter) in &self.0 {
            // `skip()` takes precedence over an earlier error, which the skipped event may have
            // caused.
            let error = match template.render(rule_context) {
                Ok(None) => return None,
                Ok(Some(text)) if text.trim().is_empty() && template.config_key != "body" => {
                    continue;
                }
                Ok(Some(text)) => setter(&mut description, text.trim())
                    .map_err(|error| template.build_error(error.to_string()))
                    .err(),
                Err(error) => Some(error),
            };
            if error.is_some() {
                withhold_field(&mut description, template.config_key, rule_context);
            }
            let body_error = error.as_ref().filter(|error| error.is_caused_by_unreadable_body);
            if let Some(unreadable_body) = &mut unreadable_body {
                unreadable_body.record_template_result(template.config_key, body_error);
            }
            first_error = first_error.or(error);
        }
        Some(AppliedTemplates { description, unreadable_body, first_error })
    }
}

/// The result of [`Templates::apply`].
#[derive(Debug)]
pub struct AppliedTemplates {
    /// A field whose template failed contains nothing from the payload.
    pub description: Description,
    /// The rule context's value, updated for the fields that the templates set.
    pub unreadable_body: Option<UnreadableBody>,
    pub first_error: Option<RuleError>,
}

/// Replaces `field`, whose template failed. Its previous value may contain what the template would
/// have withheld.
fn withhold_field(description: &mut Description, field: &str, rule_context: &RuleContext) {
    let RuleContext { source_name, event_id, .. } = rule_context;
    match field {
        "title" => description.title = format!("Event from {source_name}"),
        "body" => description.body = format!("The `body` template failed for `{event_id}`."),
        "url" => description.url = None,
        _ => {}
    }
}

fn is_constant(source: &str) -> bool {
    !["{{", "{%", "{#"].iter().any(|delimiter| source.contains(delimiter))
}

fn set_title(description: &mut Description, text: &str) -> Result<(), ValidationError> {
    description.title = to_single_line(text.into(), MAX_TITLE_CHARS);
    Ok(())
}

fn set_body(description: &mut Description, text: &str) -> Result<(), ValidationError> {
    description.body = text.replace("\r\n", "\n");
    Ok(())
}

fn set_url(description: &mut Description, text: &str) -> Result<(), ValidationError> {
    let url = parse_http_url(text)
        .ok_or_else(|| ValidationError::new("expected an http or https URL without a password"))?;
    description.url = Some(url.into());
    Ok(())
}

fn set_severity(description: &mut Description, text: &str) -> Result<(), ValidationError> {
    description.severity = parse_severity(&truncate(text, 20))?;
    Ok(())
}

/// A template for the JSON body that a webhook sink sends instead of the original payload.
#[derive(Clone, Debug)]
pub struct PayloadTemplate(Program);

impl PayloadTemplate {
    pub fn new(source: &str) -> Result<Self, ValidationError> {
        if is_constant(source) {
            validate_json(source)
                .map_err(|message| ValidationError::new(message).prepend_path("payload"))?;
        }
        Program::compile("payload", source, Some(OutputFormat::Json)).map(Self)
    }

    /// Returns valid JSON, or `None` if the template called `skip()`.
    pub fn render(&self, rule_context: &RuleContext) -> Result<Option<Bytes>, RuleError> {
        let Some(json) = self.0.render(rule_context)? else { return Ok(None) };
        validate_json(&json).map_err(|message| self.0.build_error(message))?;
        Ok(Some(json.into()))
    }

    pub fn reads_description_body(&self) -> bool {
        self.0.reads_description_body()
    }
}

fn validate_json(text: &str) -> Result<IgnoredAny, String> {
    serde_json::from_str(text).map_err(|error| format!("the result is not JSON: {error}"))
}
