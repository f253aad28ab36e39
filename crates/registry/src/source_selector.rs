//! How a request names its source: by name, or by a secret slug.

use hookrelay_config::WILDCARD_SOURCE;
use hookrelay_model::hash_parts;
use hookrelay_providers::Provider;
use hookrelay_store::DefinitionKind;

use crate::INGEST_NAME;

/// The part of a request's path or email address that selects its source.
#[derive(Clone, Copy)]
pub enum SourceSelector<'a> {
    Name(&'a str),
    Slug { provider: &'a str, slug: &'a str },
}

impl SourceSelector<'_> {
    /// Returns the addresses under which another node may have published the selected source. Slugs
    /// appear only as hashes. `is_defined` returns whether this node has a source of that name.
    pub(crate) fn to_published_addresses(self, is_defined: impl Fn(&str) -> bool) -> Vec<String> {
        match self {
            Self::Name(name) if is_valid_wildcard_name(name) && !is_defined(name) => {
                vec![name.into(), WILDCARD_SOURCE.into()]
            }
            // A request must not match the result of `format_definition_name`.
            Self::Name(name) if name.contains('\t') => Vec::new(),
            Self::Name(name) => vec![name.into()],
            Self::Slug { provider, slug } => {
                vec![format_slug_address(provider, &hash_slug(provider, slug))]
            }
        }
    }
}

/// These names come from request URLs, so their length and characters are restricted.
pub(crate) fn is_valid_wildcard_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_alphanumeric() || "_-.:/".contains(c);
    (1..=128).contains(&name.len()) && name.chars().all(is_allowed) && name != INGEST_NAME
}

/// Email slugs are case-insensitive, because mail servers may change the case of an address.
pub(crate) fn hash_slug(provider_name: &str, slug: &str) -> [u8; 32] {
    match provider_name.eq_ignore_ascii_case(Provider::email().name()) {
        true => hash_parts(&[slug.to_ascii_lowercase().as_bytes()]),
        false => hash_parts(&[slug.as_bytes()]),
    }
}

pub(crate) fn format_slug_address(provider_name: &str, slug_hash: &[u8; 32]) -> String {
    format!("{} {}", provider_name.to_ascii_lowercase(), hex::encode(slug_hash))
}

/// A node publishes these with its addresses, so that a joining node knows which names are in use.
pub(crate) fn format_definition_name(kind: DefinitionKind, id: i64, name: &str) -> String {
    format!("{kind}\t{id}\t{name}")
}
