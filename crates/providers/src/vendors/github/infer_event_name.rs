//! Infers the event name of a saved payload, which usually lacks the `X-GitHub-Event` header.

use hookrelay_model::{Json, JsonKind};

/// The first event whose space-separated paths are all present matches. An empty string requires a
/// member with the event's name.
const REQUIRED_PATHS_BY_EVENT: &[(&str, &str)] = &[
    ("ping", "zen"),
    ("push", "commits"),
    ("create", "ref_type master_branch"),
    ("delete", "ref_type"),
    ("status", "context sha"),
    ("deployment_status", ""),
    ("deployment_review", "reviewers"),
    ("workflow_job", ""),
    ("deployment", ""),
    ("workflow_run", ""),
    ("workflow_dispatch", "workflow"),
    ("repository_dispatch", "client_payload"),
    ("check_run", ""),
    ("check_suite", ""),
    ("pull_request_review", "review"),
    ("pull_request_review_thread", "thread"),
    ("pull_request_review_comment", "pull_request comment"),
    ("pull_request", ""),
    ("issue_comment", "issue comment"),
    ("issues", "issue"),
    ("discussion_comment", "discussion comment"),
    ("discussion", ""),
    ("commit_comment", "comment"),
    ("code_scanning_alert", "alert.rule"),
    ("dependabot_alert", "alert.dependency"),
    ("secret_scanning_alert_location", "alert location"),
    ("secret_scanning_alert", "alert.secret_type"),
    ("repository_vulnerability_alert", "alert"),
    ("repository_advisory", ""),
    ("security_advisory", ""),
    ("branch_protection_rule", "rule"),
    ("repository_ruleset", ""),
    ("deploy_key", "key"),
    ("fork", "forkee"),
    ("gollum", "pages"),
    ("page_build", "build"),
    ("star", "starred_at"),
    ("meta", "hook"),
    ("membership", "member team"),
    ("member", ""),
    ("team", ""),
    ("org_block", "blocked_user"),
    ("label", ""),
    ("milestone", ""),
    ("release", ""),
    ("package", ""),
    ("registry_package", ""),
    ("project", ""),
    ("project_card", ""),
    ("project_column", ""),
    ("projects_v2", ""),
    ("projects_v2_item", ""),
    ("merge_group", ""),
    ("sponsorship", ""),
    ("marketplace_purchase", ""),
    ("installation_repositories", "repositories_added"),
    ("repository", ""),
    ("organization", ""),
    ("installation", ""),
];

pub fn infer_event_name(json: &Json) -> Option<&'static str> {
    if json.get("action").raw() == r#""started""# {
        return Some("watch");
    }
    let has_required_paths = |(name, paths): &&(&str, &str)| {
        let paths = if paths.is_empty() { name } else { paths };
        paths.split(' ').all(|path| json.get_path(path).kind() != JsonKind::Missing)
    };
    REQUIRED_PATHS_BY_EVENT.iter().find(has_required_paths).map(|(name, _)| *name)
}
