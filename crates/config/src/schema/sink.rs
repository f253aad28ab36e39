use std::sync::Arc;

use hookrelay_model::{
    Flag, SettingsReader, ValidationError, ValidationErrorKind, declare_settings, hash_parts,
};
use hookrelay_sinks::Sink;
use serde::Deserialize;
use serde_json::Value;

use super::{
    RawTable,
    limits::{LimitSettings, Limits},
    values::{parse_renamed_from, validate_name},
};

pub struct SinkConfig {
    pub name: String,
    pub renamed_from: Option<String>,
    pub sink_type: String,
    pub sink: Arc<dyn Sink>,
    pub limits: Limits,
    /// Whether a backlog is combined into digests.
    pub is_catch_up_enabled: bool,
    /// A hash of the whole table, with which a reload detects changes.
    pub fingerprint: [u8; 32],
    pub table: RawTable,
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    pub(super) struct SinkSettings {
        #[setting(Public)]
        r#type: Option<String>,
        #[setting(Public)]
        renamed_from: Option<String>,
        #[setting(Public, grant = Configure)]
        catch_up: Option<Flag>,
    }
}

impl SinkConfig {
    pub fn new(name: &str, table: Value) -> Result<Self, ValidationError> {
        validate_name(name)?;
        let fingerprint = compute_fingerprint(table.clone());
        let raw_table = RawTable::from_value(&table);
        let mut reader = SettingsReader::new(table).map_err(|error| {
            error.with_hint(format!("write `[sinks.{name}]` with a `type` below it"))
        })?;
        let settings: SinkSettings = reader.take()?;
        let limit_settings: LimitSettings = reader.take()?;
        let sink_type = settings.r#type.map(|name| name.trim().to_ascii_lowercase());
        let sink = match &sink_type {
            Some(sink_type) => hookrelay_sinks::configure_sink(sink_type, &mut reader),
            None => Err(ValidationError::new("a sink needs a `type`")
                .with_kind(ValidationErrorKind::Missing)
                .with_hint(format!(
                    "set it to one of: {}",
                    hookrelay_sinks::list_sink_type_names().collect::<Vec<_>>().join(", ")
                ))),
        };
        // Without a valid `type`, the type-specific keys were not taken and would all be reported
        // as unknown.
        if let Err(error) = &sink
            && (sink_type.is_none() || error.path == ["type"])
        {
            return Err(error.clone());
        }
        let sink = reader.finish_with(sink)?;

        let capabilities = sink.capabilities();
        let is_catch_up_enabled =
            settings.catch_up.map_or(capabilities.supports_digests, |flag| flag.0);
        if is_catch_up_enabled && !capabilities.supports_digests {
            let error = ValidationError::new("this sink type does not support digests");
            return Err(error.with_hint("remove `catch_up`").prepend_path("catch_up"));
        }
        Ok(Self {
            name: name.into(),
            renamed_from: parse_renamed_from(settings.renamed_from)?,
            sink_type: sink_type.unwrap_or_default(),
            limits: limit_settings.apply_defaults(Limits::defaults_for(capabilities))?,
            sink,
            is_catch_up_enabled,
            fingerprint,
            table: raw_table,
        })
    }
}

fn compute_fingerprint(mut table: Value) -> [u8; 32] {
    table.sort_all_objects();
    hash_parts(&[table.to_string().as_bytes()])
}
