//! `hookrelay source …`

mod add;

use hookrelay_api_types::UpdateSettingsRequest;
use hookrelay_store::DefinitionKind;
use reqwest::Method;
use serde_json::{Map, json};

use super::definitions::{self, NamedChangeOptions};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  hookrelay source add
  hookrelay source show repo --json
  hookrelay source rename repo site
  hookrelay source retire site -y")]
pub enum Command {
    /// Add a source, and print setup instructions for its provider
    Add(Box<add::Options>),
    /// Accept the source's events again
    Enable(NamedChangeOptions),
    /// Respond with 204 and store nothing. To hold events instead, use `pause`
    Disable(NamedChangeOptions),
    /// Store the source's events and hold their deliveries
    Pause(NamedChangeOptions),
    /// Release the held deliveries
    Resume(NamedChangeOptions),
    #[command(flatten)]
    Common(definitions::Command),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let (enabled_setting, NamedChangeOptions { name, change }) = match command {
        Command::Add(options) => return add::run(*options).await,
        Command::Common(command) => return definitions::run(DefinitionKind::Source, command).await,
        Command::Pause(options) => {
            return options
                .change
                .submit_post(&["sources", &options.name, "pause"], json!({}))
                .await;
        }
        Command::Resume(options) => {
            return options
                .change
                .submit_post(&["sources", &options.name, "resume"], json!({}))
                .await;
        }
        Command::Enable(options) => (None, options),
        Command::Disable(options) => (Some(false), options),
    };
    let settings = Map::from_iter([("enabled".into(), json!(enabled_setting))]);
    let body = UpdateSettingsRequest { settings, generate: Vec::new(), revision: None };
    change.submit_json(Method::PATCH, &["sources", &name], body).await
}
