//! Opens the store, and waits for a database that is not ready yet.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use hookrelay_model::{Interval, Secret};
use hookrelay_registry::ConfigureError;
use hookrelay_store::{Store, StoreError};
use tokio::time::{Instant, sleep};

use crate::{
    data_loss::{self, DataLossError},
    installation::Installation,
};

const DEFAULT_DATABASE_TIMEOUT: Interval = Interval(Duration::from_mins(1));
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub async fn open_store(
    database_url: Option<&Secret>,
    installation: &Installation,
) -> anyhow::Result<Store> {
    let create_data_directory = || {
        let result = std::fs::create_dir_all(&installation.data_directory);
        result.with_context(|| {
            format!("cannot create the data directory {}", installation.data_directory.display())
        })
    };
    data_loss::check_database_not_lost(database_url, installation).await?;
    let store = match database_url {
        Some(database_url) => {
            // If both secrets are in the environment, a node does not need a writable data
            // directory.
            let secret_variables = ["HOOKRELAY_KEY", "HOOKRELAY_ADMIN_TOKEN"]
                .map(|name| installation.get_variable(name));
            create_data_directory().or_else(|error| {
                if secret_variables.contains(&None) { Err(error) } else { Ok(()) }
            })?;
            Store::open_postgres(database_url).await?
        }
        None => {
            create_data_directory()?;
            Store::open_sqlite(&installation.data_directory)?
        }
    };
    data_loss::check_store_and_key_match(&store, installation).await?;
    Ok(store)
}

/// Runs `step`. On PostgreSQL, retries it for up to `HOOKRELAY_DATABASE_WAIT` while the database is
/// unavailable: after a reboot, it may start later than the relay and respond slowly at first.
pub async fn run_startup_step<T>(
    is_postgres: bool,
    installation: &Installation,
    step: impl AsyncFn() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    if !is_postgres {
        return step().await;
    }
    let timeout = installation
        .get_variable("HOOKRELAY_DATABASE_WAIT")
        .map_or(Ok(DEFAULT_DATABASE_TIMEOUT), str::parse);
    let timeout = timeout.map_err(|error| anyhow!("HOOKRELAY_DATABASE_WAIT: {error}"))?;
    let (deadline, mut last_logged_cause) = (Instant::now() + timeout.0, String::new());
    loop {
        let error = match step().await {
            Err(error) => error,
            result => return result,
        };
        let Some(cause) = get_unavailability_cause(&error) else { return Err(error) };
        ensure!(Instant::now() < deadline, "gave up on the database after {timeout}: {cause}");
        if *cause != last_logged_cause {
            tracing::warn!(cause, "waiting up to {timeout} for the database");
            last_logged_cause.clone_from(cause);
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Returns `None` unless `error` was caused by an unavailable database.
fn get_unavailability_cause(error: &anyhow::Error) -> Option<&String> {
    error.chain().find_map(|error| {
        match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
            (Some(StoreError::Unavailable(cause)), ..)
            | (_, Some(ConfigureError::Store(StoreError::Unavailable(cause))), _)
            | (.., Some(DataLossError::Store(StoreError::Unavailable(cause)))) => Some(cause),
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unavailable_database_is_retried_whichever_layer_reports_it() {
        let build_store_error = || StoreError::Unavailable("timeout".into());
        for error in [
            anyhow!(build_store_error()),
            anyhow!(ConfigureError::Store(build_store_error())),
            anyhow!(DataLossError::Store(build_store_error())),
            anyhow!(hookrelay_control::Error::Store(build_store_error())),
        ] {
            assert_eq!(get_unavailability_cause(&error).unwrap(), "timeout");
        }
        assert_eq!(get_unavailability_cause(&anyhow!(ConfigureError::WrongKey)), None);
    }
}
