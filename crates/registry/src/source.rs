//! A source with its id, route targets and metrics.

use std::sync::Arc;

use bytes::Bytes;
use hookrelay_config::{DedupeMode, Route, Source};
use hookrelay_model::{SinkId, SourceId, Time, policy::TokenBucket};
use hookrelay_providers::Request;
use hookrelay_templates::{Expression, PayloadTemplate};
use parking_lot::Mutex;

use crate::{
    metrics::SourceMetrics, rotation_usage::RotationUsage, sink::RouteTarget,
    source_selector::hash_slug,
};

pub struct CompiledSource {
    pub id: SourceId,
    pub config: Arc<Source>,
    /// The sink of each route, in the order of `config.routes`.
    pub(crate) targets: Vec<RouteTarget>,
    /// Whether any of its rules needs the description's body.
    pub reads_description_body: bool,
    pub(crate) rotation_usage: Option<Arc<RotationUsage>>,
    pub metrics: Arc<SourceMetrics>,
    /// Enforces the source's `rate` on this node.
    pub rate_limiter: Arc<Mutex<TokenBucket>>,
}

impl CompiledSource {
    pub(crate) fn new(id: SourceId, config: Arc<Source>, targets: Vec<RouteTarget>) -> Self {
        let reads_description_body = has_rule_that_reads_description_body(&config);
        Self {
            id,
            config,
            targets,
            reads_description_body,
            rotation_usage: None,
            metrics: Arc::default(),
            rate_limiter: Arc::default(),
        }
    }

    /// Continues the metrics and the rate limiter of `previous`.
    pub(crate) fn with_state_from(self, previous: Option<&Self>) -> Self {
        let Some(Self { metrics, rate_limiter, .. }) = previous else { return self };
        Self { metrics: metrics.clone(), rate_limiter: rate_limiter.clone(), ..self }
    }

    pub fn routes(&self) -> impl Iterator<Item = (&Route, RouteTarget)> {
        self.config.routes.iter().zip(self.targets.iter().copied())
    }

    pub fn find_route(&self, sink_id: SinkId) -> Option<&Route> {
        self.routes().find(|(_, target)| target.id == sink_id).map(|(route, _)| route)
    }

    /// Records whether the already verified `request` used an old secret. Does nothing outside a
    /// rotation.
    pub fn record_secret_use(&self, request: &Request, compressed_body: Option<&Bytes>, now: Time) {
        if let Some(usage) = &self.rotation_usage {
            usage.record_secret_use(request, compressed_body, now);
        }
    }

    pub(crate) fn record_slug_use(&self, provider_name: &str, slug: &str) {
        if let Some(usage) = &self.rotation_usage
            && self.config.slug_hashes.first() != Some(&hash_slug(provider_name, slug))
        {
            usage.record_old_slug_use();
        }
    }

    /// Yields the settings keys whose old values were used since the last call.
    pub fn take_old_value_uses(&self) -> impl Iterator<Item = &'static str> {
        self.rotation_usage.iter().flat_map(|usage| usage.take_old_value_uses())
    }
}

fn has_rule_that_reads_description_body(source: &Source) -> bool {
    let route_reads_body = |route: &Route| {
        route.filter.reads_description_body()
            || route.templates.reads_description_body()
            || route.payload_template.as_ref().is_some_and(PayloadTemplate::reads_description_body)
            || route.order_by.as_ref().is_some_and(Expression::reads_description_body)
    };
    source.filter.reads_description_body()
        || source.templates.reads_description_body()
        || matches!(&source.dedupe, DedupeMode::ByExpression(key) if key.reads_description_body())
        || source.routes.iter().any(route_reads_body)
}
