//! Deserializes one table of settings into several structs, so that a source and its provider, or a
//! sink and its type, each validate their own keys.

use serde::de::{self, DeserializeOwned, Visitor};
use serde_json::{Map, Value};

use super::{
    DeclaredSettings, SettingsGroup, ValidationError, ValidationErrorDetail, ValidationErrorKind,
};

/// A table of settings from which several structs each take their own keys.
#[derive(Clone, Default)]
pub struct SettingsReader {
    remaining_entries: Map<String, Value>,
    known_keys: Vec<&'static str>,
    groups: Vec<SettingsGroup>,
}

impl SettingsReader {
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        match table {
            Value::Object(remaining) => {
                Ok(Self { remaining_entries: remaining, ..Self::default() })
            }
            _ => Err(ValidationError::new("wrong type, expected a table")
                .with_kind(ValidationErrorKind::WrongType)),
        }
    }

    /// Removes and deserializes the keys that are fields of `T`, which must not use
    /// `serde(flatten)`.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, ValidationError> {
        let field_names = get_field_names::<T>();
        self.known_keys.extend(field_names);
        let entries = field_names
            .iter()
            .filter_map(|field_name| self.remaining_entries.shift_remove_entry(*field_name));
        Ok(serde_path_to_error::deserialize(Value::Object(entries.collect()))?)
    }

    /// Like [`Self::take`], but also records the declarations of `T`.
    pub fn take_declared<T: DeclaredSettings>(&mut self) -> Result<T, ValidationError> {
        self.groups.push(T::GROUP);
        self.take()
    }

    /// The declarations that [`Self::take_declared`] has recorded.
    pub fn taken_groups(&self) -> &[SettingsGroup] {
        &self.groups
    }

    /// The field names of all structs taken so far.
    pub fn known_keys(&self) -> &[&'static str] {
        &self.known_keys
    }

    /// Deserializes all remaining keys as `T`, and fails on an unknown key.
    pub fn take_all<T: DeserializeOwned>(mut self) -> Result<T, ValidationError> {
        let result = self.take();
        self.finish().and(result)
    }

    /// Like [`Self::finish`], for a parser whose `result` may have failed before it took all its
    /// keys. A misspelled key is reported instead of the error that it caused, such as "`url` is
    /// missing".
    pub fn finish_with<T>(self, result: Result<T, ValidationError>) -> Result<T, ValidationError> {
        let is_misspelled = |error: &ValidationError| {
            matches!(error.detail, Some(ValidationErrorDetail::Suggestion(_)))
        };
        match self.finish() {
            Err(error) if result.is_ok() || is_misspelled(&error) => Err(error),
            _ => result,
        }
    }

    /// Fails if any key has not been taken.
    pub fn finish(self) -> Result<(), ValidationError> {
        match self.remaining_entries.keys().next() {
            Some(key) => Err(ValidationError::unknown_name("key", key, self.known_keys)
                .with_kind(ValidationErrorKind::UnknownKey)
                .prepend_path(key)),
            None => Ok(()),
        }
    }
}

/// Returns the field names of `T`, by capturing those that serde passes to `deserialize_struct`.
fn get_field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    struct FieldNameCollector<'a>(&'a mut &'static [&'static str]);

    impl<'de> de::Deserializer<'de> for FieldNameCollector<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("this deserializer only collects field names"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut field_names: &[&str] = &[];
    let _ = T::deserialize(FieldNameCollector(&mut field_names));
    field_names
}
