//! Tests a source's authentication with a sample event that is neither stored nor delivered.

use std::sync::Arc;

use hookrelay_api_types::Verification;
use hookrelay_engine::{Clock, DefinitionSync};
use hookrelay_registry::SourceSelector;
use hookrelay_store::DefinitionKind;

use super::sample_request::extract_events;
use crate::{
    authorization::principal::Principal,
    definitions::{credentials::build_source_path, views::require_read_access},
    error::Error,
};

pub struct SourceVerifier {
    pub(crate) clock: Clock,
    pub(crate) definition_sync: Arc<DefinitionSync>,
}

impl SourceVerifier {
    /// Runs the provider's sample through the source's verifier, both signed and unsigned.
    pub async fn verify_source(
        &self,
        principal: &Principal,
        source_name: &str,
    ) -> Result<Verification, Error> {
        require_read_access(principal)?;
        principal.require_access(DefinitionKind::Source, source_name)?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let source = snapshot.get_source_by_name(source_name).ok_or(Error::NotFound("source"))?;
        let (config, now) = (&source.config, self.clock.now());
        let (verifier, provider) = (&config.verifier, config.verifier.provider());
        let definition = snapshot.get_definition(DefinitionKind::Source, source.id.0);
        let slug = definition.and_then(|definition| definition.slug.as_deref());
        let path = build_source_path(source_name, &config.table.0, slug);
        let url = path
            .and_then(|path| snapshot.config.build_public_url(&path))
            .unwrap_or_else(|| "http://localhost/".into());

        let mut problems = Vec::new();
        if !config.is_enabled {
            problems.push("the source is disabled, so it discards every request".into());
        }
        let resolution = slug.map(|slug| {
            snapshot.resolve_source(SourceSelector::Slug { provider: provider.name(), slug })
        });
        if resolution.is_some_and(|resolution| {
            resolution.is_none_or(|(resolved_source, ..)| resolved_source.id != source.id)
        }) {
            problems.push("the private URL does not resolve to this source".into());
        }
        let sample = provider.build_sample(now);
        match verifier
            .sign(sample.clone(), &url, now)
            .map(|signed_sample| extract_events(verifier, &signed_sample, &url, now))
        {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => problems.push(format!("with a valid signature, {error}")),
            Err(error) => problems.push(format!("a sample cannot be signed: {error}")),
        }
        let is_authenticated_by_slug = !config.slug_hashes.is_empty() && !verifier.has_secret();
        if !is_authenticated_by_slug
            && (!verifier.has_secret() || extract_events(verifier, &sample, &url, now).is_ok())
        {
            problems.push("the source accepts unauthenticated requests".into());
        }
        Ok(Verification { source: source_name.into(), verified: problems.is_empty(), problems })
    }
}
