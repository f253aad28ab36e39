//! An immutable view of the configuration, with the ids and connection settings needed at run time.

mod compile;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use hookrelay_config::{Config, Source, WILDCARD_SOURCE};
use hookrelay_model::{SinkId, SourceId};
use hookrelay_providers::Verifier;
use hookrelay_store::{DefinitionKind, HeldRoute};
use hookrelay_transport::ConnectionPolicy;

use crate::{
    INGEST_NAME,
    definition::Definition,
    destination::Destination,
    managed_records::ManagedRecords,
    metrics::{SinkMetrics, SourceMetrics},
    sink::CompiledSink,
    source::CompiledSource,
    source_selector::{
        SourceSelector, format_definition_name, format_slug_address, hash_slug,
        is_valid_wildcard_name,
    },
};

#[derive(Clone)]
pub struct Snapshot {
    /// The config file only. For all sources and sinks, see [`Snapshot::sources`] and
    /// [`Snapshot::sinks`].
    pub config: Arc<Config>,
    pub managed_records: ManagedRecords,
    file_defined_ids: Arc<HashSet<(DefinitionKind, i64)>>,
    sources_by_name: HashMap<String, Arc<CompiledSource>>,
    sources_by_slug_hash: HashMap<[u8; 32], Arc<CompiledSource>>,
    sources_by_id: HashMap<SourceId, Arc<CompiledSource>>,
    sinks_by_id: HashMap<SinkId, Arc<CompiledSink>>,
    sink_ids_by_name: HashMap<String, SinkId>,
    pub ingest_policy: Arc<ConnectionPolicy>,
    pub ingest_source_metrics: Arc<SourceMetrics>,
    ingest_sink_metrics: Arc<SinkMetrics>,
}

impl Snapshot {
    /// Yields the file-defined and managed sources, in arbitrary order.
    pub fn sources(&self) -> impl Iterator<Item = &CompiledSource> {
        self.sources_by_id.values().map(|source| &**source)
    }

    /// Yields the file-defined and managed sinks, in arbitrary order.
    pub fn sinks(&self) -> impl Iterator<Item = &Arc<CompiledSink>> {
        self.sinks_by_id.values()
    }

    /// Returns the config file merged with the managed sources and sinks. The cost is linear in
    /// their number.
    pub fn to_merged_config(&self) -> Config {
        let sources =
            self.sources().map(|compiled| (compiled.config.name.clone(), compiled.config.clone()));
        let sinks =
            self.sinks().map(|compiled| (compiled.config.name.clone(), compiled.config.clone()));
        Config { sources: sources.collect(), sinks: sinks.collect(), ..Config::clone(&self.config) }
    }

    pub fn get_source_by_slug_hash(&self, hash: &[u8; 32]) -> Option<&CompiledSource> {
        self.sources_by_slug_hash.get(hash).map(|source| &**source)
    }

    /// Returns the source that `source_selector` selects, the source name for its events, and its
    /// verifier.
    pub fn resolve_source<'a>(
        &'a self,
        source_selector: SourceSelector<'a>,
    ) -> Option<(&'a CompiledSource, &'a str, &'a Verifier)> {
        let source = match source_selector {
            SourceSelector::Slug { provider: provider_name, slug } => {
                self.sources_by_slug_hash.get(&hash_slug(provider_name, slug)).filter(|source| {
                    source.config.verifier.provider().name().eq_ignore_ascii_case(provider_name)
                })
            }
            // The name of a source that has a slug must not fall through to the wildcard source.
            SourceSelector::Name(name) => (self.sources_by_name.get(name))
                .or_else(|| {
                    self.sources_by_name
                        .get(WILDCARD_SOURCE)
                        .filter(|_| is_valid_wildcard_name(name))
                })
                .filter(|source| source.config.slug_hashes.is_empty()),
        }?;
        let name = match source_selector {
            SourceSelector::Name(name) => name,
            SourceSelector::Slug { provider: provider_name, slug } => {
                source.record_slug_use(provider_name, slug);
                &source.config.name
            }
        };
        Some((source, name, source.config.select_verifier(name)))
    }

    pub fn get_source(&self, id: SourceId) -> Option<&CompiledSource> {
        self.sources_by_id.get(&id).map(|source| &**source)
    }

    /// Returns the source whose rules apply to the events of the source `id`, whose current name
    /// is `name`. That is another source if its `renamed_from` was set after it got its own id.
    pub fn find_source_or_successor(&self, id: SourceId, name: &str) -> Option<&CompiledSource> {
        self.get_source(id).or_else(|| {
            let mut sources = self.config.sources.values();
            let successor = sources.find(|source| source.renamed_from.as_deref() == Some(name))?;
            self.get_source_by_name(&successor.name)
        })
    }

    /// Returns whether the rules for the deliveries of `held_route` are configured.
    pub fn has_route(&self, held_route: &HeldRoute) -> bool {
        self.find_source_or_successor(held_route.source_id, &held_route.source_name)
            .is_some_and(|source| source.find_route(held_route.sink_id).is_some())
    }

    pub fn get_source_by_name(&self, name: &str) -> Option<&CompiledSource> {
        self.sources_by_name.get(name).map(|source| &**source)
    }

    pub fn get_sink(&self, id: SinkId) -> Option<&Arc<CompiledSink>> {
        self.sinks_by_id.get(&id)
    }

    pub fn get_sink_by_name(&self, name: &str) -> Option<&Arc<CompiledSink>> {
        self.get_sink(*self.sink_ids_by_name.get(name)?)
    }

    pub fn get_sink_name(&self, id: SinkId) -> &str {
        self.get_sink(id).map_or(INGEST_NAME, |sink| &sink.config.name)
    }

    /// Returns the destination of the queues of `sink_id`, or `None` if it is not configured.
    pub fn resolve_destination(&self, sink_id: SinkId) -> Option<Destination<'_>> {
        if sink_id != SinkId::INGEST {
            return self.get_sink(sink_id).map(|sink| Destination::from_sink(sink));
        }
        let limits = &self.config.ingest.limits;
        Some(Destination {
            name: INGEST_NAME,
            limits,
            connection_policy: &self.ingest_policy,
            metrics: &self.ingest_sink_metrics,
            sink: None,
            max_outage: limits.retry_policy.give_up_after,
        })
    }

    /// Returns whether the settings of the sink `sink_id` differ in `previous_snapshot`.
    pub fn has_sink_changed(&self, previous_snapshot: &Self, sink_id: SinkId) -> bool {
        let [current, previous] = [self, previous_snapshot].map(|snapshot| {
            let Destination { limits, sink, .. } = snapshot.resolve_destination(sink_id)?;
            Some((limits, sink.map(|sink| (sink.config.fingerprint, sink.is_trusted()))))
        });
        current != previous
    }

    pub fn max_sink_timeout(&self) -> Duration {
        // SMTP timeouts are minutes long, which is too long to delay a shutdown.
        let timeouts = self.sinks_by_id.values().map(|sink| match sink.capabilities.timeout {
            Some(_) => sink.config.limits.timeout.min(Duration::from_secs(15)),
            None => sink.config.limits.timeout,
        });
        timeouts.fold(self.config.ingest.limits.timeout, Duration::max)
    }

    /// Returns the sinks of the config file. Unlike managed sinks, they can differ between nodes.
    pub fn list_file_sink_ids(&self) -> Vec<SinkId> {
        self.config
            .sinks
            .keys()
            .filter_map(|name| self.sink_ids_by_name.get(name).copied())
            .collect()
    }

    /// Returns the published addresses (names and slug hashes) of file-defined sources, in the
    /// format of [`Snapshot::list_address_candidates`]. Managed sources are omitted, because every
    /// node has them. Also returns the name and id of each file-defined source and sink.
    pub fn list_published_addresses(&self) -> Vec<String> {
        let list_source_addresses = |source: &Arc<Source>| -> Vec<String> {
            let provider_name = source.verifier.provider().name();
            match &*source.slug_hashes {
                [] => vec![source.name.clone()],
                hashes => {
                    hashes.iter().map(|hash| format_slug_address(provider_name, hash)).collect()
                }
            }
        };
        let definition_names = self.file_defined_ids.iter().filter_map(|&(kind, id)| {
            Some(format_definition_name(kind, id, self.get_definition_name(kind, id)?))
        });
        self.config
            .sources
            .values()
            .flat_map(list_source_addresses)
            .chain(definition_names)
            .collect()
    }

    fn get_definition_name(&self, kind: DefinitionKind, id: i64) -> Option<&str> {
        Some(match kind {
            DefinitionKind::Source => &self.get_source(SourceId(id))?.config.name,
            DefinitionKind::Sink => &self.get_sink(SinkId(id))?.config.name,
        })
    }

    /// Returns the addresses under which another node may have published the source of
    /// `source_selector`.
    pub fn list_address_candidates(&self, source_selector: SourceSelector<'_>) -> Vec<String> {
        source_selector.to_published_addresses(|name| self.sources_by_name.contains_key(name))
    }

    /// Returns whether the config file defines the source or sink `id`.
    pub fn is_file_defined(&self, kind: DefinitionKind, id: i64) -> bool {
        self.file_defined_ids.contains(&(kind, id))
    }

    /// Returns `None` if the config file defines `id`, even if it overrides a managed definition.
    pub fn get_definition(&self, kind: DefinitionKind, id: i64) -> Option<&Definition> {
        let managed_definition = self.managed_records.definitions(kind).get(id);
        managed_definition
            .filter(|_| !self.is_file_defined(kind, id))
            .map(|definition| &**definition)
    }

    /// Yields the id, name and metrics of each source, including `/ingest`.
    pub fn iter_source_metrics(&self) -> impl Iterator<Item = (SourceId, &str, &SourceMetrics)> {
        let configured_metrics =
            self.sources().map(|source| (source.id, &*source.config.name, &*source.metrics));
        configured_metrics.chain([(SourceId::INGEST, INGEST_NAME, &*self.ingest_source_metrics)])
    }

    /// Yields the id, name and metrics of each sink, including `/ingest`.
    pub fn iter_sink_metrics(&self) -> impl Iterator<Item = (SinkId, &str, &SinkMetrics)> {
        let configured_metrics =
            self.sinks().map(|sink| (sink.id, &*sink.config.name, &*sink.metrics));
        configured_metrics.chain([(SinkId::INGEST, INGEST_NAME, &*self.ingest_sink_metrics)])
    }
}
