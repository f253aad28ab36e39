//! Builds the JSON Schema of the config file, for editors, from the structs that deserialize it.
//! Several structs can contribute to one table.

use hookrelay_model::SettingsGroup;
use hookrelay_providers::Provider;
use hookrelay_sinks::SinkType;
use hookrelay_templates::{Filter, Templates};
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::{
    ServerSettings, TableSettings, certificate, limits, maintenance, route, sink, smtp, source,
    token,
};

type Properties = Map<String, Value>;

/// A provider or a sink type.
struct Variant {
    name: &'static str,
    properties: Properties,
    required_keys: Vec<&'static str>,
}

pub fn build_json_schema() -> Value {
    let rule_properties = get_group_properties(&[Templates::SETTINGS]);
    let rule_properties = add_properties(
        rule_properties,
        [("filter", build_table_schema(get_group_properties(&[Filter::SETTINGS])))],
    );
    let limit_properties = add_properties(
        get_type_properties::<limits::LimitSettings>(),
        [("retry", build_table_schema(get_type_properties::<limits::RetrySettings>()))],
    );

    let route_schema = build_table_schema(merge_properties([
        get_type_properties::<route::RouteSettings>(),
        rule_properties.clone(),
    ]));
    let source_properties = add_properties(
        merge_properties([get_type_properties::<source::SourceSettings>(), rule_properties]),
        [("routes", build_map_schema(route_schema))],
    );
    let source_schema = build_tagged_union(
        "provider",
        source_properties,
        Provider::all().map(build_provider_variant).collect(),
    );
    let sink_properties =
        merge_properties([get_type_properties::<sink::SinkSettings>(), limit_properties.clone()]);
    let mut sink_schema = build_tagged_union(
        "type",
        sink_properties,
        SinkType::all().map(build_sink_variant).collect(),
    );
    sink_schema["required"] = json!(["type"]);

    let tls_schema = build_table_schema(get_type_properties::<certificate::CertificateSettings>());
    let table_schemas = [
        ("tls", tls_schema.clone()),
        ("admin_tls", json!({ "anyOf": [tls_schema, { "const": false }] })),
        (
            "ingest",
            build_table_schema(merge_properties([
                get_type_properties::<limits::IngestSettings>(),
                limit_properties,
            ])),
        ),
        (
            "smtp",
            build_table_schema(add_properties(
                get_type_properties::<smtp::SmtpSettings>(),
                [("tls", tls_schema)],
            )),
        ),
        ("retention", build_table_schema(get_type_properties::<maintenance::RetentionSettings>())),
        ("alerts", build_table_schema(get_type_properties::<maintenance::AlertSettings>())),
        (
            "proxy_login",
            build_table_schema(get_type_properties::<super::proxy_login::ProxyLoginSettings>()),
        ),
        (
            "tokens",
            build_map_schema(build_table_schema(get_type_properties::<token::TokenSettings>())),
        ),
        ("sources", build_map_schema(source_schema)),
        ("sinks", build_map_schema(sink_schema)),
    ];
    let mut schema = build_table_schema(add_properties(
        merge_properties([
            get_type_properties::<ServerSettings>(),
            get_type_properties::<TableSettings>(),
        ]),
        table_schemas,
    ));
    allow_references(&mut schema);
    let [env_reference_schema, file_reference_schema] = ["env", "file"].map(|key| {
        let properties = json!({ key: { "type": "string" } });
        json!({ "type": "object", "required": [key], "properties": properties, "maxProperties": 1 })
    });
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("hookrelay.toml");
    schema["definitions"] =
        json!({ "reference": { "anyOf": [env_reference_schema, file_reference_schema] } });
    schema
}

fn get_type_properties<T: JsonSchema>() -> Properties {
    extract_properties(T::json_schema)
}

fn extract_properties(schema_fn: fn(&mut SchemaGenerator) -> Schema) -> Properties {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let schema = schema_fn(&mut settings.into_generator());
    schema.get("properties").and_then(Value::as_object).cloned().unwrap_or_default()
}

fn get_group_properties(groups: &[SettingsGroup]) -> Properties {
    groups.iter().flat_map(|group| extract_properties(group.build_json_schema)).collect()
}

fn build_provider_variant(provider: &'static Provider) -> Variant {
    let properties = get_group_properties(&provider.list_settings());
    Variant { name: provider.name(), properties, required_keys: Vec::new() }
}

fn build_sink_variant(sink_type: &SinkType) -> Variant {
    let required_settings =
        sink_type.list_prompted_settings().into_iter().filter(|setting| setting.is_required);
    Variant {
        name: sink_type.name,
        properties: get_group_properties(sink_type.settings),
        required_keys: required_settings.map(|setting| setting.key).collect(),
    }
}

/// Builds the schema of a table in which `tag_key` selects the variant, and thereby the other
/// allowed keys.
fn build_tagged_union(
    tag_key: &str,
    common_properties: Properties,
    variants: Vec<Variant>,
) -> Value {
    let variant_properties: Properties =
        variants.iter().flat_map(|variant| variant.properties.clone()).collect();
    let build_condition = |Variant { name, properties, required_keys: required }: &Variant| {
        let disallowed_keys: Vec<_> =
            variant_properties.keys().filter(|key| !properties.contains_key(*key)).collect();
        json!({
            "if": { "properties": { tag_key: { "const": name } }, "required": [tag_key] },
            "then": { "propertyNames": { "not": { "enum": disallowed_keys } }, "required": required },
        })
    };
    let conditions: Value = variants.iter().map(build_condition).collect();
    let names: Vec<_> = variants.iter().map(|variant| variant.name).collect();
    let mut schema = build_table_schema(add_properties(
        merge_properties([common_properties, variant_properties]),
        [(tag_key, json!({ "enum": names }))],
    ));
    schema["allOf"] = conditions;
    schema
}

fn merge_properties<const N: usize>(parts: [Properties; N]) -> Properties {
    parts.into_iter().flatten().collect()
}

fn add_properties<const N: usize>(
    mut properties: Properties,
    extra_properties: [(&str, Value); N],
) -> Properties {
    properties.extend(extra_properties.map(|(key, schema)| (key.into(), schema)));
    properties
}

fn build_map_schema(value_schema: Value) -> Value {
    json!({ "type": "object", "additionalProperties": value_schema })
}

fn build_table_schema(properties: Properties) -> Value {
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}

/// Allows `{ env = }` or `{ file = }` in place of any value in `schema`, recursively.
fn allow_references(schema: &mut Value) {
    let allow_reference = |subschema: &mut Value| {
        allow_references(subschema);
        if subschema.is_object() && subschema["type"] != "object" {
            *subschema = json!({ "anyOf": [subschema, { "$ref": "#/definitions/reference" }] });
        }
    };
    for (keyword, subschema) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), subschema) {
            ("properties", Value::Object(members)) => {
                members.values_mut().for_each(allow_reference)
            }
            ("anyOf", Value::Array(choices)) => choices.iter_mut().for_each(allow_references),
            ("items" | "additionalProperties", subschema) => allow_reference(subschema),
            _ => {}
        }
    }
}
