//! Compares the declarations with the access rules and prompts of the first release. A difference
//! changes who can read or edit a key.

use std::collections::BTreeSet;

use super::*;

const READABLE_SOURCE_KEYS: &str = "provider unauthenticated sinks routes filter enabled status \
    max_body rate dedupe fallback_url title body url severity scheme tolerance header \
    timestamp_header endpoint_id events allowed_senders primary_link_labels forward_raw \
    renamed_from allow_from expect_every sender_ids";
const READABLE_SINK_KEYS: &str = "type concurrency rate timeout retry breaker catch_up format \
    method signature success from to chat_id thread_id room renamed_from ehlo_name";
const SOURCE_CONFIGURE_KEYS: &str = "enabled sinks routes filter title body url severity status \
    max_body rate dedupe fallback_url events primary_link_labels expect_every";
const SINK_CONFIGURE_KEYS: &str = "concurrency rate timeout retry breaker catch_up success";
const DISPLAYABLE_KEYS: &str = "admin_listen allow_networks attempts breaker catch_up concurrency \
    data dedupe digest enabled events exclude_severities exclude_types filter first format \
    give_up_after listen max max_body method order_by provider rate renamed_from retry severities \
    severity sinks status timeout title tolerance type types unauthenticated when";
const RULE_KEYS: &str = "when title body url severity payload order_by dedupe";
const SECRET_KEYS: &str = "secret slug_hash public_key verify_token server username password \
    headers auth tls token topic user routing_key database";

fn is_listed(keys: &str, key: &str) -> bool {
    keys.split(' ').any(|listed_key| listed_key == key)
}

/// Returns every released key, and two that no table declares.
fn list_released_keys() -> BTreeSet<&'static str> {
    let lists =
        [READABLE_SOURCE_KEYS, READABLE_SINK_KEYS, DISPLAYABLE_KEYS, RULE_KEYS, SECRET_KEYS];
    lists.into_iter().flat_map(|keys| keys.split(' ')).chain(["", "undeclared"]).collect()
}

fn assert_released_source_access(key: &str, setting: SettingDescriptor) {
    let is_readable = is_listed(READABLE_SOURCE_KEYS, key);
    let role = match key {
        "provider" | "scheme" | "header" => SettingRole::Verification,
        "secret" | "slug_hash" | "public_key" => SettingRole::Credential,
        "forward_raw" => SettingRole::PayloadAccess,
        _ if is_readable && is_listed(RULE_KEYS, key) => SettingRole::Rule,
        _ => SettingRole::Other,
    };
    assert_eq!(setting.is_readable(), is_readable, "{key}");
    assert_eq!(setting.grant, get_released_grant(SOURCE_CONFIGURE_KEYS, key), "{key}");
    assert_eq!(setting.role, role, "{key}");
    for value in ["text", "a@b", "a?b"] {
        let is_allowed = is_readable || matches!(key, "slug_hash" | "public_key");
        assert_eq!(setting.allows_argument(value), is_allowed, "{key}={value}");
    }
}

fn assert_released_sink_access(key: &str, setting: SettingDescriptor) {
    let is_readable = is_listed(READABLE_SINK_KEYS, key);
    let role = match key {
        "url" | "server" => SettingRole::Address,
        "auth" => SettingRole::NestedAddress("token_url"),
        "secret" => SettingRole::Credential,
        _ => SettingRole::Other,
    };
    assert_eq!(setting.is_readable(), is_readable, "{key}");
    assert_eq!(setting.grant, get_released_grant(SINK_CONFIGURE_KEYS, key), "{key}");
    assert_eq!(setting.role, role, "{key}");
    for value in ["text", "a@b", "a?b"] {
        let is_allowed = is_readable || key == "username" || (key, value) == ("server", "text");
        assert_eq!(setting.allows_argument(value), is_allowed, "{key}={value}");
    }
}

fn get_released_grant(configure_keys: &str, key: &str) -> Grant {
    if is_listed(configure_keys, key) { Grant::Configure } else { Grant::Provision }
}

#[test]
fn every_provider_declares_the_released_access() {
    for setting in list_source_groups().flat_map(|group| group.settings) {
        assert_released_source_access(setting.key, *setting);
    }
}

#[test]
fn every_sink_type_declares_the_released_access() {
    for setting in list_sink_groups().flat_map(|group| group.settings) {
        assert_released_sink_access(setting.key, *setting);
    }
}

#[test]
fn lookups_return_the_released_access() {
    let declared_settings =
        list_source_groups().chain(list_sink_groups()).flat_map(|group| group.settings);
    for key in list_released_keys().into_iter().chain(declared_settings.map(|setting| setting.key))
    {
        assert_released_source_access(key, get_source_setting_descriptor(key));
        assert_released_sink_access(key, get_sink_setting_descriptor(key));
        assert_eq!(is_rule_key(key), is_listed(RULE_KEYS, key), "{key}");
        assert_eq!(is_displayable_key(key), is_listed(DISPLAYABLE_KEYS, key), "{key}");
    }
}

#[test]
fn sink_types_have_the_released_prompts() {
    let mut rows = Vec::new();
    for sink_type in SinkType::all() {
        for setting in sink_type.list_prompted_settings() {
            let echo_mode = if setting.is_masked() { "masked" } else { "echoed" };
            let requirement = match (setting.is_required, setting.default) {
                (true, _) => "required".into(),
                (false, None) => "optional".into(),
                (false, Some(default)) => format!("default {default}"),
            };
            let columns = [sink_type.name, setting.key, setting.label, echo_mode, &requirement];
            rows.push(columns.join(" | "));
        }
    }
    assert_eq!(rows, include_str!("released_prompts.txt").lines().collect::<Vec<_>>());
}

#[test]
fn conflicting_declarations_get_the_stricter_access() {
    const PERMISSIVE_SETTING: SettingDescriptor = SettingDescriptor {
        visibility: Visibility::Public,
        grant: Grant::Configure,
        ..SettingDescriptor::for_field("host")
    };
    const STRICT_SETTING: SettingDescriptor =
        SettingDescriptor { role: SettingRole::Address, ..SettingDescriptor::for_field("host") };
    for settings in [&[PERMISSIVE_SETTING, STRICT_SETTING], &[STRICT_SETTING, PERMISSIVE_SETTING]] {
        let group = SettingsGroup { settings, ..LIMIT_SETTINGS };
        assert_eq!(SettingsIndex::new([group].into_iter()).get("host"), STRICT_SETTING);
    }
}
