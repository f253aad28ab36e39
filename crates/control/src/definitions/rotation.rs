//! Rotating the secret or slug of a source or sink.

use hookrelay_api_types::{Action, CredentialKind};
use hookrelay_model::ValidationError;
use hookrelay_providers::AuthMethod;
use hookrelay_store::DefinitionKind;
use serde_json::json;

use super::{
    credentials::{add_credentials, generate_credential, get_auth_method},
    upsert::save_definition,
};
use crate::{
    draft::{DefinitionRef, Draft},
    error::Error,
};

pub(crate) fn rotate_credential(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
    credential: CredentialKind,
    secret: Option<&str>,
) -> Result<(), Error> {
    let (kind, (id, old_definition)) = (target.kind, draft.load_for_edit(target)?);
    let fail_with_conflict =
        |reason: String| Err(Error::Conflict(format!("{kind} `{}` {reason}", old_definition.name)));
    let old_value = match credential.get_values(&old_definition.settings) {
        [] => return fail_with_conflict(format!("has no {credential} to rotate")),
        [old_value] => old_value.clone(),
        _ => {
            return fail_with_conflict(format!(
                "already has two {credential}s; finish that rotation first"
            ));
        }
    };
    let mut new_definition = old_definition.clone();
    let new_value = match (secret, credential) {
        (Some(secret), CredentialKind::Secret) => json!(secret),
        (Some(_), CredentialKind::Slug) => {
            return Err(ValidationError::new("a new slug is always generated")
                .prepend_path("secret")
                .into());
        }
        // With a generated secret, finishing the rotation would remove the only secret that the
        // provider knows.
        (None, CredentialKind::Secret)
            if let Some(AuthMethod::ProviderSecret(_)) =
                get_auth_method(&old_definition.settings)
                && old_definition.generated_secret.is_none() =>
        {
            let error = ValidationError::new("this provider issues its own secrets");
            return Err(error
                .with_hint("create a new secret at the provider and pass it as `secret`")
                .prepend_path("secret")
                .into());
        }
        (None, _) => generate_credential(draft.seed, kind, &mut new_definition, credential)
            .map_err(|error| error.prepend_path("what"))?,
    };
    // A sink keeps the old secret first: single-secret signature schemes sign with the first
    // value, which the receiver must already know.
    let values = if kind == DefinitionKind::Source {
        [new_value, old_value]
    } else {
        [old_value, new_value]
    };
    new_definition.settings.insert(credential.setting_key().into(), json!(values));
    new_definition.rotated_at.insert(credential.setting_key().into(), draft.now);
    if secret.is_none() {
        add_credentials(draft, kind, &new_definition, &[credential]);
    }
    save_definition(draft, kind, id, &old_definition, new_definition, Action::Rotate)
}

pub fn finish_rotation(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
    credential: CredentialKind,
) -> Result<(), Error> {
    let (kind, (id, old_definition)) = (target.kind, draft.load_for_edit(target)?);
    let [first_value, .., last_value] = credential.get_values(&old_definition.settings) else {
        let name = &old_definition.name;
        return Err(Error::Conflict(format!(
            "the {credential} of {kind} `{name}` is not being rotated"
        )));
    };
    if kind == DefinitionKind::Source {
        for extension in draft.extensions {
            extension.check_rotation_can_finish(draft, id, &old_definition)?;
        }
    }
    let mut new_definition = old_definition.clone();
    let new_value = if kind == DefinitionKind::Source { first_value } else { last_value };
    new_definition.settings.insert(credential.setting_key().into(), new_value.clone());
    save_definition(draft, kind, id, &old_definition, new_definition, Action::FinishRotation)
}
