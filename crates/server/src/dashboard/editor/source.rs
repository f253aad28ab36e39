//! The settings form of a source.

use std::collections::BTreeMap;

use hookrelay_api_types::{DefinitionView, Owner};
use hookrelay_config::{
    FILTER_SETTINGS, ROUTE_SETTINGS, TEMPLATE_SETTINGS, get_source_setting_descriptor,
};
use hookrelay_control::{DefinitionKind, Error};
use hookrelay_providers::Provider;
use serde_json::Value;

use super::settings_form::{
    AUTH_METHOD_FIELD, FieldGroup, SettingsForm, SettingsTable, build_field, build_fields,
};
use crate::dashboard::{
    form::{Control, Field, build_options},
    request_context::{AuthenticatedRequest, build_first_page_pagination},
};

pub async fn build_form(
    request: &AuthenticatedRequest,
    stored_definition: Option<&DefinitionView>,
) -> Result<SettingsForm, Error> {
    let sink_values = stored_definition
        .and_then(|stored_definition| stored_definition.settings.get("sinks")?.as_array());
    let routed_sink_names: Vec<_> =
        sink_values.into_iter().flatten().filter_map(Value::as_str).map(str::trim).collect();
    let all_sinks = request
        .control()
        .definitions
        .list_definitions(
            &request.principal,
            DefinitionKind::Sink,
            &build_first_page_pagination(1000),
        )
        .await?
        .items;
    let mut sink_types: BTreeMap<_, _> = all_sinks
        .iter()
        .filter(|sink| !sink.retired)
        .map(|sink| (&*sink.name, &*sink.type_name))
        .collect();
    // List the source's sinks first and in their saved order, so that saving does not reorder them.
    let mut sink_options: Vec<_> = routed_sink_names
        .iter()
        .map(|name| (*name, sink_types.remove(name).unwrap_or("")))
        .collect();
    sink_options.extend(sink_types);

    let mut fields =
        if stored_definition.is_none() { build_new_source_fields() } else { Vec::new() };
    if stored_definition.is_none_or(|stored_definition| {
        stored_definition.owner == Owner::Api
            && stored_definition.secrets.iter().any(|key| key == "secret")
    }) {
        let hint = match stored_definition {
            Some(_) => {
                "A new secret replaces the old one immediately. Rotate instead to keep both \
                 valid for a while."
            }
            None => {
                "Paste it if the provider issues one, as Stripe does. If empty, the relay \
                     generates a secret or a private URL, whichever the provider supports."
            }
        };
        fields.push(Field { hint, ..build_source_field("secret") });
    }
    let hint = if sink_options.is_empty() {
        "There are no sinks yet, so events are only stored."
    } else {
        ""
    };
    fields.push(
        Field { hint, ..build_source_field("sinks") }
            .with_control(Control::Checkboxes(build_options(sink_options))),
    );

    let mut groups = vec![
        FieldGroup { title: "Source".into(), fields, is_collapsed_when_empty: false },
        FieldGroup {
            title: "Filter".into(),
            fields: build_fields(&["filter"], &[FILTER_SETTINGS]),
            is_collapsed_when_empty: stored_definition.is_none(),
        },
        FieldGroup::new_collapsible("Templates", build_fields(&[], &[TEMPLATE_SETTINGS])),
    ];
    groups.extend(routed_sink_names.into_iter().map(build_route_group));
    groups.push(FieldGroup::for_other_settings(
        "Any other key of a source, such as max_body = \"1MiB\".",
    ));
    let provider =
        stored_definition.and_then(|stored_definition| stored_definition.settings.get("provider"));
    let preserved_settings: SettingsTable =
        provider.map(|name| ("provider".into(), name.clone())).into_iter().collect();
    Ok(SettingsForm { groups, preserved_settings })
}

fn build_new_source_fields() -> Vec<Field> {
    let mut provider_names: Vec<_> = Provider::all().map(Provider::name).collect();
    provider_names.sort_by_key(|name| (*name != "generic", *name));
    let provider_options = build_options(provider_names.into_iter().map(|name| (name, name)));
    let auth_method_options = build_options([
        ("", "Those who know the secret"),
        ("slug", "Those who know a private URL"),
        ("open", "Anyone"),
    ]);
    vec![
        Field::new("name", "Name", "It becomes part of the address: /hooks/NAME."),
        build_source_field("provider").with_control(Control::Select(provider_options)),
        Field::new(AUTH_METHOD_FIELD, "Who may send", "")
            .with_control(Control::Select(auth_method_options)),
    ]
}

fn build_source_field(key: &str) -> Field {
    build_field(&[], get_source_setting_descriptor(key))
}

fn build_route_group(sink_name: &str) -> FieldGroup {
    let fields = [
        build_fields(&["routes", sink_name, "filter"], &[FILTER_SETTINGS]),
        build_fields(&["routes", sink_name], &[TEMPLATE_SETTINGS, ROUTE_SETTINGS]),
    ];
    FieldGroup::new_collapsible(format!("Route to {sink_name}"), fields.concat())
}
