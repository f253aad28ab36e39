//! The definition of a sink type.

use std::sync::Arc;

use hookrelay_model::{SettingDescriptor, SettingsGroup, SettingsReader, ValidationError};

use crate::Sink;

pub(crate) type BuildSinkResult = Result<Arc<dyn Sink>, ValidationError>;

pub struct SinkType {
    pub name: &'static str,
    pub label: &'static str,
    pub description: &'static str,
    /// Every settings struct that `build_sink` takes.
    pub settings: &'static [SettingsGroup],
    pub(crate) build_sink: fn(&mut SettingsReader) -> BuildSinkResult,
}

impl SinkType {
    /// Returns the settings that `sink add` and the dashboard prompt for.
    pub fn list_prompted_settings(&self) -> Vec<SettingDescriptor> {
        SettingsGroup::list_labeled_settings(self.settings)
    }
}
