//! The list of all sink types.

use std::sync::Arc;

use hookrelay_model::{SettingsReader, ValidationError, parse_choice};

use crate::{Sink, SinkType, types};

/// In the order in which the CLI and the dashboard list them.
static SINK_TYPES: &[&SinkType] = &[
    &types::webhook::TYPE,
    &types::slack::TYPE,
    &types::discord::TYPE,
    &types::teams::TYPE,
    &types::mattermost::TYPE,
    &types::google_chat::TYPE,
    &types::telegram::TYPE,
    &types::matrix::TYPE,
    &types::ntfy::TYPE,
    &types::gotify::TYPE,
    &types::pushover::TYPE,
    &types::pagerduty::TYPE,
    &types::smtp::TYPE,
    &types::resend::TYPE,
    &types::log::TYPE,
];

impl SinkType {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        SINK_TYPES.iter().copied()
    }

    /// Finds a type by case-insensitive `name`.
    pub fn find(name: &str) -> Result<&'static Self, ValidationError> {
        parse_choice(
            "sink type",
            name,
            &Self::all().map(|sink_type| (sink_type.name, sink_type)).collect::<Vec<_>>(),
        )
    }
}

pub fn list_sink_type_names() -> impl Iterator<Item = &'static str> {
    SinkType::all().map(|sink_type| sink_type.name)
}

/// Builds a sink of the type `type_name`, consuming that type's keys from `settings`.
pub fn configure_sink(
    type_name: &str,
    settings: &mut SettingsReader,
) -> Result<Arc<dyn Sink>, ValidationError> {
    (SinkType::find(type_name).map_err(|error| error.prepend_path("type"))?.build_sink)(settings)
}
