use std::{fs, net::SocketAddr, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use rustix::process::Signal;
use serde_json::Value;

use super::{ApiClient, Database, Process, Store, SystemUnderTest};
use crate::{
    Options,
    traffic::{self, EMAIL_BASE_ADDRESS, EMAIL_SLUG, EventFlow, SECRET},
};

/// The binary, credentials and config text of a relay.
pub struct RelaySetup {
    pub admin_token: String,
    pub binary: PathBuf,
    encryption_keys: String,
    config_text: String,
}

fn generate_secret() -> String {
    format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..))
}

impl RelaySetup {
    pub fn new(options: &Options) -> Self {
        let config_text = format!(
            "[ingest]\nallow_networks = ['127.0.0.0/8']\nconcurrency = {}\n",
            options.concurrency
        );
        Self {
            admin_token: generate_secret(),
            binary: options.binary.clone(),
            encryption_keys: generate_secret(),
            config_text,
        }
    }

    /// Prepends `config_text` to the config, so only the last call may add top-level keys.
    pub fn with_config_prefix(mut self, config_text: &str) -> Self {
        self.config_text.insert_str(0, config_text);
        self
    }

    /// Prepends a new encryption key, as required before `hookrelay key rotate`.
    pub fn add_encryption_key(&mut self) {
        self.encryption_keys = format!("{},{}", generate_secret(), self.encryption_keys);
    }

    pub fn with_event_retention(mut self, seconds: f64) -> Self {
        self.config_text += &format!("[retention]\nevents = '{seconds:.3}s'\n");
        self
    }

    /// Renames the source `source_name` to the wildcard source `*`.
    pub fn with_wildcard_source(mut self, source_name: &str) -> Self {
        self.config_text =
            self.config_text.replace(&format!("[sources.{source_name}]"), "[sources.'*']");
        self
    }

    /// Adds the source of `flow`, `sink_count` webhook sinks that point at its receiver, and
    /// `[smtp]` for an email flow. `source_settings` and `sink_settings` are appended to their
    /// tables. Adds nothing for an `/ingest` flow, which needs neither.
    pub fn with_source_and_sinks(
        mut self,
        flow: &EventFlow,
        sink_count: u32,
        source_settings: &str,
        sink_settings: &str,
    ) -> Self {
        let (source_name, auth_settings) = match flow.endpoint {
            traffic::IntakeEndpoint::Hook(source_name) => {
                (source_name, format!("secret = '{SECRET}'"))
            }
            traffic::IntakeEndpoint::Ingest(_) => return self,
            traffic::IntakeEndpoint::Email => {
                self.config_text += &format!(
                    "[smtp]\nlisten = '127.0.0.1:0'\naddress = '{EMAIL_BASE_ADDRESS}'\nconnections_per_address = 1000\n"
                );
                let slug_hash = hex::encode(digest(&SHA256, EMAIL_SLUG.as_bytes()));
                ("mail", format!("provider = 'email'\nslug_hash = '{slug_hash}'"))
            }
        };
        let sink_names: Vec<_> =
            (0..sink_count).map(|index| format!("{source_name}-{index}")).collect();
        let receiver_address = flow.receiver.addresses()[0];
        self.config_text += &format!(
            "[sources.{source_name}]\n{auth_settings}\nsinks = {sink_names:?}\n{source_settings}\n"
        );
        for (index, name) in sink_names.iter().enumerate() {
            self.config_text += &format!(
                "[sinks.{name}]\ntype = 'webhook'\nurl = 'http://{receiver_address}/{index}'\n\
                 secret = '{SECRET}'\n{sink_settings}\n"
            );
        }
        self
    }
}

pub(super) fn format_data_directory_name(node_index: usize) -> String {
    format!("data-{node_index}")
}

impl SystemUnderTest {
    /// Starts one node on SQLite.
    pub async fn start_sqlite_node(options: &Options, setup: &RelaySetup) -> Result<Self> {
        Self::start_nodes(options, setup, Store::Sqlite, 1).await
    }

    pub async fn start_postgres_cluster(
        options: &Options,
        setup: &RelaySetup,
        database: Database,
        node_count: usize,
    ) -> Result<Self> {
        Self::start_nodes(options, setup, Store::Postgres(database.into()), node_count).await
    }

    async fn start_nodes(
        options: &Options,
        setup: &RelaySetup,
        store: Store,
        node_count: usize,
    ) -> Result<Self> {
        let directory = tempfile::tempdir_in(&options.scratch)?;
        fs::write(directory.path().join("hookrelay.toml"), &setup.config_text)?;
        let mut system =
            Self { processes: Vec::new(), intake_addresses: Vec::new(), store, directory };
        for _ in 0..node_count {
            system.start_node(setup).await?;
        }
        Ok(system)
    }

    /// Kills every node with SIGKILL.
    pub fn kill_all_nodes(&mut self) {
        self.processes.clear();
        self.intake_addresses.clear();
    }

    /// Returns a command for the binary with the environment of node `node_index`.
    pub fn build_command(&self, setup: &RelaySetup, node_index: usize) -> Result<Command> {
        let mut command = Command::new(std::path::absolute(&setup.binary)?);
        // Clear the environment, so that the user's own settings and proxy variables do not apply.
        command
            .current_dir(self.directory.path())
            .env_clear()
            .env("HOOKRELAY_DATA", format_data_directory_name(node_index));
        command
            .env("HOOKRELAY_ADMIN_TOKEN", &setup.admin_token)
            .env("HOOKRELAY_KEY", &setup.encryption_keys);
        Ok(command)
    }

    /// Returns an API client for the first node.
    pub fn create_api_client(&self, setup: &RelaySetup) -> Result<ApiClient> {
        let address =
            self.processes.first().and_then(|process| find_api_address(&process.read_log()));
        ApiClient::new(
            address.context("node 0 is not running, or its log has no API address")?,
            &setup.admin_token,
        )
    }

    /// Starts one more node and waits until it is ready.
    pub async fn start_node(&mut self, setup: &RelaySetup) -> Result<()> {
        let node_index = self.processes.len();
        let mut command = self.build_command(setup, node_index)?;
        command.args(["serve", "--listen", "127.0.0.1:0"]);
        if let Store::Postgres(database) = &self.store {
            command.args(["--database", database.url.as_str()]);
        }
        let log_path = self.directory.path().join(format!("log-{node_index}"));
        let mut process = Process::start(&mut command, log_path, Signal::KILL)?;
        let address_future = process.wait_until_ready(async |log| {
            let address = log.lines().find_map(|line| parse_logged_address(line, "listening"))?;
            // If the relay listens for SMTP, the scenario sends only email, so prefer that address.
            let smtp_address =
                log.lines().find_map(|line| parse_logged_address(line, "listening for mail"));
            traffic::is_ready(find_api_address(log)?)
                .await
                .then_some(smtp_address.unwrap_or(address))
        });
        self.intake_addresses
            .push(address_future.await.with_context(|| format!("cannot start node {node_index}"))?);
        self.processes.push(process);
        Ok(())
    }
}

fn find_api_address(log: &str) -> Option<SocketAddr> {
    let find_address = |message| log.lines().find_map(|line| parse_logged_address(line, message));
    find_address("listening for the API").or_else(|| find_address("listening"))
}

fn parse_logged_address(line: &str, message: &str) -> Option<SocketAddr> {
    let entry: Value = serde_json::from_str(line).ok()?;
    entry["address"].as_str().filter(|_| entry["message"] == message)?.parse().ok()
}
