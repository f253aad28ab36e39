//! The decrypted records of the store: managed sources and sinks, tokens and other kinds.

use std::{collections::HashMap, sync::Arc};

use hookrelay_store::{CiphertextLocation, DefinitionKind, EncryptedRecord, StoreError};
use serde_json::Value;

use crate::{definition::Definition, error::ConfigureError, keyring::Keyring};

#[derive(Clone, Default)]
pub struct ManagedRecords {
    /// The latest revision applied.
    pub revision: i64,
    sources: Arc<Definitions>,
    sinks: Arc<Definitions>,
    /// Records of other kinds, such as tokens, by kind and key. Other crates interpret them.
    other_records: HashMap<String, Arc<HashMap<String, Arc<Value>>>>,
}

#[derive(Clone, Default)]
pub struct Definitions {
    by_id: HashMap<i64, Arc<Definition>>,
    ids_by_name: HashMap<String, i64>,
}

impl Definitions {
    pub fn get(&self, id: i64) -> Option<&Arc<Definition>> {
        self.by_id.get(&id)
    }

    pub fn find_id(&self, name: &str) -> Option<i64> {
        self.ids_by_name.get(name).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (i64, &Arc<Definition>)> {
        self.by_id.iter().map(|(id, definition)| (*id, definition))
    }

    fn set(&mut self, id: i64, definition: Option<Definition>) {
        if let Some(previous_definition) = self
            .by_id
            .remove(&id)
            .filter(|existing_definition| self.find_id(&existing_definition.name) == Some(id))
        {
            self.ids_by_name.remove(&previous_definition.name);
        }
        if let Some(definition) = definition {
            self.ids_by_name.insert(definition.name.clone(), id);
            self.by_id.insert(id, definition.into());
        }
    }
}

impl ManagedRecords {
    pub fn definitions(&self, kind: DefinitionKind) -> &Definitions {
        match kind {
            DefinitionKind::Source => &self.sources,
            DefinitionKind::Sink => &self.sinks,
        }
    }

    /// Sources and sinks are not returned; see [`ManagedRecords::definitions`].
    pub fn get_record(&self, kind: &str, key: &str) -> Option<&Value> {
        self.other_records.get(kind)?.get(key).map(|value| &**value)
    }

    /// Sources and sinks are not yielded; see [`ManagedRecords::definitions`].
    pub fn iter_records(&self, kind: &str) -> impl Iterator<Item = (&str, &Value)> {
        let records = self.other_records.get(kind).into_iter().flat_map(|records| records.iter());
        records.map(|(key, value)| (key.as_str(), &**value))
    }

    /// Applies `records`, and returns the kind and id of each changed definition.
    pub fn apply_records(
        &mut self,
        records: Vec<EncryptedRecord>,
        keyring: &Keyring,
    ) -> Result<Vec<(DefinitionKind, i64)>, StoreError> {
        let mut changed_definitions = Vec::new();
        for EncryptedRecord { kind, key, revision, ciphertext } in records {
            self.revision = self.revision.max(revision);
            let location = CiphertextLocation::for_record(&kind, &key);
            let plaintext = ciphertext
                .map(|ciphertext| {
                    keyring.decrypt(&location, &ciphertext).ok_or(StoreError::Corrupt(
                        "a record cannot be decrypted with the configured encryption key",
                    ))
                })
                .transpose()?;
            let (kind, definitions) = match kind.as_str() {
                "source" => (DefinitionKind::Source, &mut self.sources),
                "sink" => (DefinitionKind::Sink, &mut self.sinks),
                _ => {
                    let records = Arc::make_mut(self.other_records.entry(kind).or_default());
                    match plaintext
                        .and_then(|plaintext| serde_json::from_str::<Value>(&plaintext).ok())
                    {
                        Some(value) => records.insert(key, value.into()),
                        None => records.remove(&key),
                    };
                    continue;
                }
            };
            let id = key
                .parse()
                .map_err(|_| StoreError::Corrupt("a source or sink record has a non-integer id"))?;
            let parsed = plaintext.map(|plaintext| {
                serde_json::from_str(&plaintext).map_err(|_| {
                    StoreError::Corrupt("a source or sink record is not a valid JSON definition")
                })
            });
            let definition = parsed.transpose()?.map(|parsed| Definition { revision, ..parsed });
            Arc::make_mut(definitions).set(id, definition);
            changed_definitions.push((kind, id));
        }
        Ok(changed_definitions)
    }

    /// Fails if one of the config file's `names` belongs to a definition that the file may not
    /// override.
    pub(crate) fn check_name_conflicts<'a>(
        &self,
        kind: DefinitionKind,
        mut names: impl Iterator<Item = &'a String>,
    ) -> Result<(), ConfigureError> {
        let definitions = self.definitions(kind);
        let is_conflicting = |name: &&String| {
            definitions
                .find_id(name)
                .and_then(|id| definitions.get(id))
                .is_some_and(|definition| !definition.overridable_by_file)
        };
        names
            .find(is_conflicting)
            .map_or(Ok(()), |name| Err(ConfigureError::NameConflict(kind, name.clone())))
    }
}
