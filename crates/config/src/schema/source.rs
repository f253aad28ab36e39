use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use hookrelay_model::{
    BoundedU32, ByteSize, Flag, Interval, Rate, SettingsReader, ValidationError, declare_settings,
};
use hookrelay_providers::{Provider, Verifier};
use hookrelay_sinks::SinkCapabilities;
use hookrelay_templates::{Expression, Filter, Templates};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    RawTable,
    route::{self, Route},
    values::{
        BaseUrl, Network, SlugHashes, WILDCARD_SOURCE, parse_renamed_from, validate_source_name,
    },
};

/// The same as GitHub's payload limit.
const DEFAULT_MAX_BODY_BYTES: usize = 25 << 20;
const MAX_BODY_LIMIT_BYTES: usize = 100 << 20;

#[derive(Clone)]
pub struct Source {
    pub name: String,
    pub renamed_from: Option<String>,
    pub table: RawTable,
    pub verifier: Verifier,
    /// One verifier for each provider. Empty except for the wildcard source `*`.
    pub provider_verifiers: Vec<Verifier>,
    /// If not empty, the source is reachable only at `/hook/{provider}/{slug}`.
    pub slug_hashes: Vec<[u8; 32]>,
    pub is_enabled: bool,
    /// The status code of the response to an accepted webhook.
    pub success_status_code: u16,
    pub max_body_bytes: usize,
    /// The rate limit for verified requests, per node.
    pub rate: Option<Rate>,
    /// If not empty, requests from other addresses are rejected.
    pub allow_from: Vec<IpNet>,
    pub expect_every: Option<Duration>,
    pub dedupe: DedupeMode,
    pub fallback_url: Option<String>,
    /// The explicit filter, else the one that the provider derives from its settings.
    pub filter: Filter,
    pub templates: Templates,
    /// One for each entry of `sinks`, in that order.
    pub routes: Vec<Route>,
}

/// How duplicate requests are identified.
#[derive(Clone, Debug)]
pub enum DedupeMode {
    Provider,
    Off,
    ByExpression(Expression),
}

/// The settings outside a source's table that its validation depends on.
pub struct ValidationContext<'a> {
    /// Every sink's capabilities by name; `None` if the sink's own settings are invalid.
    pub sink_capabilities: BTreeMap<&'a str, Option<SinkCapabilities>>,
    pub has_public_url: bool,
}

declare_settings! {
    #[derive(Default, Deserialize, schemars::JsonSchema)]
    #[serde(default)]
    pub(super) struct SourceSettings {
        #[setting(
            Public,
            role = Verification,
            label = "Provider",
            hint = "How requests are verified and described.",
        )]
        provider: Option<String>,
        #[setting(WriteOnly, role = Credential)]
        slug_hash: SlugHashes,
        #[setting(Public)]
        unauthenticated: Option<Flag>,
        #[setting(Public, grant = Configure, label = "Sinks")]
        sinks: Vec<String>,
        #[setting(Readable, grant = Configure)]
        routes: Map<String, Value>,
        #[setting(Public, grant = Configure)]
        filter: Option<Value>,
        #[setting(Public, grant = Configure)]
        enabled: Option<Flag>,
        #[setting(Public, grant = Configure)]
        status: Option<BoundedU32<200, 202>>,
        #[setting(Public, grant = Configure)]
        max_body: Option<ByteSize>,
        #[setting(Public, grant = Configure)]
        rate: Option<Rate>,
        #[setting(Readable)]
        allow_from: Option<Vec<Network>>,
        #[setting(Readable, grant = Configure)]
        expect_every: Option<Interval>,
        #[setting(Public, grant = Configure, role = Rule)]
        #[schemars(extend("type" = ["boolean", "string"]))]
        dedupe: Option<Value>,
        #[setting(Readable, grant = Configure)]
        fallback_url: Option<BaseUrl>,
        #[setting(Public)]
        renamed_from: Option<String>,
    }
}

impl Source {
    pub fn new(
        name: &str,
        table: Value,
        context: &ValidationContext,
    ) -> Result<Self, ValidationError> {
        validate_source_name(name)?;
        let raw_table = RawTable::from_value(&table);
        let mut reader = SettingsReader::new(table).map_err(|error| {
            error.with_hint(format!("write `[sources.{name}]` with its keys below it"))
        })?;
        let settings: SourceSettings = reader.take()?;
        let templates = Templates::configure(&mut reader)?;
        let verifier = find_provider(settings.provider.as_deref())?.configure(&mut reader);
        let verifier = reader.finish_with(verifier)?.with_redacted_slugs(&settings.slug_hash.0);
        validate_authentication(name, &settings, &verifier, context)?;

        let build_default_filter =
            || verifier.default_event_types().map(|types| json!({ "types": types }));
        Ok(Self {
            name: name.into(),
            table: raw_table,
            renamed_from: parse_renamed_from(settings.renamed_from)?,
            provider_verifiers: if name == WILDCARD_SOURCE {
                verifier.build_wildcard_verifiers()
            } else {
                Vec::new()
            },
            slug_hashes: settings.slug_hash.0,
            is_enabled: settings.enabled.is_none_or(|flag| flag.0),
            success_status_code: settings.status.map_or(200, |status| status.0 as u16),
            max_body_bytes: parse_max_body(settings.max_body)?,
            rate: settings.rate,
            allow_from: settings.allow_from.map_or(Ok(Vec::new()), parse_allow_from)?,
            expect_every: settings.expect_every.map(|interval| interval.0),
            dedupe: settings.dedupe.map_or(Ok(DedupeMode::Provider), parse_dedupe)?,
            fallback_url: settings.fallback_url.map(parse_fallback_url).transpose()?,
            filter: route::parse_filter(settings.filter.or_else(build_default_filter))?,
            templates,
            routes: build_routes(&settings.sinks, settings.routes, context)?,
            verifier,
        })
    }

    /// For the wildcard source, returns the verifier of `provider_name`, which is from the request
    /// path. Otherwise returns the source's own.
    pub fn select_verifier(&self, provider_name: &str) -> &Verifier {
        let mut verifiers = self.provider_verifiers.iter();
        let selected_verifier = verifiers
            .find(|verifier| verifier.provider().name().eq_ignore_ascii_case(provider_name));
        selected_verifier.unwrap_or(&self.verifier)
    }

    pub fn allows_client_ip(&self, client_ip: IpAddr) -> bool {
        self.allow_from.is_empty()
            || self.allow_from.iter().any(|network| network.contains(&client_ip))
    }

    /// Returns warnings for settings that are valid but probably unintended.
    pub fn list_warnings(&self) -> impl Iterator<Item = String> {
        let is_unauthenticated = !self.verifier.has_secret() && self.slug_hashes.is_empty();
        let checks = [
            (is_unauthenticated, "accepts requests from anyone"),
            (self.routes.is_empty(), "has no `sinks`, so its events are stored and not delivered"),
        ];
        let applicable_checks =
            checks.into_iter().filter(|(applies, _)| *applies && self.is_enabled);
        applicable_checks.map(|(_, warning)| format!("source `{}` {warning}", self.name))
    }
}

fn find_provider(name: Option<&str>) -> Result<&'static Provider, ValidationError> {
    let Some(name) = name.map(str::trim) else { return Ok(Provider::generic()) };
    Provider::find(name).ok_or_else(|| {
        ValidationError::unknown_name("provider", name, Provider::all().map(Provider::name))
            .prepend_path("provider")
    })
}

fn validate_authentication(
    name: &str,
    settings: &SourceSettings,
    verifier: &Verifier,
    context: &ValidationContext,
) -> Result<(), ValidationError> {
    let has_slug = !settings.slug_hash.0.is_empty();
    let has_credentials = has_slug || verifier.has_secret();
    let is_unauthenticated = settings.unauthenticated.is_some_and(|flag| flag.0);
    Err(if !has_credentials && !is_unauthenticated {
        ValidationError::new("the source has no authentication")
            .with_hint("set `secret` or `slug_hash`, or set `unauthenticated = true`")
    } else if has_credentials && is_unauthenticated {
        ValidationError::new("this source has a `secret` or a `slug_hash`, so it is authenticated")
            .with_hint("remove `unauthenticated`")
            .prepend_path("unauthenticated")
    } else if has_slug && name == WILDCARD_SOURCE {
        ValidationError::new("the `*` source is served under /hooks/, which has no slug")
            .with_hint("give it a `secret`, or another name")
            .prepend_path("slug_hash")
    } else if verifier.signs_url() && !context.has_public_url {
        ValidationError::new(
            "this provider signs the request URL, so hookrelay needs its public URL",
        )
        .with_hint(r#"set `public_url = "https://…"` at the top of the configuration"#)
        .prepend_path("provider")
    } else {
        return Ok(());
    })
}

fn parse_max_body(size: Option<ByteSize>) -> Result<usize, ValidationError> {
    match size.map_or(DEFAULT_MAX_BODY_BYTES, |size| size.0) {
        bytes @ ..=MAX_BODY_LIMIT_BYTES => Ok(bytes),
        _ => Err(ValidationError::new("`max_body` exceeds the largest body that can be stored")
            .with_hint(format!(r#"use "{}" or less"#, ByteSize(MAX_BODY_LIMIT_BYTES)))
            .prepend_path("max_body")),
    }
}

fn parse_allow_from(networks: Vec<Network>) -> Result<Vec<IpNet>, ValidationError> {
    if networks.is_empty() {
        let error = ValidationError::new(
            "an empty list is ambiguous: it could allow every address or none",
        );
        return Err(error
            .with_hint("add a network, or omit `allow_from`")
            .prepend_path("allow_from"));
    }
    Ok(networks.into_iter().map(|network| network.0).collect())
}

fn parse_dedupe(value: Value) -> Result<DedupeMode, ValidationError> {
    match (Flag::parse_bool(&value), value.as_str()) {
        (Some(true), _) => Ok(DedupeMode::Provider),
        (Some(false), _) => Ok(DedupeMode::Off),
        (None, Some(source)) => Expression::new("dedupe", source).map(DedupeMode::ByExpression),
        (None, None) => {
            Err(ValidationError::new(r#"expected false, or an expression such as "payload.id""#)
                .prepend_path("dedupe"))
        }
    }
}

fn parse_fallback_url(BaseUrl(url): BaseUrl) -> Result<String, ValidationError> {
    if url.scheme() != "https" {
        return Err(ValidationError::new("the URL must use HTTPS")
            .with_hint("start it with https://")
            .prepend_path("fallback_url"));
    }
    Ok(url.into())
}

fn build_routes(
    sink_names: &[String],
    mut route_tables: Map<String, Value>,
    context: &ValidationContext,
) -> Result<Vec<Route>, ValidationError> {
    let build_unknown_sink_error = |name: &str| match ValidationError::unknown_name(
        "sink",
        name,
        context.sink_capabilities.keys().copied(),
    ) {
        error if error.hint.is_none() => error.with_hint("define it as `[sinks.NAME]`"),
        error => error,
    };
    let mut seen_names = BTreeSet::new();
    let mut routes = Vec::new();
    for (index, name) in sink_names.iter().map(|name| name.trim()).enumerate() {
        let prepend_entry_path =
            |error: ValidationError| error.prepend_path(index.to_string()).prepend_path("sinks");
        let capabilities = *context
            .sink_capabilities
            .get(name)
            .ok_or_else(|| prepend_entry_path(build_unknown_sink_error(name)))?;
        if !seen_names.insert(name) {
            return Err(prepend_entry_path(
                ValidationError::new(format!("`{name}` is listed twice")).with_hint("remove one"),
            ));
        }
        let table = route_tables.remove(name).unwrap_or_else(|| json!({}));
        routes.push(
            Route::new(name, table, capabilities)
                .map_err(|error| error.prepend_path(name).prepend_path("routes"))?,
        );
    }
    let Some(name) = route_tables.keys().next() else { return Ok(routes) };
    let error = if context.sink_capabilities.contains_key(name.as_str()) {
        ValidationError::new(format!(
            "this route is for `{name}`, which is not in the source's `sinks`"
        ))
        .with_hint(format!(r#"add "{name}" to `sinks`, or remove the route"#))
    } else {
        build_unknown_sink_error(name)
    };
    Err(error.prepend_path(name).prepend_path("routes"))
}
