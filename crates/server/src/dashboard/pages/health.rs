//! The health page: totals, signals, and the state of each sink and source.

use askama::Template;
use hookrelay_api_types::{HealthView, SignalView};

use crate::dashboard::{
    formatting::*,
    request_context::{AuthenticatedRequest, PageResult, Permissions},
};

#[derive(Template)]
#[template(path = "health.html")]
struct HealthPage {
    permissions: Permissions,
    health: HealthView,
    signals: Vec<SignalView>,
}

pub async fn show_health(request: AuthenticatedRequest) -> PageResult {
    let mut health = request.control().diagnostics.get_health(&request.principal).await?;
    let signals = std::mem::take(&mut health.signals);
    Ok(request.render_page(
        "health",
        "Health",
        &HealthPage { permissions: request.get_permissions(), health, signals },
    ))
}
