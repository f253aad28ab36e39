//! The "Needs attention" page: dead deliveries, rejected requests and open signals.

use askama::Template;
use hookrelay_api_types::{DeadLetterGroupView, RejectedRequestView, SignalStatus, SignalView};
use hookrelay_control::ResultPage;

use crate::dashboard::{
    form::encode_query,
    formatting::*,
    request_context::{AuthenticatedRequest, PageResult, Permissions},
};

#[derive(Template)]
#[template(path = "attention.html")]
struct AttentionPage {
    permissions: Permissions,
    dead_letter_groups: Vec<DeadLetterGroupView>,
    rejected_requests: ResultPage<RejectedRequestView>,
    signals: Vec<SignalView>,
}

impl AttentionPage {
    fn build_group_query(&self, group: &DeadLetterGroupView) -> String {
        let reason_name = group.reason.map_or("", |reason| reason.name());
        encode_query([("status", "attention"), ("sink", &group.sink), ("cause", reason_name)])
    }
}

pub async fn show_attention(request: AuthenticatedRequest) -> PageResult {
    let (control, principal) = (request.control(), &request.principal);
    let page = AttentionPage {
        permissions: request.get_permissions(),
        dead_letter_groups: control.diagnostics.list_dead_letter_groups(principal).await?,
        rejected_requests: control
            .rejected_requests
            .list_rejected_requests(principal, None, &request.build_pagination(10))
            .await?,
        signals: control.signal_reader.list_signals(principal, Some(SignalStatus::Open)).await?,
    };
    Ok(request.render_page("attention", "Needs attention", &page))
}
