//! Every setting, with its default and its validation.

mod certificate;
mod declarations;
mod json_schema;
mod limits;
mod maintenance;
mod proxy_login;
mod raw_table;
mod route;
mod sink;
mod smtp;
mod source;
mod token;
mod values;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use hookrelay_model::{Secret, SettingsReader, ValidationError, declare_settings};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

pub use self::{
    certificate::Certificate,
    declarations::{
        FILTER_SETTINGS, LIMIT_SETTINGS, RETRY_SETTINGS, ROUTE_SETTINGS, TEMPLATE_SETTINGS,
        get_sink_setting_descriptor, get_source_setting_descriptor, is_credential_key,
        is_readable_sink_key, is_readable_source_key, is_rule_key,
    },
    json_schema::build_json_schema,
    limits::{Ingest, Limits},
    maintenance::{Alerts, Retention},
    proxy_login::ProxyLogin,
    raw_table::{RawTable, iter_sink_names},
    route::Route,
    sink::SinkConfig,
    smtp::Smtp,
    source::{DedupeMode, Source, ValidationContext},
    token::{FileToken, MIN_TOKEN_LENGTH},
    values::{WILDCARD_SOURCE, validate_name, validate_source_name},
};
pub(crate) use declarations::is_displayable_key;
use values::{BaseUrl, DatabaseUrl, ListenAddress, Network};

#[derive(Clone, Default)]
pub struct Config {
    /// `host:port`.
    pub listen: Option<String>,
    pub admin_listen: Option<String>,
    /// If set, `listen` serves HTTPS.
    pub tls: Option<Certificate>,
    /// If set, `admin_listen` serves HTTPS. Defaults to `tls`.
    pub admin_tls: Option<Certificate>,
    pub data_directory: Option<PathBuf>,
    /// A `postgres://` or `postgresql://` URL.
    pub database_url: Option<Secret>,
    pub public_url: Option<Url>,
    /// Proxies whose `X-Forwarded-For` header is trusted.
    pub trusted_proxies: Vec<IpNet>,
    pub proxy_login: Option<ProxyLogin>,
    pub tokens: BTreeMap<String, Arc<FileToken>>,
    pub ingest: Ingest,
    pub smtp: Option<Smtp>,
    pub retention: Retention,
    pub alerts: Alerts,
    pub sources: BTreeMap<String, Arc<Source>>,
    pub sinks: BTreeMap<String, Arc<SinkConfig>>,
    /// The config file, the `.env` files (even if missing) and every `{ file = }` reference.
    pub watched_files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

declare_settings! {
    #[derive(Default, Deserialize, schemars::JsonSchema)]
    #[serde(default)]
    struct ServerSettings {
        #[setting(Public)]
        listen: Option<ListenAddress>,
        #[setting(Public)]
        admin_listen: Option<ListenAddress>,
        #[setting(Secret)]
        tls: Option<Value>,
        #[setting(Secret)]
        admin_tls: Option<Value>,
        #[setting(Public)]
        data: Option<String>,
        #[setting(Public)]
        env_file: Option<String>,
        #[setting(Secret)]
        database: Option<DatabaseUrl>,
        #[setting(Readable)]
        public_url: Option<BaseUrl>,
        #[setting(Readable)]
        trusted_proxies: Vec<Network>,
        #[setting(Readable)]
        retention: Option<Value>,
        #[setting(Readable)]
        alerts: Option<Value>,
        #[setting(Readable)]
        proxy_login: Option<Value>,
    }
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(default)]
struct TableSettings {
    ingest: Option<Value>,
    smtp: Option<Value>,
    tokens: Map<String, Value>,
    sources: Map<String, Value>,
    sinks: Map<String, Value>,
}

impl Config {
    /// Returns an error for each entry of `alerts.sinks` that is not in `sinks`.
    pub fn find_unknown_alert_sinks(&self) -> impl Iterator<Item = ValidationError> {
        let unknown_names =
            self.alerts.sink_names.iter().filter(|name| !self.sinks.contains_key(*name));
        unknown_names.map(|name| {
            ValidationError::unknown_name("sink", name, self.sinks.keys().map(String::as_str))
        })
    }

    /// Validates a whole configuration, and returns an error for every invalid section.
    pub fn new(document: Value) -> Result<Self, Vec<ValidationError>> {
        let has_public_url = document.get("public_url").is_some();
        let mut reader = SettingsReader::new(document).map_err(|error| vec![error])?;
        let mut errors = ErrorCollector::default();
        let server_settings: ServerSettings = errors.record(reader.take()).unwrap_or_default();
        let tables: TableSettings =
            errors.record(reader.take().map_err(add_table_syntax_hint)).unwrap_or_default();
        errors.record(reader.finish());

        let ingest = tables
            .ingest
            .map(|table| Ingest::new(table).map_err(|error| error.prepend_path("ingest")));
        let ingest = ingest.and_then(|ingest| errors.record(ingest)).unwrap_or_default();
        let smtp = tables.smtp.and_then(|table| {
            errors.record(Smtp::new(table).map_err(|error| error.prepend_path("smtp")))
        });

        let sink_names: Vec<_> = tables.sinks.keys().cloned().collect();
        let sinks = errors.build_definitions("sinks", tables.sinks, SinkConfig::new);
        let capabilities = sink_names
            .iter()
            .map(|name| (name.as_str(), sinks.get(name).map(|config| config.sink.capabilities())));
        let context =
            ValidationContext { sink_capabilities: capabilities.collect(), has_public_url };
        let sources = errors.build_definitions("sources", tables.sources, |name, table| {
            Source::new(name, table, &context)
        });

        let retention = server_settings
            .retention
            .map(|table| Retention::new(table).map_err(|error| error.prepend_path("retention")));
        let alerts = server_settings
            .alerts
            .map(|table| Alerts::new(table).map_err(|error| error.prepend_path("alerts")));

        let proxy_login = server_settings
            .proxy_login
            .map(|table| ProxyLogin::new(table).map_err(|error| error.prepend_path("proxy_login")));

        let mut parse_certificate = |key: &str, table| {
            errors.record(Certificate::new(table).map_err(|error| error.prepend_path(key)))
        };
        let tls = server_settings.tls.and_then(|table| parse_certificate("tls", table));
        let admin_tls = match server_settings.admin_tls {
            None => tls.clone(),
            Some(Value::Bool(false)) => None,
            Some(table) => parse_certificate("admin_tls", table),
        };

        let mut config = Self {
            listen: server_settings.listen.map(|address| address.0),
            admin_listen: server_settings.admin_listen.map(|address| address.0),
            tls,
            admin_tls,
            data_directory: server_settings.data.map(|path| path.trim().into()),
            database_url: server_settings.database.map(|database| database.0),
            public_url: server_settings.public_url.map(|url| url.0),
            trusted_proxies: server_settings
                .trusted_proxies
                .into_iter()
                .map(|proxy| proxy.0)
                .collect(),
            proxy_login: proxy_login.and_then(|login| errors.record(login)),
            tokens: errors.build_definitions("tokens", tables.tokens, FileToken::new),
            ingest,
            smtp,
            retention: retention.and_then(|retention| errors.record(retention)).unwrap_or_default(),
            alerts: alerts.and_then(|alerts| errors.record(alerts)).unwrap_or_default(),
            sources,
            sinks,
            ..Self::default()
        };
        errors.0.extend(config.find_conflicts());
        config.warnings =
            config.sources.values().flat_map(|source| source.list_warnings()).collect();
        if errors.0.is_empty() { Ok(config) } else { Err(errors.0) }
    }

    /// Appends `path`, which is empty or starts with a slash, to `public_url`.
    pub fn build_public_url(&self, path: &str) -> Option<String> {
        Some(format!("{}{path}", self.public_url.as_ref()?.as_str().trim_end_matches('/')))
    }

    /// The path of `public_url`, without a trailing slash.
    pub fn path_prefix(&self) -> &str {
        self.public_url.as_ref().map_or("", |url| url.path().trim_end_matches('/'))
    }

    /// Finds settings that are valid individually but conflict with each other.
    fn find_conflicts(&self) -> Vec<ValidationError> {
        let mut errors = find_rename_conflicts("sinks", &self.sinks, |sink| &sink.renamed_from);
        errors
            .extend(find_rename_conflicts("sources", &self.sources, |source| &source.renamed_from));

        let mut source_names_by_slug_hash = BTreeMap::new();
        for (name, source) in &self.sources {
            for hash in &source.slug_hashes {
                if let Some(other_name) =
                    source_names_by_slug_hash.insert(hash, name).filter(|other| *other != name)
                {
                    let error =
                        ValidationError::new(format!("source `{other_name}` has the same slug"));
                    let error = error.with_hint("give each source a slug of its own");
                    errors.push(
                        error.prepend_path("slug_hash").prepend_path(name).prepend_path("sources"),
                    );
                }
            }
        }
        let mut token_names_by_secret = BTreeMap::new();
        for (name, token) in &self.tokens {
            if let Some(other_name) = token_names_by_secret.insert(token.secret.expose(), name) {
                let error =
                    ValidationError::new(format!("token `{other_name}` has the same secret"));
                errors.push(error.prepend_path("secret").prepend_path(name).prepend_path("tokens"));
            }
        }
        if let Some(address) = &self.admin_listen
            && self.listen == self.admin_listen
            && !address.ends_with(":0")
        {
            let error = ValidationError::new("`admin_listen` is the same address as `listen`");
            errors.push(
                error
                    .with_hint("choose another port, or omit `admin_listen`")
                    .prepend_path("admin_listen"),
            );
        }
        errors
    }
}

fn add_table_syntax_hint(error: ValidationError) -> ValidationError {
    let key = error.path.first().cloned().unwrap_or_default();
    error.with_hint(format!("write each as a table of its own, `[{key}.NAME]`"))
}

fn find_rename_conflicts<T>(
    kind: &str,
    definitions: &BTreeMap<String, Arc<T>>,
    get_old_name: impl Fn(&T) -> &Option<String>,
) -> Vec<ValidationError> {
    let mut new_names_by_old_name = BTreeMap::new();
    let conflicts = definitions.iter().filter_map(|(name, definition)| {
        let old_name = get_old_name(definition).as_ref()?;
        let error = if definitions.contains_key(old_name) {
            ValidationError::new(format!("`{old_name}` is still configured"))
                .with_hint(format!("remove `{old_name}`, or this `renamed_from`"))
        } else {
            let other_name = new_names_by_old_name.insert(old_name, name)?;
            ValidationError::new(format!("`{other_name}` is also renamed from `{old_name}`"))
                .with_hint("keep `renamed_from` on the one that takes over the history")
        };
        Some(error.prepend_path("renamed_from").prepend_path(name).prepend_path(kind))
    });
    conflicts.collect()
}

#[derive(Default)]
struct ErrorCollector(Vec<ValidationError>);

impl ErrorCollector {
    fn record<T>(&mut self, result: Result<T, ValidationError>) -> Option<T> {
        result.map_err(|error| self.0.push(error)).ok()
    }

    fn build_definitions<T>(
        &mut self,
        kind: &str,
        tables: Map<String, Value>,
        build: impl Fn(&str, Value) -> Result<T, ValidationError>,
    ) -> BTreeMap<String, Arc<T>> {
        let valid_entries = tables.into_iter().filter_map(|(name, table)| {
            let definition = self.record(
                build(&name, table).map_err(|error| error.prepend_path(&name).prepend_path(kind)),
            )?;
            Some((name, Arc::new(definition)))
        });
        valid_entries.collect()
    }
}
