//! Bitbucket Cloud and Data Center.

use hookrelay_model::hmac::HmacScheme;

use crate::{Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor};

const EVENT_HEADER: &str = "x-event-key";

pub static PROVIDER: Provider = Provider {
    name: "bitbucket",
    instructions: SetupInstructions::with_generated_secret(
        "In Repository settings > Webhooks > Add webhook, paste the URL and the secret.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(HmacScheme::sha256().header("x-hub-signature"))
    }),
    id_extractors: &[
        IdExtractor::NonUniqueHeader("x-request-uuid"),
        IdExtractor::NonUniqueHeader("x-request-id"),
    ],
    event_header: Some(EVENT_HEADER),
    get_event_type: |event| event.render("{@x-event-key}"),
    build_description: |event| {
        let builder = event.require_object()?.start_description(
            "<{repository.full_name|repository.slug|pullRequest.toRef.repository.slug}: >\
             {$type:humanize}< by {actor.display_name|actor.displayName}>\
             <: {pullrequest.title|pullRequest.title|issue.title|push.changes.0.new.name\
             |changes.0.ref.displayId}>",
        )?;
        let builder = builder.url_if_unset(
            "{comment.links.html.href|pullrequest.links.html.href|pullRequest.links.self.0.href\
             |issue.links.html.href|push.changes.0.links.html.href|repository.links.html.href}",
        );
        let builder = builder
            .add_list("push.changes.0.commits", "`{hash:short_sha}` {message:first_line}")
            .add_paragraph(
                "{comment.content.raw|comment.text|pullrequest.description|pullRequest.description\
             |issue.content.raw:markdown}",
            );
        Some(builder.add_fields_if_body_empty(&[("Event", "{$type}")]).build())
    },
    forwarded_header_prefixes: &[EVENT_HEADER, "x-hook-uuid", "x-request-uuid"],
    is_event_type_in_headers: true,
    sample_template: include_str!("../../samples/bitbucket.http"),
    ..Provider::DEFAULTS
};
