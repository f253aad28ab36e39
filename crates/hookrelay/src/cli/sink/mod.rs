//! `hookrelay sink …`

mod add;
mod test;

use hookrelay_store::DefinitionKind;
use serde_json::json;

use super::definitions::{self, NamedChangeOptions};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  hookrelay sink add
  hookrelay sink pause erp -y
  hookrelay sink rename erp books
  hookrelay sink retire books --dry-run")]
pub enum Command {
    /// Add a sink, prompting for its settings
    Add(add::Options),
    /// Send a test message, and show the service's response
    Test(test::Options),
    /// Hold the sink's deliveries until it is resumed
    Pause(NamedChangeOptions),
    /// Resume deliveries to a paused sink
    Resume(NamedChangeOptions),
    #[command(flatten)]
    Common(definitions::Command),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(options) => add::run(options).await,
        Command::Test(options) => test::run(options).await,
        Command::Pause(options) => {
            options.change.submit_post(&["sinks", &options.name, "pause"], json!({})).await
        }
        Command::Resume(options) => {
            options.change.submit_post(&["sinks", &options.name, "resume"], json!({})).await
        }
        Command::Common(command) => definitions::run(DefinitionKind::Sink, command).await,
    }
}
