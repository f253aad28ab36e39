//! Sends one request per source or repository, with a progress bar. Each request is idempotent, so
//! an interrupted run can be resumed by running it again.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use hookrelay_api_types::{ErrorCode, GithubAuth, HookView};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;
use serde::{Serialize, de::DeserializeOwned};

use super::{CommonOptions, reports::Report};
use crate::cli::{
    api_response::ApiResponse,
    client::{ApiClient, ApiError},
};

/// The relay still sends one request to GitHub at a time. Concurrency only overlaps the waits for
/// pings.
const MAX_CONCURRENT_REQUESTS: usize = 8;
/// While rate-limited, the relay responds without calling GitHub.
const RATE_LIMIT_POLL_INTERVAL: Duration = Duration::from_secs(30);
const PROGRESS_TEMPLATE: &str = "{bar:30} {pos}/{len} {wide_msg}";

pub struct Session {
    pub client: ApiClient,
    pub auth: GithubAuth,
}

impl Session {
    pub fn open(
        CommonOptions { auth, connection_options, .. }: &CommonOptions,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            client: connection_options.connect()?,
            auth: auth.build_auth(connection_options)?,
        })
    }

    pub async fn list_hooks(&self) -> anyhow::Result<Vec<HookView>> {
        Ok(self.client.get_json(&["github", "hooks"]).await?.body)
    }

    /// Posts `body` to `path`, and retries until GitHub's rate limit resets.
    pub async fn post_with_retry<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
        progress_bar: &ProgressBar,
    ) -> anyhow::Result<ApiResponse<T>> {
        let mut has_reported_limit = false;
        loop {
            let response = self.client.post_json(path, body).await;
            let api_error =
                response.as_ref().err().and_then(|error| error.downcast_ref::<ApiError>());
            let Some(rate_limit_error) =
                api_error.filter(|error| error.code == ErrorCode::GithubLimited)
            else {
                return response;
            };
            if !std::mem::replace(&mut has_reported_limit, true) {
                let until_suffix =
                    rate_limit_error.rate_limit_reset_at.map(|time| format!(" until {time}"));
                progress_bar.suspend(|| {
                    eprintln!(
                        "GitHub's rate limit applies{}; waiting",
                        until_suffix.unwrap_or_default()
                    )
                });
            }
            tokio::time::sleep(RATE_LIMIT_POLL_INTERVAL).await;
        }
    }

    /// Runs `operation` for each of `names`, and returns the results in the same order.
    pub async fn run_for_each_name<T>(
        &self,
        names: &[String],
        operation: impl AsyncFn(&str, &ProgressBar) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        let progress_bar = ProgressBar::new(names.len() as u64)
            .with_style(ProgressStyle::with_template(PROGRESS_TEMPLATE)?);
        let run_for_name = async |(index, name): (usize, &String)| {
            let response = operation(name, &progress_bar).await?;
            progress_bar.set_message(name.clone());
            progress_bar.inc(1);
            anyhow::Ok((index, response))
        };
        let responses = stream::iter(names.iter().enumerate())
            .map(run_for_name)
            .buffer_unordered(MAX_CONCURRENT_REQUESTS);
        let responses: anyhow::Result<BTreeMap<_, _>> = responses.try_collect().await;
        progress_bar.finish_and_clear();
        Ok(responses?.into_values().collect())
    }

    /// Posts `body` to the route `operation` of each source's hook. With several sources, an error
    /// for one becomes a `failed` report and does not stop the others.
    pub async fn run_for_sources(
        &self,
        source_names: &[String],
        operation: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<Vec<Report>> {
        let is_per_source_error = |error: &anyhow::Error| {
            let status = error.downcast_ref::<ApiError>().map(|error| error.status);
            source_names.len() > 1
                && status.is_some_and(|status| status != StatusCode::UNAUTHORIZED)
        };
        self.run_for_each_name(source_names, async |source_name, progress_bar| {
            match self
                .post_with_retry(&["github", "hooks", source_name, operation], body, progress_bar)
                .await
            {
                Err(error) if is_per_source_error(&error) => {
                    Ok(Report::Failed { source: source_name.into(), problem: error.to_string() })
                }
                response => response.map(Report::Relay),
            }
        })
        .await
    }
}
