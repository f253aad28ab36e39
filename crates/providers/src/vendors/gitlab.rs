//! GitLab.

use hookrelay_model::{Severity, hmac::HmacScheme};

use super::github::{COMMIT_FORMAT, is_null_sha};
use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{AnyOf, AuthStrategy, AuthenticatorResult, ConfigContext, TokenLocation},
    dedupe_key::IdExtractor,
    describe::{DescriptionBuilder, EventContext, Layout},
};

pub static PROVIDER: Provider = Provider {
    name: "gitlab",
    instructions: SetupInstructions::with_generated_secret(
        "In the project: Settings > Webhooks. Paste the URL, and the secret as Secret token.",
    ),
    auth: AuthStrategy::BuiltIn(build_authenticator),
    id_extractors: &[IdExtractor::Header("webhook-id"), IdExtractor::Header("idempotency-key")],
    event_header: Some("x-gitlab-event"),
    get_event_type: |event| {
        event.render(
            "{object_kind|event_name}<.{object_attributes.action|object_attributes.status\
             |build_status|status|action}> || {@x-gitlab-event}",
        )
    },
    build_description,
    forwarded_header_prefixes: &["x-gitlab-"],
    sample_template: include_str!("../../samples/gitlab.http"),
    ..Provider::DEFAULTS
};

/// The secret is either the hook's secret token or its signing token.
fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    let token_authenticator =
        TokenLocation::from_header("x-gitlab-token").into_authenticator(&context.secrets);
    Ok(Box::new(AnyOf(vec![token_authenticator, context.build_hmac(HmacScheme::standard())?])))
}

const PROJECT_NAME_FORMAT: &str = "{project.path_with_namespace|project_name|path_with_namespace}";

const ISSUE_LAYOUT: Layout =
    Layout::with_title("{$sign}{object_attributes.iid}: {object_attributes.title}< ({$change})>")
        .fields(&[
            ("By", "{user.username|user.name}"),
            ("Branch", "{object_attributes.source_branch} into {object_attributes.target_branch}"),
        ])
        .body("{object_attributes.description:markdown}");

const NOTE_LAYOUT: Layout = Layout::with_title(
    "{user.username|user.name} commented< on !{merge_request.iid}: {merge_request.title}>\
     < on #{issue.iid}: {issue.title}>< on commit {commit.id:short_sha}>< on snippet {snippet.title}>",
)
.body("{object_attributes.note:markdown}");

const PIPELINE_LAYOUT: Layout = Layout::with_title(
    "pipeline< {object_attributes.name}> {object_attributes.status:humanize}< on \
     {object_attributes.ref}>",
)
.fields(&[
    ("Commit", "{commit.id:short_sha} {commit.message:first_line}"),
    ("By", "{user.username|user.name}"),
    ("Duration", "{object_attributes.duration} s"),
])
.url("{object_attributes.url} || {project.web_url}/-/pipelines/{object_attributes.id:url_encode}");

const JOB_LAYOUT: Layout =
    Layout::with_title("job {build_name} {build_status:humanize}< on {ref}>")
        .fields(&[
            ("Stage", "{build_stage}"),
            ("Commit", "{sha:short_sha}< {commit.message:first_line}>"),
            ("Runner", "{runner.description}"),
        ])
        .url("{project.web_url|repository.homepage}/-/jobs/{build_id:url_encode}");

const DEPLOYMENT_LAYOUT: Layout = Layout::with_title("{environment} deployment {status}")
    .fields(&[
        ("Ref", "{ref}"),
        ("Commit", "{short_sha}< {commit_title}>"),
        ("By", "{user.username}"),
    ])
    .url("{deployable_url} || {environment_external_url}");

const RELEASE_LAYOUT: Layout = Layout::with_title("release {name|tag}< {$change}>")
    .fields(&[("Tag", "{tag}")])
    .body("{description:markdown}")
    .url("{url}");

const FALLBACK_LAYOUT: Layout = Layout::with_title(
    "{object_kind|event_name:humanize}< {$change}><: \
     {object_attributes.title|object_attributes.name|name|user_username}>",
)
.fields(&[("By", "{user.username|user.name}")])
.body("{object_attributes.message|object_attributes.description}");

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let object_kind = event.render("{object_kind|event_name}")?;
    let action = event.render("{object_attributes.action|action}").unwrap_or_default();
    let change = match &*action {
        "open" => "opened".into(),
        "reopen" => "reopened".into(),
        "close" | "merge" | "update" | "create" | "delete" => format!("{action}d"),
        _ => action,
    };
    let variables =
        [("change", &*change), ("sign", if object_kind == "merge_request" { "!" } else { "#" })];
    let event = event.with_variables(&variables);
    let (layout, separator) = match &*object_kind {
        "push" | "tag_push" => return describe_push(event),
        "issue" | "merge_request" | "work_item" => (ISSUE_LAYOUT, " "),
        "note" => (NOTE_LAYOUT, ": "),
        "pipeline" => (PIPELINE_LAYOUT, ": "),
        "build" => (JOB_LAYOUT, ": "),
        "deployment" => (DEPLOYMENT_LAYOUT, ": "),
        "release" => (RELEASE_LAYOUT, ": "),
        _ => (FALLBACK_LAYOUT, ": "),
    };
    let severity = match event.render("{object_attributes.status|build_status|status}").as_deref() {
        Some("failed") if !event.is_true("build_allow_failure") => Severity::Error,
        Some("failed" | "canceled") => Severity::Warning,
        _ => Severity::Info,
    };
    Some(finish_description(layout.to_builder(event)?.severity(severity), separator))
}

fn describe_push(event: EventContext) -> Option<DescribedEvent> {
    let (is_created, is_deleted) = (is_null_sha(event, "before"), is_null_sha(event, "after"));
    let (title, severity) = if is_deleted {
        ("{user_username|user_name} deleted {$kind} {ref:short_ref}", Severity::Warning)
    } else if is_created {
        ("{user_username|user_name} created {$kind} {ref:short_ref}", Severity::Info)
    } else {
        (
            "{user_username|user_name} pushed< {total_commits_count} {$commits}> to {ref:short_ref}",
            Severity::Info,
        )
    };
    let variables = [
        (
            "kind",
            if event.get_field_or_empty("ref").starts_with("refs/tags/") {
                "tag"
            } else {
                "branch"
            },
        ),
        (
            "commits",
            if event.get_field_or_empty("total_commits_count") == "1" {
                "commit"
            } else {
                "commits"
            },
        ),
    ];
    let builder = event
        .with_variables(&variables)
        .start_description(title)?
        .severity(severity)
        .add_list("commits", COMMIT_FORMAT);
    let link = match (is_created, is_deleted) {
        (false, false) => "{project.web_url}/-/compare/{before:url_encode}...{after:url_encode}",
        (true, false) => "{project.web_url}/-/tree/{after:url_encode}",
        (_, true) => "",
    };
    Some(finish_description(builder.url_if_unset(link), ": "))
}

fn finish_description(builder: DescriptionBuilder, separator: &str) -> DescribedEvent {
    let builder = builder
        .add_title_prefix(&[PROJECT_NAME_FORMAT, separator].concat())
        .add_fields_if_body_empty(&[("Project", PROJECT_NAME_FORMAT)]);
    builder.url_if_unset("{object_attributes.url} || {project.web_url}").build()
}
