//! Pins the JSON of the stored records and edits.

use hookrelay_control::Change;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    edits::GithubEdit,
    records::{Account, HookBinding, OrphanedHook, RotationOverlap},
};

const TIME: &str = "2027-01-02T15:04:05.678Z";

fn assert_round_trips<T: Serialize + DeserializeOwned>(stored_json: Value) {
    assert_eq!(json!(T::deserialize(&stored_json).unwrap()), stored_json);
}

fn build_account(credentials: Value) -> Value {
    json!({
        "server": "https://git.example/api/v3", "trusted": true, "identity": "octocat",
        "proof": credentials,
    })
}

fn build_binding() -> Value {
    json!({
        "server": "https://git.example/api/v3", "place": "acme/shop", "account": "work", "hook": 42,
        "installed": "9f86d081", "since": TIME,
        "member": { "fleet": "acme", "profile": "activity", "repository_id": 7 },
    })
}

fn build_overlap() -> Value {
    json!({ "from": TIME, "quiet": { "secs": 900, "nanos": 5 }, "made_for": "9f86d081" })
}

#[test]
fn format_1_records_round_trip() {
    assert_round_trips::<Account>(build_account(json!({ "Token": "ghp_abc" })));
    assert_round_trips::<Account>(build_account(json!({ "App": { "id": "12", "key": "pem" } })));
    assert_round_trips::<HookBinding>(build_binding());
    assert_round_trips::<RotationOverlap>(build_overlap());
    assert_round_trips::<OrphanedHook>(json!({
        "source": "shop", "link": build_binding(),
        "marks": { "slug_hashes": ["c3ab8ff1"], "url": "https://relay.example/hooks/shop" },
    }));
}

#[test]
fn format_1_changes_round_trip() {
    let account = build_account(json!({ "Token": "ghp_abc" }));
    for edit in [
        json!({ "to": "set-account", "name": "work", "account": { "$writeOnly": account } }),
        json!({
            "to": "link", "source": "shop", "settings": { "$writeOnly": { "provider": "github" } },
            "link": { "$writeOnly": build_binding() },
        }),
        json!({ "to": "unlink", "source": "shop", "then": "keep" }),
        json!({ "to": "unlink", "source": "shop", "then": "retire" }),
        json!({ "to": "unlink", "source": "shop", "then": "discard" }),
        json!({ "to": "overlap", "source": "shop", "overlap": { "$writeOnly": build_overlap() } }),
        json!({ "to": "end-overlap", "id": 3 }),
        json!({ "to": "forget-leftover", "key": "3:1000" }),
    ] {
        let stored_json = json!({ "kind": "github", "step": edit });
        assert_eq!(json!(Change::from(GithubEdit::deserialize(&edit).unwrap())), stored_json);
        assert_round_trips::<Change>(stored_json);
    }
}
