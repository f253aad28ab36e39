//! Looks up the declaration of a key. Each index is built on first use.
//!
//! A lookup ignores the provider and the sink type, because it also applies to tables that are
//! invalid, or whose type is being changed.

use std::{collections::BTreeMap, sync::LazyLock};

use hookrelay_model::{Grant, SettingDescriptor, SettingRole, SettingsGroup, Visibility};
use hookrelay_providers::Provider;
use hookrelay_sinks::SinkType;
use hookrelay_templates::{Filter, Templates};

use super::{
    ServerSettings,
    limits::{IngestSettings, LimitSettings, RetrySettings},
    maintenance::{AlertSettings, RetentionSettings},
    route::RouteSettings,
    sink::SinkSettings,
    smtp::SmtpSettings,
    source::SourceSettings,
};

/// The keys of a source's or a route's `filter`.
pub const FILTER_SETTINGS: SettingsGroup = Filter::SETTINGS;
/// The template keys of a source or a route.
pub const TEMPLATE_SETTINGS: SettingsGroup = Templates::SETTINGS;
/// The keys of a route, other than its templates.
pub const ROUTE_SETTINGS: SettingsGroup = SettingsGroup::of::<RouteSettings>();
/// The limits of a sink or of `[ingest]`.
pub const LIMIT_SETTINGS: SettingsGroup = SettingsGroup::of::<LimitSettings>();
/// The keys of `retry`.
pub const RETRY_SETTINGS: SettingsGroup = SettingsGroup::of::<RetrySettings>();

static SOURCE_INDEX: LazyLock<SettingsIndex> =
    LazyLock::new(|| SettingsIndex::new(list_source_groups()));
static SINK_INDEX: LazyLock<SettingsIndex> =
    LazyLock::new(|| SettingsIndex::new(list_sink_groups()));

/// Returns the descriptor of a top-level key of a source, or [`SettingDescriptor::UNDECLARED`].
pub fn get_source_setting_descriptor(key: &str) -> SettingDescriptor {
    SOURCE_INDEX.get(key)
}

/// Returns the descriptor of a top-level key of a sink, or [`SettingDescriptor::UNDECLARED`].
pub fn get_sink_setting_descriptor(key: &str) -> SettingDescriptor {
    SINK_INDEX.get(key)
}

/// Whether the API returns the value of a source's `key`.
pub fn is_readable_source_key(key: &str) -> bool {
    get_source_setting_descriptor(key).is_readable()
}

/// Whether the API returns the value of a sink's `key`.
pub fn is_readable_sink_key(key: &str) -> bool {
    get_sink_setting_descriptor(key).is_readable()
}

/// Whether `key` of a source authenticates its requests.
pub fn is_credential_key(key: &str) -> bool {
    get_source_setting_descriptor(key).role == SettingRole::Credential
}

/// Whether `key` holds an expression or a template in a source, a route or a filter.
pub fn is_rule_key(key: &str) -> bool {
    static INDEX: LazyLock<SettingsIndex> = LazyLock::new(|| {
        SettingsIndex::new(list_source_groups().chain([ROUTE_SETTINGS, FILTER_SETTINGS]))
    });
    INDEX.get(key).role == SettingRole::Rule
}

/// Whether diagnostics may display the value of `key`, in any table of the config file.
pub(crate) fn is_displayable_key(key: &str) -> bool {
    static INDEX: LazyLock<SettingsIndex> = LazyLock::new(|| {
        let other_groups = [
            ROUTE_SETTINGS,
            FILTER_SETTINGS,
            RETRY_SETTINGS,
            SettingsGroup::of::<ServerSettings>(),
            SettingsGroup::of::<IngestSettings>(),
            SettingsGroup::of::<SmtpSettings>(),
            SettingsGroup::of::<RetentionSettings>(),
            SettingsGroup::of::<AlertSettings>(),
        ];
        SettingsIndex::new(list_source_groups().chain(list_sink_groups()).chain(other_groups))
    });
    INDEX.get(key).visibility == Visibility::Public
}

fn list_source_groups() -> impl Iterator<Item = SettingsGroup> {
    let common_groups = [SettingsGroup::of::<SourceSettings>(), TEMPLATE_SETTINGS];
    common_groups.into_iter().chain(Provider::all().flat_map(Provider::list_settings))
}

fn list_sink_groups() -> impl Iterator<Item = SettingsGroup> {
    let common_groups = [SettingsGroup::of::<SinkSettings>(), LIMIT_SETTINGS];
    let type_groups = SinkType::all().flat_map(|sink_type| sink_type.settings).copied();
    common_groups.into_iter().chain(type_groups)
}

struct SettingsIndex(BTreeMap<&'static str, SettingDescriptor>);

impl SettingsIndex {
    /// If several groups declare one key, it gets the lowest visibility and the stronger grant.
    fn new(groups: impl Iterator<Item = SettingsGroup>) -> Self {
        let mut index = BTreeMap::new();
        for setting in groups.flat_map(|group| group.settings) {
            let merged_setting = index.entry(setting.key).or_insert(*setting);
            merged_setting.visibility = merged_setting.visibility.min(setting.visibility);
            if setting.grant != Grant::Configure {
                merged_setting.grant = setting.grant;
            }
            if merged_setting.role == SettingRole::Other {
                merged_setting.role = setting.role;
            }
        }
        Self(index)
    }

    fn get(&self, key: &str) -> SettingDescriptor {
        self.0.get(key).copied().unwrap_or(SettingDescriptor::UNDECLARED)
    }
}

#[cfg(test)]
mod tests;
