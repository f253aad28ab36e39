//! The token list and the audit log.

use std::collections::BTreeSet;

use askama::Template;
use hookrelay_api_types::{Receipt, TokenView};
use hookrelay_control::ResultPage;
use serde_json::json;

use crate::dashboard::{
    formatting::*,
    request_context::{AuthenticatedRequest, PageResult},
};

#[derive(Template)]
#[template(path = "tokens.html")]
struct TokensPage {
    tokens: Vec<TokenView>,
}

impl TokensPage {
    fn join_names(&self, names: &BTreeSet<String>) -> String {
        Vec::from_iter(names.iter().cloned()).join(", ")
    }
}

#[derive(Template)]
#[template(path = "audit.html")]
struct AuditPage {
    receipts: ResultPage<Receipt>,
}

impl AuditPage {
    fn format_headline(&self, receipt: &Receipt) -> String {
        let change = &receipt.change;
        let words = match receipt.effects.as_slice() {
            [effect] => vec![json!(effect.action), json!(effect.kind), json!(effect.name)],
            _ => {
                let kind = change["kind"].as_str().unwrap_or_default().replace('-', " ");
                let target_names = ["sink", "source", "delivery"].map(|key| change[key].clone());
                [json!(kind)].into_iter().chain(target_names).collect()
            }
        };
        let words: Vec<_> = words.iter().filter_map(|word| word.as_str()).collect();
        format_sentence(&words.join(" ")).trim_end_matches('.').into()
    }

    fn format_details(&self, receipt: &Receipt) -> String {
        format!("{:#}", json!(receipt))
    }
}

pub async fn show_tokens(request: AuthenticatedRequest) -> PageResult {
    let tokens = request.control().tokens.list_tokens(&request.principal).await?;
    Ok(request.render_page("tokens", "Tokens", &TokensPage { tokens }))
}

pub async fn show_audit_log(request: AuthenticatedRequest) -> PageResult {
    let receipts = request
        .control()
        .receipts
        .list_receipts(&request.principal, &request.build_pagination(50))
        .await?;
    Ok(request.render_page("audit", "Audit log", &AuditPage { receipts }))
}
