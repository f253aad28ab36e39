//! Confirmation forms for changes to sources, sinks and tokens. Settings are edited in `editor`.

use std::collections::BTreeSet;

use hookrelay_api_types::{CredentialKind, NewToken};
use hookrelay_control::{
    Change, DefinitionKind, DefinitionRef, Edit, Error, PauseTarget, WriteMode,
};
use hookrelay_model::{Interval, ValidationError};
use serde::Deserialize;
use serde_json::{Map, json};

use super::ChangeForm;
use crate::dashboard::{
    form::{Control, Field, build_options, split_list},
    pages::definitions::build_definition_path,
    request_context::AuthenticatedRequest,
};

const GRANT_DESCRIPTIONS: [(&str, &str); 10] = [
    ("read", "Events, deliveries and health"),
    ("payloads", "Titles, bodies, raw payloads and responses"),
    ("retry", "Replay and cancel"),
    ("resolve", "Acknowledge"),
    ("configure", "Pause, and edit routes, filters and limits"),
    ("provision", "Add, rename, rotate and retire"),
    ("handoff", "Create a source for someone else to install"),
    ("custody", "Reveal generated secrets and private URLs"),
    ("send", "Send through /ingest"),
    ("admin", "Everything"),
];

pub(super) fn build_change_form(
    request: &AuthenticatedRequest,
    change_name: &str,
) -> Result<ChangeForm, Error> {
    match request.params.parse_value("of")? {
        Some(kind) => build_definition_form(request, change_name, kind),
        None => {
            Ok(ChangeForm { back_path: "tokens".into(), ..build_token_form(request, change_name)? })
        }
    }
}

/// Builds the form for `change`, titled with the button label and `target_label`. `labels` holds
/// the button label, the description and the success message.
fn build_form(
    change: impl Into<Change>,
    target_label: &str,
    labels: [&'static str; 3],
) -> ChangeForm {
    let [button_label, description, success_message] = labels;
    let title = format!("{button_label} {target_label}");
    ChangeForm {
        change: Some(change.into()),
        title,
        button_label,
        description,
        success_message,
        ..ChangeForm::default()
    }
}

fn mark_destructive(form: ChangeForm) -> ChangeForm {
    ChangeForm { is_destructive: true, ..form }
}

fn build_definition_form(
    request: &AuthenticatedRequest,
    change_name: &str,
    kind: DefinitionKind,
) -> Result<ChangeForm, Error> {
    let (params, name) = (&request.params, request.params.get_text("name"));
    let target = DefinitionRef { kind, name: name.into(), revision: None };
    let credential = params.parse_value("what")?.unwrap_or(CredentialKind::Secret);
    let build_enabled_edit = |target, is_enabled: bool| {
        let settings = Map::from_iter([("enabled".into(), json!(is_enabled))]).into();
        Edit::Upsert { target, mode: WriteMode::Patch, settings, generate: Vec::new() }
    };
    let pause_target = PauseTarget::new(kind, name.into());
    let form = match change_name {
        "pause" => {
            let description = "Its deliveries are stored, and wait until you resume it.";
            build_form(
                Change::Pause { selector: pause_target },
                name,
                ["Pause", description, "Paused"],
            )
        }
        "resume" => {
            let description = "Its pending deliveries are sent.";
            build_form(
                Change::Resume { selector: pause_target },
                name,
                ["Resume", description, "Resumed"],
            )
        }
        "enable" => build_form(
            build_enabled_edit(target, true),
            name,
            ["Enable", "It accepts events again.", "Enabled"],
        ),
        "disable" => {
            let description = "Senders get 204, and their events are not stored. To hold events without \
                         losing them, pause it instead.";
            mark_destructive(build_form(
                build_enabled_edit(target, false),
                name,
                ["Disable", description, "Disabled"],
            ))
        }
        "rename" => {
            let (new_name, description) =
                (params.get_text("to"), "Its queue, history and routes are kept.");
            let edit = Edit::Rename { target, new_name: new_name.into() };
            let form = build_form(edit, name, ["Rename", description, "Renamed"]);
            ChangeForm {
                change: form.change.filter(|_| request.context.is_post()),
                fields: vec![Field::new("to", "New name", "")],
                success_path: Some(build_definition_path(kind, new_name)),
                ..form
            }
        }
        "rotate" => {
            let edit =
                Edit::Rotate { target, credential, secret: params.get("secret").map(Into::into) };
            let description =
                "The old value stays valid together with the new one, until you drop it.";
            let field = Field::new("secret", "New secret", "Leave it empty to have one generated.");
            let fields =
                (credential == CredentialKind::Secret).then_some(field).into_iter().collect();
            let target_label = format!("the {credential} of {name}");
            ChangeForm {
                fields,
                ..build_form(edit, &target_label, ["Rotate", description, "Rotated"])
            }
        }
        "finish-rotation" => {
            let labels =
                ["Drop", "Only the new value is valid from now on.", "Dropped the old one"];
            let target_label = format!("the old {credential} of {name}");
            mark_destructive(build_form(
                Edit::FinishRotation { target, credential },
                &target_label,
                labels,
            ))
        }
        "reveal" => {
            let labels = ["Reveal", "The audit log records that you saw them.", "Credentials"];
            build_form(Edit::Reveal(target), &format!("the credentials of {name}"), labels)
        }
        "retire" => {
            let description =
                "It accepts no new events. Its history is kept, and it can be restored.";
            mark_destructive(build_form(
                Edit::Retire(target),
                name,
                ["Retire", description, "Retired"],
            ))
        }
        "restore" => build_form(
            Edit::Restore(target),
            name,
            ["Restore", "It can be used again.", "Restored"],
        ),
        "finalise" => {
            let labels = [
                "Remove",
                "Its settings and secrets are deleted permanently. Its history is kept.",
                "Removed",
            ];
            let success_path = Some(format!("{kind}s"));
            mark_destructive(ChangeForm {
                success_path,
                ..build_form(Edit::Finalise(target), name, labels)
            })
        }
        _ => return Err(Error::NotFound("page")),
    };
    Ok(ChangeForm { back_path: build_definition_path(kind, name), ..form })
}

fn build_token_form(
    request: &AuthenticatedRequest,
    change_name: &str,
) -> Result<ChangeForm, Error> {
    let (params, name) = (&request.params, request.params.get_text("name"));
    Ok(match change_name {
        "create-token" => {
            let expiry_options =
                [("", "Never"), ("1d", "In a day"), ("30d", "In 30 days"), ("365d", "In a year")];
            let allowlist_hint = "Comma-separated names. Leave it empty to allow all.";
            let fields = vec![
                Field::new("name", "Name", "Shown in the audit log."),
                Field::new("grants", "Grants", "")
                    .with_control(Control::Checkboxes(build_options(GRANT_DESCRIPTIONS))),
                Field::new("sources", "Only these sources", allowlist_hint),
                Field::new("sinks", "Only these sinks", allowlist_hint),
                Field::new("life", "Expires", "")
                    .with_control(Control::Select(build_options(expiry_options))),
            ];
            let edit = Edit::CreateToken { token: parse_new_token(request)? };
            let labels = ["Create", "Give it only the grants that it needs.", "Token created"];
            let form = build_form(edit, "a token", labels);
            ChangeForm { change: form.change.filter(|_| request.context.is_post()), fields, ..form }
        }
        "rotate-token" => {
            let edit = Edit::RotateToken { name: name.into(), overlap: params.get("overlap") };
            let hint =
                "Such as 1h. If empty, the old token and its sessions are revoked immediately.";
            let labels = ["Rotate", "The new token has the same name and grants.", "Token rotated"];
            let fields = vec![Field::new("overlap", "Keep the old one for", hint)];
            ChangeForm { fields, ..build_form(edit, name, labels) }
        }
        "revoke-token" => {
            let labels = ["Revoke", "It stops working, and its sessions end.", "Revoked"];
            mark_destructive(build_form(Edit::RevokeToken { name: name.into() }, name, labels))
        }
        _ => return Err(Error::NotFound("page")),
    })
}

fn parse_new_token(request: &AuthenticatedRequest) -> Result<NewToken, ValidationError> {
    let (params, now) = (&request.params, request.context.state.clock.now());
    let parse_names = |key| params.get(key).map(|text| split_list(&text).map(Into::into).collect());
    let grants = BTreeSet::deserialize(json!(params.get_all("grants").collect::<Vec<_>>()));
    Ok(NewToken {
        name: params.get_text("name").into(),
        grants: grants
            .map_err(|error| ValidationError::new(error.to_string()).prepend_path("grants"))?,
        sources: parse_names("sources"),
        sinks: parse_names("sinks"),
        expires_at: params.parse_value("life")?.map(|ttl: Interval| now + ttl.0),
    })
}
