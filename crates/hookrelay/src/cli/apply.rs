//! `hookrelay apply` and `hookrelay export`: manage sources and sinks as a TOML manifest.

use std::path::PathBuf;

use anyhow::ensure;
use hookrelay_api_types::{Manifest, Verification};
use hookrelay_config::{Environment, load_manifest};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    change,
    client::{ApiClient, ReadOptions},
    credential_output::CredentialOutputOptions,
    output::{OutputFormat, format_value, iter_object, print_line, print_toml},
};

#[derive(clap::Args)]
#[group(id = "apply")]
#[command(after_help = "New URLs and secrets go to a file, also on a terminal.

Examples:
  hookrelay apply fleet.toml --dry-run
  hookrelay apply fleet.toml --prune --verify -y --secrets-file new-secrets.jsonl")]
pub struct Options {
    /// `[sources.NAME]` and `[sinks.NAME]` tables, as in the config file
    file: PathBuf,
    /// Also remove the managed sources and sinks that are not in the manifest
    #[arg(long)]
    prune: bool,
    /// After applying, test each enabled source's authentication with an event that is not
    /// delivered
    #[arg(long, conflicts_with = "dry_run")]
    verify: bool,
    #[command(flatten)]
    credential_output: CredentialOutputOptions,
    #[command(flatten)]
    change: change::Options,
}

pub async fn run(
    Options { file, prune, verify, credential_output, change }: Options,
) -> anyhow::Result<()> {
    let mut manifest = load_manifest(&file, &Environment::load(Some(&file))?)?;
    manifest["prune"] = prune.into();
    let client = apply_manifest(&manifest, credential_output, &change).await?;
    if verify {
        verify_sources(&client, &manifest, change.format).await?;
    }
    Ok(())
}

pub async fn apply_manifest(
    manifest: &Value,
    credential_output: CredentialOutputOptions,
    change: &change::Options,
) -> anyhow::Result<ApiClient> {
    let client = change.connection_options.connect()?;
    let request = client.build_request(Method::POST, &["manifest"]).json(manifest);
    change.submit_request(&client, request, Some(&credential_output.default_to_file())).await?;
    Ok(client)
}

async fn verify_sources(
    client: &ApiClient,
    manifest: &Value,
    format: OutputFormat,
) -> anyhow::Result<()> {
    let mut failure_count = 0;
    for (name, _) in
        iter_object(&manifest["sources"]).filter(|(_, source)| source["enabled"] != false)
    {
        let result =
            client.post_json::<Verification>(&["sources", name, "verify"], &json!({})).await?;
        let name = format_value(&result.source);
        if !result.verified {
            failure_count += 1;
            result
                .problems
                .iter()
                .for_each(|problem| eprintln!("failed    {name}: {}", format_value(problem)));
        } else if !format.json {
            print_line(format!("verified  {name}"))?;
        }
    }
    ensure!(
        failure_count == 0,
        "the manifest is applied, but {failure_count} of its sources failed --verify"
    );
    Ok(())
}

pub async fn export_manifest(
    ReadOptions { format, connection_options }: ReadOptions,
) -> anyhow::Result<()> {
    let manifest = connection_options.connect()?.get_json::<Manifest>(&["manifest"]).await?;
    match manifest.json.as_object().filter(|_| !format.json) {
        Some(_) if manifest.sources.is_empty() && manifest.sinks.is_empty() => {
            print_line("[sources]")
        }
        Some(sections) => print_toml(sections, false),
        None => format.print_value(&manifest, format_value),
    }
}
