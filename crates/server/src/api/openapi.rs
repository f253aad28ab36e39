//! The OpenAPI document. Each handler declares its own operation; this module adds the shared
//! parts.

use hookrelay_api_types::ErrorBody;
use serde_json::{Value, json};
use utoipa::{OpenApi, ToSchema, openapi};

#[derive(OpenApi)]
#[openapi(
    info(title = "hookrelay", description = "Send, inspect and manage a running relay."),
    components(schemas(ErrorBody))
)]
struct BaseDocument;

pub fn build_base_document() -> openapi::OpenApi {
    BaseDocument::openapi()
}

/// Error responses of every route, as status and description.
const COMMON_ERRORS: [(&str, &str); 4] = [
    ("400", "Invalid request. The message names the field"),
    ("401", "No valid token"),
    ("403", "The token lacks a grant, or access to the source or sink"),
    ("503", "Temporarily unavailable. Retry later"),
];
const WRITE_ERRORS: [(&str, &str); 4] = [
    ("404", "Not found"),
    ("409", "Conflict with the current state. Nothing was changed"),
    ("413", "The body is too large"),
    ("415", "The body's encoding is unknown"),
];
/// Suffixes of the paths that need an event's payload.
const PAYLOAD_PATH_SUFFIXES: [&str; 4] = ["}/replay", "/links", "/attachments", "/explain"];
const PAYLOAD_GONE_ERROR: (&str, &str) = ("410", "The payload was pruned or erased");

pub fn complete_document(document: &openapi::OpenApi) -> Value {
    let mut document = json!(document);
    document["components"]["securitySchemes"] =
        json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["security"] = json!([{ "token": [] }]);
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in methods.as_object_mut().into_iter().flatten() {
            complete_operation(path, method, operation);
        }
    }
    document
}

/// Adds the operation id, tag, path parameters and error responses to `operation`.
fn complete_operation(path: &str, method: &str, operation: &mut Value) {
    let segments = path.split(['/', '-', '.']).filter(|segment| !segment.is_empty());
    let segments = segments.map(|segment| segment.trim_matches(['{', '}']));
    operation["operationId"] =
        json!([method].into_iter().chain(segments.clone()).collect::<Vec<_>>().join("_"));
    operation["tags"] = json!(segments.take(1).collect::<Vec<_>>());

    let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
    let path_parameters = path.split('/').filter_map(|segment| segment.strip_circumfix('{', '}'));
    parameters.retain(|parameter| parameter["in"] != "path");
    parameters.extend(path_parameters.map(|name| {
        json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } })
    }));
    operation["parameters"] = json!(parameters);

    let success_description = &mut operation["responses"]["200"]["description"];
    if success_description.as_str().is_none_or(str::is_empty) {
        *success_description = json!("Success");
    }
    let method_errors = match (method, path.contains('{')) {
        ("get", false) => &[][..],
        ("get", true) => &WRITE_ERRORS[..1],
        _ => &WRITE_ERRORS,
    };
    let schema = json!({ "$ref": format!("#/components/schemas/{}", ErrorBody::name()) });
    let gone_error = PAYLOAD_PATH_SUFFIXES
        .iter()
        .any(|suffix| path.ends_with(suffix))
        .then_some(&PAYLOAD_GONE_ERROR);
    for (status, description) in COMMON_ERRORS.iter().chain(method_errors).chain(gone_error) {
        let response = &mut operation["responses"][*status];
        if response.is_null() {
            *response = json!({
                "description": description,
                "content": { "application/json": { "schema": schema } },
            });
        }
    }
}
