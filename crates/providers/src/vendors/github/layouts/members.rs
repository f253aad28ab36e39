//! Members, teams, apps and sponsors.

use crate::describe::Layout;

pub(super) fn find_layout(event_name: &str, action: &str) -> Option<Layout> {
    let with_title = Layout::with_title;
    let build_team_layout =
        |title| with_title(title).body("{team.description}").url("{team.html_url}");
    let build_installation_layout = |title| with_title(title).url("{installation.html_url}");
    Some(match (event_name, action) {
        ("member", _) => with_title("{sender.login} {action:humanize} collaborator {member.login}")
            .fields(&[
                ("Permission", "{changes.permission.to|changes.role_name.to}"),
                ("Former permission", "{changes.old_permission.from}"),
            ])
            .url("{repository.html_url}/settings/access"),
        ("membership", "removed") => {
            build_team_layout("{sender.login} removed {member.login} from team {team.name}")
        }
        ("membership", _) => {
            build_team_layout("{sender.login} added {member.login} to team {team.name}")
        }
        ("team_add", _) | ("team", "added_to_repository") => {
            build_team_layout("team {team.name} was given access")
        }
        ("team", "removed_from_repository") => {
            build_team_layout("team {team.name} lost its access")
        }
        ("team", _) => build_team_layout("{sender.login} {action:humanize} team {team.name}"),
        ("organization", "member_added") => {
            with_title("{membership.user.login} joined the organization")
                .fields(&[("Role", "{membership.role}"), ("By", "{sender.login}")])
        }
        ("organization", "member_removed") => {
            with_title("{membership.user.login} left the organization")
        }
        ("organization", "member_invited") => with_title(
            "{sender.login} invited< {invitation.login|user.login|invitation.email}> to \
             the organization",
        ),
        ("organization", _) => with_title("{sender.login} {action:humanize} the organization")
            .fields(&[("Former name", "{changes.login.from}")]),
        ("org_block", _) => with_title("{sender.login} {action:humanize} {blocked_user.login}")
            .url("{blocked_user.html_url}"),
        ("personal_access_token_request", _) => with_title(
            "access token request of {personal_access_token_request.owner.login} \
             {action:humanize}",
        )
        .fields(&[
            ("Token", "{personal_access_token_request.token_name}"),
            ("By", "{sender.login}"),
        ]),
        ("github_app_authorization", _) => {
            with_title("{sender.login} {action:humanize} their authorization of the app")
        }
        ("installation", "created") => build_installation_layout(
            "{sender.login} installed the app< on {installation.account.login}>",
        ),
        ("installation", "deleted") => build_installation_layout(
            "{sender.login} uninstalled the app< on {installation.account.login}>",
        ),
        ("installation", "suspend" | "unsuspend") => build_installation_layout(
            "{sender.login} {action}ed the app< on {installation.account.login}>",
        ),
        ("installation", _) => build_installation_layout(
            "{action:sentence_case} for the app< on {installation.account.login}>",
        ),
        ("installation_repositories", _) => build_installation_layout(
            "{sender.login} {action:humanize} repositories for the app< on \
             {installation.account.login}>",
        ),
        ("installation_target", _) => with_title("account {account.login} {action:humanize}")
            .fields(&[("Former name", "{changes.login.from}")])
            .url("{account.html_url}"),
        ("marketplace_purchase", _) => with_title(
            "Marketplace plan {marketplace_purchase.plan.name} {action:humanize} for \
             {marketplace_purchase.account.login}",
        )
        .fields(&[
            ("Former plan", "{previous_marketplace_purchase.plan.name}"),
            ("Billing", "{marketplace_purchase.billing_cycle}"),
            ("Effective", "{effective_date}"),
        ]),
        ("sponsorship", _) => with_title(
            "sponsorship of {sponsorship.sponsorable.login}< by \
             {sponsorship.sponsor.login}>: {action:humanize}",
        )
        .fields(&[
            ("Tier", "{sponsorship.tier.name}"),
            ("Former tier", "{changes.tier.from.name}"),
            ("Privacy", "{sponsorship.privacy_level}"),
        ])
        .url("{sponsorship.sponsor.html_url}"),
        _ => return None,
    })
}
