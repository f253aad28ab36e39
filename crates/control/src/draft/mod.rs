//! An uncommitted revision: a snapshot plus the modifications that a change has made so far.

pub(crate) mod extension;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hookrelay_api_types::{Credentials, Effect, ResourceKind};
use hookrelay_config::iter_sink_names;
use hookrelay_model::{SinkId, Time, hash_parts};
use hookrelay_registry::{Definition, Keyring, Snapshot};
use hookrelay_sinks::SinkCapabilities;
use hookrelay_store::{CiphertextLocation, DefinitionKind, EncryptedRecord, Revision, Store};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::extension::EditExtension;
use crate::{authorization::principal::Principal, error::Error, json::encrypt_json, seed::Seed};

/// Identifies a source or sink that is managed through the API.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DefinitionRef {
    #[serde(rename = "of")]
    pub kind: DefinitionKind,
    pub name: String,
    /// If set, the change fails unless this equals the definition's current revision.
    pub revision: Option<i64>,
}

pub struct Draft<'a> {
    pub(crate) store: &'a Store,
    pub(crate) extensions: &'a [Box<dyn EditExtension>],
    pub principal: &'a Principal,
    pub(crate) seed: &'a Seed,
    pub snapshot: Arc<Snapshot>,
    pub now: Time,
    pub effects: Vec<Effect>,
    pub(crate) credentials: Vec<Credentials>,
    /// Modified definitions. `None` marks a removal.
    pub(crate) definitions: BTreeMap<(DefinitionKind, i64), Option<Definition>>,
    /// Capabilities of the sinks in `definitions`, by sink id.
    pub(crate) sink_capabilities: HashMap<i64, SinkCapabilities>,
    /// Maps the slug hashes of the sources in `definitions` to source ids.
    pub(crate) source_ids_by_slug_hash: HashMap<[u8; 32], i64>,
    /// The name-to-id mappings that this draft adds, renames or removes.
    pub(crate) revision: Revision,
    /// Names that this draft adds (`Some(id)`) or removes (`None`).
    name_changes: HashMap<(DefinitionKind, String), Option<i64>>,
    records: BTreeMap<(&'static str, String), Option<Value>>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        store: &'a Store,
        extensions: &'a [Box<dyn EditExtension>],
        principal: &'a Principal,
        seed: &'a Seed,
        snapshot: Arc<Snapshot>,
        now: Time,
    ) -> Self {
        Self {
            store,
            extensions,
            principal,
            seed,
            snapshot,
            now,
            effects: Vec::new(),
            credentials: Vec::new(),
            definitions: BTreeMap::new(),
            sink_capabilities: HashMap::new(),
            source_ids_by_slug_hash: HashMap::new(),
            revision: Revision::default(),
            name_changes: HashMap::new(),
            records: BTreeMap::new(),
        }
    }

    /// Returns the id for `name` in this draft, whether the API or the config file defines it.
    pub fn find_id(&self, kind: DefinitionKind, name: &str) -> Option<i64> {
        let uncommitted_id = self.name_changes.get(&(kind, name.into())).copied();
        uncommitted_id.unwrap_or_else(|| find_id_in_snapshot(&self.snapshot, kind, name))
    }

    /// Returns the managed definition `id`, including this draft's changes, or `None` if the config
    /// file defines it.
    pub fn get_definition(&self, kind: DefinitionKind, id: i64) -> Option<&Definition> {
        match self.definitions.get(&(kind, id)) {
            Some(uncommitted_definition) => uncommitted_definition.as_ref(),
            None => self.get_stored_definition(kind, id),
        }
    }

    pub fn get_stored_definition(&self, kind: DefinitionKind, id: i64) -> Option<&Definition> {
        self.snapshot.get_definition(kind, id)
    }

    pub fn get_sink_name(&self, id: i64) -> Option<&str> {
        let get_name_from_file = || Some(&self.snapshot.get_sink(SinkId(id))?.config.name);
        self.get_definition(DefinitionKind::Sink, id)
            .map(|sink| &sink.name)
            .or_else(get_name_from_file)
            .map(String::as_str)
    }

    /// Returns the id and a copy of the definition of `target`, if the principal may change it.
    pub fn load_for_edit(&self, target: &DefinitionRef) -> Result<(i64, Definition), Error> {
        let DefinitionRef { kind, ref name, revision } = *target;
        self.principal.require_access(kind, name)?;
        let id = self.find_id(kind, name).ok_or(Error::NotFound(kind.as_str()))?;
        let definition = self.get_definition(kind, id).ok_or_else(|| {
            Error::Conflict(format!(
                "{kind} `{name}` is defined in the config file; change it there"
            ))
        })?;
        if revision.is_some_and(|expected_revision| expected_revision != definition.revision) {
            return Err(Error::Conflict(format!(
                "revision: {kind} `{name}` has changed, and is at revision {}; read it again",
                definition.revision
            )));
        }
        let settings = resolve_sink_names(definition, |id| self.get_sink_name(id));
        Ok((id, Definition { settings, ..definition.clone() }))
    }

    pub(crate) fn set_definition(
        &mut self,
        kind: DefinitionKind,
        id: i64,
        mut definition: Option<Definition>,
    ) {
        if let Some(previous_definition) = self.get_definition(kind, id) {
            self.name_changes.insert((kind, previous_definition.name.clone()), None);
        }
        if let Some(definition) = &mut definition {
            (definition.updated_at, definition.updated_by) =
                (self.now, self.principal.name.clone());
            self.name_changes.insert((kind, definition.name.clone()), Some(id));
        }
        self.definitions.insert((kind, id), definition);
    }

    /// Iterates over the managed sources, including this draft's changes. Config file sources are
    /// omitted because they can route only to config file sinks.
    pub(crate) fn iter_sources(&self) -> impl Iterator<Item = (i64, &Definition)> {
        let stored_ids = self
            .snapshot
            .managed_records
            .definitions(DefinitionKind::Source)
            .iter()
            .map(|(id, _)| id);
        let new_ids = self.definitions.keys().filter(|(kind, _)| *kind == DefinitionKind::Source);
        let new_ids = new_ids
            .map(|(_, id)| *id)
            .filter(|id| self.get_stored_definition(DefinitionKind::Source, *id).is_none());
        stored_ids
            .chain(new_ids)
            .filter_map(|id| Some((id, self.get_definition(DefinitionKind::Source, id)?)))
    }

    /// Adds a note to the last effect.
    pub(crate) fn add_note(&mut self, note: String) {
        if let Some(effect) = self.effects.last_mut() {
            effect.notes.push(note);
        }
    }

    /// Writes a record that is not a source or sink definition. A `value` of `None` deletes it.
    pub fn set_record(&mut self, kind: &'static str, key: &str, value: Option<Value>) {
        self.records.insert((kind, key.into()), value);
    }

    pub fn get_record(&self, kind: &'static str, key: &str) -> Option<&Value> {
        let uncommitted_record = self.records.get(&(kind, key.into())).map(Option::as_ref);
        uncommitted_record.unwrap_or_else(|| self.snapshot.managed_records.get_record(kind, key))
    }

    /// Returns a hash that is equal for drafts that read the same state and have the same effects.
    pub(crate) fn compute_fingerprint(&self) -> String {
        let get_revision = |kind, id| Some((id, self.get_stored_definition(kind, id)?.revision));
        let mut revisions = Vec::new();
        for (&(kind, id), definition) in &self.definitions {
            revisions.extend(get_revision(kind, id));
            let sink_ids = definition.iter().flat_map(|source| &source.sink_ids);
            revisions.extend(
                sink_ids.filter_map(|sink_id| get_revision(DefinitionKind::Sink, *sink_id)),
            );
        }
        let get_stored_record =
            |(kind, key): &(&str, String)| self.snapshot.managed_records.get_record(kind, key);
        let records: Vec<_> = self.records.keys().map(get_stored_record).collect();
        let inputs = json!([revisions, records, self.effects, self.credentials]);
        hex::encode(hash_parts(&[inputs.to_string().as_bytes()]))
    }

    /// Returns `None` if the draft changes nothing.
    pub(crate) fn build_revision(&self, keyring: &Keyring) -> Result<Option<Revision>, Error> {
        let revision_number = self.snapshot.managed_records.revision + 1;
        let build_record = |kind: &str, key: String, value: Option<serde_json::Value>| {
            let location = CiphertextLocation::for_record(kind, &key);
            let ciphertext =
                value.map(|value| encrypt_json(keyring, &location, &value)).transpose()?;
            Ok(EncryptedRecord { kind: kind.into(), key, revision: revision_number, ciphertext })
        };
        let definitions = self.definitions.iter().map(|((kind, id), definition)| {
            build_record(
                kind.as_str(),
                id.to_string(),
                definition.as_ref().map(|definition| json!(definition)),
            )
        });
        let other_records = self
            .records
            .iter()
            .map(|((kind, key), value)| build_record(kind, key.clone(), value.clone()));
        let records = definitions.chain(other_records).collect::<Result<Vec<_>, Error>>()?;
        Ok((!records.is_empty()).then(|| Revision {
            number: revision_number,
            records,
            ..self.revision.clone()
        }))
    }
}

pub fn find_id_in_snapshot(snapshot: &Snapshot, kind: DefinitionKind, name: &str) -> Option<i64> {
    let active_id = match kind {
        DefinitionKind::Source => snapshot.get_source_by_name(name).map(|source| source.id.0),
        DefinitionKind::Sink => snapshot.get_sink_by_name(name).map(|sink| sink.id.0),
    };
    active_id.or_else(|| snapshot.managed_records.definitions(kind).find_id(name))
}

pub(crate) fn to_resource_kind(kind: DefinitionKind) -> ResourceKind {
    match kind {
        DefinitionKind::Source => ResourceKind::Source,
        DefinitionKind::Sink => ResourceKind::Sink,
    }
}

/// Returns the settings of `definition`, with renamed sinks under their current names.
pub(crate) fn resolve_sink_names<'a>(
    definition: &Definition,
    get_sink_name: impl Fn(i64) -> Option<&'a str>,
) -> Map<String, Value> {
    let mut table = definition.settings.clone();
    let names = iter_sink_names(&definition.settings).zip(&definition.sink_ids);
    let names: Vec<_> =
        names.map(|(old_name, id)| (old_name, get_sink_name(*id).unwrap_or(old_name))).collect();
    if names.iter().any(|(old_name, new_name)| old_name != new_name) {
        table.insert("sinks".into(), names.iter().map(|(_, new_name)| *new_name).collect());
        if let Some(Value::Object(routes)) = table.get_mut("routes") {
            let rename_route = |(old_name, new_name): &(&str, &str)| {
                Some(((*new_name).into(), routes.get(*old_name)?.clone()))
            };
            *routes = names.iter().filter_map(rename_route).collect();
        }
    }
    table
}
