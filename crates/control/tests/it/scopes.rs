//! Tokens that are restricted to a list of sources or sinks.

use hookrelay_api_types::{ExplainRequest, Filter, Pagination};
use hookrelay_control::{Control, DefinitionKind, Error, Principal};
use hookrelay_model::Grant;
use serde_json::json;

use crate::{
    fixture::Fixture,
    harness::{
        ALL_GRANTS, TestRelay, assert_error, build_manifest_change, build_open_source_settings,
        build_upsert,
    },
};

/// Creates a token with every grant except `admin`, whose `allowlist` contains only `name`.
async fn create_scoped_principal(relay: &TestRelay, allowlist: &str, name: &str) -> Principal {
    let grants = Vec::from_iter(ALL_GRANTS.into_iter().filter(|grant| *grant != Grant::Admin));
    relay.create_principal(json!({ "name": allowlist, "grants": grants, allowlist: [name] })).await
}

#[tokio::test]
async fn history_outside_the_scope_cannot_be_read_or_changed() {
    for allowlist in ["sources", "sinks"] {
        let fixture = Fixture::start().await;
        let Fixture { relay, event_id, dead_delivery_id, pending_delivery_id, signal_id } =
            &fixture;
        let principal = &create_scoped_principal(relay, allowlist, "unused").await;
        let Control { history, explainer, signal_reader, .. } = &relay.control;
        let (filter, page) = (&Filter::default(), &Pagination::default());
        let initial_events = fixture.dump_state().await["events"].take();

        assert!(history.list_events(principal, filter, page).await.unwrap().items.is_empty());
        assert!(history.list_deliveries(principal, filter, page).await.unwrap().items.is_empty());
        assert_eq!(history.list_dead_letters(principal, filter, page).await.unwrap().1, 0);
        let totals = history.get_totals(principal).await.unwrap();
        assert_eq!((totals.pending, totals.dead), (0, 0));
        assert!(signal_reader.list_signals(principal, None).await.unwrap().is_empty());
        assert_error!(history.get_event(principal, event_id).await, Error::NotFound("event"));
        assert_error!(history.get_payload(principal, event_id).await, Error::NotFound("event"));
        assert_error!(
            history.list_email_links(principal, event_id).await,
            Error::NotFound("event")
        );
        assert_error!(history.get_delivery(principal, dead_delivery_id).await, Error::NotFound(_));
        let request =
            ExplainRequest { event_id: Some(event_id.clone()), ..ExplainRequest::default() };
        assert_error!(
            explainer.explain_request(principal, request).await,
            Error::NotFound("event")
        );

        for change in [
            json!({ "kind": "replay", "delivery": dead_delivery_id, "force": true }),
            json!({ "kind": "cancel", "delivery": pending_delivery_id, "force": false }),
            json!({ "kind": "acknowledge", "delivery": dead_delivery_id, "force": false, "reason": "obsolete" }),
            json!({ "kind": "acknowledge-signal", "signal": signal_id, "reason": "obsolete" }),
        ] {
            fixture
                .assert_rejected(principal, &change, |error| matches!(error, Error::NotFound(_)))
                .await;
        }
        for kind in ["replay", "cancel", "acknowledge"] {
            let matching = json!({ "kind": kind, "reason": "obsolete" });
            assert_eq!(
                relay.apply_change_as(principal, matching.clone()).await.unwrap().count,
                0,
                "{kind}"
            );
            let mut listed = matching;
            listed["deliveries"] = json!([dead_delivery_id, pending_delivery_id]);
            let result =
                relay.apply_change_as(principal, listed).await.map(|receipt| receipt.count);
            assert!(matches!(result, Ok(0) | Err(Error::NotFound(_))), "{kind}: {result:?}");
        }
        assert_eq!(fixture.dump_state().await["events"], initial_events);
    }
}

#[tokio::test]
async fn sink_scope_hides_the_other_deliveries_of_a_visible_event() {
    let Fixture { relay, event_id, dead_delivery_id, .. } = &Fixture::start().await;
    let principal = &create_scoped_principal(relay, "sinks", "archive").await;
    let history = &relay.control.history;
    let deliveries = history.get_event(principal, event_id).await.unwrap().deliveries;
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| &delivery.sink)), ["archive"]);
    assert_error!(history.get_delivery(principal, dead_delivery_id).await, Error::NotFound(_));
    assert_eq!(
        relay.apply_change_as(principal, json!({ "kind": "cancel" })).await.unwrap().count,
        1
    );
}

#[tokio::test]
async fn definitions_outside_the_scope_cannot_be_read_or_changed() {
    let fixture = Fixture::start().await;
    let (relay, page) = (&fixture.relay, &Pagination::default());
    let control = &relay.control;
    for (kind, allowlist, name) in
        [(DefinitionKind::Source, "sources", "shop"), (DefinitionKind::Sink, "sinks", "erp")]
    {
        let principal = &create_scoped_principal(relay, allowlist, "unused").await;
        let initial_state = fixture.dump_state().await;
        let listed =
            control.definitions.list_definitions(principal, kind, page).await.unwrap().items;
        assert_eq!(Vec::from_iter(listed.iter().map(|view| &view.name)), ["unused"]);
        let manifest = json!(control.definitions.export_manifest(principal).await.unwrap());
        assert_eq!(Vec::from_iter(manifest[allowlist].as_object().unwrap().keys()), ["unused"]);

        // The error is the same whether or not the name exists.
        for name in [name, "missing"] {
            assert_error!(
                control.definitions.get_definition(principal, kind, name).await,
                Error::OutOfScope(_)
            );
            let mut changes = vec![
                json!({ "kind": "pause", kind.as_str(): name }),
                json!({ "kind": "resume", kind.as_str(): name }),
                json!({ "kind": "rename", "of": kind, "name": "unused", "to": name }),
                build_manifest_change(json!({ allowlist: { name: {} } }), false),
            ];
            changes.extend(
                ["create", "replace", "patch"]
                    .map(|mode| build_upsert(mode, kind.as_str(), name, json!({}))),
            );
            changes.extend(["rename", "rotate", "finish-rotation", "retire", "restore", "finalise", "reveal"].map(|edit| {
                json!({ "kind": edit, "of": kind, "name": name, "what": "secret", "to": "unused" })
            }));
            if kind == DefinitionKind::Source {
                assert_error!(
                    control.source_verifier.verify_source(principal, name).await,
                    Error::OutOfScope(_)
                );
                let result = control
                    .rejected_requests
                    .list_rejected_requests(principal, Some(name), page)
                    .await;
                assert_error!(result, Error::OutOfScope(_));
                changes.push(json!({ "kind": "verify-again", "source": name }));
            } else {
                assert_error!(
                    control.sink_tester.test_sink(principal, name).await,
                    Error::OutOfScope(_)
                );
                changes.push(build_upsert("patch", "source", "unused", json!({ "sinks": [name] })));
                changes.push(build_upsert("patch", "source", "shop", json!({ "sinks": [] })));
            }
            for change in changes {
                fixture
                    .assert_rejected(principal, &change, |error| {
                        matches!(error, Error::OutOfScope(_))
                    })
                    .await;
            }
        }
        assert_eq!(fixture.dump_state().await, initial_state);
    }
}

#[tokio::test]
async fn relay_wide_reports_require_an_unscoped_token() {
    let relay = TestRelay::start_empty().await;
    let Control { diagnostics, metrics_exporter, .. } = &relay.control;
    for allowlist in ["sources", "sinks"] {
        let principal = &create_scoped_principal(&relay, allowlist, "any").await;
        assert_error!(diagnostics.get_health(principal).await, Error::OutOfScope(_));
        assert_error!(diagnostics.list_dead_letter_groups(principal).await, Error::OutOfScope(_));
        assert_error!(diagnostics.get_time_series(principal, 1, 1).await, Error::OutOfScope(_));
        assert_error!(metrics_exporter.render_metrics(principal).await, Error::OutOfScope(_));
    }
}

#[tokio::test]
async fn error_does_not_reveal_source_outside_allowlist() {
    let relay = TestRelay::start_empty().await;
    relay.create_definition("source", "hidden", build_open_source_settings(&[])).await;
    let fields = json!({ "name": "a", "grants": ["payloads"], "sources": ["planned"] });
    let principal = relay.create_principal(fields).await;
    let request = ExplainRequest { source: Some("planned".into()), ..ExplainRequest::default() };
    let result = relay.control.explainer.explain_request(&principal, request).await;
    assert_error!(result, Error::Invalid(error) if !error.to_string().contains("hidden"));
}
