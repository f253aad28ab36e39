//! Fixture for the control plane scenarios: a relay with stored events, a mock GitHub server and
//! the input files of the commands.

use std::{fs, process::Stdio, time::Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::{ROUND_COUNT, Timings};
use crate::{
    Options,
    scenarios::{create_unstarted_flow, start_orders_flow},
    system_under_test::{ApiClient, Database, RelaySetup, SystemUnderTest},
    traffic::{EventFlow, Load, PUBLIC_URL, SECRET, discard_server},
};

const MOCK_GITHUB_SCRIPT_PATH: &str = "crates/hookrelay/tests/e2e/github/mock_server/main.mjs";
const GITHUB_OPERATIONS_PATH: &str = "target/tools/github-operations.json";
const MAX_HISTORY_EVENTS: u32 = 200_000;

pub struct Fixture<'a> {
    pub api: ApiClient,
    pub history_count: u32,
    /// Timings of the operations that cannot be repeated in each round.
    pub one_off_timings: Timings,
    mock_github_api: ApiClient,
    options: &'a Options,
    setup: RelaySetup,
    relay: SystemUnderTest,
    receiver_url: String,
    github_url: String,
    _mock_github: Child,
    /// Kept alive to reserve their receiver ports.
    _flows: [EventFlow; 3],
}

async fn read_first_line(child: &mut Child) -> Result<String> {
    let mut lines =
        BufReader::new(child.stdout.take().context("the child's stdout is not piped")?).lines();
    lines.next_line().await?.context("the child exited without printing a line")
}

impl<'a> Fixture<'a> {
    pub async fn start(options: &'a Options) -> Result<Self> {
        let (flow, unreachable_flow, pending_flow) = (
            start_orders_flow()?,
            create_unstarted_flow("dead", 1)?,
            create_unstarted_flow("waiting", 1)?,
        );
        let setup = options.build_setup(&flow).with_source_and_sinks(
            &unreachable_flow,
            1,
            "",
            "retry.attempts = 1\nbreaker = false",
        );
        let setup =
            setup.with_source_and_sinks(&pending_flow, 1, "", "").with_config_prefix(&format!(
                "[sinks.log]\ntype = 'log'\n[sources.letters]\n\
             provider = 'email'\nscheme = 'basic'\nsecret = '{SECRET}'\nsinks = ['log']\n"
            ));
        let relay = SystemUnderTest::start_sqlite_node(options, &setup).await?;
        let history_count = options.history.min(MAX_HISTORY_EVENTS);
        let (failed_count, build_load) =
            ((history_count / 500).max(10), |count| Load::for_count(count, options.connections));
        relay.send_load(&unreachable_flow, build_load(failed_count)).await?;
        relay.send_load(&pending_flow, build_load(failed_count)).await?;
        relay.measure_load(&flow, build_load(history_count)).await?;

        let mut node_command = Command::new("node");
        node_command.arg(MOCK_GITHUB_SCRIPT_PATH).arg(std::path::absolute(GITHUB_OPERATIONS_PATH)?);
        node_command.stdout(Stdio::piped()).kill_on_drop(true);
        let mut mock_github = node_command.spawn().context("cannot start node")?;
        let port = read_first_line(&mut mock_github)
            .await
            .context("the mock GitHub server did not start")?;
        let mock_github_api = ApiClient::new(format!("127.0.0.1:{port}").parse()?, "")?;
        let fleet_names = (0..ROUND_COUNT).map(|round| format!("fleet{round}"));
        let repositories = fleet_names.clone().chain(["shop".into()]).zip(1..);
        let repositories: Vec<_> = repositories
            .map(|(name, id)| json!({ "id": id, "name": format!("acme/{name}") }))
            .collect();
        let mock_state = json!({ "repositories": repositories });
        mock_github_api.send_request("POST", "/control/set", &mock_state.to_string()).await?;

        let receiver_url = format!("http://{}/", discard_server::start_http_server(None).await?);
        let write_file = |name: &str, text: &str| fs::write(relay.directory().join(name), text);
        let private_key = mock_github_api.send_request("POST", "/control/newKey", "").await?;
        write_file("app.pem", private_key.as_str().unwrap_or_default())?;
        write_file("manifest.toml", "[sinks.applied]\ntype = 'log'\n")?;
        let legacy_config = json!({ "shop": { "secret": SECRET, "targets": [receiver_url] } });
        write_file("sources.json", &legacy_config.to_string())?;
        for name in fleet_names {
            let fleet_config = format!("name = '{name}'\nrepositories = ['acme/{name}']\n");
            write_file(
                &format!("{name}.toml"),
                &(fleet_config + "[profiles.activity]\nsinks = ['log']\n"),
            )?;
        }
        let mut fixture = Self {
            mock_github_api,
            one_off_timings: Timings::new(),
            api: relay.create_api_client(&setup)?,
            github_url: format!("http://127.0.0.1:{port}"),
            _mock_github: mock_github,
            _flows: [flow, unreachable_flow, pending_flow],
            history_count,
            options,
            setup,
            relay,
            receiver_url,
        };
        fixture.time_doctor_and_set_public_url().await?;
        Ok(fixture)
    }

    /// Times `doctor`, then restarts the relay with `public_url` set. `doctor` runs first because
    /// it would send a request to `public_url`, which only the mock GitHub server can reach.
    async fn time_doctor_and_set_public_url(&mut self) -> Result<()> {
        let start_time = Instant::now();
        self.api.send_request("POST", "/doctor", "").await?;
        self.record_timing("POST /doctor", start_time);
        let start_time = Instant::now();
        self.run_command("hookrelay doctor").await?;
        self.record_timing("hookrelay doctor", start_time);

        self.relay.kill_all_nodes();
        let config_path = self.relay.directory().join("hookrelay.toml");
        fs::write(
            &config_path,
            format!("public_url = '{PUBLIC_URL}'\n{}", fs::read_to_string(&config_path)?),
        )?;
        let start_time = Instant::now();
        self.relay.start_node(&self.setup).await?;
        self.record_timing("hookrelay serve", start_time);
        self.api = self.relay.create_api_client(&self.setup)?;
        let mock_state = json!({ "relay": self.relay.get_first_intake_address()? });
        self.mock_github_api
            .send_request("POST", "/control/set", &mock_state.to_string())
            .await
            .map(drop)
    }

    fn record_timing(&mut self, name: &str, start_time: Instant) {
        self.one_off_timings.insert(name.into(), start_time.elapsed().as_secs_f64() * 1e3);
    }

    /// Returns the variables that `api.txt` and `cli.txt` can use.
    pub fn list_script_variables(&self) -> [(String, String); 2] {
        [("receiver".into(), self.receiver_url.clone()), ("github".into(), self.github_url.clone())]
    }

    fn build_command(&self, command_line: &str) -> Result<Command> {
        let mut command = Command::from(self.relay.build_command(&self.setup, 0)?);
        command.env("HOOKRELAY_GITHUB_URL", &self.github_url).env("GITHUB_TOKEN", "ghp_test");
        command.args(command_line.split(' ').skip(1)).stdin(Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    /// Runs `command_line` and returns its stdout. For `tail`, which never exits, returns the first
    /// line.
    pub async fn run_command(&self, command_line: &str) -> Result<String> {
        let mut command = self.build_command(command_line)?;
        if command_line.ends_with(" tail") {
            return read_first_line(&mut command.stdout(Stdio::piped()).spawn()?).await;
        }
        let output = command.output().await?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        // `doctor` is expected to fail, because the sink `dead-0` is unreachable.
        ensure!(
            output.status.success() || stdout.contains("dead-0"),
            "{command_line}: {stdout}{stderr}"
        );
        Ok(stdout.into())
    }

    /// Times the commands that require the relay to be stopped.
    pub async fn time_offline_commands(&mut self) -> Result<()> {
        self.relay.kill_all_nodes();
        if let Some(url) = &self.options.postgres {
            let (database, start_time) = (Database::create(url).await?, Instant::now());
            let copy_result =
                self.run_command(&format!("hookrelay db copy --database {}", database.url)).await;
            self.record_timing("hookrelay db copy", start_time);
            database.drop_database().await.and(copy_result)?;
        }
        self.setup.add_encryption_key();
        let start_time = Instant::now();
        self.run_command("hookrelay key rotate").await?;
        self.record_timing("hookrelay key rotate", start_time);
        Ok(())
    }
}
