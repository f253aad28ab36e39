//! The grants of every operation that is not a `Change`, as listed in `docs/api.md`.

use hookrelay_api_types::{Filter, Pagination, SampleRequest, SearchQuery};
use hookrelay_control::{Control, DefinitionKind, Error, Principal};
use hookrelay_model::Grant::{self, *};
use serde_json::json;

use crate::{
    fixture::{EVENT_TITLE, Fixture, build_principal},
    harness::{ALL_GRANTS, TestRelay, assert_error},
};

/// Asserts that `operation` is forbidden for each single grant other than `admin` and
/// `sufficient_grants`, and that the error names the first of `sufficient_grants`.
async fn assert_grants<T>(
    label: &str,
    sufficient_grants: &[Grant],
    operation: impl AsyncFn(&Principal) -> Result<T, Error>,
) {
    for grant in ALL_GRANTS {
        let error = operation(&build_principal(&[grant])).await.err();
        let is_expected = if grant == Admin || sufficient_grants.contains(&grant) {
            error.is_none()
        } else {
            matches!(error, Some(Error::Forbidden(missing)) if missing == sufficient_grants[0])
        };
        assert!(is_expected, "{label} with `{grant}`: {error:?}");
    }
}

/// Runs [`assert_grants`] for each `[grants] component.method(arguments)`. The principal is passed
/// before the arguments.
macro_rules! assert_grant_table {
    ($control:expr; $($grants:tt $component:ident.$method:ident($($argument:expr),*);)*) => {$(
        assert_grants(stringify!($method), &$grants, async |principal| {
            $control.$component.$method(principal, $($argument),*).await
        })
        .await;
    )*};
}

#[tokio::test]
async fn every_query_requires_exactly_its_documented_grants() {
    let fixture = Fixture::start().await;
    let Fixture { relay, event_id, dead_delivery_id, .. } = &fixture;
    let (filter, page) = (&Filter::default(), &Pagination::default());
    let explain_request = json!({ "source": "shop", "eventId": event_id });
    let initial_state = fixture.dump_state().await;
    assert_grant_table! { relay.control;
        [Read] history.get_totals();
        [Read] history.list_events(filter, page);
        [Read] history.search_events(filter, &SearchQuery::default(), page);
        [Read] history.list_deliveries(filter, page);
        [Read] history.list_dead_letters(filter, page);
        [Read] history.get_delivery(dead_delivery_id);
        [Payloads] history.get_payload(event_id);
        [Read, Configure, Provision] definitions.list_definitions(DefinitionKind::Source, page);
        [Read, Configure, Provision] definitions.get_definition(DefinitionKind::Sink, "erp");
        [Read, Configure, Provision] definitions.export_manifest();
        [Read, Configure, Provision] source_verifier.verify_source("shop");
        [Payloads] explainer.explain_request(serde_json::from_value(explain_request.clone()).unwrap());
        [Configure] sink_tester.test_sink("erp");
        [Read] signal_reader.list_signals(None);
        [Read] rejected_requests.list_rejected_requests(None, page);
        [Read] diagnostics.get_health();
        [Read] diagnostics.list_dead_letter_groups();
        [Read] diagnostics.get_time_series(1, 1);
        [Read] metrics_exporter.render_metrics();
        [Read] receipts.list_receipts(page);
        [Admin] tokens.list_tokens();
        [Send, Read, Payloads, Retry, Resolve, Configure, Provision, Handoff, Custody] plans.list_plans();
    }
    assert_eq!(fixture.dump_state().await, initial_state);
}

#[tokio::test]
async fn lookups_submissions_and_diagnostics_require_exactly_their_documented_grants() {
    let fixture = Fixture::start().await;
    let (relay, tester) = (&fixture.relay, build_principal(&[Configure]));
    relay.create_token(json!({ "name": "app", "grants": ["send"] })).await;
    let pause = json!({ "kind": "pause", "sink": "ingest" });
    let receipt_id = relay.apply_change_as(&tester, pause).await.unwrap().id;
    let event =
        json!({ "url": "https://receiver.example/", "secret": "s3cret", "payload": 1 }).to_string();
    assert_grant_table! { relay.control;
        [Read] receipts.get_receipt(&receipt_id);
        [Admin] tokens.get_token("app");
        [Admin] event_injector.inject_event("unused", &SampleRequest::from_body("{}".into()));
        [Send] ingest_api.ingest_events(event.as_bytes(), None);
    }
    let empty_relay = TestRelay::start_empty().await;
    assert_grant_table! { empty_relay.control; [Admin] diagnostics.run_doctor_checks(); }
}

#[tokio::test]
async fn reading_an_event_requires_read_and_its_content_requires_payloads() {
    let Fixture { relay, event_id, .. } = &Fixture::start().await;
    let Control { history, .. } = &relay.control;
    for grant in ALL_GRANTS {
        let principal = &build_principal(&[grant]);
        let result = history.get_event(principal, event_id).await;
        match grant {
            Admin => assert_eq!(result.unwrap().title.unwrap(), EVENT_TITLE),
            Read => assert!(!json!(result.unwrap()).to_string().contains(EVENT_TITLE)),
            Send => assert_error!(result, Error::NotFound("event")),
            _ => assert_error!(result, Error::Forbidden(Read)),
        }
        for error in [
            history.list_email_links(principal, event_id).await.err(),
            history.list_email_attachments(principal, event_id).await.err(),
        ] {
            let is_forbidden = matches!(error, Some(Error::Forbidden(Payloads)));
            assert_eq!(is_forbidden, ![Payloads, Admin].contains(&grant), "{grant}: {error:?}");
        }
    }

    let (filter, page) = (&Filter::default(), &Pagination::default());
    let by_title = &SearchQuery { q: Some("confidential".into()), ..SearchQuery::default() };
    for (grants, expected_count) in [(&[Read][..], 0), (&[Read, Payloads], 1)] {
        let events = history.search_events(&build_principal(grants), filter, by_title, page).await;
        assert_eq!(events.unwrap().items.len(), expected_count, "{grants:?}");
    }
    let by_payload = &SearchQuery { payload: Some("a".into()), ..SearchQuery::default() };
    let result = history.search_events(&build_principal(&[Read]), filter, by_payload, page).await;
    assert_error!(result, Error::Forbidden(Payloads));
}

#[tokio::test]
async fn token_without_admin_reads_only_its_own_receipts() {
    let Fixture { relay, .. } = &Fixture::start().await;
    let (receipts, principal) = (&relay.control.receipts, &build_principal(&[Read, Configure]));
    let pause = json!({ "kind": "pause", "sink": "erp" });
    let own_id = relay.apply_change_as(principal, pause.clone()).await.unwrap().id;
    let other_id = relay.apply_change(pause).await.id;

    let listed = receipts.list_receipts(principal, &Pagination::default()).await.unwrap().items;
    assert_eq!(Vec::from_iter(listed.iter().map(|receipt| &receipt.id)), [&own_id]);
    assert_error!(receipts.get_receipt(principal, &other_id).await, Error::NotFound("receipt"));
}
