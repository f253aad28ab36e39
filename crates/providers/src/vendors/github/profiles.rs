//! Named sets of GitHub events.

use hookrelay_model::ValidationError;
use serde::Deserialize;

const PROFILES: &[(&str, &str)] = &[
    ("access", "deploy_key member team_add"),
    ("activity", "push workflow_run pull_request"),
    ("alerts", "code_scanning_alert dependabot_alert secret_scanning_alert"),
    ("branches", "create delete"),
    ("checks", "check_run check_suite status"),
    ("commit-comments", "commit_comment"),
    ("deployments", "deployment deployment_status page_build"),
    ("discussions", "discussion discussion_comment"),
    ("forks", "fork"),
    ("issues", "issue_comment issue_dependencies issues label milestone sub_issues"),
    ("packages", "package registry_package"),
    ("projects", "project project_card project_column"),
    (
        "pull-requests",
        "pull_request pull_request_review pull_request_review_comment pull_request_review_thread",
    ),
    ("push", "push"),
    ("releases", "release"),
    ("repository", "custom_property_values public repository repository_import"),
    ("rules", "branch_protection_configuration branch_protection_rule repository_ruleset"),
    (
        "security",
        "+alerts repository_advisory secret_scanning_alert_location security_and_analysis",
    ),
    ("stars", "star"),
    ("watchers", "watch"),
    ("webhooks", "meta ping"),
    ("wiki", "gollum"),
    ("workflows", "workflow_job workflow_run"),
    (
        "recommended",
        "+access +alerts +rules issue_comment issues pull_request pull_request_review \
         pull_request_review_comment release repository repository_advisory security_and_analysis \
         workflow_run",
    ),
    ("all", "*"),
    ("manual", ""),
];

/// The actions that the `activity` profile keeps for its two noisiest events.
const ACTIVITY_ACTIONS: &[(&str, &[&str])] =
    &[("push", &["created", "updated", "deleted"]), ("pull_request", &["opened", "closed"])];

/// The selected event profiles, as a list or a comma-separated string. The default is `push`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "ProfilesInput")]
#[schemars(with = "ProfilesInput")]
pub struct Profiles(Vec<&'static str>);

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a list of profiles, such as [\"activity\", \"alerts\"]")]
enum ProfilesInput {
    Text(String),
    List(Vec<String>),
}

impl TryFrom<ProfilesInput> for Profiles {
    type Error = ValidationError;

    fn try_from(input: ProfilesInput) -> Result<Self, ValidationError> {
        match input {
            ProfilesInput::Text(text) => text.parse(),
            ProfilesInput::List(names) => names.join(",").parse(),
        }
    }
}

impl std::str::FromStr for Profiles {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        let mut selected_names = Vec::new();
        for name in text.split(',').map(str::trim) {
            if name.is_empty() {
                return Err(ValidationError::new("a profile name is empty")
                    .with_hint("specify a profile, such as `push`"));
            }
            let known_name =
                Self::available_names().find(|known_name| known_name.eq_ignore_ascii_case(name));
            let name = known_name.ok_or_else(|| {
                ValidationError::unknown_name("profile", name, Self::available_names())
            })?;
            if selected_names.contains(&name) {
                return Err(ValidationError::new(format!("profile `{name}` is listed twice")));
            }
            selected_names.push(name);
        }
        match selected_names.iter().find(|name| matches!(**name, "all" | "manual")) {
            Some(exclusive_name) if selected_names.len() > 1 => Err(ValidationError::new(format!(
                "profile `{exclusive_name}` cannot be combined with others"
            ))),
            _ => Ok(Self(selected_names)),
        }
    }
}

impl Default for Profiles {
    fn default() -> Self {
        Self(vec!["push"])
    }
}

impl Profiles {
    pub fn available_names() -> impl Iterator<Item = &'static str> {
        PROFILES.iter().map(|(name, _)| *name)
    }

    pub fn names(&self) -> &[&'static str] {
        &self.0
    }

    /// The events that a hook subscribes to, in order: `*` for `all`, and none for `manual`.
    pub fn events(&self) -> Vec<&'static str> {
        let mut event_names = Vec::new();
        for event in self.0.iter().flat_map(|name| expand_profile(name)) {
            if !event_names.contains(&event) {
                event_names.push(event);
            }
        }
        event_names
    }

    /// Returns the event type filter for these profiles. Only `activity` needs one, and only for
    /// events that no other selected profile includes.
    pub fn derive_type_filter(&self) -> Option<Vec<String>> {
        let other_profiles =
            Self(self.0.iter().copied().filter(|name| *name != "activity").collect());
        let unfiltered_events = other_profiles.events();
        let filtered_events: Vec<_> = ACTIVITY_ACTIONS
            .iter()
            .filter(|(event, _)| !unfiltered_events.contains(event))
            .collect();
        if other_profiles == *self || filtered_events.is_empty() {
            return None;
        }
        let event_types = self.events().into_iter().flat_map(|event| {
            let entry = filtered_events.iter().find(|(name, _)| *name == event);
            let actions = entry.map_or(&["*"][..], |(_, actions)| actions);
            actions.iter().map(move |action| format!("{event}.{action}"))
        });
        Some(event_types.collect())
    }
}

/// Returns the events of `profile`. An entry `+name` includes all events of the profile `name`.
fn expand_profile(profile: &str) -> Vec<&'static str> {
    let matching_profiles = PROFILES.iter().filter(|(name, _)| *name == profile);
    let entries = matching_profiles.flat_map(|(_, events)| events.split_whitespace());
    entries
        .flat_map(|entry| entry.strip_prefix('+').map_or_else(|| vec![entry], expand_profile))
        .collect()
}
