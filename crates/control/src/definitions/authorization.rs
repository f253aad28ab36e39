//! The grants required to change settings, chosen to prevent privilege escalation and secret
//! disclosure.
//!
//! Each setting declares its grant and its role. An undeclared key requires the stronger
//! `provision` grant.

use std::collections::BTreeSet;

use hookrelay_config::{
    get_sink_setting_descriptor, get_source_setting_descriptor, is_rule_key, iter_sink_names,
};
use hookrelay_model::{Grant, SettingRole, ValidationError};
use hookrelay_store::DefinitionKind;
use serde_json::Value;

use super::settings::{
    SettingsTable, find_changed_keys, get_setting_descriptor, is_non_secret_key,
};
use crate::{authorization::principal::Principal, error::Error};

/// A change from `old_settings` to `new_settings`. `submitted_settings` is the table in the
/// request.
pub struct SettingsChange<'a> {
    pub principal: &'a Principal,
    pub old_settings: &'a SettingsTable,
    pub new_settings: &'a SettingsTable,
    pub submitted_settings: &'a SettingsTable,
}

/// Whether the change affects where or how a sink's events are sent.
pub fn is_destination_changed(old_settings: &SettingsTable, new_settings: &SettingsTable) -> bool {
    find_changed_keys(old_settings, new_settings)
        .iter()
        .map(|key| get_sink_setting_descriptor(key))
        .any(|setting| setting.role != SettingRole::Credential && setting.grant != Grant::Configure)
}

/// Returns the address in the setting `key` of a sink's `table`, if that setting holds one.
fn get_address<'a>(table: &'a SettingsTable, key: &str) -> Option<&'a Value> {
    match get_sink_setting_descriptor(key).role {
        SettingRole::Address => table.get(key),
        SettingRole::NestedAddress(nested_key) => table.get(key)?.get(nested_key),
        _ => None,
    }
}

fn is_address_key(key: &str) -> bool {
    matches!(
        get_sink_setting_descriptor(key).role,
        SettingRole::Address | SettingRole::NestedAddress(_)
    )
}

/// Adds every expression and template in `table` to `rules`, with its key path.
fn collect_rules<'a>(
    table: &'a SettingsTable,
    path: &str,
    rules: &mut BTreeSet<(String, &'a str)>,
) {
    for (key, value) in table {
        match value {
            Value::Object(nested_table) => {
                collect_rules(nested_table, &format!("{path}{key}."), rules)
            }
            Value::String(rule) if is_rule_key(key) => {
                rules.insert((format!("{path}{key}"), rule));
            }
            _ => {}
        }
    }
}

impl SettingsChange<'_> {
    /// Requires the grant of each changed key. A submitted secret always counts as changed;
    /// otherwise the response would confirm a guessed value.
    pub fn authorize_keys(&self, kind: DefinitionKind) -> Result<(), Error> {
        let submitted_secret_keys = self
            .submitted_settings
            .keys()
            .map(String::as_str)
            .filter(|key| !is_non_secret_key(kind, key));
        find_changed_keys(self.old_settings, self.new_settings)
            .into_iter()
            .chain(submitted_secret_keys)
            .try_for_each(|key| {
                self.principal.require_grant(get_setting_descriptor(kind, key).grant)
            })
    }

    pub fn authorize_source(&self) -> Result<(), Error> {
        let Self { principal, old_settings, new_settings, .. } = *self;
        let [old_sink_names, new_sink_names] = [old_settings, new_settings]
            .map(|table| iter_sink_names(table).collect::<BTreeSet<_>>());
        let [old_rules, new_rules] = [old_settings, new_settings].map(|table| {
            let mut rules = BTreeSet::new();
            collect_rules(table, "", &mut rules);
            rules
        });
        let changed_keys = find_changed_keys(old_settings, new_settings);
        let is_role_changed =
            |role| changed_keys.iter().any(|key| get_source_setting_descriptor(key).role == role);
        if !new_sink_names.is_subset(&old_sink_names)
            || !new_rules.is_subset(&old_rules)
            || is_role_changed(SettingRole::PayloadAccess)
        {
            principal.require_grant(Grant::Payloads)?;
        }
        for sink_name in old_sink_names.union(&new_sink_names) {
            let [old_route, new_route] =
                [old_settings, new_settings].map(|table| table.get("routes")?.get(sink_name));
            if old_sink_names.contains(sink_name) != new_sink_names.contains(sink_name)
                || old_route != new_route
            {
                principal.require_access(DefinitionKind::Sink, sink_name)?;
            }
        }
        if !principal.has_grant(Grant::Admin) && is_role_changed(SettingRole::Verification) {
            let retained_keys = self
                .iter_retained_secret_keys(DefinitionKind::Source)
                .filter(|key| *key != "slug_hash");
            reject_retained_secrets(
                retained_keys,
                "a stored secret is not reused for a different verification method",
            )?;
        }
        Ok(())
    }

    /// Checks the grants for a change to a sink. Returns whether the sink is trusted (may reach
    /// private addresses) after the change.
    pub fn authorize_sink(&self, was_trusted: bool) -> Result<bool, Error> {
        let Self { principal, old_settings, new_settings, submitted_settings } = *self;
        let (is_admin, changed_keys) =
            (principal.has_grant(Grant::Admin), find_changed_keys(old_settings, new_settings));
        let is_redirected =
            !old_settings.is_empty() && is_destination_changed(old_settings, new_settings);
        if is_redirected {
            principal.require_grant(Grant::Payloads)?;
        }
        // An admin may change the room or recipient on the same server without resubmitting
        // secrets.
        let has_new_address = changed_keys.iter().any(|key| {
            *key == "type" || get_address(old_settings, key) != get_address(new_settings, key)
        });
        if has_new_address || (is_redirected && !is_admin) {
            let retained_keys = self.iter_retained_secret_keys(DefinitionKind::Sink);
            reject_retained_secrets(
                retained_keys,
                "a stored secret is not sent to a new destination",
            )?;
        }
        let are_all_addresses_submitted = new_settings
            .keys()
            .filter(|key| is_address_key(key))
            .all(|key| submitted_settings.contains_key(key));
        Ok(if is_admin {
            was_trusted || are_all_addresses_submitted
        } else {
            was_trusted && !is_redirected
        })
    }

    /// Iterates over the keys of the stored secrets that the request does not resubmit.
    fn iter_retained_secret_keys(&self, kind: DefinitionKind) -> impl Iterator<Item = &str> {
        let secret_keys = self.old_settings.keys().filter(move |key| !is_non_secret_key(kind, key));
        secret_keys.filter(|key| !self.submitted_settings.contains_key(*key)).map(String::as_str)
    }
}

fn reject_retained_secrets<'a>(
    retained_keys: impl Iterator<Item = &'a str>,
    reason: &str,
) -> Result<(), ValidationError> {
    let retained_keys: Vec<_> = retained_keys.collect();
    let Some(first_key) = retained_keys.first() else { return Ok(()) };
    let hint = format!(
        "send `{}` too: the value to use there, or null for none",
        retained_keys.join("`, `")
    );
    Err(ValidationError::new(reason).with_hint(hint).prepend_path(*first_key))
}
