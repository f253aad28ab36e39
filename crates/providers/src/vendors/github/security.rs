//! Security alerts and advisories. The value of a leaked secret is never shown.

use hookrelay_model::Severity;

use super::common::{TITLE_PREFIX, finish_description};
use crate::{
    DescribedEvent,
    describe::{DescriptionBuilder, EventContext, Layout},
};

const CODE_SCANNING_LAYOUT: Layout =
    Layout::with_title("{alert.rule.description|alert.rule.name|alert.rule.id}< ({action})>")
        .fields(&[
            ("Severity", "{alert.rule.security_severity_level|alert.rule.severity}"),
            ("Ref", "{ref|alert.most_recent_instance.ref|alert.instances.0.ref}"),
            ("File", "{alert.most_recent_instance.location.path}"),
            ("State", "{alert.state}"),
            ("Dismissed as", "{alert.dismissed_reason}"),
        ]);

const DEPENDABOT_LAYOUT: Layout = Layout::with_title(
    "{alert.dependency.package.name|alert.security_vulnerability.package.name} {action} \
     || {alert.affected_package_name} alert: {action}",
)
.fields(&[
    ("Advisory", "{alert.security_advisory.summary|alert.external_identifier}"),
    ("Severity", "{alert.security_advisory.severity|alert.severity}"),
    ("Vulnerable", "{alert.security_vulnerability.vulnerable_version_range|alert.affected_range}"),
    (
        "Patched in",
        "{alert.security_vulnerability.first_patched_version.identifier|alert.fixed_in}",
    ),
    ("Manifest", "{alert.dependency.manifest_path}"),
    ("Dismissed as", "{alert.dismissed_reason|alert.dismiss_reason}"),
]);

const SECRET_SCANNING_LAYOUT: Layout = Layout::with_title(
    "{alert.secret_type_display_name|alert.secret_type} {action} || secret {action}",
)
.fields(&[
    ("State", "{alert.state}"),
    ("Validity", "{alert.validity}"),
    ("Resolution", "{alert.resolution:humanize}"),
    ("Push protection bypassed", "{alert.push_protection_bypassed}"),
]);

const SECRET_LOCATION_LAYOUT: Layout = Layout::with_title(
    "new location of {alert.secret_type_display_name|alert.secret_type} \
     || new location of a secret",
)
.fields(&[
    ("Found in", "{location.type:humanize}"),
    ("Path", "{location.details.path}<, line {location.details.start_line}>"),
    ("State", "{alert.state}"),
]);

const ADVISORY_LAYOUT: Layout = Layout::with_title("{summary}< ({$action})>")
    .fields(&[
        ("Severity", "{severity}"),
        ("Id", "{cve_id|ghsa_id}"),
        (
            "Package",
            "{vulnerabilities.0.package.name}< {vulnerabilities.0.vulnerable_version_range}>",
        ),
    ])
    .body("{description:markdown}")
    .url("{html_url} || https://github.com/advisories/{ghsa_id:url_encode}");

pub(super) fn describe_security_event(
    event_name: &str,
    event: EventContext,
) -> Option<DescribedEvent> {
    let action = event.get_field_or_empty("action");
    let get_severity = |format| parse_severity(&event.render(format).unwrap_or_default());
    let (layout, severity) = match (event_name, &*action) {
        ("code_scanning_alert", "fixed" | "closed_by_user") => {
            (CODE_SCANNING_LAYOUT, Severity::Info)
        }
        ("code_scanning_alert", _) => (
            CODE_SCANNING_LAYOUT,
            get_severity("{alert.rule.security_severity_level|alert.rule.severity}"),
        ),
        ("dependabot_alert", "fixed" | "dismissed" | "auto_dismissed" | "assignees_changed")
        | ("repository_vulnerability_alert", "dismiss" | "resolve") => {
            (DEPENDABOT_LAYOUT, Severity::Info)
        }
        ("dependabot_alert" | "repository_vulnerability_alert", _) => (
            DEPENDABOT_LAYOUT,
            get_severity(
                "{alert.security_advisory.severity|alert.security_vulnerability.severity\
                 |alert.severity}",
            ),
        ),
        ("secret_scanning_alert", "created" | "reopened" | "validated" | "publicly_leaked") => {
            (SECRET_SCANNING_LAYOUT, Severity::Critical)
        }
        ("secret_scanning_alert", "resolved" | "revoked") => {
            (SECRET_SCANNING_LAYOUT, Severity::Info)
        }
        ("secret_scanning_alert", _) => (SECRET_SCANNING_LAYOUT, Severity::Warning),
        ("secret_scanning_alert_location", _)
            if event.get_field_or_empty("alert.state") == "resolved" =>
        {
            (SECRET_LOCATION_LAYOUT, Severity::Info)
        }
        ("secret_scanning_alert_location", _) => (SECRET_LOCATION_LAYOUT, Severity::Critical),
        ("repository_advisory" | "security_advisory", _) => {
            let variables = [("action", &*action)];
            let advisory = event.at_path(event_name).with_variables(&variables);
            let builder = ADVISORY_LAYOUT.to_builder(advisory)?.with_root(event.json);
            return Some(finish_security_description(
                builder,
                parse_severity(&advisory.get_field_or_empty("severity")),
            ));
        }
        ("security_and_analysis", _) => return describe_settings_change(event),
        _ => return None,
    };
    let builder = layout
        .to_builder(event)?
        .url_if_unset("{alert.html_url} || {repository.html_url}/security");
    Some(finish_security_description(builder, severity))
}

fn describe_settings_change(event: EventContext) -> Option<DescribedEvent> {
    let changed_settings = event.json.get_path("changes.from.security_and_analysis").members();
    let changed_settings = changed_settings.map(|(key, _)| key).collect::<Vec<_>>().join(", ");
    let variables = [("changed", &*changed_settings)];
    let builder = event
        .with_variables(&variables)
        .start_description("security settings changed< by {sender.login}>")?;
    let builder = builder.add_fields(&[("Changed", "{$changed}")]);
    Some(finish_security_description(
        builder.url_if_unset("{repository.html_url}/settings/security_analysis"),
        Severity::Warning,
    ))
}

fn finish_security_description(builder: DescriptionBuilder, severity: Severity) -> DescribedEvent {
    finish_description(
        builder.add_title_prefix(TITLE_PREFIX).add_title_prefix("[security] ").severity(severity),
    )
}

fn parse_severity(level: &str) -> Severity {
    match &*level.to_ascii_lowercase() {
        "critical" => Severity::Critical,
        "high" | "error" => Severity::Error,
        "low" | "note" => Severity::Info,
        _ => Severity::Warning,
    }
}
