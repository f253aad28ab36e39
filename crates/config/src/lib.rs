//! Loads and validates the configuration.
//!
//! `schema` converts a JSON value to typed settings and does no I/O. `file` reads TOML and `.env`
//! into such a value, and maps each validation error to its line. `import` builds such a value from
//! another relay's config file.

mod file;
mod import;
mod schema;

pub use file::{
    ConfigError, Environment, load_manifest, load_toml_table, read_text, read_text_from,
    to_inline_toml, to_toml,
};
pub use import::Import;
pub use schema::{
    Alerts, Certificate, Config, DedupeMode, FILTER_SETTINGS, FileToken, Ingest, LIMIT_SETTINGS,
    Limits, MIN_TOKEN_LENGTH, ProxyLogin, RETRY_SETTINGS, ROUTE_SETTINGS, RawTable, Retention,
    Route, SinkConfig, Smtp, Source, TEMPLATE_SETTINGS, ValidationContext, WILDCARD_SOURCE,
    build_json_schema, get_sink_setting_descriptor, get_source_setting_descriptor,
    is_credential_key, is_readable_sink_key, is_readable_source_key, is_rule_key, iter_sink_names,
    validate_name, validate_source_name,
};
