//! No grant leads to a stored secret, a private address or another grant's data.

use hookrelay_control::{DefinitionKind, Error};
use hookrelay_model::Grant::*;
use serde_json::json;

use crate::{
    fixture::{Fixture, SINK_HEADER, SINK_SECRET, SOURCE_SECRET, build_principal},
    harness::{
        REJECTING_URL, TestRelay, assert_error, build_manifest_change, build_upsert, parse_change,
    },
};

const OTHER_URL: &str = "https://other.example/";

#[tokio::test]
async fn redirecting_a_sink_requires_resubmitting_every_stored_secret() {
    let fixture = Fixture::start().await;
    let initial_state = fixture.dump_state().await;
    for settings in [
        json!({ "type": "webhook", "url": OTHER_URL }),
        json!({ "type": "webhook", "url": OTHER_URL, "secret": "another-secret" }),
        json!({ "type": "webhook", "url": OTHER_URL, "headers": { "x-other": "1" } }),
    ] {
        for change in [
            build_upsert("patch", "sink", "erp", settings.clone()),
            build_upsert("replace", "sink", "erp", settings.clone()),
            build_manifest_change(json!({ "sinks": { "erp": settings } }), false),
        ] {
            for grants in [&[Provision, Payloads][..], &[Admin]] {
                let is_invalid = |error: &Error| matches!(error, Error::Invalid(_));
                fixture.assert_rejected(&build_principal(grants), &change, is_invalid).await;
            }
        }
    }
    assert_eq!(fixture.dump_state().await, initial_state);
}

#[tokio::test]
async fn stored_source_secret_is_not_reused_for_another_scheme() {
    let fixture = Fixture::start().await;
    let (relay, principal) = (&fixture.relay, &build_principal(&[Provision]));
    relay
        .create_definition("source", "app", json!({ "scheme": "bearer", "secret": SOURCE_SECRET }))
        .await;
    let mut settings = json!({ "scheme": null, "provider": "github" });
    let result = relay
        .apply_change_as(principal, build_upsert("patch", "source", "app", settings.clone()))
        .await;
    assert_error!(result, Error::Invalid(_));
    settings["secret"] = json!("another-secret");
    relay
        .apply_change_as(principal, build_upsert("patch", "source", "app", settings))
        .await
        .unwrap();
}

#[tokio::test]
async fn sink_is_trusted_only_while_its_address_was_set_by_an_admin() {
    let relay = TestRelay::start_empty().await;
    let (admin, operator) = (&relay.admin, &build_principal(&[Provision, Payloads, Configure]));
    for (principal, mode, settings, expected_trusted) in [
        (
            operator,
            "create",
            json!({ "type": "webhook", "url": OTHER_URL, "signature": "none" }),
            false,
        ),
        (admin, "patch", json!({ "timeout": "3s" }), false),
        (admin, "patch", json!({ "url": OTHER_URL }), true),
        (operator, "patch", json!({ "timeout": "4s" }), true),
        (operator, "patch", json!({ "url": "https://third.example/" }), false),
    ] {
        let change = build_upsert(mode, "sink", "out", settings);
        relay.apply_change_as(principal, change.clone()).await.unwrap();
        let view =
            relay.control.definitions.get_definition(admin, DefinitionKind::Sink, "out").await;
        assert_eq!(view.unwrap().trusted, Some(expected_trusted), "{change}");
    }
}

#[tokio::test]
async fn provision_alone_cannot_route_payloads_or_inherit_a_queue() {
    let fixture = Fixture::start().await;
    for kind in ["retire", "finalise"] {
        fixture.relay.apply_change(json!({ "kind": kind, "of": "sink", "name": "unused" })).await;
    }
    for change in [
        build_upsert("create", "source", "new", json!({ "sinks": ["erp"] })),
        build_upsert("create", "sink", "unused", json!({ "type": "log" })),
    ] {
        let is_expected = |error: &Error| matches!(error, Error::Forbidden(Payloads));
        fixture.assert_rejected(&build_principal(&[Provision]), &change, is_expected).await;
    }
}

#[tokio::test]
async fn configure_cannot_prune_with_a_manifest() {
    let (fixture, change) = (Fixture::start().await, build_manifest_change(json!({}), true));
    let is_expected = |error: &Error| matches!(error, Error::Forbidden(Provision));
    fixture.assert_rejected(&build_principal(&[Configure]), &change, is_expected).await;
}

#[tokio::test]
async fn views_plans_and_receipts_contain_no_secret() {
    let fixture = Fixture::start().await;
    let relay @ TestRelay { control, admin, .. } = &fixture.relay;
    let token = relay.create_token(json!({ "name": "app", "grants": ["send"] })).await;
    let created =
        relay.create_definition("source", "generated", json!({ "scheme": "bearer" })).await;
    let generated_secret = created.credentials[0].secret.clone().unwrap();
    let supplied_secret = "rotated-source-secret";
    let rotation = json!({
        "kind": "rotate", "of": "source", "name": "shop", "what": "secret",
        "secret": { "$writeOnly": supplied_secret },
    });
    let plan = control.plans.create_plan(admin, parse_change(rotation)).await.unwrap();
    control.plans.apply_plan(admin, &plan.id).await.unwrap();
    let reveal = async |kind, name| {
        relay.apply_change(json!({ "kind": "reveal", "of": kind, "name": name })).await.credentials
    };
    assert_eq!(reveal("source", "generated").await[0].secret.as_ref(), Some(&generated_secret));

    for (kind, name) in [("source", "shop"), ("sink", "erp")] {
        let change = json!({ "kind": "reveal", "of": kind, "name": name });
        assert_error!(relay.apply_change_as(admin, change).await, Error::Conflict(_));
    }

    let output = json!([
        fixture.dump_state().await,
        control.plans.list_plans(admin).await.unwrap(),
        control.definitions.export_manifest(admin).await.unwrap(),
        control.diagnostics.get_health(admin).await.unwrap(),
        control.metrics_exporter.render_metrics(admin).await.unwrap(),
        control.history.get_delivery(admin, &fixture.dead_delivery_id).await.unwrap(),
    ])
    .to_string();
    for secret in [
        SOURCE_SECRET,
        SINK_SECRET,
        SINK_HEADER,
        REJECTING_URL,
        supplied_secret,
        &generated_secret,
        &token,
    ] {
        assert!(!output.contains(secret), "{secret} is in {output}");
    }
}

#[tokio::test]
async fn configure_grant_cannot_escalate_to_payloads_or_provision() {
    let relay = TestRelay::start_empty().await;
    relay.create_definition("sink", "out", json!({ "type": "log" })).await;
    relay.create_definition("source", "shop", json!({ "secret": "the-secret" })).await;
    let operator =
        &relay.create_principal(json!({ "name": "operator", "grants": ["configure"] })).await;
    let build_patch = |settings| build_upsert("patch", "source", "shop", settings);
    let allowed = build_patch(json!({ "enabled": false, "filter": { "types": ["order.*"] } }));
    relay.apply_change_as(operator, allowed).await.unwrap();
    for (change, grant) in [
        (build_patch(json!({ "sinks": ["out"] })), Payloads),
        (build_patch(json!({ "filter": { "when": "payload.total > 9" } })), Payloads),
        (build_patch(json!({ "secret": null, "unauthenticated": true })), Provision),
        (build_patch(json!({ "secret": "the-secret" })), Provision),
        (build_manifest_change(json!({ "sinks": { "new": { "type": "log" } } }), false), Provision),
    ] {
        let error = relay.apply_change_as(operator, change).await.unwrap_err();
        assert!(matches!(error, Error::Forbidden(missing) if missing == grant), "{error:?}");
        assert!(error.to_string().contains(&format!("`{grant}`")), "{error}");
    }
}
