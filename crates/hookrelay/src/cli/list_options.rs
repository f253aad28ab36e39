//! The options that select and list events or deliveries.

use hookrelay_api_types::Filter;
use hookrelay_model::{Reason, Time};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{
    api_response::ApiResponse,
    client::{ApiClient, ConnectionOptions},
    enum_argument::parse_enum_argument,
    output::OutputFormat,
    time_argument::parse_past_time,
};

const PAGE_SIZE: usize = 1000;

/// Selects events or deliveries. All the specified conditions must match.
#[derive(clap::Args)]
#[group(id = "filter")]
pub struct FilterOptions {
    /// From this source
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// For this sink
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
    /// With this status
    #[arg(long, ignore_case = true, value_parser = ["pending", "delivered", "dead", "filtered"])]
    status: Option<String>,
    /// Dead or filtered for this reason
    #[arg(long, value_name = "REASON", value_parser = Reason::NAMES.to_vec())]
    cause: Option<String>,
    /// Sent to /ingest with this tag
    #[arg(long)]
    tag: Option<String>,
    /// Received since this time: a duration such as 2h, or an RFC 3339 time
    #[arg(long, value_name = "WHEN", value_parser = parse_past_time)]
    pub since: Option<Time>,
    /// Received before this time
    #[arg(long, value_name = "WHEN", value_parser = parse_past_time)]
    until: Option<Time>,
}

#[derive(clap::Args)]
pub struct ListOptions {
    #[command(flatten)]
    pub filter: FilterOptions,
    /// Maximum number of items to list
    #[arg(short = 'n', long, value_name = "N", default_value = "50")]
    pub limit: std::num::NonZeroUsize,
    #[command(flatten)]
    pub format: OutputFormat,
    #[command(flatten)]
    pub connection_options: ConnectionOptions,
}

impl FilterOptions {
    pub fn to_filter(&self) -> anyhow::Result<Filter> {
        Ok(Filter {
            source: self.source.clone(),
            sink: self.sink.clone(),
            status: self.status.as_deref().map(parse_enum_argument).transpose()?,
            cause: self.cause.as_deref().map(parse_enum_argument).transpose()?,
            tag: self.tag.clone(),
            since: self.since,
            until: self.until,
            ..Filter::default()
        })
    }

    pub async fn list_matching_items<T: DeserializeOwned>(
        &self,
        client: &ApiClient,
        collection: &str,
        limit: usize,
    ) -> anyhow::Result<Vec<ApiResponse<T>>> {
        let mut query = json!(self.to_filter()?);
        query["limit"] = limit.min(PAGE_SIZE).into();
        client.list_items(&[collection], &query, limit).await
    }
}

impl ListOptions {
    /// Returns the items of `collection`, which is `events` or `deliveries`, that match the filter.
    pub async fn fetch_items<T: DeserializeOwned>(
        &self,
        collection: &str,
    ) -> anyhow::Result<Vec<ApiResponse<T>>> {
        self.filter
            .list_matching_items(&self.connection_options.connect()?, collection, self.limit.get())
            .await
    }
}
