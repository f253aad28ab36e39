//! Builds snapshots. Applying a revision recompiles only the definitions that it changed.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hookrelay_config::Config;
use hookrelay_model::{SinkId, SourceId, ValidationError, policy::AddressFilter};
use hookrelay_sinks::ConnectionSettings;
use hookrelay_store::{DefinitionKind, DefinitionName, Store};
use hookrelay_transport::ConnectionPolicy;

use super::Snapshot;
use crate::{
    INGEST_NAME,
    definition::Definition,
    error::ConfigureError,
    managed_records::ManagedRecords,
    metrics::SinkMetrics,
    rotation_usage::RotationUsage,
    sink::{CompiledSink, RouteTarget},
    source::CompiledSource,
    source_selector::format_definition_name,
};

impl Snapshot {
    /// A sink that is unchanged from `previous_snapshot` keeps its connections and its OAuth2
    /// token.
    pub async fn build(
        config: Config,
        managed_records: ManagedRecords,
        store: &Store,
        previous_snapshot: Option<&Self>,
    ) -> Result<Self, ConfigureError> {
        managed_records.check_name_conflicts(DefinitionKind::Sink, config.sinks.keys())?;
        managed_records.check_name_conflicts(DefinitionKind::Source, config.sources.keys())?;

        let address_filter =
            AddressFilter::PublicOrAllowlisted(config.ingest.allow_networks.as_slice().into());
        let header_names = config.ingest.signature.list_header_names();
        let ingest_settings = ConnectionSettings { header_names, ..ConnectionSettings::default() };
        let ingest_policy = ConnectionPolicy::new(address_filter, &ingest_settings)
            .map_err(|error| ConfigureError::Sink(INGEST_NAME.into(), error))?;
        let mut snapshot = Self {
            config: config.into(),
            managed_records,
            file_defined_ids: Arc::default(),
            sources_by_name: HashMap::new(),
            sources_by_slug_hash: HashMap::new(),
            sources_by_id: HashMap::new(),
            sinks_by_id: HashMap::new(),
            sink_ids_by_name: HashMap::new(),
            ingest_policy: ingest_policy.into(),
            ingest_source_metrics: previous_snapshot.map_or_default(|previous_snapshot| {
                previous_snapshot.ingest_source_metrics.clone()
            }),
            ingest_sink_metrics: previous_snapshot
                .map_or_default(|previous_snapshot| previous_snapshot.ingest_sink_metrics.clone()),
        };
        // A node that starts during the rollout of a rename may have the previous names. It gets
        // their ids only if a running node still uses them: otherwise the names may have been reused.
        let published_names = match store.cluster().filter(|_| previous_snapshot.is_none()) {
            Some(cluster) => cluster.list_source_selectors().await?,
            None => HashSet::new(),
        };
        let is_name_in_use = |kind, name: &str, id| match previous_snapshot {
            Some(snapshot) => snapshot.get_definition_name(kind, id) == Some(name),
            None => published_names.contains(&format_definition_name(kind, id, name)),
        };
        snapshot
            .add_file_sinks(store, previous_snapshot, |name, id| {
                is_name_in_use(DefinitionKind::Sink, name, id)
            })
            .await?;
        snapshot
            .add_file_sources(store, previous_snapshot, |name, id| {
                is_name_in_use(DefinitionKind::Source, name, id)
            })
            .await?;

        let sink_ids = snapshot.sinks_by_id.keys().map(|id| (DefinitionKind::Sink, id.0));
        let source_ids = snapshot.sources_by_id.keys().map(|id| (DefinitionKind::Source, id.0));
        snapshot.file_defined_ids = Arc::new(sink_ids.chain(source_ids).collect());

        let managed_ids: Vec<_> = [DefinitionKind::Sink, DefinitionKind::Source]
            .into_iter()
            .flat_map(|kind| {
                snapshot.managed_records.definitions(kind).iter().map(move |(id, _)| (kind, id))
            })
            .collect();
        snapshot.apply_changes(&managed_ids, previous_snapshot);
        Ok(snapshot)
    }

    async fn add_file_sinks(
        &mut self,
        store: &Store,
        previous_snapshot: Option<&Self>,
        is_same_sink: impl Fn(&str, i64) -> bool,
    ) -> Result<(), ConfigureError> {
        let config = self.config.clone();
        let names: Vec<_> = (config.sinks.values())
            .map(|sink| DefinitionName {
                name: &sink.name,
                renamed_from: sink.renamed_from.as_deref(),
            })
            .collect();
        let ids = store.names().assign_ids(DefinitionKind::Sink, &names, is_same_sink).await?;
        for (sink, id) in config.sinks.values().zip(ids.into_iter().map(SinkId)) {
            let unchanged_sink = previous_snapshot
                .and_then(|previous_snapshot| previous_snapshot.get_sink(id))
                .filter(|compiled| {
                    compiled.config.fingerprint == sink.fingerprint
                        && compiled.config.name == sink.name
                        && compiled.is_trusted()
                });
            self.add_sink(match unchanged_sink {
                Some(compiled) => compiled.clone(),
                None => {
                    let compiled = CompiledSink::new(id, sink.clone(), AddressFilter::Trusted)
                        .map_err(|error| ConfigureError::Sink(sink.name.clone(), error))?;
                    CompiledSink { metrics: reuse_sink_metrics(previous_snapshot, id), ..compiled }
                        .into()
                }
            });
        }
        Ok(())
    }

    async fn add_file_sources(
        &mut self,
        store: &Store,
        previous_snapshot: Option<&Self>,
        is_same_source: impl Fn(&str, i64) -> bool,
    ) -> Result<(), ConfigureError> {
        let config = self.config.clone();
        let names: Vec<_> = (config.sources.values())
            .map(|source| DefinitionName {
                name: &source.name,
                renamed_from: source.renamed_from.as_deref(),
            })
            .collect();
        let ids = store.names().assign_ids(DefinitionKind::Source, &names, is_same_source).await?;
        for (source, id) in config.sources.values().zip(ids.into_iter().map(SourceId)) {
            let sinks =
                source.routes.iter().filter_map(|route| self.get_sink_by_name(&route.sink_name));
            let targets = sinks.map(|sink| sink.to_route_target()).collect();
            let compiled = CompiledSource::new(id, source.clone(), targets);
            self.add_source(compiled.with_state_from(
                previous_snapshot.and_then(|previous_snapshot| previous_snapshot.get_source(id)),
            ));
        }
        Ok(())
    }

    /// Applies `changed_definitions`, reusing compiled sources and sinks that are unchanged from
    /// `previous_snapshot`.
    pub fn apply_changes(
        &mut self,
        changed_definitions: &[(DefinitionKind, i64)],
        previous_snapshot: Option<&Self>,
    ) {
        let iter_changed_ids = |kind| {
            changed_definitions.iter().filter(move |change| change.0 == kind).map(|change| change.1)
        };
        let sink_ids: HashSet<_> = iter_changed_ids(DefinitionKind::Sink)
            .map(SinkId)
            .filter(|id| !self.is_file_defined(DefinitionKind::Sink, id.0))
            .collect();
        let mut source_ids: HashSet<_> =
            iter_changed_ids(DefinitionKind::Source).map(SourceId).collect();
        if !sink_ids.is_empty() {
            let dependent_sources = self
                .sources()
                .filter(|source| source.targets.iter().any(|target| sink_ids.contains(&target.id)));
            source_ids.extend(dependent_sources.map(|source| source.id));
        }
        source_ids.retain(|id| !self.is_file_defined(DefinitionKind::Source, id.0));

        // Remove all before adding any, because one definition may take over the name or slug of
        // another.
        sink_ids.iter().for_each(|id| self.remove_sink(*id));
        source_ids.iter().for_each(|id| self.remove_source(*id));
        for id in sink_ids {
            let Some(definition) = self.managed_records.definitions(DefinitionKind::Sink).get(id.0)
            else {
                continue;
            };
            let reusable_sink = previous_snapshot.and_then(|previous_snapshot| {
                previous_snapshot
                    .get_sink(id)
                    .filter(|_| {
                        previous_snapshot.uses_definition(DefinitionKind::Sink, id.0, definition)
                    })
                    .cloned()
            });
            let metrics = reuse_sink_metrics(previous_snapshot, id);
            let compile_sink = || {
                definition
                    .compile_sink(id)
                    .map(|compiled| CompiledSink { metrics, ..compiled }.into())
            };
            match reusable_sink.map_or_else(compile_sink, Ok) {
                Ok(compiled) => self.add_sink(compiled),
                Err(error) => log_invalid_definition(DefinitionKind::Sink, definition, &error),
            }
        }
        for id in source_ids {
            let Some(definition) =
                self.managed_records.definitions(DefinitionKind::Source).get(id.0)
            else {
                continue;
            };
            let reusable_source = previous_snapshot.and_then(|previous_snapshot| {
                previous_snapshot.get_source(id).filter(|_| {
                    previous_snapshot.uses_definition(DefinitionKind::Source, id.0, definition)
                })
            });
            let previous_source =
                previous_snapshot.and_then(|previous_snapshot| previous_snapshot.get_source(id));
            match self.compile_source(id, definition, reusable_source) {
                Ok(compiled) => self.add_source(compiled.with_state_from(previous_source)),
                Err(error) => log_invalid_definition(DefinitionKind::Source, definition, &error),
            }
        }
    }

    fn uses_definition(&self, kind: DefinitionKind, id: i64, definition: &Definition) -> bool {
        self.get_definition(kind, id).is_some_and(|current| std::ptr::eq(current, definition))
    }

    fn compile_source(
        &self,
        id: SourceId,
        definition: &Definition,
        reusable_source: Option<&CompiledSource>,
    ) -> Result<CompiledSource, ValidationError> {
        let (mut config, rotation_usage) = match reusable_source {
            Some(reusable_source) => {
                (reusable_source.config.clone(), reusable_source.rotation_usage.clone())
            }
            None => (definition.parse_source()?.into(), RotationUsage::from_definition(definition)),
        };
        let mut targets = Vec::new();
        for (index, sink_id) in
            (0..config.routes.len()).zip(definition.sink_ids.iter().copied().map(SinkId))
        {
            let Some(sink) = self.get_sink(sink_id) else {
                targets.push(RouteTarget::for_missing_sink(sink_id));
                continue;
            };
            // The sink may have been renamed since the definition was written.
            if config.routes[index].sink_name != sink.config.name {
                Arc::make_mut(&mut config).routes[index].sink_name.clone_from(&sink.config.name);
            }
            targets.push(sink.to_route_target());
        }
        Ok(CompiledSource { rotation_usage, ..CompiledSource::new(id, config, targets) })
    }

    fn add_sink(&mut self, compiled: Arc<CompiledSink>) {
        self.sink_ids_by_name.insert(compiled.config.name.clone(), compiled.id);
        self.sinks_by_id.insert(compiled.id, compiled);
    }

    fn remove_sink(&mut self, id: SinkId) {
        if let Some(removed_sink) = self.sinks_by_id.remove(&id) {
            self.sink_ids_by_name.remove(&removed_sink.config.name);
        }
    }

    /// If a source in the config file has the same slug, that source keeps it.
    fn add_source(&mut self, compiled: CompiledSource) {
        let compiled = Arc::new(compiled);
        for slug_hash in &compiled.config.slug_hashes {
            self.sources_by_slug_hash.entry(*slug_hash).or_insert_with(|| compiled.clone());
        }
        self.sources_by_name.insert(compiled.config.name.clone(), compiled.clone());
        self.sources_by_id.insert(compiled.id, compiled);
    }

    fn remove_source(&mut self, id: SourceId) {
        let Some(removed_source) = self.sources_by_id.remove(&id) else { return };
        self.sources_by_name.remove(&removed_source.config.name);
        for slug_hash in &removed_source.config.slug_hashes {
            if self.get_source_by_slug_hash(slug_hash).is_some_and(|source| source.id == id) {
                self.sources_by_slug_hash.remove(slug_hash);
            }
        }
    }
}

/// Counters continue across snapshots.
fn reuse_sink_metrics(previous_snapshot: Option<&Snapshot>, id: SinkId) -> Arc<SinkMetrics> {
    previous_snapshot
        .and_then(|previous_snapshot| previous_snapshot.get_sink(id))
        .map_or_default(|sink| sink.metrics.clone())
}

fn log_invalid_definition(kind: DefinitionKind, definition: &Definition, error: &ValidationError) {
    let name = &definition.name;
    tracing::error!(problem = %error, "{kind} `{name}` is not valid in this version; edit it to use it");
}
