use std::time::Duration;

use hookrelay_model::{Interval, SettingsReader, ValidationError, declare_settings};
use hookrelay_sinks::SinkCapabilities;
use hookrelay_templates::{Expression, Filter, PayloadTemplate, Templates};
use serde::Deserialize;
use serde_json::Value;

/// The settings for delivering a source's events to one sink.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub sink_name: String,
    pub filter: Filter,
    pub templates: Templates,
    pub payload_template: Option<PayloadTemplate>,
    pub order_by: Option<Expression>,
    pub digest_window: Option<Duration>,
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    pub(super) struct RouteSettings {
        #[setting(Public)]
        filter: Option<Value>,
        #[setting(
            Readable,
            role = Rule,
            label = "Payload",
            hint = "For a webhook: JSON to send instead of the received payload.",
            input = MultiLine,
        )]
        payload: Option<String>,
        #[setting(
            Public,
            role = Rule,
            label = "Keep in order by",
            hint = "An expression, such as payload.order_id",
        )]
        order_by: Option<String>,
        #[setting(
            Public,
            label = "Digest",
            hint = "For chat, push and email: at most one message per interval, such as 5m.",
        )]
        digest: Option<Interval>,
    }
}

impl Route {
    pub fn has_templates(&self) -> bool {
        self.payload_template.is_some() || !self.templates.is_empty()
    }

    /// `capabilities` is `None` if the sink's own settings are invalid.
    pub(super) fn new(
        sink_name: &str,
        table: Value,
        capabilities: Option<SinkCapabilities>,
    ) -> Result<Self, ValidationError> {
        let mut reader = SettingsReader::new(table)?;
        let settings: RouteSettings = reader.take()?;
        let templates = Templates::configure(&mut reader)?;
        reader.finish()?;

        if settings.payload.is_some()
            && capabilities.is_some_and(|capabilities| !capabilities.accepts_payload_template)
        {
            let error = ValidationError::new(format!(
                "sink `{sink_name}` does not support a `payload` template"
            ));
            return Err(error
                .with_hint("use `title` and `body`, or a raw webhook")
                .prepend_path("payload"));
        }
        if settings.digest.is_some()
            && capabilities.is_some_and(|capabilities| !capabilities.supports_digests)
        {
            let error =
                ValidationError::new(format!("sink `{sink_name}` does not support digests"));
            return Err(error
                .with_hint("remove `digest`, or use a chat, push or email sink")
                .prepend_path("digest"));
        }
        Ok(Self {
            sink_name: sink_name.into(),
            filter: parse_filter(settings.filter)?,
            templates,
            payload_template: settings.payload.as_deref().map(PayloadTemplate::new).transpose()?,
            order_by: settings.order_by.map(|key| Expression::new("order_by", &key)).transpose()?,
            digest_window: settings.digest.map(|window| window.0),
        })
    }
}

pub(super) fn parse_filter(table: Option<Value>) -> Result<Filter, ValidationError> {
    table.map_or(Ok(Filter::default()), Filter::new).map_err(|error| error.prepend_path("filter"))
}
