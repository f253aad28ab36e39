use hookrelay_control::{Draft, EditExtension, Error, ExtensionEdit, Principal, StageFuture};
use hookrelay_model::Grant;
use hookrelay_registry::Definition;
use serde_json::{Value, json};

use crate::harness::{TestRelay, parse_change};

/// Stores one record. While it exists, no rotation can finish.
struct NoteExtension;

impl EditExtension for NoteExtension {
    fn kind(&self) -> &'static str {
        "note"
    }

    fn required_grant(&self) -> Grant {
        Grant::Configure
    }

    fn stage_edit<'a>(&self, draft: &'a mut Draft<'_>, edit: &'a ExtensionEdit) -> StageFuture<'a> {
        draft.set_record("note", "only", edit.fields.get("text").cloned());
        Box::pin(async { Ok(()) })
    }

    fn check_rotation_can_finish(
        &self,
        draft: &Draft<'_>,
        _: i64,
        _: &Definition,
    ) -> Result<(), Error> {
        match draft.get_record("note", "only") {
            Some(_) => Err(Error::Conflict("a note exists".into())),
            None => Ok(()),
        }
    }

    fn stage_source_removal(&self, draft: &mut Draft<'_>, _: i64, name: &str) -> Option<String> {
        draft.set_record("note", "only", None);
        Some(format!("removed the note of {name}"))
    }
}

async fn start_relay() -> TestRelay {
    TestRelay::start(json!({}), vec![Box::new(NoteExtension)]).await
}

fn get_note(relay: &TestRelay) -> Option<Value> {
    relay.engine.registry.snapshot().managed_records.get_record("note", "only").cloned()
}

#[tokio::test]
async fn stored_plan_of_an_extension_edit_applies() {
    let relay = start_relay().await;
    let (plans, change) = (&relay.control.plans, json!({ "kind": "note", "text": "hello" }));

    let plan = plans.create_plan(&relay.admin, parse_change(change.clone())).await.unwrap();
    assert_eq!(get_note(&relay), None);
    let receipt = plans.apply_plan(&relay.admin, &plan.id).await.unwrap();

    assert_eq!(receipt.change, change);
    assert_eq!(get_note(&relay), Some(json!("hello")));
}

#[tokio::test]
async fn extension_edit_requires_its_grant_and_a_known_kind() {
    let relay = start_relay().await;
    let (changes, reader) = (&relay.control.changes, Principal::new("reader", vec![Grant::Read]));

    let result = changes.apply_change(&reader, parse_change(json!({ "kind": "note" }))).await;
    assert!(matches!(result, Err(Error::Forbidden(Grant::Configure))), "{result:?}");
    let result = changes.apply_change(&relay.admin, parse_change(json!({ "kind": "memo" }))).await;
    assert!(matches!(result, Err(Error::Invalid(_))), "{result:?}");
}

#[tokio::test]
async fn extension_can_block_a_rotation_and_observe_a_removal() {
    let relay = start_relay().await;
    let apply = async |mut change: Value| {
        (change["of"], change["name"]) = (json!("source"), json!("shop"));
        relay.control.changes.apply_change(&relay.admin, parse_change(change)).await
    };
    let settings = json!({ "$writeOnly": { "sinks": [] } });
    for change in [
        json!({ "kind": "define", "mode": "create", "settings": settings, "generate": ["slug"] }),
        json!({ "kind": "rotate", "what": "slug" }),
        json!({ "kind": "note", "text": "hello" }),
        json!({ "kind": "retire" }),
    ] {
        apply(change).await.unwrap();
    }

    let result = apply(json!({ "kind": "finish-rotation", "what": "slug" })).await;
    assert!(matches!(result, Err(Error::Conflict(_))), "{result:?}");
    let receipt = apply(json!({ "kind": "finalise" })).await.unwrap();
    assert_eq!(receipt.effects[0].notes, ["removed the note of shop"]);
    assert_eq!(get_note(&relay), None);
}
