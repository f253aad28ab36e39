//! Imports `routes.jsonc`: subscriptions with private URLs, and named sinks.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use hookrelay_model::{Interval, ValidationError};
use hookrelay_providers::Provider;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Import, JsonTable, build_env_reference, deserialize_value};

/// Providers that do not sign their requests.
const SLUG_ONLY_PROVIDERS: [&str; 3] = ["statuspage", "uptime", "email"];
const SCHEME_NAMES: [&str; 4] = ["timestamped", "sha256", "bearer", "basic"];
const MINUTE_MS: f64 = 60_000.0;
const DAY_MS: f64 = 24.0 * 60.0 * MINUTE_MS;

/// Defines a struct for each object of the file. Each collects unknown keys in `other`, so that
/// they can be reported.
macro_rules! define_objects {
    ($($name:ident { $($(#[$option:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase", expecting = "an object")]
        struct $name {
            $($(#[$option])* $field: $kind,)*
            #[serde(flatten)]
            other: JsonTable,
        }
    )*};
}

define_objects! {
    Routes {
        base_url: Option<String>,
        email_base_address: Option<String>,
        operations: Option<Operations>,
        retention: Option<Retention>,
        subs: Vec<Sub>,
        #[serde(default)]
        sinks: Vec<Sink>,
        #[serde(default)]
        retired_sinks: Vec<Sink>,
    }
    Operations {
        sinks: Option<Vec<String>>,
        alert_cooldown_minutes: Option<f64>,
        stale_delivery_minutes: Option<f64>,
    }
    Retention {
        r2_days: Option<f64>,
        d1_days: Option<f64>,
    }
    Sub {
        name: String,
        source: String,
        slug_hash: String,
        enabled: Option<bool>,
        sinks: Vec<String>,
        auth: Option<Auth>,
        fallback_url: Option<String>,
        email: Option<Email>,
        filter: Option<Filter>,
        sink_filters: Option<BTreeMap<String, Filter>>,
        setup: Option<Setup>,
    }
    Auth {
        scheme: Option<String>,
        secret_env: String,
        alternate_secret_envs: Option<Vec<String>>,
    }
    Email {
        allowed_senders: Option<Vec<String>>,
        primary_link_labels: Option<Vec<String>>,
    }
    Filter {
        event_types: Option<Lists>,
        severities: Option<Lists>,
    }
    Lists {
        include: Option<Vec<String>>,
        exclude: Option<Vec<String>>,
    }
    Setup {
        github: Option<Github>,
    }
    Github {
        repo: Option<String>,
        event_profiles: Option<Vec<String>>,
    }
    Sink {
        name: String,
        r#type: String,
        topic: Option<String>,
        server: Option<String>,
        token_env: Option<String>,
        url_env: Option<String>,
        signing_secret_env: Option<String>,
    }
}

pub fn convert_routes_file(root: Value, import: &mut Import) -> Result<(), ValidationError> {
    let routes: Routes = deserialize_value(root)?;
    let (alerts, retention) =
        (routes.operations.unwrap_or_default(), routes.retention.unwrap_or_default());
    import.warn_unsupported_keys("", &routes.other);
    import.warn_unsupported_keys("operations.", &alerts.other);
    import.warn_unsupported_keys("retention.", &retention.other);

    let referenced_names = routes
        .subs
        .iter()
        .flat_map(|subscription| &subscription.sinks)
        .chain(alerts.sinks.iter().flatten());
    let referenced_names: BTreeSet<_> =
        referenced_names.map(|name| name.trim().to_owned()).collect();
    let (referenced_sinks, unused_sinks): (Vec<_>, Vec<_>) = routes
        .retired_sinks
        .into_iter()
        .partition(|sink| referenced_names.contains(sink.name.trim()));
    for Sink { name, .. } in &unused_sinks {
        import.add_warning(format!(
            "the retired sink `{name}` is omitted: no source or alert references it"
        ));
    }
    for Sink { name, .. } in &referenced_sinks {
        import.add_warning(format!(
            "the retired sink `{name}` is imported as an active sink: it is still listed"
        ));
    }
    for sink in routes.sinks.into_iter().chain(referenced_sinks) {
        add_sink(sink, import)?;
    }
    for subscription in routes.subs {
        add_source(subscription, import)?;
    }

    let format_optional_duration =
        |count: Option<f64>, unit_ms| count.map(|count| format_duration(count, unit_ms));
    if routes.email_base_address.is_some() {
        import.add_warning(
            "email addresses are unchanged, but email must now reach this relay: set \
                 `smtp.listen` and the domain's MX record, or forward it as docs/email.md shows",
        );
    }
    import.set_key("public_url", json!(routes.base_url));
    import.set_key("smtp", json!({ "address": routes.email_base_address }));
    import.set_key(
        "retention",
        json!({ "payloads": format_optional_duration(retention.r2_days, DAY_MS), "events": format_optional_duration(retention.d1_days, DAY_MS) }),
    );
    import.set_key(
        "alerts",
        json!({
            "sinks": alerts.sinks,
            "cooldown": format_optional_duration(alerts.alert_cooldown_minutes, MINUTE_MS),
            "stale_after": format_optional_duration(alerts.stale_delivery_minutes, MINUTE_MS),
        }),
    );
    import.add_warning("private URLs stay the same, once their host name resolves to this relay");
    import.add_warning("a failed delivery is retried for 3 days; `retry` on a sink changes that");
    import.add_warning(
        "Discord and ntfy get a long backlog as one digest; `catch_up = false` sends each event",
    );
    Ok(())
}

fn add_sink(sink: Sink, import: &mut Import) -> Result<(), ValidationError> {
    let (name, sink_type) = (sink.name.trim(), sink.r#type.trim().to_ascii_lowercase());
    import.warn_unsupported_keys(&format!("sinks.{name}."), &sink.other);
    import.contains_secrets |= sink.topic.is_some() || sink.server.is_some();
    let is_webhook = sink_type == "webhook";
    let table = json!({
        "type": sink_type,
        "server": sink.server,
        "topic": sink.topic,
        "token": sink.token_env.as_deref().map(build_env_reference),
        "url": sink.url_env.as_deref().map(build_env_reference),
        "format": is_webhook.then_some("cloudevents"),
        "secret": sink.signing_secret_env.as_deref().map(build_env_reference),
        "signature": (is_webhook && sink.signing_secret_env.is_none()).then_some("none"),
    });
    import.add_definition("sinks", name, table)
}

fn add_source(subscription: Sub, import: &mut Import) -> Result<(), ValidationError> {
    let (name, path_prefix) =
        (subscription.name.trim(), format!("subs.{}.", subscription.name.trim()));
    let Some(provider_name) = Provider::find(&subscription.source).map(Provider::name) else {
        let error = ValidationError::unknown_name(
            "provider",
            &subscription.source,
            Provider::all().map(Provider::name),
        );
        import.add_warning(format!(
            "source `{name}` is omitted, so its URL will return 404: {error}"
        ));
        return Ok(());
    };
    let (email, setup) =
        (subscription.email.unwrap_or_default(), subscription.setup.unwrap_or_default());
    let github = setup.github.unwrap_or_default();
    import.warn_unsupported_keys(&path_prefix, &subscription.other);
    import.warn_unsupported_keys(&format!("{path_prefix}email."), &email.other);
    import.warn_unsupported_keys(&format!("{path_prefix}setup."), &setup.other);
    import.warn_unsupported_keys(&format!("{path_prefix}setup.github."), &github.other);
    if let Some(repo) = github.repo {
        import.add_warning(format!(
            "the hook of `{name}` on {repo} keeps working, and is not managed"
        ));
    }

    let (secret, scheme) = subscription
        .auth
        .map(|auth| convert_auth(auth, name, provider_name, import))
        .unwrap_or_default();
    let has_implicit_filter =
        github.event_profiles.iter().flatten().any(|profile| profile == "activity");
    let source_filter = match subscription.filter {
        Some(original_filter) => {
            convert_filter(original_filter, &format!("{path_prefix}filter."), import)
        }
        // The `activity` profile would add a filter that the subscription did not have.
        None => json!({ "types": has_implicit_filter.then_some(["*"]) }),
    };
    let routes =
        subscription.sink_filters.into_iter().flatten().map(|(sink_name, original_filter)| {
            let filter = convert_filter(
                original_filter,
                &format!("{path_prefix}sinkFilters.{sink_name}."),
                import,
            );
            (sink_name.trim().to_owned(), json!({ "filter": filter }))
        });
    let table = json!({
        "provider": provider_name,
        "slug_hash": subscription.slug_hash.trim(),
        "secret": secret,
        "scheme": scheme,
        "enabled": subscription.enabled.filter(|enabled| !enabled),
        "events": github.event_profiles,
        "fallback_url": subscription.fallback_url,
        "allowed_senders": filter_non_empty_list(email.allowed_senders),
        "primary_link_labels": filter_non_empty_list(email.primary_link_labels),
        "sinks": subscription.sinks,
        "filter": source_filter,
        "routes": routes.collect::<JsonTable>(),
    });
    import.add_definition("sources", name, table)
}

/// Returns the source's `secret`, and its `scheme` if that must override the provider's
/// verification.
fn convert_auth(
    auth_settings: Auth,
    source_name: &str,
    provider_name: &str,
    import: &mut Import,
) -> (Value, Option<String>) {
    import.warn_unsupported_keys(&format!("subs.{source_name}.auth."), &auth_settings.other);
    let configured_scheme = auth_settings.scheme.unwrap_or_default().trim().to_ascii_lowercase();
    let scheme = SCHEME_NAMES.into_iter().find(|scheme| configured_scheme.ends_with(scheme));
    let is_slug_only = SLUG_ONLY_PROVIDERS.contains(&provider_name);
    if is_slug_only && scheme.is_none() {
        import.add_warning(format!(
            "the `auth` of `{source_name}` is omitted: this provider does not sign \
                 requests, so only its private URL protects it"
        ));
        return Default::default();
    }
    let variable_names = [auth_settings.secret_env]
        .into_iter()
        .chain(auth_settings.alternate_secret_envs.into_iter().flatten());
    let secrets: Vec<_> =
        variable_names.map(|variable_name| build_env_reference(&variable_name)).collect();
    let secret =
        if let [only_secret] = &secrets[..] { only_secret.clone() } else { secrets.into() };
    (secret, scheme.filter(|_| is_slug_only || provider_name == "generic").map(String::from))
}

fn convert_filter(original_filter: Filter, path_prefix: &str, import: &mut Import) -> Value {
    let (types, severities) = (
        original_filter.event_types.unwrap_or_default(),
        original_filter.severities.unwrap_or_default(),
    );
    import.warn_unsupported_keys(path_prefix, &original_filter.other);
    import.warn_unsupported_keys(&format!("{path_prefix}eventTypes."), &types.other);
    import.warn_unsupported_keys(&format!("{path_prefix}severities."), &severities.other);
    json!({
        "types": types.include,
        "exclude_types": filter_non_empty_list(types.exclude),
        "severities": severities.include,
        "exclude_severities": filter_non_empty_list(severities.exclude),
    })
}

/// Formats `count` units of `unit_ms` as a duration. Zero and negative values become `0s`, which
/// the config rejects. Rounding up would give a short retention that deletes events.
fn format_duration(count: f64, unit_ms: f64) -> String {
    Interval(Duration::from_millis((count * unit_ms).round() as u64)).to_string()
}

fn filter_non_empty_list(list: Option<Vec<String>>) -> Option<Vec<String>> {
    list.filter(|list| !list.is_empty())
}
