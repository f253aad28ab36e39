//! `hookrelay import`

use std::path::PathBuf;

use anyhow::ensure;
use hookrelay_config::{Environment, Import, to_toml};
use serde_json::json;

use super::{
    apply, change,
    credential_output::CredentialOutputOptions,
    output::{escape_control_characters, escape_to_single_line, print_toml},
};
use crate::installation::DEFAULT_LISTEN_ADDRESS;

#[derive(clap::Args)]
#[group(id = "import")]
#[command(
    mut_arg("yes", |arg| arg.requires("apply")),
    mut_arg("dry_run", |arg| arg.requires("apply")),
    mut_arg("json", |arg| arg.requires("apply")),
    after_help = "What is left out, or now behaves differently, is named on standard error.

Examples:
  hookrelay import routes.jsonc > hookrelay.toml && hookrelay check
  hookrelay import sources.json --apply"
)]
pub struct Options {
    /// A routes.jsonc, sources.json or .env
    file: PathBuf,
    /// Create managed sources and sinks on the running relay instead of printing a config file
    #[arg(long)]
    apply: bool,
    #[command(flatten)]
    credential_output: CredentialOutputOptions,
    #[command(flatten)]
    change: change::Options,
}

pub async fn run(
    Options { file, apply, credential_output, change }: Options,
) -> anyhow::Result<()> {
    let import = Import::read(&file, Environment::load(Some(&file))?)?;
    let (resolved_document, unset_variables) = import.resolve_variables();
    let unset_variables = escape_to_single_line(&Vec::from_iter(unset_variables).join(", "));
    if !apply {
        print_toml(&import.document, import.contains_secrets)?;
    }
    import.warnings.iter().for_each(|note| eprintln!("note: {}", escape_to_single_line(note)));
    if !apply {
        if !import.document.contains_key("listen") {
            eprintln!("note: the relay listens on {DEFAULT_LISTEN_ADDRESS} until you set `listen`");
        }
        eprintln!(
            "note: it reads variables from its environment, or a .env beside the config file"
        );
        if !unset_variables.is_empty() {
            eprintln!("note: these variables are not set here: {unset_variables}");
        }
        return Ok(());
    }

    ensure!(
        unset_variables.is_empty(),
        "these variables are not set: {unset_variables}\n  Export them, or put them in .env."
    );
    let mut file_only_settings = import.document;
    file_only_settings.retain(|key, _| key != "sources" && key != "sinks");
    // Among these settings, only tokens reference variables.
    if !file_only_settings.contains_key("tokens") {
        file_only_settings.remove("env_file");
    }
    if !file_only_settings.is_empty() {
        eprintln!(
            "note: these settings can only be set in the config file:\n\n{}",
            escape_control_characters(&to_toml(&file_only_settings))
        );
    }
    let [sources, sinks] =
        ["sources", "sinks"].map(|key| resolved_document.get(key).cloned().unwrap_or(json!({})));
    let manifest = json!({ "sources": sources, "sinks": sinks });
    apply::apply_manifest(&manifest, credential_output, &change).await.map(drop)
}
