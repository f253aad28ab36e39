//! A dedicated PostgreSQL server for a test, and proxies between it and a relay.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_postgres::NoTls;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::nodes::expect_success_output;
use crate::harness::wait_until;

const POSTGRES_SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/postgres");

/// Returns the password and the `host:port` of a database URL.
pub fn parse_password_and_host(url: &str) -> (&str, &str) {
    let (credentials, location) = url.split_once('@').unwrap();
    (credentials.rsplit_once(':').unwrap().1, location.split_once('/').unwrap().0)
}

pub struct Postgres {
    pub url: String,
    directory: TempDir,
    is_suspended: AtomicBool,
}

impl Postgres {
    fn new(parent_directory: &Path) -> Self {
        let directory = TempDir::new_in(parent_directory).unwrap();
        Self { url: String::new(), directory, is_suspended: false.into() }
    }

    pub async fn create() -> Self {
        Self::create_in(&std::env::temp_dir()).await
    }

    pub async fn create_in(parent_directory: &Path) -> Self {
        let mut postgres = Self::new(parent_directory);
        postgres.url = postgres.run_action("create").await.trim().into();
        postgres
    }

    /// Starts a streaming standby from a base backup of this server.
    pub async fn create_standby(&self) -> Self {
        let mut standby = Self::new(&std::env::temp_dir());
        standby.url = standby.run_script("create-standby", &[&self.url]).await.trim().into();
        standby
    }

    pub fn get_directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("server.log")).unwrap()
    }

    /// Suspends the server's processes. The kernel still accepts connections for it.
    pub fn suspend(&self) {
        self.is_suspended.store(true, Relaxed);
        // The second pass includes any process that the postmaster forked during the first.
        for _ in 0..2 {
            self.send_signal(Signal::STOP);
        }
    }

    fn send_signal(&self, signal: Signal) {
        for process_id in self.list_process_ids() {
            kill_process(Pid::from_raw(process_id as i32).unwrap(), signal).ok();
        }
    }

    /// `action` is `start`, or `stop`, which simulates a crash.
    pub async fn run_action(&self, action: &str) -> String {
        self.run_script(action, &[]).await
    }

    async fn run_script(&self, action: &str, arguments: &[&str]) -> String {
        let mut script = tokio::process::Command::new(POSTGRES_SCRIPT_PATH);
        script.arg(action).arg(self.directory.path()).args(arguments);
        expect_success_output(script.output().await.unwrap())
    }

    /// Waits until the server accepts writes, restarting it if a full disk made it exit.
    pub async fn wait_for_recovery(&self) {
        wait_until("PostgreSQL to recover", async || {
            if self.list_process_ids().is_empty() {
                self.run_action("start").await;
            }
            let (client, connection) = tokio_postgres::connect(&self.url, NoTls).await.ok()?;
            tokio::spawn(connection);
            client.batch_execute("CHECKPOINT").await.ok()
        })
        .await;
    }

    /// Returns the PIDs of the postmaster and its children, or an empty list if it has exited.
    pub fn list_process_ids(&self) -> Vec<u32> {
        let read_file = |path| fs::read_to_string(path).unwrap_or_default();
        let pid_file = read_file(self.directory.path().join("data/postmaster.pid"));
        let Some(postmaster_pid) = pid_file.lines().next() else { return Vec::new() };
        let children =
            read_file(format!("/proc/{postmaster_pid}/task/{postmaster_pid}/children").into());
        [postmaster_pid]
            .into_iter()
            .chain(children.split_whitespace())
            .flat_map(str::parse)
            .collect()
    }

    /// Writes a file in the server's data directory, owned by the server's user.
    pub fn write_data_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        let data_directory = self.directory.path().join("data");
        let (path, owner_uid) =
            (data_directory.join(name), data_directory.metadata().unwrap().uid());
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(path, Some(owner_uid), None).unwrap();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if self.is_suspended.load(Relaxed) {
            self.send_signal(Signal::CONT);
        }
        Command::new(POSTGRES_SCRIPT_PATH).arg("stop").arg(self.directory.path()).status().ok();
    }
}

/// PgBouncer in transaction mode, with fewer server connections than one node opens.
pub struct PgBouncer {
    pub url: String,
    pub log_path: PathBuf,
    _process: tokio::process::Child,
    _directory: TempDir,
}

impl PgBouncer {
    pub async fn start(database_url: &str) -> Self {
        let (directory, (password, host_port)) =
            (TempDir::new().unwrap(), parse_password_and_host(database_url));
        let address = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
        let [settings_path, users_path, log_path] =
            ["ini", "users", "log"].map(|name| directory.path().join(name));
        let settings_text = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {}\nunix_socket_dir =\npool_mode = transaction\ndefault_pool_size = 4\n\
             auth_type = scram-sha-256\nauth_file = {}\n",
            host_port.split_once(':').unwrap().1,
            address.port(),
            users_path.display()
        );
        fs::write(&settings_path, settings_text).unwrap();
        fs::write(&users_path, format!("\"hookrelay\" \"{password}\"\n")).unwrap();
        for path in [directory.path(), &settings_path, &users_path] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }

        let mut command = tokio::process::Command::new("pgbouncer");
        command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        if rustix::process::geteuid().is_root() {
            command.args(["-u", "postgres"]);
        }
        command
            .arg(settings_path)
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log_path).unwrap());
        let process = command
            .kill_on_drop(true)
            .spawn()
            .expect("failed to start pgbouncer; run the tests with scripts/test");
        wait_until("PgBouncer", async || TcpStream::connect(address).await.ok()).await;
        let url = database_url.replace(host_port, &address.to_string());
        Self { url, log_path, _process: process, _directory: directory }
    }
}

/// A TCP proxy to the database that can drop all traffic without closing connections, or change its
/// target.
pub struct PartitionProxy {
    pub url: String,
    partition_token: Arc<Mutex<CancellationToken>>,
    target_address: Arc<Mutex<String>>,
    _accept_task: AbortOnDropHandle<()>,
}

impl PartitionProxy {
    pub async fn start(database_url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host_port = parse_password_and_host(database_url).1.to_owned();
        let url = database_url.replace(&host_port, &listener.local_addr().unwrap().to_string());
        let partition_token = Arc::new(Mutex::new(CancellationToken::new()));
        let target_address = Arc::new(Mutex::new(host_port));
        let (shared_token, shared_address) = (partition_token.clone(), target_address.clone());
        let accept_task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client_stream, _)) = listener.accept().await {
                let host_port = shared_address.lock().clone();
                let Ok(mut server_stream) = TcpStream::connect(&host_port).await else { continue };
                let partition_token = shared_token.lock().clone();
                [&client_stream, &server_stream]
                    .into_iter()
                    .for_each(|stream| drop(stream.set_nodelay(true)));
                connections.spawn(async move {
                    let forwarding = copy_bidirectional(&mut client_stream, &mut server_stream);
                    if partition_token.run_until_cancelled(forwarding).await.is_none() {
                        drop(server_stream);
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        Self {
            url,
            partition_token,
            target_address,
            _accept_task: AbortOnDropHandle::new(accept_task),
        }
    }

    /// Like a change of a DNS record, this affects only new connections.
    pub fn set_target(&self, database_url: &str) {
        *self.target_address.lock() = parse_password_and_host(database_url).1.into();
    }

    pub fn start_partition(&self) {
        self.partition_token.lock().cancel();
    }

    /// New connections work again. Existing ones stay unresponsive, as after a failover.
    pub fn end_partition(&self) {
        *self.partition_token.lock() = CancellationToken::new();
    }
}
