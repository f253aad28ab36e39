//! Pins the JSON that plans and receipts store.

use hookrelay_model::Time;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Change, edit::Edit, receipts::build_receipt};

const TIME: &str = "2027-01-02T15:04:05.678Z";

/// Returns the fields of `base` followed by those of `extra`.
fn merge_objects(mut base: Value, extra_fields: &Value) -> Value {
    base.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
    base
}

fn assert_round_trips(stored_json: Value) {
    let change = Change::deserialize(&stored_json).unwrap();
    // Any JSON with a `kind` round-trips as an extension edit.
    assert!(!matches!(change, Change::Edit(Edit::Extension(_))), "{stored_json}");
    assert_eq!(json!(change), stored_json);
}

#[test]
fn format_1_delivery_changes_round_trip() {
    let filter = json!({
        "status": "dead", "sink": "erp", "source": "shop", "tag": "acme", "since": TIME,
        "until": TIME, "cause": "cancelled", "attention": true,
    });
    let single_delivery_selector = json!({ "delivery": "dlv_1" });
    assert_round_trips(
        json!({ "kind": "replay", "delivery": "dlv_1", "force": true, "secret": null }),
    );
    let cancellation = json!({ "kind": "cancel", "delivery": "dlv_1", "force": false });
    assert_eq!(json!(Change::deserialize(cancellation).unwrap())["delivery"], "dlv_1");
    for selector in [&single_delivery_selector, &json!({ "deliveries": ["dlv_1"] }), &filter] {
        for change in [
            json!({ "kind": "replay", "force": false, "secret": { "$writeOnly": "secret" } }),
            json!({ "kind": "cancel" }),
            json!({ "kind": "acknowledge", "reason": "accepted-loss", "note": "note" }),
        ] {
            assert_round_trips(merge_objects(change, selector));
        }
    }
    for stored_json in [
        json!({ "kind": "pause", "source": "shop" }),
        json!({ "kind": "resume", "sink": "erp" }),
        json!({ "kind": "acknowledge-signal", "signal": "sig_1", "reason": "obsolete", "note": "n" }),
        json!({ "kind": "verify-again", "source": "shop" }),
        json!({ "kind": "erase", "ids": ["evt_1"] }),
        merge_objects(json!({ "kind": "erase" }), &filter),
    ] {
        assert_round_trips(stored_json);
    }
}

#[test]
fn format_1_definition_edits_round_trip() {
    let target = json!({ "of": "sink", "name": "erp", "revision": 3 });
    let settings = json!({ "$writeOnly": { "type": "log" } });
    for edit in [
        json!({ "kind": "define", "mode": "create", "settings": settings, "generate": ["slug"] }),
        json!({ "kind": "define", "mode": "replace", "settings": settings, "generate": [] }),
        json!({ "kind": "define", "mode": "patch", "settings": settings, "generate": [] }),
        json!({ "kind": "rename", "to": "books" }),
        json!({ "kind": "rotate", "what": "secret", "secret": { "$writeOnly": "secret" } }),
        json!({ "kind": "finish-rotation", "what": "slug" }),
        json!({ "kind": "retire" }),
        json!({ "kind": "restore" }),
        json!({ "kind": "finalise" }),
        json!({ "kind": "reveal" }),
    ] {
        assert_round_trips(merge_objects(edit, &target));
    }
    let manifest = json!({ "sources": { "shop": {} }, "sinks": { "erp": {} } });
    assert_round_trips(
        json!({ "kind": "manifest", "manifest": { "$writeOnly": manifest }, "prune": true }),
    );
    assert_round_trips(json!({ "kind": "first-start" }));
}

#[test]
fn format_1_token_edits_round_trip() {
    let token = json!({
        "name": "ci", "grants": ["read"], "sources": ["shop"], "sinks": ["erp"], "expiresAt": TIME,
    });
    for stored_json in [
        json!({ "kind": "create-token", "token": token }),
        json!({ "kind": "rotate-token", "name": "ci", "overlap": "1h" }),
        json!({ "kind": "revoke-token", "name": "ci" }),
        json!({ "kind": "follow-renames" }),
    ] {
        assert_round_trips(stored_json);
    }
}

#[test]
fn extension_edit_keeps_its_json_and_hides_write_only_fields() {
    let stored_json = json!({ "kind": "note", "title": "a", "text": { "$writeOnly": "hunter2" } });
    let change = Change::deserialize(&stored_json).unwrap();
    assert_eq!(json!(change), stored_json);
    assert_eq!(change.to_redacted_json(), json!({ "kind": "note", "title": "a" }));
    assert!(!format!("{change:?}").contains("hunter2"));
}

#[test]
fn format_1_receipt_keeps_all_fields() {
    let change = json!({ "kind": "rename", "of": "sink", "name": "erp", "to": "books" });
    let effects = json!([{
        "kind": "sink", "name": "books", "action": "rename", "before": { "name": "erp" },
        "after": { "name": "books" }, "notes": ["note"],
    }]);
    let stored_receipt = hookrelay_store::Receipt {
        row_id: 255,
        applied_at: TIME.parse::<Time>().unwrap(),
        principal: "deploy".into(),
        change_json: change.to_string(),
        effects_json: effects.to_string(),
        plan_id: Some("pln_0a1b".into()),
    };
    let expected = json!({
        "id": "rcp_00000000000000ff", "change": change, "count": 1, "effects": effects,
        "plan": "pln_0a1b", "appliedBy": "deploy", "appliedAt": TIME,
    });
    assert_eq!(json!(build_receipt((stored_receipt, 1))), expected);
}
