//! A plan is valid only for the token that created it, and only for five minutes.

use std::time::Duration;

use hookrelay_control::{Error, Principal};
use hookrelay_model::Grant;
use serde_json::json;

use crate::harness::{TestRelay, advance_time, assert_error, build_upsert, parse_change};

async fn plan_sink_creation(relay: &TestRelay, principal: &Principal) -> String {
    let change = parse_change(build_upsert("create", "sink", "out", json!({ "type": "log" })));
    relay.control.plans.create_plan(principal, change).await.unwrap().id
}

#[tokio::test]
async fn plan_is_bound_to_its_token_and_rechecks_grants() {
    let relay = TestRelay::start_empty().await;
    let plans = &relay.control.plans;
    let owner = relay.create_principal(json!({ "name": "app", "grants": ["provision"] })).await;
    let plan_id = &plan_sink_creation(&relay, &owner).await;
    let rotation = json!({ "kind": "rotate-token", "name": "app", "overlap": "1h" });
    let new_token = relay.apply_change(rotation).await.credentials.remove(0).token.unwrap();

    for other in [&relay.admin, &relay.authenticate_token(&new_token).await.unwrap()] {
        assert!(plans.list_plans(other).await.unwrap().is_empty());
        assert_error!(plans.get_plan(other, plan_id).await, Error::NotFound(_));
        assert_error!(plans.apply_plan(other, plan_id).await, Error::NotFound(_));
    }
    let without_grant = Principal { grants: vec![Grant::Read], ..owner.clone() };
    assert_error!(
        plans.apply_plan(&without_grant, plan_id).await,
        Error::Forbidden(Grant::Provision)
    );
    assert_eq!(&plans.get_plan(&owner, plan_id).await.unwrap().id, plan_id);
    assert_eq!(plans.apply_plan(&owner, plan_id).await.unwrap().count, 1);
}

#[tokio::test]
async fn plan_expires_after_five_minutes() {
    let relay = TestRelay::start_empty().await;
    let (plans, plan_id) = (&relay.control.plans, plan_sink_creation(&relay, &relay.admin).await);
    advance_time(Duration::from_mins(4)).await;
    plans.get_plan(&relay.admin, &plan_id).await.unwrap();
    advance_time(Duration::from_secs(61)).await;
    assert_error!(plans.apply_plan(&relay.admin, &plan_id).await, Error::NotFound(_));
}
