//! `hookrelay erase`

use hookrelay_api_types::{BulkEraseRequest, EventIds, Filter};
use hookrelay_model::Time;

use super::{change, time_argument::parse_past_time};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("which").required(true).multiple(true)))]
pub struct Options {
    /// The ids of the events to erase
    #[arg(group = "which", value_name = "ID", conflicts_with_all = ["source", "tag", "since", "until"])]
    ids: Vec<String>,
    /// Only events from this source
    #[arg(long, group = "which")]
    source: Option<String>,
    /// Only events sent with this tag
    #[arg(long, group = "which")]
    tag: Option<String>,
    /// Only events received since this time: a duration such as 2h, or an RFC 3339 time
    #[arg(long, group = "which", value_name = "WHEN", value_parser = parse_past_time)]
    since: Option<Time>,
    /// Only events received before this time
    #[arg(long, group = "which", value_name = "WHEN", value_parser = parse_past_time)]
    until: Option<Time>,
    #[command(flatten)]
    change: change::Options,
}

pub async fn run(
    Options { ids, source, tag, since, until, change }: Options,
) -> anyhow::Result<()> {
    let body = BulkEraseRequest {
        ids: EventIds { ids: (!ids.is_empty()).then_some(ids) },
        filter: Filter { source, tag, since, until, ..Filter::default() },
    };
    change.submit_post(&["events", "erase"], body).await
}
