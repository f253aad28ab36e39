use std::sync::Arc;

use hookrelay_model::{Secret, SettingsReader, ValidationError};

use crate::{
    Message, Outbound, Sink, SinkCapabilities,
    sink_type::{BuildSinkResult, SinkType},
    text::{SizeLimit, truncate_to_line},
};

pub static TYPE: SinkType = SinkType {
    name: "log",
    label: "Log",
    description: "A line in the relay's own log",
    settings: &[],
    build_sink,
};

const TITLE_LIMIT: SizeLimit = SizeLimit::utf16(500);
const EVENT_TYPE_LIMIT: SizeLimit = SizeLimit::utf16(200);

/// Writes one line to the relay's log. Logs are often exported, so the line never includes the
/// payload or the body.
struct Log;

fn build_sink(_: &mut SettingsReader) -> BuildSinkResult {
    Ok(Arc::new(Log))
}

impl Sink for Log {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities::default()
    }

    fn render(&self, message: &Message<'_>) -> Result<Outbound, ValidationError> {
        let title = truncate_to_line(&message.description.title, TITLE_LIMIT);
        let event_type = truncate_to_line(&message.description.event_type, EVENT_TYPE_LIMIT);
        Ok(Outbound::Log(format!("{title} ({event_type})")))
    }

    fn secrets(&self) -> &[Secret] {
        &[]
    }
}
