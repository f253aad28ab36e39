//! The commands, one file each.

mod api_response;
mod apply;
mod change;
mod check;
mod client;
mod credential_output;
mod db;
mod definitions;
mod deliveries;
mod doctor;
mod enum_argument;
mod erase;
mod events;
mod github;
mod import;
mod key;
mod list_options;
mod login;
mod output;
mod prompt;
mod rejected;
mod sample_request;
mod send;
mod signals;
mod sink;
mod source;
mod status;
mod test;
mod time_argument;
mod token;

use clap::{CommandFactory, Parser, Subcommand};

use self::client::ReadOptions;
pub use self::output::escape_control_characters;
use crate::serve;

/// A webhook gateway that verifies, stores and delivers, and never loses an event.
#[derive(Parser)]
#[command(
    name = "hookrelay",
    version,
    after_help = "To begin:
  hookrelay serve          # then, in another terminal:
  hookrelay sink add       # where events go
  hookrelay source add     # where they come from
  hookrelay send SOURCE    # try it"
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the relay
    Serve(serve::Options),
    /// Print a one-time link that signs in to the dashboard
    Login(login::Options),
    /// Validate a config file, and show the line and the fix for each error
    Check(check::Options),
    /// Show how an event would be processed, without sending anything
    Test(test::Options),
    /// Send a test event to a source, signed by the running relay as the provider would
    Send(send::Options),
    /// Add and manage sources, where events come from
    #[command(subcommand)]
    Source(source::Command),
    /// Add and manage sinks, where events go
    #[command(subcommand)]
    Sink(sink::Command),
    /// Create and revoke API tokens
    #[command(subcommand)]
    Token(token::Command),
    /// List, show and follow events
    #[command(subcommand)]
    Events(events::Command),
    /// List, replay and cancel deliveries
    #[command(subcommand)]
    Deliveries(deliveries::Command),
    /// Show delivery totals, and the state of each source and sink
    Status(ReadOptions),
    /// Update the managed sources and sinks to match a TOML manifest
    Apply(apply::Options),
    /// Print the managed sources and sinks as a manifest, without secrets
    #[command(after_help = "Example:\n  hookrelay export > fleet.toml")]
    Export(ReadOptions),
    /// Convert a routes.jsonc, sources.json or .env to a config file
    Import(import::Options),
    /// Install and repair GitHub hooks, and recover missed events
    #[command(subcommand)]
    Github(github::Command),
    /// List the signals that need operator action
    Signals(signals::Options),
    /// Record that a signal or dead deliveries need no further action
    Acknowledge(signals::AcknowledgeOptions),
    /// List the requests that failed verification, or verify them again
    Rejected(rejected::Options),
    /// Permanently erase event payloads
    Erase(erase::Options),
    /// Check the installation, and suggest a fix for each failure
    Doctor(ReadOptions),
    /// Rotate the encryption key
    #[command(subcommand)]
    Key(key::Command),
    /// Print the JSON Schema of the config file, for editors
    Schema,
    /// Back up a SQLite installation, or move it to PostgreSQL
    #[command(subcommand)]
    Db(db::Command),
    /// Print a shell completion script
    #[command(after_help = "Examples:
  source <(hookrelay completions bash)
  hookrelay completions fish > ~/.config/fish/completions/hookrelay.fish")]
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Serve(options) => serve::run(options).await,
            Command::Login(options) => login::run(options).await,
            Command::Check(options) => check::run(options),
            Command::Test(options) => test::run(options).await,
            Command::Send(options) => send::run(options).await,
            Command::Source(command) => source::run(command).await,
            Command::Sink(command) => sink::run(command).await,
            Command::Token(command) => token::run(command).await,
            Command::Events(command) => events::run(command).await,
            Command::Deliveries(command) => deliveries::run(command).await,
            Command::Status(options) => status::run(options).await,
            Command::Apply(options) => apply::run(options).await,
            Command::Export(options) => apply::export_manifest(options).await,
            Command::Import(options) => import::run(options).await,
            Command::Github(command) => github::run(command).await,
            Command::Signals(options) => signals::run(options).await,
            Command::Acknowledge(options) => signals::run_acknowledge(options).await,
            Command::Rejected(options) => rejected::run(options).await,
            Command::Erase(options) => erase::run(options).await,
            Command::Doctor(options) => doctor::run(options).await,
            Command::Key(command) => key::run(command).await,
            Command::Schema => {
                output::print_line(format!("{:#}", hookrelay_config::build_json_schema()))
            }
            Command::Db(command) => db::run(command).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "hookrelay", &mut script);
                output::print_line(String::from_utf8_lossy(&script))
            }
        }
    }
}
