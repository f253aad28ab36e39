//! Describes the events of GitHub, and of forges that use the same payloads.

use hookrelay_model::Severity;

use super::{
    common::{TITLE_PREFIX, finish_description},
    layouts::find_layout,
    security,
};
use crate::{
    DescribedEvent,
    describe::{DescriptionBuilder, EventContext},
};

/// Format string for one commit in a list.
pub const COMMIT_FORMAT: &str = "[`{id:short_sha}`]({url:link}) {message:first_line} || `{id:short_sha}`< {message:first_line}>";

pub fn get_event_type(event_name: &str, event: EventContext) -> Option<String> {
    let action = match event_name {
        "push" => Some(get_push_action(event).into()),
        "deployment_status" => event.get_field("deployment_status.state"),
        "page_build" => event.get_field("build.status"),
        _ => None,
    };
    let action = action.or_else(|| event.get_field("action"));
    Some([event_name, ".", action.as_deref().unwrap_or("event")].concat())
}

/// Describes `event` as the GitHub event called `event_name`.
pub fn describe_event(event_name: &str, event: EventContext) -> Option<DescribedEvent> {
    let event = event.require_object()?;
    let specific_description = match event_name {
        "issues" => describe_issue(event, "issue"),
        "pull_request" => describe_issue(event, "pull_request"),
        "push" => describe_push(event),
        "workflow_run" => describe_workflow_run(event).map(finish_description),
        _ => security::describe_security_event(event_name, event).or_else(|| {
            let action = match event.get_field_or_empty("action") {
                action if action == "submitted" => {
                    event.get_field("review.state").unwrap_or(action)
                }
                action => action,
            };
            let builder = find_layout(event_name, &action)?.to_builder(event)?;
            Some(finish_description(add_event_details(
                event_name,
                event,
                builder.add_title_prefix(TITLE_PREFIX),
            )))
        }),
    };
    specific_description.or_else(|| {
        Some(finish_description(event.start_description("{$type}")?.add_title_prefix(TITLE_PREFIX)))
    })
}

/// Adds the severity, links and lists that a `Layout` cannot express.
fn add_event_details<'a>(
    event_name: &str,
    event: EventContext<'a>,
    builder: DescriptionBuilder<'a>,
) -> DescriptionBuilder<'a> {
    match event_name {
        "check_run" | "check_suite" | "workflow_job" => builder.severity(status_to_severity(
            &event.at_path(event_name).get_field_or_empty("conclusion"),
        )),
        "status" => builder.severity(status_to_severity(&event.get_field_or_empty("state"))),
        "page_build" => {
            builder.severity(status_to_severity(&event.get_field_or_empty("build.status")))
        }
        "repository_import" => {
            builder.severity(status_to_severity(&event.get_field_or_empty("status")))
        }
        "deployment_status" => {
            let (builder, severity) = match &*event.get_field_or_empty("deployment_status.state") {
                "success" => {
                    (builder.url_if_unset("{deployment_status.environment_url}"), Severity::Info)
                }
                "error" | "failure" => (builder, Severity::Error),
                "inactive" | "in_progress" | "pending" | "queued" | "requested" | "waiting" => {
                    (builder, Severity::Info)
                }
                _ => (builder, Severity::Warning),
            };
            builder.severity(severity).url_if_unset(
                "{deployment_status.log_url} || {deployment_status.target_url} \
                 || {repository.html_url}/deployments",
            )
        }
        "gollum" => builder.add_list("pages", "[{title}]({html_url:link}) {action}<: {summary}>"),
        "installation" => builder.add_list("repositories", "{full_name}"),
        "installation_repositories" => builder
            .add_list("repositories_added", "added {full_name}")
            .add_list("repositories_removed", "removed {full_name}"),
        "custom_property_values" => {
            builder.add_list("new_property_values", "{property_name}<: {value}>")
        }
        _ => builder,
    }
}

fn status_to_severity(status: &str) -> Severity {
    match status {
        "failure" | "timed_out" | "startup_failure" | "action_required" | "error" | "errored" => {
            Severity::Error
        }
        "cancelled" | "stale" => Severity::Warning,
        _ => Severity::Info,
    }
}

/// Describes the issue or pull request at `payload_key`.
fn describe_issue(event: EventContext, payload_key: &str) -> Option<DescribedEvent> {
    let issue = event.at_path(payload_key);
    let change = match &*event.get_field_or_empty("action") {
        "opened" => None,
        "closed" if issue.is_true("merged") => Some("merged".into()),
        "synchronize" | "synchronized" => Some("new commits".into()),
        _ => event.render(
            "{action:humanize}<: {label.name|assignee.login|milestone.title|requested_reviewer.login\
             |requested_team.name|type.name}>",
        ),
    };
    let (repository, sender) = (
        event.get_field_or_empty("repository.full_name"),
        event.get_field_or_empty("sender.login"),
    );
    let change = change.unwrap_or_default();
    let variables = [("repository", &*repository), ("sender", &*sender), ("change", &*change)];
    let builder = issue
        .with_variables(&variables)
        .start_description("<{$repository} >#{number}: {title}< ({$change})>")?;
    let fields =
        [("By", "{$sender}"), ("Branch", "{head.ref} into {base.ref}"), ("State", "{state}")];
    let builder = if change.is_empty() { builder } else { builder.add_fields(&fields) };
    let builder = builder
        .add_paragraph("{body:markdown}")
        .add_fields_if_body_empty(&fields)
        .url_if_unset("{html_url}");
    Some(finish_description(builder.with_root(event.json)))
}

/// Whether the SHA at `path` is all zeros, which means that the ref does not exist.
pub fn is_null_sha(event: EventContext, path: &str) -> bool {
    event.get_field(path).is_some_and(|sha| sha.bytes().all(|byte| byte == b'0'))
}

fn get_push_action(event: EventContext) -> &'static str {
    // Gitea does not send the `created` and `deleted` flags.
    let has_flag = |flag, sha_path| {
        event.get_field(flag).map_or_else(|| is_null_sha(event, sha_path), |flag| flag == "true")
    };
    if has_flag("deleted", "after") {
        "deleted"
    } else if has_flag("created", "before") {
        "created"
    } else if event.is_true("forced") {
        "forced"
    } else {
        "updated"
    }
}

fn describe_push(event: EventContext) -> Option<DescribedEvent> {
    let count_listed_commits = || event.json.get("commits").items().len().to_string().into();
    let commit_count = event.get_field("total_commits").unwrap_or_else(count_listed_commits);
    let commit_count_text =
        format!("{commit_count} commit{}", if commit_count == "1" { "" } else { "s" });
    let ref_type =
        if event.get_field_or_empty("ref").starts_with("refs/tags/") { "tag" } else { "branch" };
    let actor = event.render("{sender.login|pusher.name|pusher.login} || someone")?;
    let variables = [("commits", &*commit_count_text), ("kind", ref_type), ("actor", &*actor)];
    let (title, severity) = match get_push_action(event) {
        "deleted" => ("{$actor} deleted {$kind} {ref:short_ref}", Severity::Warning),
        "created" => ("{$actor} created {$kind} {ref:short_ref}", Severity::Info),
        "forced" => ("{$actor} force-pushed {$commits} to {ref:short_ref}", Severity::Warning),
        _ => ("{$actor} pushed {$commits} to {ref:short_ref}", Severity::Info),
    };
    let builder = event
        .with_variables(&variables)
        .start_description(title)?
        .add_title_prefix(TITLE_PREFIX)
        .severity(severity);
    let head_commit_fields =
        [("Commit", "{head_commit.id:short_sha} {head_commit.message:first_line}")];
    let builder =
        builder.add_list("commits", COMMIT_FORMAT).add_fields_if_body_empty(&head_commit_fields);
    Some(finish_description(builder.url_if_unset("{compare} || {compare_url}")))
}

/// Title prefixes and their keywords. A run gets the first prefix that has a keyword in the
/// workflow's name or path.
const WORKFLOW_CATEGORIES: &[(&str, &[&str])] = &[
    ("[dependencies] ", &["dependabot", "dependency", "dependencies", "renovate"]),
    ("[security] ", &["codeql", "code scanning", "secret scanning", "scorecard", "security"]),
    ("[release] ", &["release", "publish"]),
    ("[deployment] ", &["deploy", "deployment", "pages"]),
];

fn describe_workflow_run(event: EventContext<'_>) -> Option<DescriptionBuilder<'_>> {
    let run = event.at_path("workflow_run");
    let find_category = |format, categories: &[(&'static str, &[&str])]| {
        let text = event.render(format)?.to_lowercase();
        let padded_text = format!(" {} ", text.replace(|c: char| !c.is_alphanumeric(), " "));
        let contains_word = |word: &&str| padded_text.contains(&format!(" {word} "));
        categories
            .iter()
            .find(|(_, keywords)| keywords.iter().any(contains_word))
            .map(|(prefix, _)| *prefix)
    };
    let category = find_category(
        "<{workflow_run.name|workflow.name}>< {workflow_run.path|workflow.path}>",
        WORKFLOW_CATEGORIES,
    )
    .or_else(|| {
        find_category("{workflow_run.actor.login|sender.login}", &WORKFLOW_CATEGORIES[..1])
    });
    let builder = event
        .start_description(
            "{workflow_run.name|workflow.name|workflow_run.path} \
             {workflow_run.conclusion|workflow_run.status}",
        )?
        .add_title_prefix(TITLE_PREFIX)
        .add_fields(&[
            ("Run", "{workflow_run.display_title|workflow_run.head_commit.message:first_line}"),
            ("Branch", "{workflow_run.head_branch}"),
        ])
        .url_if_unset("{workflow_run.html_url}")
        .severity(status_to_severity(&run.get_field_or_empty("conclusion")));
    Some(match category {
        Some(category) => builder.add_title_prefix(category).add_fields(&[
            ("Trigger", "{workflow_run.event}"),
            ("Actor", "{workflow_run.actor.login|sender.login}"),
        ]),
        None => builder,
    })
}
