//! Workflows, checks, commit statuses, deployments, Pages builds, merge queues, secret scans,
//! releases and packages.

use crate::describe::Layout;

pub(super) fn find_layout(event_name: &str, action: &str) -> Option<Layout> {
    Some(match (event_name, action) {
        ("workflow_job", _) => {
            Layout::with_title("{workflow_job.name} {workflow_job.conclusion|workflow_job.status}")
                .fields(&[
                    ("Workflow", "{workflow_job.workflow_name}"),
                    ("Branch", "{workflow_job.head_branch}"),
                    ("Runner", "{workflow_job.runner_name|workflow_job.labels.0}"),
                ])
                .url("{workflow_job.html_url}")
        }
        ("workflow_dispatch", _) => {
            Layout::with_title("{sender.login} started {workflow}< on {ref:short_ref}>")
                .url("{repository.html_url}/actions")
        }
        ("repository_dispatch", _) => {
            Layout::with_title("{sender.login} dispatched {action}< on {branch}>")
                .url("{repository.html_url}/actions")
        }
        ("check_run", _) => {
            Layout::with_title("check {check_run.name}: {check_run.conclusion|check_run.status}")
                .fields(&[
                    ("Result", "{check_run.output.title}"),
                    ("Branch", "{check_run.check_suite.head_branch}"),
                    ("Commit", "{check_run.head_sha:short_sha}"),
                    ("Event", "{action:humanize}<: {requested_action.identifier}>"),
                ])
                .body("{check_run.output.summary:markdown}")
                .url("{check_run.html_url} || {check_run.details_url}")
        }
        ("check_suite", _) => Layout::with_title(
            "<{check_suite.app.name} >checks< on {check_suite.head_branch}>: \
             {check_suite.conclusion|check_suite.status}",
        )
        .fields(&[
            (
                "Commit",
                "{check_suite.head_sha:short_sha}< {check_suite.head_commit.message:first_line}>",
            ),
            ("Event", "{action:humanize}"),
        ])
        .url("{repository.html_url}/commit/{check_suite.head_sha:url_encode}/checks"),
        ("status", _) => Layout::with_title("status {context} on {sha:short_sha}: {state}")
            .fields(&[
                ("Commit", "{commit.commit.message|commit.message:first_line}"),
                ("Branch", "{branches.0.name}"),
            ])
            .body("{description}")
            .url("{target_url} || {commit.html_url}"),
        ("deployment", _) => Layout::with_title(
            "{deployment.environment} deployment {action} || \
             {deployment.environment} deployment created",
        )
        .fields(DEPLOYMENT_FIELDS)
        .body("{deployment.description}")
        .url("{repository.html_url}/deployments"),
        ("deployment_status", _) => Layout::with_title(
            "{deployment_status.environment|deployment.environment} deployment \
             {deployment_status.state}",
        )
        .fields(DEPLOYMENT_FIELDS)
        .body("{deployment_status.description|deployment.description}"),
        ("deployment_review", _) => Layout::with_title(
            "review of the< {environment|workflow_job_runs.0.environment}> deployment \
             {action:humanize}",
        )
        .fields(&[
            ("Workflow", "{workflow_run.name}"),
            ("By", "{approver.login|requestor.login|sender.login}"),
        ])
        .body("{comment}")
        .url("{workflow_run.html_url} || {workflow_job_run.html_url}"),
        ("deployment_protection_rule", _) => {
            Layout::with_title("{environment} deployment awaits a protection rule")
                .fields(DEPLOYMENT_FIELDS)
                .url("{repository.html_url}/deployments")
        }
        ("page_build", _) => Layout::with_title("Pages build {build.status}")
            .fields(&[("Error", "{build.error.message}"), ("Commit", "{build.commit:short_sha}")])
            .url("{repository.html_url}/actions"),
        ("merge_group", _) => Layout::with_title(
            "merge queue< for {merge_group.base_ref:short_ref}>: {action:humanize}",
        )
        .fields(&[
            (
                "Commit",
                "{merge_group.head_sha:short_sha}< {merge_group.head_commit.message:first_line}>",
            ),
            ("Reason", "{reason}"),
        ])
        .url("{repository.html_url}/queue/{merge_group.base_ref:short_ref}"),
        ("secret_scanning_scan", _) => Layout::with_title("secret scan {action:humanize}")
            .fields(&[("Scan", "{type}"), ("Of", "{source}")])
            .url("{repository.html_url}/security/secret-scanning"),
        ("release", "released") => Layout {
            title: "{sender.login} released {release.name|release.tag_name}",
            ..RELEASE_LAYOUT
        },
        ("release", "prereleased") => Layout {
            title: "{sender.login} pre-released {release.name|release.tag_name}",
            ..RELEASE_LAYOUT
        },
        ("release", _) => RELEASE_LAYOUT,
        ("package", _) => Layout::with_title(
            "{sender.login} {action:humanize} package {package.name}< \
             {package.package_version.version|package.version}>",
        )
        .fields(&[("Type", "{package.package_type|package.type}")])
        .body("{package.description}")
        .url("{package.package_version.html_url} || {package.html_url}"),
        ("registry_package", _) => Layout::with_title(
            "{sender.login} {action:humanize} package {registry_package.name}< \
             {registry_package.package_version.version}>",
        )
        .fields(&[("Type", "{registry_package.package_type}")])
        .url("{registry_package.package_version.html_url} || {registry_package.html_url}"),
        _ => return None,
    })
}

const DEPLOYMENT_FIELDS: &[(&str, &str)] =
    &[("Ref", "{deployment.ref}"), ("Commit", "{deployment.sha:short_sha}")];

const RELEASE_LAYOUT: Layout =
    Layout::with_title("{sender.login} {action:humanize} release {release.name|release.tag_name}")
        .fields(&[("Tag", "{release.tag_name}")])
        .body("{release.body:markdown}")
        .url("{release.html_url}");
