//! The grants of every `Change` and of individual settings, as listed in `docs/management.md`.

use hookrelay_control::Error;
use hookrelay_model::Grant::{self, *};
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, SINK_SECRET, SOURCE_SECRET, build_principal},
    harness::{ALL_GRANTS, build_manifest_change, build_upsert, parse_change},
};

/// Asserts that `change` is forbidden, and modifies nothing, if any one of `required_grants` is
/// missing, and that it can be previewed with exactly those grants or with `admin`.
async fn assert_required_grants(fixture: &Fixture, required_grants: &[Grant], change: &Value) {
    let initial_state = fixture.dump_state().await;
    for grant in
        ALL_GRANTS.into_iter().filter(|grant| *grant != Admin && required_grants != [*grant])
    {
        let is_expected =
            |error: &Error| matches!(error, Error::Forbidden(missing) if *missing != grant);
        fixture.assert_rejected(&build_principal(&[grant]), change, is_expected).await;
    }
    for required in required_grants {
        let mut other_grants = ALL_GRANTS.to_vec();
        other_grants.retain(|grant| grant != required && *grant != Admin);
        let is_expected =
            |error: &Error| matches!(error, Error::Forbidden(missing) if missing == required);
        fixture.assert_rejected(&build_principal(&other_grants), change, is_expected).await;
    }
    for grants in [required_grants, &[Admin]] {
        let (changes, principal) = (&fixture.relay.control.changes, build_principal(grants));
        let result = changes.preview_change(&principal, parse_change(change.clone())).await;
        assert!(result.is_ok(), "{change} with {grants:?}: {result:?}");
    }
    assert_eq!(fixture.dump_state().await, initial_state, "{change}");
}

/// Checks each change, then applies it with only its grant, so it may depend on earlier ones.
async fn apply_with_required_grants(
    fixture: &Fixture,
    cases: impl IntoIterator<Item = (Grant, Value)>,
) {
    for (grant, change) in cases {
        assert_required_grants(fixture, &[grant], &change).await;
        let result =
            fixture.relay.apply_change_as(&build_principal(&[grant]), change.clone()).await;
        assert!(result.is_ok(), "{change} with `{grant}`: {result:?}");
    }
}

#[tokio::test]
async fn delivery_changes_require_exactly_their_documented_grants() {
    let fixture = Fixture::start().await;
    let Fixture { event_id, dead_delivery_id, pending_delivery_id, signal_id, .. } = &fixture;
    let cases = [
        (
            Resolve,
            json!({ "kind": "acknowledge-signal", "signal": signal_id, "reason": "obsolete" }),
        ),
        (
            Resolve,
            json!({ "kind": "acknowledge", "deliveries": [dead_delivery_id], "reason": "obsolete" }),
        ),
        (Retry, json!({ "kind": "cancel", "delivery": pending_delivery_id, "force": false })),
        (Retry, json!({ "kind": "replay", "delivery": pending_delivery_id, "force": false })),
        (Retry, json!({ "kind": "cancel", "sink": "archive" })),
        (Retry, json!({ "kind": "verify-again", "source": "shop" })),
        (Configure, json!({ "kind": "pause", "source": "shop" })),
        (Configure, json!({ "kind": "resume", "source": "shop" })),
        (Configure, json!({ "kind": "pause", "sink": "erp" })),
        (Configure, json!({ "kind": "resume", "sink": "erp" })),
        (Admin, json!({ "kind": "erase", "ids": [event_id] })),
    ];
    apply_with_required_grants(&fixture, cases).await;
    let replay = json!({ "kind": "replay", "sink": "ingest", "tag": "acme", "secret": { "$writeOnly": "s3cret" } });
    assert_required_grants(&fixture, &[Retry, Send], &replay).await;
}

#[tokio::test]
async fn edits_require_exactly_their_documented_grants() {
    let fixture = Fixture::start().await;
    let webhook = json!({ "type": "webhook", "url": "https://receiver.example/" });
    for (kind, settings) in [("source", json!({ "scheme": "bearer" })), ("sink", webhook)] {
        let build_edit =
            |edit: &str| json!({ "kind": edit, "of": kind, "name": "new", "what": "secret" });
        let cases = [
            (Provision, build_upsert("create", kind, "old", settings)),
            (Provision, json!({ "kind": "rename", "of": kind, "name": "old", "to": "new" })),
            (Custody, build_edit("reveal")),
            (Provision, build_edit("rotate")),
            (Provision, build_edit("finish-rotation")),
            (Provision, build_edit("retire")),
            (Provision, build_edit("restore")),
            (Provision, build_edit("retire")),
            (Provision, build_edit("finalise")),
        ];
        apply_with_required_grants(&fixture, cases).await;
    }
    let cases = [
        (
            Provision,
            build_manifest_change(json!({ "sinks": { "added": { "type": "log" } } }), false),
        ),
        (Admin, json!({ "kind": "first-start" })),
        (Admin, json!({ "kind": "follow-renames" })),
        (Admin, json!({ "kind": "create-token", "token": { "name": "app", "grants": ["send"] } })),
        (Admin, json!({ "kind": "rotate-token", "name": "app" })),
        (Admin, json!({ "kind": "revoke-token", "name": "app" })),
    ];
    apply_with_required_grants(&fixture, cases).await;
}

#[tokio::test]
async fn source_settings_require_exactly_their_documented_grants() {
    let fixture = Fixture::start().await;
    let cases: [(&[Grant], Value); _] = [
        (&[Configure], json!({ "enabled": false })),
        (&[Configure], json!({ "filter": { "types": ["order.*"] } })),
        (&[Configure], json!({ "status": 201 })),
        (&[Configure], json!({ "max_body": "1MiB" })),
        (&[Configure], json!({ "rate": "5/s" })),
        (&[Configure], json!({ "sinks": ["erp"] })),
        (&[Configure, Payloads], json!({ "sinks": ["erp", "archive", "unused"] })),
        (&[Configure, Payloads], json!({ "filter": { "when": "payload.total > 9" } })),
        (&[Configure, Payloads], json!({ "routes": { "erp": { "order_by": "payload.key" } } })),
        (&[Provision], json!({ "secret": null, "unauthenticated": true })),
        (&[Provision], json!({ "secret": "another-secret" })),
        // Success would confirm a guessed secret.
        (&[Provision], json!({ "secret": SOURCE_SECRET })),
    ];
    for (grants, settings) in cases {
        assert_required_grants(
            &fixture,
            grants,
            &build_upsert("patch", "source", "shop", settings),
        )
        .await;
    }
    let settings = json!({ "unauthenticated": true, "dedupe": false, "sinks": [], "status": 201 });
    let manifest = json!({ "sources": { "unused": settings } });
    for change in [
        build_upsert("replace", "source", "unused", settings),
        build_manifest_change(manifest, false),
    ] {
        assert_required_grants(&fixture, &[Configure], &change).await;
    }
}

#[tokio::test]
async fn sink_settings_require_exactly_their_documented_grants() {
    let fixture = Fixture::start().await;
    let cases: [(&[Grant], Value); _] = [
        (&[Configure], json!({ "concurrency": 3 })),
        (&[Configure], json!({ "rate": "5/s" })),
        (&[Configure], json!({ "timeout": "3s" })),
        (&[Provision], json!({ "secret": "another-secret" })),
        (&[Provision], json!({ "secret": SINK_SECRET })),
        (
            &[Provision, Payloads],
            json!({ "url": "https://other.example/", "secret": "another-secret", "headers": null }),
        ),
    ];
    for (grants, settings) in cases {
        assert_required_grants(&fixture, grants, &build_upsert("patch", "sink", "erp", settings))
            .await;
    }
}
