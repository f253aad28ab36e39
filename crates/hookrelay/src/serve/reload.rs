//! Reloads the config when one of its files changes, and on SIGHUP.

use std::{os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use hookrelay_config::Config;
use hookrelay_control::SystemChanges;
use hookrelay_engine::Engine;
use hookrelay_model::SignalCode;
use hookrelay_registry::ConfigureError;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};

use crate::installation::{Installation, PathOptions};

/// Files are polled because, unlike file notifications, polling works with swapped symlinks, bind
/// mounts and network file systems.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// A file must be unchanged for this long, so that a partially written file is not read.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(200);

pub struct Reloader {
    paths: PathOptions,
    sighup: Signal,
    watched_files: Vec<PathBuf>,
    /// The file versions at the last reload. `None` forces a reload.
    loaded_versions: Option<Vec<Option<FileVersion>>>,
    has_config_file: bool,
}

/// `(inode, size, ctime seconds, ctime nanoseconds)`
type FileVersion = (u64, u64, i64, i64);

impl Reloader {
    pub fn new(paths: &PathOptions, installation: &Installation) -> std::io::Result<Self> {
        let (sighup, watched_files) =
            (signal(SignalKind::hangup())?, installation.list_watched_files());
        let (loaded_versions, has_config_file) =
            (Some(read_file_versions(&watched_files)), installation.config.is_some());
        Ok(Self { paths: paths.clone(), sighup, watched_files, loaded_versions, has_config_file })
    }

    pub async fn run(mut self, engine: Arc<Engine>, system_changes: Arc<SystemChanges>) {
        loop {
            let received_sighup = timeout(POLL_INTERVAL, self.sighup.recv()).await.is_ok();
            let current_versions = read_file_versions(&self.watched_files);
            if !received_sighup {
                if self.loaded_versions.as_ref() == Some(&current_versions) {
                    continue;
                }
                sleep(DEBOUNCE_DELAY).await;
                if read_file_versions(&self.watched_files) != current_versions {
                    continue;
                }
            }
            self.loaded_versions = Some(current_versions);
            let signal = SignalCode::ConfigRejected.into();
            match self.reload_config(&engine, &system_changes).await {
                Ok(()) => engine.signals.resolve(&signal),
                Err(problem) => {
                    // Log every rejected edit; raising a signal that is already open would not log
                    // again.
                    tracing::error!(problem, "the config was not reloaded");
                    engine.signals.raise(signal, &problem);
                }
            }
        }
    }

    async fn reload_config(
        &mut self,
        engine: &Engine,
        system_changes: &SystemChanges,
    ) -> Result<(), String> {
        let paths = self.paths.clone();
        let load_result = tokio::task::block_in_place(|| Installation::load(&paths));
        self.set_watched_files(match &load_result {
            Ok(installation) => installation.list_watched_files(),
            Err(error) => error.watched_files().into(),
        });
        let installation = load_result.map_err(|error| error.to_log_line())?;
        let is_empty =
            installation.config_file.metadata().is_ok_and(|metadata| metadata.len() == 0);
        let config = match installation.config {
            Some(config) if !is_empty => config,
            _ if self.has_config_file => {
                return Err(format!("{} is missing or empty", installation.config_file.display()));
            }
            _ => return Ok(()),
        };

        // An error, not a warning: otherwise the operator might assume that HTTPS is enabled when
        // it is not.
        let get_tls_flags = |config: &Config| (config.tls.is_some(), config.admin_tls.is_some());
        if get_tls_flags(&config) != get_tls_flags(&engine.registry.snapshot().config) {
            return Err("enabling or disabling `tls` or `admin_tls` requires a restart".into());
        }
        let get_restart_only_settings = |config: &Config| {
            (
                config.listen.clone(),
                config.admin_listen.clone(),
                config.smtp.as_ref().and_then(|smtp| smtp.listen.clone()),
                config.data_directory.clone(),
                config.database_url.clone(),
            )
        };
        if get_restart_only_settings(&config)
            != get_restart_only_settings(&engine.registry.snapshot().config)
        {
            tracing::warn!(
                "`listen`, `admin_listen`, `smtp.listen`, `data` and `database` change only with a restart"
            );
        }
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let (source_count, sink_count) = (config.sources.len(), config.sinks.len());
        engine.definition_sync.reconfigure(config).await.map_err(|error| {
            // The config is valid, so retry until the store is available.
            self.loaded_versions.take_if(|_| matches!(error, ConfigureError::Store(_)));
            error.to_string()
        })?;
        self.has_config_file = true;
        if let Err(error) = system_changes.sync_token_allowlists().await {
            self.loaded_versions = None;
            return Err(error.to_string());
        }
        tracing::info!(sources = source_count, sinks = sink_count, "config reloaded");
        Ok(())
    }

    /// Replaces the watched files. A changed list forces another reload, in case a file changed
    /// before it was watched.
    fn set_watched_files(&mut self, files: Vec<PathBuf>) {
        if !files.is_empty() && files != self.watched_files {
            (self.watched_files, self.loaded_versions) = (files, None);
        }
    }
}

fn read_file_versions(files: &[PathBuf]) -> Vec<Option<FileVersion>> {
    let to_version = |metadata: std::fs::Metadata| {
        (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())
    };
    files.iter().map(|file| file.metadata().ok().map(to_version)).collect()
}
