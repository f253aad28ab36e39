//! Each setting is declared once, at its field, with
//! [`declare_settings!`](crate::declare_settings). The JSON Schema, redaction, authorization, CLI
//! prompts and dashboard forms read its [`SettingDescriptor`].

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;

use crate::Grant;

/// Defines a settings struct and implements [`DeclaredSettings`] for it.
///
/// `#[setting]` takes a [`Visibility`], and then any fields of [`SettingDescriptor`] that differ
/// from [`SettingDescriptor::UNDECLARED`]. It follows a field's doc comment, and precedes its
/// `serde` and `schemars` attributes. The key is the field's name, so do not use `serde(rename)`.
///
/// ```
/// use hookrelay_model::{Grant, Secret, SettingsGroup, declare_settings};
///
/// declare_settings! {
///     #[derive(serde::Deserialize, schemars::JsonSchema)]
///     struct BeaconSettings {
///         #[setting(Secret, label = "Token", is_required = true)]
///         token: Secret,
///         #[setting(Readable, grant = Configure)]
///         sound: Option<String>,
///     }
/// }
///
/// let sound = SettingsGroup::of::<BeaconSettings>().settings[1];
/// assert_eq!((sound.key, sound.grant), ("sound", Grant::Configure));
/// ```
#[macro_export]
macro_rules! declare_settings {
    (
        $(#[$attribute:meta])*
        $struct_visibility:vis struct $name:ident {
            $(
                $(#[doc = $doc:literal])*
                $(#[setting($visibility:ident $(, $property:ident = $value:expr)* $(,)?)])?
                $(#[serde $serde:tt])*
                $(#[schemars $schemars:tt])*
                $field_visibility:vis $field:ident: $type:ty,
            )*
        }
    ) => {
        $(#[$attribute])*
        $struct_visibility struct $name {
            $(
                $(#[doc = $doc])*
                $(#[serde $serde])*
                $(#[schemars $schemars])*
                $field_visibility $field: $type,
            )*
        }

        impl $crate::DeclaredSettings for $name {
            const GROUP: $crate::SettingsGroup = {
                #[allow(unused_imports)]
                use $crate::{Grant::*, SettingInput::*, SettingRole::*};
                $crate::SettingsGroup {
                    settings: &[$($(
                        $crate::SettingDescriptor {
                            visibility: $crate::Visibility::$visibility,
                            $($property: $value,)*
                            ..$crate::SettingDescriptor::for_field(stringify!($field))
                        },
                    )?)*],
                    build_json_schema: <Self as ::schemars::JsonSchema>::json_schema,
                }
            };
        }
    };
}

/// A struct that [`declare_settings!`](crate::declare_settings) has defined.
pub trait DeclaredSettings: DeserializeOwned + JsonSchema {
    const GROUP: SettingsGroup;
}

/// The declarations of one settings struct.
#[derive(Clone, Copy)]
pub struct SettingsGroup {
    pub settings: &'static [SettingDescriptor],
    pub build_json_schema: fn(&mut SchemaGenerator) -> Schema,
}

impl SettingsGroup {
    pub const fn of<T: DeclaredSettings>() -> Self {
        T::GROUP
    }

    /// Returns the settings of `groups` that have a `label`, and therefore a CLI prompt or a form
    /// field, sorted by `prompt_order`.
    pub fn list_labeled_settings(groups: &[Self]) -> Vec<SettingDescriptor> {
        let settings = groups.iter().flat_map(|group| group.settings);
        let mut labeled_settings: Vec<_> =
            settings.filter(|setting| !setting.label.is_empty()).copied().collect();
        labeled_settings.sort_by_key(|setting| setting.prompt_order);
        labeled_settings
    }
}

/// The properties that `#[setting]` declares for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SettingDescriptor {
    pub key: &'static str,
    pub visibility: Visibility,
    /// The grant required to change this key of a source or sink: `Configure` or `Provision`. A
    /// nested key requires the grant of its top-level key.
    pub grant: Grant,
    pub role: SettingRole,
    /// If empty, the setting has no CLI prompt and no form field.
    pub label: &'static str,
    /// Tells the user what to enter, or where to find it.
    pub hint: &'static str,
    pub input: SettingInput,
    /// Whether the CLI and the JSON Schema require this key of a sink. It must have a `label`.
    pub is_required: bool,
    /// The value that the CLI prompt proposes.
    pub default: Option<&'static str>,
    /// Prompts are sorted by this number, and then by their order of declaration.
    pub prompt_order: i8,
}

impl SettingDescriptor {
    /// Applies to a key without a declaration: it is secret and requires the stronger grant.
    pub const UNDECLARED: Self = Self {
        key: "",
        visibility: Visibility::Secret,
        grant: Grant::Provision,
        role: SettingRole::Other,
        label: "",
        hint: "",
        input: SettingInput::SingleLine,
        is_required: false,
        default: None,
        prompt_order: 0,
    };

    /// Returns the defaults for the field `identifier`, which may be a raw one such as `r#type`.
    pub const fn for_field(identifier: &'static str) -> Self {
        let key = match identifier.as_bytes() {
            [b'r', b'#', ..] => identifier.split_at(2).1,
            _ => identifier,
        };
        Self { key, ..Self::UNDECLARED }
    }

    /// Whether the API returns the value.
    pub fn is_readable(&self) -> bool {
        self.visibility >= Visibility::Readable
    }

    /// Whether the CLI masks the value while it is typed.
    pub fn is_masked(&self) -> bool {
        self.visibility == Visibility::Secret
    }

    /// Whether `value` may be a command-line argument, which other users of the machine can see.
    pub fn allows_argument(&self, value: &str) -> bool {
        let may_contain_credentials =
            self.role == SettingRole::Address && value.contains(['@', '?']);
        !self.is_masked() && !may_contain_credentials
    }
}

/// Where a value may be shown. Each level allows everything that the preceding levels allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Visibility {
    /// Never shown.
    Secret,
    /// The CLI echoes it and accepts it as an argument. The API treats it as a secret.
    WriteOnly,
    /// The API and the dashboard show it.
    Readable,
    /// The diagnostics for an invalid config file show it too. They are written to logs.
    Public,
}

/// What a setting controls, for the authorization rules that apply in addition to its grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingRole {
    /// An expression or template. It reads the payload, and its output is visible with the `read`
    /// grant, so setting it requires the `payloads` grant.
    Rule,
    /// Decides whether sinks receive the raw payload. Changing it requires the `payloads` grant.
    PayloadAccess,
    /// Authenticates a source's requests, or signs a sink's.
    Credential,
    /// Controls how a source's secret is used. Changing it could echo the secret, or sign arbitrary
    /// input with it.
    Verification,
    /// An address that a sink connects to. Stored secrets are not sent to a new address.
    Address,
    /// A table in which the given key is an address.
    NestedAddress(&'static str),
    Other,
}

/// The form control for a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingInput {
    SingleLine,
    MultiLine,
    /// Comma-separated items.
    List,
}
