//! The quarantine. The content of a rejected request is never shown, because it is unauthenticated.

use std::sync::Arc;

use hookrelay_api_types::{Pagination, RejectedRequestView};
use hookrelay_engine::{Quarantine, Reverifier, ReverifyCounts};
use hookrelay_model::Grant;
use hookrelay_registry::{CompiledSource, Registry, Snapshot};
use hookrelay_store::{DefinitionKind, Receipt, Store};

use crate::{
    authorization::principal::Principal,
    error::Error,
    pagination::{ResultPage, parse_pagination, truncate_page},
};

/// Returns the source `source_name`, or all sources that `principal` can access.
fn select_sources<'a>(
    snapshot: &'a Snapshot,
    principal: &Principal,
    source_name: Option<&str>,
) -> Result<Vec<&'a CompiledSource>, Error> {
    match source_name.map(str::trim) {
        Some(source_name) => {
            principal.require_access(DefinitionKind::Source, source_name)?;
            Ok(vec![snapshot.get_source_by_name(source_name).ok_or(Error::NotFound("source"))?])
        }
        None => Ok(snapshot
            .sources()
            .filter(|source| principal.can_access(DefinitionKind::Source, &source.config.name))
            .collect()),
    }
}

/// Lists the requests in the quarantine, and verifies them again.
pub struct RejectedRequests {
    pub(crate) store: Store,
    pub(crate) registry: Registry,
    pub(crate) quarantine: Arc<Quarantine>,
    pub(crate) reverifier: Arc<Reverifier>,
}

impl RejectedRequests {
    pub async fn list_rejected_requests(
        &self,
        principal: &Principal,
        source_name: Option<&str>,
        pagination: &Pagination,
    ) -> Result<ResultPage<RejectedRequestView>, Error> {
        principal.require_grant(Grant::Read)?;
        let (snapshot, page) = (self.registry.snapshot(), parse_pagination(pagination)?);
        let source_ids: Vec<_> = select_sources(&snapshot, principal, source_name)?
            .iter()
            .map(|source| source.id)
            .collect();
        self.quarantine.flush().await?;
        let mut records =
            self.store.rejected_requests().list_rejected_requests(Some(&source_ids), page).await?;
        let next_cursor = truncate_page(&mut records, page, |record| record.row_id);
        let views = records.into_iter().filter_map(|record| {
            Some(RejectedRequestView {
                id: format!("rej_{:016x}", record.row_id),
                source: snapshot.get_source(record.source_id)?.config.name.clone(),
                received_at: record.received_at,
                address: record.client_ip,
                reason: record.reason,
            })
        });
        Ok(ResultPage { items: views.collect(), next_cursor })
    }

    /// Counts the rejected requests that now pass verification. With a `receipt`, also
    /// accepts them. Without one, this is a dry run.
    pub(crate) async fn reverify_rejected_requests(
        &self,
        principal: &Principal,
        source_name: Option<&str>,
        is_forced: bool,
        receipt: Option<&Receipt>,
    ) -> Result<ReverifyCounts, Error> {
        let snapshot = self.registry.snapshot();
        let mut sources = select_sources(&snapshot, principal, source_name)?;
        sources.retain(|source| source.config.is_enabled);
        if source_name.is_some() && sources.is_empty() {
            return Err(Error::Conflict(
                "the source is disabled; set `enabled = true` first".into(),
            ));
        }
        self.quarantine.flush().await?;
        let (rejected_counts, mut counts) = (
            self.store.rejected_requests().count_rejected_requests().await?,
            ReverifyCounts::default(),
        );
        for source in sources.into_iter().filter(|source| rejected_counts.contains_key(&source.id))
        {
            let source_counts = self.reverifier.reverify_source(source, is_forced, receipt).await?;
            counts.passed_count += source_counts.passed_count;
            counts.out_of_order_count += source_counts.out_of_order_count;
        }
        if let Some(receipt) = receipt {
            self.store.receipts().upsert_receipt(receipt, 0).await?;
        }
        Ok(counts)
    }
}
