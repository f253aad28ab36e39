//! Human-readable output for sources and sinks.

use hookrelay_api_types::{DefinitionView, Owner, Rotation};
use hookrelay_config::to_toml;
use hookrelay_store::DefinitionKind;
use serde_json::{Map, json};

use super::get_collection_name;
use crate::cli::{
    api_response::ApiResponse,
    output::{OutputFormat, format_details, format_value},
};

pub fn print_definitions(
    kind: DefinitionKind,
    mut definitions: Vec<ApiResponse<DefinitionView>>,
    format: OutputFormat,
) -> anyhow::Result<()> {
    definitions.sort_by_cached_key(|definition| format_value(&definition.name));
    let empty_message = format!("There is no {kind} yet. Add one with `hookrelay {kind} add`.");
    let format_common_cells = |definition: &DefinitionView| {
        [
            format_value(&definition.name),
            format_value(&definition.type_name),
            format_state(definition),
            format_value(&definition.owner),
        ]
    };
    if kind == DefinitionKind::Sink {
        return format.print_list(
            definitions,
            &empty_message,
            ["NAME", "TYPE", "STATE", "OWNER"],
            format_common_cells,
        );
    }
    format.print_list(
        definitions,
        &empty_message,
        ["NAME", "PROVIDER", "STATE", "OWNER", "PATH", "SINKS"],
        |definition| {
            let [name, provider, state, owner] = format_common_cells(definition);
            let path = definition.path.as_deref().unwrap_or("private").into();
            [name, provider, state, owner, path, format_value(&definition.settings.get("sinks"))]
        },
    )
}

pub fn format_definition(kind: DefinitionKind, definition: &DefinitionView) -> String {
    let format_rotation = |rotation: &Rotation| {
        let usage_note = match (rotation.old_last_used_at, kind) {
            (Some(time), _) => format!(", whose old value was last used at {time}"),
            (None, DefinitionKind::Source) if definition.owner == Owner::Api => {
                ", whose old value is unused".into()
            }
            (None, _) => String::new(),
        };
        ("rotating", format!("{}{usage_note}", format_value(&rotation.what)))
    };
    let last_change = definition.updated_at.map(|time| {
        format!(
            "{time} by {} (revision {})",
            format_value(&definition.updated_by),
            json!(definition.revision)
        )
    });
    let default_address = if kind == DefinitionKind::Source { "private" } else { "" };
    let fields = [
        ("state", format_state(definition)),
        ("owner", format_value(&definition.owner)),
        (
            "address",
            definition
                .url
                .as_deref()
                .or(definition.path.as_deref())
                .unwrap_or(default_address)
                .into(),
        ),
        ("secrets", format_value(&definition.secrets)),
        (
            "reaches",
            if definition.trusted == Some(false) { "public addresses only" } else { "" }.into(),
        ),
        ("changed", last_change.unwrap_or_default()),
    ];
    let fields =
        format_details(fields.into_iter().chain(definition.rotations.iter().map(format_rotation)));
    let table = json!({ format_value(&definition.name): definition.settings });
    format!("{}\n{fields}", to_toml(&Map::from_iter([(get_collection_name(kind).into(), table)])))
}

fn format_state(definition: &DefinitionView) -> String {
    let states = [
        (definition.retired, "retired"),
        (definition.enabled == Some(false) && !definition.retired, "disabled"),
        (definition.paused, "paused"),
        (!definition.rotations.is_empty(), "rotating"),
    ];
    let states: Vec<_> = states
        .into_iter()
        .filter_map(|(is_applicable, state)| is_applicable.then_some(state))
        .collect();
    if states.is_empty() { "active".into() } else { states.join(", ") }
}
