//! `hookrelay serve`: starts the components, and shuts them down in order on SIGTERM or SIGINT.

mod first_start;
mod listeners;
mod logs;
mod reload;
mod store;

use std::sync::Arc;

use hookrelay_control::Control;
use hookrelay_engine::{Clock, Engine, EngineDependencies};
use hookrelay_github::{Github, GithubExtension};
use hookrelay_server::{ListenerScope, Server};
use hookrelay_transport::{NetworkTransport, Proxy};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{listeners::Listener, reload::Reloader};
use crate::{
    data_directory,
    installation::{Installation, PathOptions},
};

/// The socket limit for each of three uses: inbound connections, attempts in flight and idle pooled
/// connections.
const MAX_SOCKETS: usize = 4096;
/// The connection limit per listener. Each connection may use up to 70 KB of buffers.
const MAX_CONNECTIONS: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    paths: PathOptions,
    /// The address to listen on [default: 127.0.0.1:8080] [env: HOOKRELAY_LISTEN]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// A PostgreSQL URL, to use instead of SQLite in the data directory [env: HOOKRELAY_DATABASE]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let result = run_until_stopped(options).await;
    logs::flush_logs().await;
    result
}

async fn run_until_stopped(options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut wait_for_stop_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    let installation = Installation::load(&options.paths)?;
    let reloader = Reloader::new(&options.paths, &installation)?;
    logs::init_logging(&installation)?;
    let socket_limit = raise_file_limit_and_get_socket_limit();
    let connection_limit = socket_limit.min(MAX_CONNECTIONS);

    let warnings = installation.config.iter().flat_map(|config| &config.warnings);
    warnings.for_each(|warning| tracing::warn!("{warning}"));
    let database_url = installation.resolve_database_url(options.database.as_deref());
    let start_engine = async || {
        let store = store::open_store(database_url.as_ref(), &installation).await?;
        let (encryption_keys, admin_token) = (
            data_directory::load_encryption_keys(&installation)?,
            data_directory::load_or_create_admin_token(&installation)?,
        );
        let config = installation.config.clone().unwrap_or_default();
        let listeners =
            listeners::bind_http_listeners(options.listen.as_deref(), &installation, &config)
                .await?;
        let smtp_listener = listeners::bind_smtp_listener(&config).await?;
        let keyring = data_directory::build_keyring(&encryption_keys)?;
        let transport =
            Arc::new(NetworkTransport::new(load_proxy_settings(&installation)?, socket_limit));
        let dependencies = EngineDependencies {
            config,
            store,
            keyring,
            clock: Clock::default(),
            transport,
            max_sockets: socket_limit,
        };
        anyhow::Ok((
            Arc::new(Engine::start(dependencies).await?),
            admin_token,
            listeners,
            smtp_listener,
        ))
    };
    let is_postgres = database_url.is_some();
    let startup = store::run_startup_step(is_postgres, &installation, start_engine);
    let (engine, admin_token, listeners, smtp_listener) = tokio::select! {
        result = startup => result?,
        () = wait_for_stop_signal() => return Ok(()),
    };

    let control = Control::new(&engine, admin_token, vec![Box::new(GithubExtension)]);
    let github = Github::new(&engine, &control.changes);
    let apply_system_changes = async || {
        control.system_changes.sync_token_allowlists().await?;
        Ok(match installation.config {
            Some(_) => None,
            None => control.system_changes.ensure_default_inbox().await?,
        })
    };
    let inbox_path = tokio::select! {
        result = store::run_startup_step(is_postgres, &installation, apply_system_changes) => result?,
        () = wait_for_stop_signal() => {
            engine.stop().await;
            return Ok(());
        }
    };
    let server =
        Server::new(&engine, control.clone(), github.clone(), installation.data_directory.clone());
    let (shutdown, server_tasks) = (CancellationToken::new(), TaskTracker::new());
    if let Some((listener, smtp_settings)) = smtp_listener {
        tracing::info!(address = %listener.local_addr()?, "listening for mail");
        let (server, smtp_connection_limit) = (server.clone(), connection_limit / 4);
        server_tasks.spawn(hookrelay_server::serve_smtp(
            server,
            listener,
            smtp_settings,
            smtp_connection_limit,
            shutdown.clone(),
        )?);
    }
    let mut _api_address_lock = None;
    for Listener { socket, scope, local_address, url } in listeners {
        let (address, https) = (socket.local_addr()?, server.build_https_acceptor(scope)?);
        if scope != ListenerScope::Hooks {
            let certificate = https.as_ref().map(|https| https.local_certificate_pem.clone());
            let local_api =
                data_directory::LocalApi { url: url.clone(), socket: local_address, certificate };
            _api_address_lock = data_directory::publish_api_address(&installation, &local_api)
                .inspect_err(|error| tracing::info!("commands will need --server: {error:#}"))
                .ok();
        }
        match scope {
            ListenerScope::Admin => {
                tracing::info!(%address, https = https.is_some(), "listening for the API")
            }
            _ => tracing::info!(%address, https = https.is_some(), "listening"),
        }
        if let Some(path) = inbox_path.as_deref().filter(|_| scope != ListenerScope::Admin) {
            first_start::show_inbox_example(&format!("{url}{path}"), &installation)?;
        }
        if scope != ListenerScope::Hooks {
            first_start::print_login_link(&control.sessions, &url).await?;
        }
        let (server, shutdown) = (server.clone(), shutdown.clone());
        server_tasks.spawn(hookrelay_server::serve_http(
            server,
            socket,
            scope,
            https,
            connection_limit,
            shutdown,
        ));
    }
    server_tasks.spawn(
        shutdown
            .clone()
            .run_until_cancelled_owned(reloader.run(engine.clone(), control.system_changes)),
    );
    server_tasks.spawn(shutdown.clone().run_until_cancelled_owned(github.reconciler.run()));
    server_tasks.close();

    wait_for_stop_signal().await;
    tracing::info!(
        "stopping once the attempts in flight are recorded; signal again to stop at once"
    );
    shutdown.cancel();
    tokio::select! {
        _ = async { tokio::join!(server_tasks.wait(), engine.finish_attempts()) } => {}
        () = wait_for_stop_signal() => {}
    }
    engine.stop().await;
    tracing::info!("stopped");
    Ok(())
}

pub fn load_proxy_settings(installation: &Installation) -> anyhow::Result<Proxy> {
    let get_variable_in_either_case = |name: &str| {
        installation.get_variable(name).or(installation.get_variable(&name.to_lowercase()))
    };
    let proxy = get_variable_in_either_case("HTTPS_PROXY")
        .map(|url| Proxy::new(url, get_variable_in_either_case("NO_PROXY").unwrap_or_default()));
    Ok(proxy.transpose().map_err(anyhow::Error::msg)?.unwrap_or_default())
}

/// Raises the file descriptor limit, and returns a quarter of it as the limit for each of the three
/// uses of sockets. The last quarter is left for other files.
fn raise_file_limit_and_get_socket_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let desired_limit = Some(maximum.unwrap_or(u64::MAX).min(MAX_SOCKETS as u64 * 8));
    setrlimit(Resource::Nofile, Rlimit { current: desired_limit, maximum }).ok();
    let current_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from(current_limit / 4).unwrap_or(usize::MAX).clamp(8, MAX_SOCKETS)
}
