//! The stored form of a source or sink that was created through the API.

use std::{collections::BTreeMap, sync::Arc};

use hookrelay_config::{SinkConfig, Source, ValidationContext, iter_sink_names};
use hookrelay_model::{SinkId, Time, ValidationError, policy::AddressFilter};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::sink::CompiledSink;

/// A source or sink created through the API. It contains secrets, so it does not implement `Debug`.
///
/// It is stored as JSON, and a missing field gets its default, so the serialized names must not
/// change.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Definition {
    pub name: String,
    /// The settings, in the same schema as the config file.
    pub settings: Map<String, Value>,
    /// For a source, the id of each entry of `sinks`, so that routes survive a sink rename.
    pub sink_ids: Vec<i64>,
    /// For a sink, whether an admin set its addresses, which permits private networks.
    #[serde(rename = "trusted")]
    pub is_trusted: bool,
    #[serde(rename = "retired")]
    pub is_retired: bool,
    /// Whether the config file may define the same name and override this definition.
    #[serde(rename = "yields")]
    pub overridable_by_file: bool,
    /// The generated slug. `settings` holds only its hash.
    pub slug: Option<String>,
    /// The generated secret, if `settings` still contains it.
    pub generated_secret: Option<String>,
    /// When the rotation of each settings key started.
    pub rotated_at: BTreeMap<String, Time>,
    pub created_at: Time,
    pub updated_at: Time,
    pub updated_by: String,
    #[serde(skip)]
    pub revision: i64,
}

impl Definition {
    pub fn compile_sink(&self, id: SinkId) -> Result<CompiledSink, ValidationError> {
        let config = Arc::new(SinkConfig::new(&self.name, self.settings.clone().into())?);
        let address_filter = if self.is_trusted {
            AddressFilter::Trusted
        } else {
            AddressFilter::PublicOrAllowlisted([].into())
        };
        CompiledSink::new(id, config, address_filter)
            .map_err(|error| ValidationError::new(error).prepend_path("tls"))
    }

    /// References to other settings were validated when the definition was written. They are not
    /// checked again, so that a later config file change cannot make the source reject events.
    pub(crate) fn parse_source(&self) -> Result<Source, ValidationError> {
        let sinks = iter_sink_names(&self.settings).map(|name| (name, None)).collect();
        let context = ValidationContext { sink_capabilities: sinks, has_public_url: true };
        Source::new(&self.name, self.settings.clone().into(), &context)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn storage_format_1_json_round_trips() {
        let stored_json = json!({
            "name": "shop", "settings": { "provider": "github" }, "sink_ids": [7], "trusted": true,
            "retired": true, "yields": true, "slug": "abc", "generated_secret": "xyz",
            "rotated_at": { "secret": Time(3000) }, "created_at": Time(1000),
            "updated_at": Time(2000), "updated_by": "deploy",
        });
        let definition: Definition = serde_json::from_value(stored_json.clone()).unwrap();
        assert_eq!(json!(definition), stored_json);
    }
}
