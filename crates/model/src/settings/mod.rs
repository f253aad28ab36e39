//! How settings are declared, read and reported as invalid.

mod declaration;
mod error;
mod reader;

pub use self::{
    declaration::{
        DeclaredSettings, SettingDescriptor, SettingInput, SettingRole, SettingsGroup, Visibility,
    },
    error::{ValidationError, ValidationErrorDetail, ValidationErrorKind, parse_choice},
    reader::SettingsReader,
};
