//! Imports `sources.json`: named sources, each with a secret and the URLs that it fans out to.

use hookrelay_model::ValidationError;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Import, JsonTable, build_env_reference, deserialize_value,
    retries::format_millis,
    server::{TokenVariable, convert_port, convert_token},
};

const ADMIN_TOKEN: TokenVariable = TokenVariable {
    variable_name: "ADMIN_TOKEN",
    token_name: "imported-admin",
    grants: &["admin"],
};

#[derive(Deserialize)]
#[serde(expecting = "an object with `secret` and `targets`")]
struct Source {
    secret: String,
    targets: Vec<Value>,
    #[serde(flatten)]
    other: JsonTable,
}

#[derive(Deserialize)]
#[serde(expecting = "a URL, or an object with `url`")]
struct Target {
    url: String,
    events: Option<Vec<String>>,
    #[serde(flatten)]
    other: JsonTable,
}

pub fn convert_sources_file(root: Value, import: &mut Import) -> Result<(), ValidationError> {
    convert_port(import)?;
    convert_token(&ADMIN_TOKEN, import)?;
    let mut sink_template = json!({
        "type": "webhook",
        "url": null,
        "secret": build_env_reference("SIGNING_SECRET"),
        "signature": "timestamped",
        "timeout": import.get_integer_variable("TIMEOUT_MS")?.map(format_millis),
        "retry": import.convert_retry_settings(["MAX_ATTEMPTS", "BASE_DELAY_MS", "MAX_DELAY_MS"])?,
    });
    // The relay that reads `sources.json` does not retry these.
    sink_template["retry"]["final_statuses"] = json!([301, 302, 303, 307, 308, 401, 403, 404, 410]);
    for (name, source) in deserialize_value::<JsonTable>(root)? {
        if name != "$schema" {
            add_source(&name, source, &sink_template, import)
                .map_err(|error| error.prepend_path(&name))?;
        }
    }
    import.contains_secrets = true;
    import.add_warning(
        "a duplicate is recognised for 7 days; ids that the old relay received are not imported",
    );
    import.add_warning("event patterns now ignore letter case");
    Ok(())
}

fn add_source(
    name: &str,
    source: Value,
    sink_template: &Value,
    import: &mut Import,
) -> Result<(), ValidationError> {
    let Source { secret, targets, other } = deserialize_value(source)?;
    import.warn_unsupported_keys(&format!("{name}."), &other);
    let (mut sink_names, mut routes) = (Vec::new(), JsonTable::new());
    for (index, target) in targets.into_iter().enumerate() {
        let target = if target.is_string() { json!({ "url": target }) } else { target };
        let Target { url, events, other } = deserialize_value(target)
            .map_err(|error| error.prepend_path(index.to_string()).prepend_path("targets"))?;
        import.warn_unsupported_keys(&format!("{name}.targets.{index}."), &other);
        // The name is not derived from the URL: names are logged, and any part of a URL may be a
        // secret.
        let sink_name = format!("{name}-{}", index + 1);
        let filter = match events {
            Some(types) if types.is_empty() => {
                import.add_warning(format!(
                    "`{sink_name}` had `events: []`, so its route's filter rejects every event; \
                         remove the filter to deliver to it again"
                ));
                json!({ "exclude_types": ["*"] })
            }
            types => json!({ "types": types }),
        };
        routes.insert(sink_name.clone(), json!({ "filter": filter }));
        let mut table = sink_template.clone();
        table["url"] = url.trim().into();
        import.add_definition("sinks", &sink_name, table)?;
        sink_names.push(sink_name);
    }
    let table = json!({
        "provider": "generic",
        "scheme": "timestamped",
        "secret": secret,
        "status": 202,
        "sender_ids": true,
        "sinks": sink_names,
        "routes": routes,
    });
    import.add_definition("sources", name, table)
}
