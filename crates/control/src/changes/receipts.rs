//! The audit log.

use hookrelay_api_types::{Pagination, Receipt};
use hookrelay_model::Grant;
use hookrelay_store::{PageRequest, ReceiptFilter, Store};

use crate::{
    authorization::principal::Principal,
    error::Error,
    pagination::{ResultPage, parse_pagination, truncate_page},
};

const RECEIPT_ID_PREFIX: &str = "rcp_";

/// An admin sees all receipts. Other principals see only their own.
fn build_receipt_filter(principal: &Principal) -> Result<ReceiptFilter<'_>, Error> {
    principal.require_grant(Grant::Read)?;
    let applied_by = (!principal.has_grant(Grant::Admin)).then_some(principal.name.as_str());
    Ok(ReceiptFilter { principal: applied_by, ..ReceiptFilter::default() })
}

/// Reads the receipts of applied changes.
pub struct Receipts {
    pub(crate) store: Store,
}

impl Receipts {
    pub async fn list_receipts(
        &self,
        principal: &Principal,
        pagination: &Pagination,
    ) -> Result<ResultPage<Receipt>, Error> {
        let (filter, page) = (build_receipt_filter(principal)?, parse_pagination(pagination)?);
        let mut rows = self.store.receipts().list_receipts(filter, page).await?;
        let next_cursor = truncate_page(&mut rows, page, |(receipt, _)| receipt.row_id);
        Ok(ResultPage { items: rows.into_iter().map(build_receipt).collect(), next_cursor })
    }

    pub async fn get_receipt(
        &self,
        principal: &Principal,
        receipt_id: &str,
    ) -> Result<Receipt, Error> {
        let filter = build_receipt_filter(principal)?;
        let row_id = receipt_id
            .strip_prefix(RECEIPT_ID_PREFIX)
            .and_then(|digits| i64::from_str_radix(digits, 16).ok());
        let filter =
            ReceiptFilter { row_id: Some(row_id.ok_or(Error::NotFound("receipt"))?), ..filter };
        let row = self
            .store
            .receipts()
            .list_receipts(filter, PageRequest { before_row_id: None, limit: 1 })
            .await?
            .pop();
        row.map(build_receipt).ok_or(Error::NotFound("receipt"))
    }
}

pub(crate) fn build_receipt(
    (stored_receipt, affected_count): (hookrelay_store::Receipt, u64),
) -> Receipt {
    Receipt {
        id: format!("{RECEIPT_ID_PREFIX}{:016x}", stored_receipt.row_id),
        change: serde_json::from_str(&stored_receipt.change_json).unwrap_or_default(),
        count: affected_count,
        effects: serde_json::from_str(&stored_receipt.effects_json).unwrap_or_default(),
        plan: stored_receipt.plan_id,
        applied_by: stored_receipt.principal,
        applied_at: stored_receipt.applied_at,
        out_of_order_count: None,
        credentials: Vec::new(),
    }
}
