//! Generating and revealing secrets and slugs.

use base64::{Engine, prelude::BASE64_STANDARD};
use hookrelay_api_types::{Action, CredentialKind, Credentials, Effect};
use hookrelay_config::{Config, WILDCARD_SOURCE};
use hookrelay_model::{Flag, ValidationError, hash_parts};
use hookrelay_providers::{AuthMethod, Provider};
use hookrelay_registry::Definition;
use hookrelay_store::DefinitionKind;
use serde_json::{Value, json};

use super::settings::{SettingsTable, get_normalized_enum_value};
use crate::{
    draft::{DefinitionRef, Draft, to_resource_kind},
    error::Error,
    seed::Seed,
};

pub(crate) fn get_provider_name(table: &SettingsTable) -> String {
    get_normalized_enum_value(table, "provider").unwrap_or_else(|| "generic".into())
}

pub(crate) fn get_auth_method(table: &SettingsTable) -> Option<AuthMethod> {
    Provider::find(&get_provider_name(table)).map(|provider| provider.instructions.auth_method)
}

pub fn hash_slug(slug: &str) -> String {
    hex::encode(hash_parts(&[slug.as_bytes()]))
}

/// Clears the generated slug and secret if the settings no longer contain them.
pub(crate) fn clear_replaced_credentials(definition: &mut Definition) {
    let Definition { settings, slug, generated_secret, .. } = definition;
    slug.take_if(|slug| {
        !CredentialKind::Slug.get_values(settings).contains(&json!(hash_slug(slug)))
    });
    generated_secret
        .take_if(|secret| !CredentialKind::Secret.get_values(settings).contains(&json!(secret)));
}

/// Returns the URL path of the source `name`, or `None` if it has a private URL and `slug` is
/// `None`.
pub(crate) fn build_source_path(
    name: &str,
    table: &SettingsTable,
    slug: Option<&str>,
) -> Option<String> {
    match table.contains_key("slug_hash") {
        true => Some(format!("/hook/{}/{}", get_provider_name(table), slug?)),
        false => Some(format!("/hooks/{name}")),
    }
}

/// Returns the credential that a new definition requires but `table` does not contain.
fn find_missing_credential(
    kind: DefinitionKind,
    name: &str,
    table: &SettingsTable,
) -> Option<CredentialKind> {
    if kind == DefinitionKind::Sink {
        let is_signed = get_normalized_enum_value(table, "type").as_deref() == Some("webhook")
            && get_normalized_enum_value(table, "signature").as_deref() != Some("none");
        return is_signed.then_some(CredentialKind::Secret);
    }
    let is_unauthenticated = table.get("unauthenticated").and_then(Flag::parse_bool) == Some(true);
    if is_unauthenticated || table.keys().any(|key| hookrelay_config::is_credential_key(key)) {
        return None;
    }
    let accepts_generated_secret =
        name == WILDCARD_SOURCE || get_auth_method(table) == Some(AuthMethod::GeneratedSecret);
    Some(if accepts_generated_secret { CredentialKind::Secret } else { CredentialKind::Slug })
}

/// Generates the credentials in `requested_kinds` or, if that is empty, the one that a new
/// definition is missing. Never replaces an existing value. Returns the kinds that were generated.
pub(crate) fn generate_credentials(
    seed: &Seed,
    kind: DefinitionKind,
    definition: &mut Definition,
    requested_kinds: &[CredentialKind],
    is_new: bool,
) -> Result<Vec<CredentialKind>, Error> {
    let default_credential = find_missing_credential(kind, &definition.name, &definition.settings);
    let mut generated_kinds = Vec::new();
    for credential in requested_kinds
        .iter()
        .copied()
        .chain(default_credential.filter(|_| is_new && requested_kinds.is_empty()))
    {
        if !definition.settings.contains_key(credential.setting_key()) {
            let value = generate_credential(seed, kind, definition, credential)?;
            definition.settings.insert(credential.setting_key().into(), value);
            generated_kinds.push(credential);
        }
    }
    Ok(generated_kinds)
}

/// Stores a new credential in `definition` and returns its settings value: the secret, or the
/// slug's hash.
pub(crate) fn generate_credential(
    seed: &Seed,
    kind: DefinitionKind,
    definition: &mut Definition,
    credential: CredentialKind,
) -> Result<Value, ValidationError> {
    let (purpose, name) = (format!("{kind} {credential}"), &definition.name);
    let derive_bytes = |byte_count| seed.derive_bytes(&purpose, name, byte_count);
    let provider_name = get_provider_name(&definition.settings);
    let generated_value = match (kind, credential) {
        (DefinitionKind::Sink, CredentialKind::Slug) => {
            return Err(ValidationError::new("a sink has no slug"));
        }
        // Use hex because email addresses do not preserve letter case.
        (_, CredentialKind::Slug) if provider_name == "email" => hex::encode(derive_bytes(16)),
        (_, CredentialKind::Slug) => seed.derive_base64url(&purpose, name, 16),
        (DefinitionKind::Source, _) if provider_name != "standard-webhooks" => {
            hex::encode(derive_bytes(32))
        }
        _ => format!("whsec_{}", BASE64_STANDARD.encode(derive_bytes(32))),
    };
    Ok(match credential {
        CredentialKind::Slug => json!(hash_slug(definition.slug.insert(generated_value))),
        CredentialKind::Secret => json!(definition.generated_secret.insert(generated_value)),
    })
}

/// Returns a source's URL and the generated credentials listed in `revealed_kinds`.
fn build_credentials(
    config: &Config,
    kind: DefinitionKind,
    definition: &Definition,
    revealed_kinds: &[CredentialKind],
) -> Option<Credentials> {
    let Definition { name, settings, slug, generated_secret, .. } = definition;
    let slug = slug.as_deref().filter(|_| revealed_kinds.contains(&CredentialKind::Slug));
    let path = build_source_path(name, settings, slug).filter(|_| kind == DefinitionKind::Source);
    let secret =
        generated_secret.clone().filter(|_| revealed_kinds.contains(&CredentialKind::Secret));
    let (url, base_credentials) = (
        path.as_deref().and_then(|path| config.build_public_url(path)),
        Credentials::new(to_resource_kind(kind), name),
    );
    let mailbox = config.smtp.as_ref().and_then(|smtp| smtp.address.split_once('@'));
    let email = mailbox.zip(slug).filter(|_| get_provider_name(settings) == "email");
    let email = email.map(|((local_part, domain), slug)| format!("{local_part}+{slug}@{domain}"));
    (path.is_some() || secret.is_some()).then_some(Credentials {
        path,
        url,
        email,
        secret,
        ..base_credentials
    })
}

/// Generates credentials for a new config file `table`, as creating it through the API would.
pub fn generate_credentials_for_file(
    config: &Config,
    kind: DefinitionKind,
    name: &str,
    table: &mut SettingsTable,
    requested_kinds: &[CredentialKind],
) -> Result<Option<Credentials>, Error> {
    let settings = std::mem::take(table);
    let mut definition = Definition { name: name.into(), settings, ..Definition::default() };
    let generated_kinds =
        generate_credentials(&Seed::new()?, kind, &mut definition, requested_kinds, true)?;
    let credentials = build_credentials(config, kind, &definition, &generated_kinds);
    *table = definition.settings;
    Ok(credentials)
}

pub(crate) fn add_credentials(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    definition: &Definition,
    revealed_kinds: &[CredentialKind],
) {
    draft.credentials.extend(build_credentials(
        &draft.snapshot.config,
        kind,
        definition,
        revealed_kinds,
    ));
}

pub(crate) fn reveal_credentials(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
) -> Result<(), Error> {
    let (kind, (_, definition)) = (target.kind, draft.load_for_edit(target)?);
    if definition.slug.is_none() && definition.generated_secret.is_none() {
        return Err(Error::Conflict(format!(
            "{kind} `{}` has no generated credentials, and user-supplied secrets are \
                 never shown; rotate to get a new one",
            definition.name
        )));
    }
    add_credentials(draft, kind, &definition, &CredentialKind::ALL);
    draft.effects.push(Effect::new(to_resource_kind(kind), &definition.name, Action::Reveal));
    Ok(())
}
