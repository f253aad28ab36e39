//! The settings form of a sink.

use askama::Template;
use hookrelay_config::{LIMIT_SETTINGS, RETRY_SETTINGS};
use hookrelay_sinks::SinkType;

use super::settings_form::{FieldGroup, SettingsForm, SettingsTable, build_fields};
use crate::{
    dashboard::{form::Field, request_context::AuthenticatedRequest},
    response::Response,
};

#[derive(Template)]
#[template(path = "sink_types.html")]
struct SinkTypesPage {
    sink_types: Vec<&'static SinkType>,
}

pub fn render_type_chooser(request: &AuthenticatedRequest) -> Response {
    request.render_page(
        "sinks",
        "Add a sink",
        &SinkTypesPage { sink_types: SinkType::all().collect() },
    )
}

pub fn build_form(type_name: &str, is_new: bool) -> SettingsForm {
    let sink_type = SinkType::find(type_name).ok();
    let name_field =
        is_new.then(|| Field::new("name", "Name", "Sources refer to the sink by this name."));
    let type_fields = build_fields(&[], sink_type.map_or(&[], |sink_type| sink_type.settings));
    let fields = name_field.into_iter().chain(type_fields).collect();
    let limit_fields =
        [build_fields(&[], &[LIMIT_SETTINGS]), build_fields(&["retry"], &[RETRY_SETTINGS])];
    let title = sink_type.map_or(type_name, |sink_type| sink_type.label).into();
    let mut groups = vec![
        FieldGroup { title, fields, is_collapsed_when_empty: false },
        FieldGroup::new_collapsible("Limits", limit_fields.concat()),
        FieldGroup::for_other_settings(
            "Any other key of a sink, such as concurrency = 4. Hidden values are kept.",
        ),
    ];
    groups.retain(|group| !group.fields.is_empty());
    SettingsForm {
        groups,
        preserved_settings: SettingsTable::from_iter([("type".into(), type_name.into())]),
    }
}
