//! API representations of sources and sinks, including those defined in the config file.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hookrelay_api_types::{CredentialKind, DefinitionView, Manifest, Owner, Pagination, Rotation};
use hookrelay_engine::{DefinitionSync, RotationUsageLog};
use hookrelay_model::{Grant, SinkId, SourceId, Time};
use hookrelay_registry::{Definition, Snapshot};
use hookrelay_store::{DefinitionKind, Store};
use serde_json::{Map, Value, json};

use super::{
    credentials::{build_source_path, get_provider_name},
    settings::{
        SettingsTable, get_normalized_enum_value, is_enabled, is_non_secret_key, omit_secrets,
    },
};
use crate::{
    authorization::principal::Principal,
    draft::{find_id_in_snapshot, resolve_sink_names},
    error::Error,
    pagination::{ResultPage, parse_pagination, truncate_page},
};

/// State that views need and that is not in the snapshot.
#[derive(Default)]
struct RuntimeState {
    paused_ids: HashSet<i64>,
    old_credential_use_times: HashMap<String, Time>,
}

/// The grants that allow changing definitions also allow reading them.
pub(crate) fn require_read_access(principal: &Principal) -> Result<(), Error> {
    principal.require_any_grant(Grant::Read, &[Grant::Configure, Grant::Provision])
}

pub(crate) fn get_current_settings(snapshot: &Snapshot, definition: &Definition) -> SettingsTable {
    resolve_sink_names(definition, |id| Some(&snapshot.get_sink(SinkId(id))?.config.name))
}

/// Reads sources and sinks. They are written through `Changes`.
pub struct Definitions {
    pub(crate) store: Store,
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) rotation_usage: Arc<RotationUsageLog>,
}

impl Definitions {
    /// Returns one page of the sources or sinks that `principal` can access, newest first.
    pub async fn list_definitions(
        &self,
        principal: &Principal,
        kind: DefinitionKind,
        pagination: &Pagination,
    ) -> Result<ResultPage<DefinitionView>, Error> {
        require_read_access(principal)?;
        let (page, snapshot) =
            (parse_pagination(pagination)?, self.definition_sync.load_latest_snapshot().await?);
        let file_defined_names: Vec<_> = match kind {
            DefinitionKind::Source => snapshot.config.sources.keys().collect(),
            DefinitionKind::Sink => snapshot.config.sinks.keys().collect(),
        };
        let managed_names = snapshot
            .managed_records
            .definitions(kind)
            .iter()
            .map(|(_, definition)| &definition.name);
        let names =
            managed_names.chain(file_defined_names).filter(|name| principal.can_access(kind, name));
        let mut ids: Vec<_> =
            names.filter_map(|name| find_id_in_snapshot(&snapshot, kind, name)).collect();
        ids.retain(|id| page.before_row_id.is_none_or(|cursor_id| *id < cursor_id));
        ids.sort_unstable_by(|a, b| b.cmp(a));
        ids.dedup();
        ids.truncate(page.limit);
        let (next_cursor, runtime_state) =
            (truncate_page(&mut ids, page, |id| *id), self.load_runtime_state(kind).await?);
        let items = ids
            .into_iter()
            .filter_map(|id| build_view(&snapshot, kind, id, &runtime_state))
            .collect();
        Ok(ResultPage { items, next_cursor })
    }

    pub async fn get_definition(
        &self,
        principal: &Principal,
        kind: DefinitionKind,
        name: &str,
    ) -> Result<DefinitionView, Error> {
        require_read_access(principal)?;
        principal.require_access(kind, name)?;
        let (snapshot, runtime_state) = (
            self.definition_sync.load_latest_snapshot().await?,
            self.load_runtime_state(kind).await?,
        );
        let view = find_id_in_snapshot(&snapshot, kind, name)
            .and_then(|id| build_view(&snapshot, kind, id, &runtime_state));
        view.ok_or(Error::NotFound(kind.as_str()))
    }

    /// Returns the managed sources and sinks that are not retired, without secrets. Applying the
    /// result is a no-op.
    pub async fn export_manifest(&self, principal: &Principal) -> Result<Manifest, Error> {
        require_read_access(principal)?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let [sources, sinks] = [DefinitionKind::Source, DefinitionKind::Sink].map(|kind| {
            let definitions =
                snapshot.managed_records.definitions(kind).iter().filter(|(id, definition)| {
                    !definition.is_retired
                        && !snapshot.is_file_defined(kind, *id)
                        && principal.can_access(kind, &definition.name)
                });
            let tables = definitions.map(|(_, definition)| {
                let mut table = omit_secrets(kind, &get_current_settings(&snapshot, definition));
                let generated_values = [&definition.generated_secret, &definition.slug];
                let generated_entries = CredentialKind::ALL
                    .into_iter()
                    .zip(generated_values)
                    .filter(|(_, value)| value.is_some());
                let generated_kinds: Vec<_> =
                    generated_entries.map(|(credential, _)| credential).collect();
                table.extend(
                    (!generated_kinds.is_empty())
                        .then(|| ("generate".into(), json!(generated_kinds))),
                );
                (definition.name.clone(), Value::Object(table))
            });
            let mut tables: Map<_, _> = tables.collect();
            tables.sort_keys();
            tables
        });
        Ok(Manifest { sources, sinks })
    }

    async fn load_runtime_state(&self, kind: DefinitionKind) -> Result<RuntimeState, Error> {
        let store = &self.store;
        Ok(match kind {
            DefinitionKind::Source => RuntimeState {
                paused_ids: store
                    .pauses()
                    .list_paused_sources()
                    .await?
                    .into_iter()
                    .map(|id| id.0)
                    .collect(),
                old_credential_use_times: self.rotation_usage.get_old_value_uses().await?,
            },
            DefinitionKind::Sink => RuntimeState {
                paused_ids: store
                    .pauses()
                    .list_paused_sinks()
                    .await?
                    .into_iter()
                    .map(|id| id.0)
                    .collect(),
                ..RuntimeState::default()
            },
        })
    }
}

fn build_view(
    snapshot: &Snapshot,
    kind: DefinitionKind,
    id: i64,
    runtime_state: &RuntimeState,
) -> Option<DefinitionView> {
    let managed_definition = snapshot.get_definition(kind, id);
    let (name, table) = match (managed_definition, kind) {
        (Some(definition), _) => (&definition.name, get_current_settings(snapshot, definition)),
        (None, DefinitionKind::Source) => snapshot
            .get_source(SourceId(id))
            .map(|source| (&source.config.name, source.config.table.0.clone()))?,
        (None, DefinitionKind::Sink) => snapshot
            .get_sink(SinkId(id))
            .map(|sink| (&sink.config.name, sink.config.table.0.clone()))?,
    };
    let is_source = kind == DefinitionKind::Source;
    let rotating_credentials = CredentialKind::ALL
        .into_iter()
        .filter(|credential| credential.get_values(&table).len() > 1);
    let build_rotation = |credential: CredentialKind| {
        let last_used_at = runtime_state
            .old_credential_use_times
            .get(&format!("{id}:{}", credential.setting_key()));
        let rotated_at = managed_definition
            .and_then(|definition| definition.rotated_at.get(credential.setting_key()));
        let last_used_at =
            last_used_at.filter(|last_used_at| is_source && Some(*last_used_at) >= rotated_at);
        Rotation { what: credential, old_last_used_at: last_used_at.copied() }
    };
    let path = build_source_path(name, &table, None).filter(|_| is_source);
    Some(DefinitionView {
        name: name.clone(),
        owner: if managed_definition.is_some() { Owner::Api } else { Owner::File },
        type_name: if is_source {
            get_provider_name(&table)
        } else {
            get_normalized_enum_value(&table, "type")?
        },
        settings: omit_secrets(kind, &table),
        secrets: table.keys().filter(|key| !is_non_secret_key(kind, key)).cloned().collect(),
        revision: managed_definition.map(|definition| definition.revision),
        retired: managed_definition.is_some_and(|definition| definition.is_retired),
        rotations: rotating_credentials.map(build_rotation).collect(),
        enabled: is_source.then(|| is_enabled(&table)),
        url: path.as_deref().and_then(|path| snapshot.config.build_public_url(path)),
        path,
        paused: runtime_state.paused_ids.contains(&id),
        trusted: (!is_source)
            .then(|| managed_definition.is_none_or(|definition| definition.is_trusted)),
        created_at: managed_definition.map(|definition| definition.created_at),
        updated_at: managed_definition.map(|definition| definition.updated_at),
        updated_by: managed_definition.map(|definition| definition.updated_by.clone()),
    })
}
