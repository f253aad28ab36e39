//! Until when each source and route had templates, including those that have been removed.
//!
//! A delivery's flags have this only for the time of its intake.

use hookrelay_model::{SinkId, SourceId, Time};

use super::metadata::build_set_metadata_sql;
use crate::{StoreError, sql::Sql};

/// Each entry of `meta` with this prefix has the time at which the last template was removed, or
/// `PRESENT`.
const NAME_PREFIX: &str = "templates:";
const PRESENT: &str = "present";

/// A route, or without `sink_id` the source itself.
#[derive(Clone, Copy, Debug)]
pub struct TemplateOwner {
    pub source_id: SourceId,
    pub sink_id: Option<SinkId>,
}

impl TemplateOwner {
    fn format_key(self) -> String {
        match self.sink_id {
            Some(sink_id) => format!("{}:{}", self.source_id.0, sink_id.0),
            None => self.source_id.0.to_string(),
        }
    }
}

impl super::TemplateHistoryQueries<'_> {
    /// Records whether each of `owners` has templates at `now`. Other owners keep their entries.
    pub async fn record_templates(
        self,
        owners: &[(TemplateOwner, bool)],
        now: Time,
    ) -> Result<(), StoreError> {
        let entries = self.store.metadata().list_metadata_by_prefix(NAME_PREFIX).await?;
        let mut statements = Vec::new();
        for (owner, has_templates) in owners {
            let key = owner.format_key();
            if *has_templates != entries.get(&key).is_some_and(|value| value == PRESENT) {
                let value = if *has_templates { PRESENT.into() } else { now.0.to_string() };
                statements.push(build_set_metadata_sql(&format!("{NAME_PREFIX}{key}"), &value));
            }
        }
        if !statements.is_empty() {
            self.store.execute_transaction(&[], statements).await?;
        }
        Ok(())
    }

    pub async fn had_templates_since(
        self,
        owner: TemplateOwner,
        since: Time,
    ) -> Result<bool, StoreError> {
        let name = format!("{NAME_PREFIX}{}", owner.format_key());
        let sql = Sql::new("SELECT value FROM meta WHERE name = ?").bind(&*name);
        let value = self.store.query(sql).await?.take_first::<String>("value")?;
        Ok(value.is_some_and(|value| value.parse().map_or(true, |end| Time(end) >= since)))
    }
}
