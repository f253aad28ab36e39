//! The parts that all descriptions of GitHub events share.

use crate::{DescribedEvent, describe::DescriptionBuilder};

/// The repository, organization or enterprise, which starts each title.
pub(super) const TITLE_PREFIX: &str = "{repository.full_name|organization.login|enterprise.slug}: ";
const FALLBACK_LINK: &str = "{repository.html_url} \
     || {sender.html_url:origin}/{organization.login:url_encode} \
     || {installation.html_url} || {enterprise.html_url} || {sender.html_url}";

/// Builds the description, with a fallback body and link if it has none.
pub(super) fn finish_description(builder: DescriptionBuilder) -> DescribedEvent {
    let fallback_fields = [("Repository", "{repository.full_name}"), ("By", "{sender.login}")];
    builder.add_fields_if_body_empty(&fallback_fields).url_if_unset(FALLBACK_LINK).build()
}
