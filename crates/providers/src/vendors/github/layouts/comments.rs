//! Comments, reviews, discussions, issue relationships and wikis.

use crate::describe::Layout;

pub(super) fn find_layout(event_name: &str, action: &str) -> Option<Layout> {
    let build_comment_layout =
        |title| Layout::with_title(title).body("{comment.body:markdown}").url("{comment.html_url}");
    let build_review_layout = |title| {
        Layout::with_title(title)
            .body("{review.body|review.content:markdown}")
            .url("{review.html_url} || {pull_request.html_url}")
    };
    Some(match (event_name, action) {
        ("issue_comment", "created") => {
            build_comment_layout("{sender.login} commented on #{issue.number}: {issue.title}")
        }
        ("issue_comment", _) => build_comment_layout(
            "{sender.login} {action:humanize} a comment on #{issue.number}: {issue.title}",
        ),
        ("commit_comment", _) => {
            build_comment_layout("{sender.login} commented on commit {comment.commit_id:short_sha}")
        }
        ("discussion_comment", "created") => build_comment_layout(
            "{sender.login} commented on discussion #{discussion.number}: \
             {discussion.title}",
        ),
        ("discussion_comment", _) => build_comment_layout(
            "{sender.login} {action:humanize} a comment on discussion #{discussion.number}: \
             {discussion.title}",
        ),
        ("discussion", "category_changed") => Layout::with_title(
            "{sender.login} moved discussion #{discussion.number} to {discussion.category.name}: \
             {discussion.title}",
        )
        .url("{discussion.html_url}"),
        ("discussion", _) => Layout::with_title(
            "{sender.login} {action:humanize} discussion #{discussion.number}: {discussion.title}",
        )
        .fields(&[("Category", "{discussion.category.name}"), ("Label", "{label.name}")])
        .body("{answer.body|discussion.body:markdown}")
        .url("{answer.html_url} || {discussion.html_url}"),
        // For a review, `action` is the review state. Gitea has a separate event for each state.
        ("pull_request_review", "approved") | ("pull_request_approved", _) => build_review_layout(
            "{sender.login} approved #{pull_request.number}: {pull_request.title}",
        ),
        ("pull_request_review", "changes_requested") | ("pull_request_rejected", _) => {
            build_review_layout(
                "{sender.login} requested changes to #{pull_request.number}: {pull_request.title}",
            )
        }
        ("pull_request_review", "dismissed" | "edited") => build_review_layout(
            "{sender.login} {action} a review of #{pull_request.number}: {pull_request.title}",
        ),
        ("pull_request_review" | "pull_request_comment", _) => build_review_layout(
            "{sender.login} reviewed #{pull_request.number}: {pull_request.title}",
        ),
        ("pull_request_review_comment", _) => build_comment_layout(
            "{sender.login} {action:humanize} a review comment on #{pull_request.number}: \
             {pull_request.title}",
        )
        .fields(&[("File", "{comment.path}<, line {comment.line}>")]),
        ("pull_request_review_thread", _) => Layout::with_title(
            "{sender.login} {action:humanize} a review thread on #{pull_request.number}: \
             {pull_request.title}",
        )
        .fields(&[("File", "{thread.comments.0.path}")])
        .body("{thread.comments.0.body:markdown}")
        .url("{thread.comments.0.html_url} || {pull_request.html_url}"),
        ("sub_issues", _) => Layout::with_title(
            "{action:humanize}: #{sub_issue.number} under #{parent_issue.number}",
        )
        .fields(&[
            ("Parent", "{parent_issue.title}"),
            ("Sub-issue", "{sub_issue.title}"),
            ("By", "{sender.login}"),
        ])
        .url("{sub_issue.html_url}"),
        ("issue_dependencies", _) => Layout::with_title(
            "{action:humanize}: #{blocking_issue.number} blocks #{blocked_issue.number}",
        )
        .fields(&[
            ("Blocked", "{blocked_issue.title}"),
            ("Blocking", "{blocking_issue.title}"),
            ("By", "{sender.login}"),
        ])
        .url("{blocked_issue.html_url}"),
        ("gollum", _) => {
            Layout::with_title("{sender.login} {pages.0.action} wiki page {pages.0.title}")
                .url("{pages.0.html_url}")
        }
        ("wiki", _) => Layout::with_title("{sender.login} {action:humanize} wiki page {page}")
            .body("{comment}")
            .url("{repository.html_url}/wiki"),
        _ => return None,
    })
}
