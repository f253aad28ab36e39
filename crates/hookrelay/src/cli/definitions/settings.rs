//! Sets any key of a source or sink from the command line. Secrets are never accepted as arguments.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use hookrelay_config::{get_sink_setting_descriptor, get_source_setting_descriptor, read_text};
use hookrelay_control::DefinitionKind;
use serde_json::{Map, Value, json};

use crate::cli::prompt::SecretReader;

pub type SettingsTable = Map<String, Value>;

#[derive(clap::Args)]
#[group(id = "settings")]
pub struct Options {
    /// Set a config key, such as retry.attempts=10. The value is parsed as TOML, or else used as a
    /// string
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Set a key to the contents of a file, such as body=order.md.j2 or tls.key=client.key
    #[arg(long, value_name = "KEY=FILE")]
    set_file: Vec<String>,
    /// Read a secret key, such as auth.bearer, from a hidden prompt or a line of standard input
    #[arg(long, value_name = "KEY")]
    ask: Vec<String>,
}

impl Options {
    /// Returns the settings from `--set` and `--set-file`.
    pub fn parse_arguments(&self, kind: DefinitionKind) -> anyhow::Result<SettingsTable> {
        let mut table = SettingsTable::new();
        for argument in &self.set {
            let (key, text) = argument.split_once('=').context("--set takes KEY=VALUE")?;
            let top_level_key = parse_key_path(key)?.into_iter().next().unwrap_or_default();
            let declaration = match kind {
                DefinitionKind::Source => get_source_setting_descriptor(&top_level_key),
                DefinitionKind::Sink => get_sink_setting_descriptor(&top_level_key),
            };
            ensure!(
                declaration.allows_argument(text),
                "`{top_level_key}` is a secret, or not a key of a {kind}\n  Other users \
                     can see a command's arguments, so pass a secret with --ask {key} or \
                     --set-file {key}=FILE."
            );
            insert_setting(&mut table, key, parse_value(text))?;
        }
        for argument in &self.set_file {
            let (key, file) = argument.split_once('=').context("--set-file takes KEY=FILE")?;
            let text =
                read_text(Path::new(file)).map_err(|error| anyhow!("--set-file {key}: {error}"))?;
            insert_setting(&mut table, key, text.trim_end_matches(['\r', '\n']).into())?;
        }
        Ok(table)
    }

    pub fn has_secret_prompts(&self) -> bool {
        !self.ask.is_empty()
    }

    pub fn prompts_for_key(&self, key: &str) -> bool {
        self.ask.iter().any(|prompted_key| prompted_key.trim() == key)
    }

    /// Reads the `--ask` keys into `table`. These are the last secrets that a command reads.
    pub fn read_secrets(
        &self,
        table: &mut SettingsTable,
        mut secret_reader: SecretReader,
    ) -> anyhow::Result<()> {
        for key in &self.ask {
            parse_key_path(key)?;
            insert_setting(table, key, secret_reader.read_secret(key)?.into())?;
        }
        secret_reader.finish()
    }
}

/// Inserts `value` at `key`, which may be dotted as in TOML. Fails if `key` is already set.
pub fn insert_setting(table: &mut SettingsTable, key: &str, value: Value) -> anyhow::Result<()> {
    let (mut path, mut table) = (parse_key_path(key)?, table);
    let (last_segment, format_duplicate_error) =
        (path.pop().unwrap_or_default(), || format!("`{key}` is set twice"));
    for segment in path {
        table = table
            .entry(segment)
            .or_insert(json!({}))
            .as_object_mut()
            .with_context(format_duplicate_error)?;
    }
    ensure!(table.insert(last_segment, value).is_none(), format_duplicate_error());
    Ok(())
}

/// Splits a dotted TOML key into segments. The error omits `key`, which may be a secret passed by
/// mistake.
fn parse_key_path(key: &str) -> anyhow::Result<Vec<String>> {
    let parsed_table = format!("{key} = 0").parse::<toml::Table>().ok();
    let parsed_table = parsed_table.context(
        r#"invalid key; expected a TOML key such as timeout, retry.max or routes."a:b".digest"#,
    )?;
    let segments = std::iter::successors(parsed_table.iter().next(), |(_, value)| {
        value.as_table()?.iter().next()
    });
    Ok(segments.map(|(segment, _)| segment.clone()).collect())
}

fn parse_value(text: &str) -> Value {
    match text.trim().parse() {
        Ok(toml::Value::Datetime(_) | toml::Value::Float(_)) | Err(_) => text.into(),
        Ok(value) => json!(value),
    }
}
