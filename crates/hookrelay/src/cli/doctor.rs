//! `hookrelay doctor`. A running relay runs the checks itself; otherwise they run in this process.

use std::os::unix::fs::PermissionsExt;

use anyhow::ensure;
use hookrelay_api_types::{CheckResult, CheckStatus};
use hookrelay_engine::{Clock, diagnostics};
use hookrelay_model::policy::AddressFilter;
use hookrelay_registry::Keyring;
use hookrelay_store::{DiskSpace, Store, StoreError};
use hookrelay_transport::{ConnectionPolicy, NetworkTransport};
use serde_json::json;

use super::{
    client::{ReadOptions, RelayNotRunning},
    output::escape_to_single_line,
};
use crate::{
    data_directory,
    data_loss::{self, DataLossError},
    installation::Installation,
    serve,
};

pub async fn run(ReadOptions { format, connection_options }: ReadOptions) -> anyhow::Result<()> {
    let installation = Installation::load(&connection_options.paths);
    let is_remote = connection_options.server.is_some()
        || installation
            .as_ref()
            .is_ok_and(|installation| installation.get_variable("HOOKRELAY_SERVER").is_some());
    let mut check_results = match &installation {
        _ if is_remote => Vec::new(),
        Ok(installation) => check_files(installation),
        Err(error) => vec![CheckResult::failed(
            "config",
            error.to_log_line(),
            "`hookrelay check` shows the line and the fix",
        )],
    };
    match (connection_options.connect(), &installation) {
        (Ok(client), _) => {
            let response = client.post_json::<Vec<CheckResult>>(&["doctor"], &json!({})).await?;
            check_results.push(CheckResult::ok("relay", "it is running"));
            check_results.extend(response.body);
        }
        (Err(error), Ok(installation)) if error.is::<RelayNotRunning>() => {
            check_results.extend(run_offline_checks(installation).await?)
        }
        (Err(error), Ok(_)) => return Err(error),
        (Err(_), Err(_)) => {}
    }

    format.print_value(&check_results, |check_results| {
        check_results.iter().map(format_check_result).collect::<Vec<_>>().join("\n")
    })?;
    let failure_count = check_results
        .iter()
        .filter(|check_result| check_result.status == CheckStatus::Failed)
        .count();
    ensure!(failure_count == 0, "{failure_count} of {} checks failed", check_results.len());
    Ok(())
}

fn format_check_result(CheckResult { check, status, message, fix: hint }: &CheckResult) -> String {
    let status_label = match status {
        CheckStatus::Ok => "ok",
        CheckStatus::Warning => "warning",
        CheckStatus::Failed => "FAILED",
    };
    let hint = hint.as_ref().map(|hint| format!("\n{:8} fix: {}", "", escape_to_single_line(hint)));
    format!(
        "{status_label:8} {}: {}{}",
        escape_to_single_line(check),
        escape_to_single_line(message),
        hint.unwrap_or_default()
    )
}

fn check_files(installation: &Installation) -> Vec<CheckResult> {
    let mut check_results = Vec::new();
    if let Some(config) = &installation.config {
        let config_path = installation.config_file.display();
        check_results.push(CheckResult::ok(
            "config",
            format_args!("{config_path} is valid, and all its secrets are set"),
        ));
        let hint = "change the source, unless this is intended";
        check_results.extend(
            config.warnings.iter().map(|warning| CheckResult::warning("config", warning, hint)),
        );
    }
    let is_accessible_to_others = |path: &std::path::Path| {
        path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0)
    };
    let secret_files = [data_directory::KEY_FILE, data_directory::TOKEN_FILE]
        .map(|name| installation.data_directory.join(name));
    for path in secret_files.iter().filter(|path| {
        is_accessible_to_others(&installation.data_directory) && is_accessible_to_others(path)
    }) {
        let (path, hint) = (path.display(), format!("chmod 600 {}", path.display()));
        check_results.push(CheckResult::failed(
            "secrets",
            format_args!("other users can read {path}"),
            &hint,
        ));
    }
    check_results
}

/// Runs the checks without a relay. Does not create the data directory or the encryption key, and
/// does not upgrade the store.
async fn run_offline_checks(installation: &Installation) -> anyhow::Result<Vec<CheckResult>> {
    let hint =
        "start `hookrelay serve`, and run this again to check `public_url` and the API's sinks";
    let mut check_results = vec![CheckResult::warning("relay", "it is not running", hint)];
    let encryption_keys = data_directory::has_encryption_key(installation)
        .then(|| data_directory::load_encryption_keys(installation))
        .transpose()
        .unwrap_or_else(|error| {
            check_results.push(CheckResult::failed(
                "secrets",
                error,
                "restore the key from a backup",
            ));
            None
        });
    if installation.resolve_database_url(None).is_none() {
        let mut directories = installation.data_directory.ancestors().chain([".".as_ref()]);
        check_results
            .extend(directories.find_map(DiskSpace::from_path).map(diagnostics::check_disk));
    }
    match open_store_without_upgrade(installation).await {
        Ok(Some(store)) => {
            let keyring = encryption_keys.and_then(|keys| Keyring::with_keys(&keys).ok());
            check_results.extend(
                diagnostics::check_store(&store, keyring.as_ref(), &Clock::default()).await,
            );
            check_results.extend(diagnostics::check_integrity(&store).await);
        }
        Ok(None) => {
            check_results.push(CheckResult::ok("store", "it will be created on the first start"))
        }
        Err(DataLossError::Store(error @ StoreError::UpgradeRequired(_))) => {
            let hint = "run this again after the upgrade, to check the store and its key";
            check_results.push(CheckResult::warning("store", error, hint));
        }
        Err(error @ DataLossError::KeyMissing { .. }) => check_results.push(CheckResult::failed(
            "secrets",
            error,
            "restore the key from a backup",
        )),
        Err(error) => {
            let hint = "check `database` or `data`, and its permissions";
            check_results.push(CheckResult::failed("store", error, hint));
        }
    }

    let config = installation.config.clone().unwrap_or_default();
    check_results.push(diagnostics::check_alerts(&config));
    check_results.extend(diagnostics::check_certificates(&config));
    let policies = config
        .sinks
        .values()
        .map(|sink| ConnectionPolicy::new(AddressFilter::Trusted, sink.sink.connection()));
    let policies = policies.collect::<Result<Vec<_>, _>>().map_err(anyhow::Error::msg)?;
    let sinks = config.sinks.values().map(|sink| &**sink).zip(&policies).collect();
    check_results.extend(
        diagnostics::check_sinks(
            sinks,
            &NetworkTransport::new(serve::load_proxy_settings(installation)?, 1),
        )
        .await,
    );
    Ok(check_results)
}

/// Returns `None` if the first start has not created the SQLite database yet.
async fn open_store_without_upgrade(
    installation: &Installation,
) -> Result<Option<Store>, DataLossError> {
    let database_url = installation.resolve_database_url(None);
    data_loss::check_database_not_lost(database_url.as_ref(), installation).await?;
    let store = match database_url {
        Some(url) => Store::open_postgres_without_upgrade(&url).await?,
        None if Store::sqlite_exists(&installation.data_directory)? => {
            Store::open_sqlite_without_upgrade(&installation.data_directory)?
        }
        None => return Ok(None),
    };
    data_loss::check_store_and_key_match(&store, installation).await?;
    Ok(Some(store))
}
