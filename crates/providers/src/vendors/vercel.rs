//! Vercel.

use hookrelay_model::{
    Severity,
    hmac::{HashAlgorithm, HmacScheme, TimestampFormat},
};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::AuthStrategy,
    dedupe_key::IdExtractor,
    describe::{EventContext, Layout},
};

pub static PROVIDER: Provider = Provider {
    name: "vercel",
    instructions: SetupInstructions::with_provider_secret(
        "The webhook's secret",
        "In the team's Settings > Webhooks, paste the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(HmacScheme {
            hash: HashAlgorithm::Sha1,
            ..HmacScheme::new("x-vercel-signature")
        })
    }),
    // Vercel documents `id` as the id of a delivery, not of the event.
    id_extractors: &[IdExtractor::NonUniqueField("id")],
    build_description,
    sample_template: include_str!("../../samples/vercel.http"),
    ..Provider::DEFAULTS
};

const LAYOUT: Layout = Layout::with_title(
    "{deployment.name|name|project.name|domain.name}: {$type:humanize}< ({target})> || \
     {$type:sentence_case}",
)
.fields(&[
    ("Address", "{deployment.url|url}"),
    (
        "Branch",
        "{deployment.meta.githubCommitRef|deployment.meta.gitlabCommitRef\
         |deployment.meta.bitbucketCommitRef}",
    ),
    (
        "Commit",
        "{deployment.meta.githubCommitMessage|deployment.meta.gitlabCommitMessage\
         |deployment.meta.bitbucketCommitMessage:first_line}",
    ),
])
.url(
    "{links.deployment} || {deployment.inspectorUrl} || {links.project} \
     || https://{deployment.url}",
);

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let severity = match event.event_type.rsplit(['.', '-']).next() {
        Some("error" | "failed") => Severity::Error,
        Some("canceled" | "attack") => Severity::Warning,
        _ => Severity::Info,
    };
    let builder = LAYOUT
        .to_builder(event.at_path("payload").require_object()?)?
        .add_payload_code_block_if_body_empty()
        .with_root(event.json);
    Some(builder.severity(severity).time("{createdAt}", TimestampFormat::Milliseconds).build())
}
