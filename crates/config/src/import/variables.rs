//! Imports a `.env` file that has one secret for all providers, and email and chat destinations.

use hookrelay_model::ValidationError;
use serde_json::{Value, json};

use super::{
    Import, build_env_reference,
    server::{PORT_VARIABLE, TokenVariable, convert_port, convert_token},
};

const SECRET_VARIABLE: &str = "WEBHOOK_SECRET";
const RETRY_VARIABLES: [&str; 3] =
    ["RETRY_MAX_ATTEMPTS", "RETRY_BASE_DELAY_MS", "RETRY_MAX_DELAY_MS"];
const REPLAY_TOKEN: TokenVariable = TokenVariable {
    variable_name: "WEBHOOK_REPLAY_TOKEN",
    token_name: "imported-replay",
    grants: &["read", "retry"],
};
const FROM_VARIABLE: &str = "FROM_EMAIL";
/// Resend's sender address for accounts without a domain.
const DEFAULT_FROM_ADDRESS: &str = "onboarding@resend.dev";

/// Pairs of a required sink setting and the variable that supplies it.
type KeyVariables = &'static [(&'static str, &'static str)];

/// The name, type and variables of each sink.
const SINKS: [(&str, &str, KeyVariables); 3] = [
    ("email", "resend", &[("token", "RESEND_API_KEY"), ("to", "NOTIFY_EMAIL")]),
    ("slack", "slack", &[("url", "SLACK_WEBHOOK_URL")]),
    ("telegram", "telegram", &[("token", "TELEGRAM_BOT_TOKEN"), ("chat_id", "TELEGRAM_CHAT_ID")]),
];

pub fn convert_env_file(import: &mut Import) -> Result<(), ValidationError> {
    let sink_variables =
        SINKS.iter().flat_map(|(.., key_variables)| key_variables.iter().map(|(_, name)| *name));
    let known_names: Vec<_> = sink_variables
        .chain([SECRET_VARIABLE, FROM_VARIABLE, REPLAY_TOKEN.variable_name])
        .chain(RETRY_VARIABLES)
        .collect();
    let (used_names, unknown_names): (Vec<_>, Vec<_>) = import
        .env
        .variable_names()
        // The other relays have this variable too, so it does not identify the format.
        .filter(|name| *name != PORT_VARIABLE)
        .map(str::to_owned)
        .partition(|name| known_names.contains(&name.as_str()));
    // Ignoring a lowercase `webhook_secret` would leave the source unauthenticated.
    if let Some(name) =
        unknown_names.iter().find(|name| known_names.contains(&&*name.to_ascii_uppercase()))
    {
        let hint = format!("write {}, or remove it", name.to_ascii_uppercase());
        return Err(ValidationError::new("names are case-sensitive")
            .with_hint(hint)
            .prepend_path(name));
    }
    if used_names.is_empty() {
        return Err(ValidationError::new(format!(
            "the file sets none of {}",
            known_names.join(", ")
        ))
        .with_hint("if it belongs to a sources.json or routes.jsonc, import that file"));
    }
    if !unknown_names.is_empty() {
        import
            .add_warning(format!("these variables are not imported: {}", unknown_names.join(", ")));
    }

    convert_port(import)?;
    convert_token(&REPLAY_TOKEN, import)?;
    let (retry, mut sink_names) = (import.convert_retry_settings(RETRY_VARIABLES)?, Vec::new());
    for (name, sink_type, key_variables) in SINKS {
        if let Some(mut table) = convert_sink(name, sink_type, key_variables, import)? {
            (table["catch_up"], table["retry"]) = (json!(false), retry.clone());
            import.add_definition("sinks", name, table)?;
            sink_names.push(name);
        }
    }
    let mut source = json!({ "provider": "generic", "scheme": "sha256" });
    if import.get_variable(SECRET_VARIABLE)?.is_some() {
        source["secret"] = build_env_reference(SECRET_VARIABLE);
        import.add_warning(
            "a request to a provider's path, such as /hooks/stripe, is verified with that \
                 provider's signature scheme",
        );
    } else {
        source["unauthenticated"] = json!(true);
        import.add_warning(format!(
            "{SECRET_VARIABLE} is not set, so the source is `unauthenticated`"
        ));
    }
    (source["status"], source["sinks"]) = (json!(202), json!(sink_names));
    import.add_warning(
        "an event that repeats an earlier event's id is dropped; `dedupe = false` delivers each",
    );
    import.add_definition("sources", "*", source)
}

/// Returns the sink's table, or `None` unless all of its variables are set.
fn convert_sink(
    sink_name: &str,
    sink_type: &str,
    key_variables: KeyVariables,
    import: &mut Import,
) -> Result<Option<Value>, ValidationError> {
    let (mut table, mut unset_names) = (json!({ "type": sink_type }), Vec::new());
    for (key, variable_name) in key_variables {
        match import.get_variable(variable_name)? {
            Some(_) => table[key] = build_env_reference(variable_name),
            None => unset_names.push(*variable_name),
        }
    }
    if !unset_names.is_empty() {
        if unset_names.len() < key_variables.len() {
            import.add_warning(format!(
                "sink `{sink_name}` is omitted: {} is not set",
                unset_names.join(", ")
            ));
        }
        return Ok(None);
    }
    if sink_type == "resend" {
        table["from"] = build_env_reference(FROM_VARIABLE);
        if import.get_variable(FROM_VARIABLE)?.is_none() {
            table["from"] = DEFAULT_FROM_ADDRESS.into();
            import.add_warning(format!(
                "{FROM_VARIABLE} is not set, so email is sent from {DEFAULT_FROM_ADDRESS}, \
                     which Resend delivers only to the account's owner"
            ));
        }
    }
    Ok(Some(table))
}
