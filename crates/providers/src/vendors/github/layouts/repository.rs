//! A repository's refs, settings, stars, watchers and forks.

use crate::describe::Layout;

pub(super) fn find_layout(event_name: &str, action: &str) -> Option<Layout> {
    let with_title = Layout::with_title;
    Some(match (event_name, action) {
        ("create", _) => with_title("{sender.login} created {ref_type} {ref:short_ref}")
            .url("{repository.html_url}/tree/{ref:url_encode}"),
        ("delete", _) => with_title("{sender.login} deleted {ref_type} {ref:short_ref}"),
        ("fork", _) => with_title("{sender.login} forked the repository to {forkee.full_name}")
            .url("{forkee.html_url}"),
        ("star", "deleted") => with_title("{sender.login} unstarred the repository")
            .fields(STAR_FIELDS)
            .url("{repository.html_url}/stargazers"),
        ("star", _) => with_title("{sender.login} starred the repository")
            .fields(STAR_FIELDS)
            .url("{repository.html_url}/stargazers"),
        ("watch", _) => with_title("{sender.login} watched the repository")
            .url("{repository.html_url}/watchers"),
        ("public", _) | ("repository", "publicized") => {
            with_title("{sender.login} made the repository public")
        }
        ("repository", "privatized") => with_title("{sender.login} made the repository private"),
        ("repository", _) => with_title("{sender.login} {action:humanize} the repository")
            .fields(&[
                ("Former name", "{changes.repository.name.from}"),
                (
                    "Former owner",
                    "{changes.owner.from.user.login|changes.owner.from.organization.login}",
                ),
                ("Former default branch", "{changes.default_branch.from}"),
            ])
            .body("{repository.description}"),
        ("repository_import", _) => with_title("repository import: {status}"),
        ("repository_ruleset", _) => {
            with_title("{sender.login} {action:humanize} ruleset {repository_ruleset.name}")
                .fields(&[
                    ("Applies to", "{repository_ruleset.target}"),
                    ("Enforcement", "{repository_ruleset.enforcement}"),
                ])
                .url(
                    "{repository_ruleset._links.html.href} || {repository.html_url}/settings/rules",
                )
        }
        ("branch_protection_rule", _) => {
            with_title("{sender.login} {action:humanize} the protection rule for {rule.name}")
                .url("{repository.html_url}/settings/branches")
        }
        ("branch_protection_configuration", _) => {
            with_title("{sender.login} {action:humanize} branch protection")
                .url("{repository.html_url}/settings/branches")
        }
        ("deploy_key", _) => with_title("{sender.login} {action:humanize} deploy key {key.title}")
            .fields(&[("Read-only", "{key.read_only}")])
            .url("{repository.html_url}/settings/keys"),
        ("custom_property", _) => {
            with_title("custom property {definition.property_name} {action:humanize}")
                .body("{definition.description}")
        }
        ("custom_property_values", _) => {
            with_title("{sender.login} {action:humanize} custom properties")
        }
        // The webhook URL may be a secret, so it is omitted.
        ("meta", _) => with_title("{sender.login} {action:humanize} webhook {hook_id}")
            .url("{repository.html_url}/settings/hooks"),
        ("ping", _) => with_title("webhook< {hook_id}> is connected").body("{zen}"),
        _ if event_name.starts_with("bypass_request_")
            || event_name.starts_with("dismissal_request_")
            || event_name.starts_with("exemption_request_") =>
        {
            with_title(
                "{exemption_request.exemption_request_type:humanize} request< \
                 #{exemption_request.number}> {action:humanize}",
            )
            .fields(&[
                ("Requested by", "{exemption_request.requester_login}"),
                ("Status", "{exemption_request.status}"),
            ])
            .body("{exemption_request.requester_comment}")
            .url("{exemption_request.html_url}")
        }
        _ => return None,
    })
}

const STAR_FIELDS: &[(&str, &str)] = &[("Stars", "{repository.stargazers_count}")];
