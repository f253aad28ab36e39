//! Collects libpq's connection parameters from the URL, the service file and the `PG*` variables,
//! in that order of precedence. Errors never include a value, because a malformed URL may contain
//! the password anywhere.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt::Display,
    path::PathBuf,
    str::FromStr,
};

use super::url::parse_url;
use crate::StoreError;

/// The parameters of libpq 18, each with its environment variable if it has one.
const LIBPQ_PARAMETERS: [(&str, &str); 50] = [
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("client_encoding", "PGCLIENTENCODING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssdelegation", "PGGSSDELEGATION"),
    ("gssencmode", "PGGSSENCMODE"),
    ("gsslib", "PGGSSLIB"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("krbsrvname", "PGKRBSRVNAME"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("oauth_client_id", ""),
    ("oauth_client_secret", ""),
    ("oauth_issuer", ""),
    ("oauth_scope", ""),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("replication", ""),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("scram_client_key", ""),
    ("scram_server_key", ""),
    ("service", "PGSERVICE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcompression", "PGSSLCOMPRESSION"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslkeylogfile", ""),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];

/// Aliases, and the parameters of other drivers that occur in the URLs of Prisma and of hosting
/// providers. The latter are ignored, unless they are in `RESTRICTIONS`.
const OTHER_PARAMETERS: [&str; 14] = [
    "connection_limit",
    "keepalives_retries",
    "pgbouncer",
    "pool",
    "pool_timeout",
    "requiressl",
    "schema",
    "socket_timeout",
    "ssl",
    "sslaccept",
    "sslidentity",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
];

/// Parameters that request something unsupported unless they have one of `accepted_values`.
struct Restriction {
    names: &'static [&'static str],
    accepted_values: &'static [&'static str],
    /// Completes a sentence about the parameter.
    problem: &'static str,
}

const RESTRICTIONS: [Restriction; 15] = [
    Restriction {
        names: &["target_session_attrs"],
        accepted_values: &["any", "read-write", "primary", "prefer-standby"],
        problem: "must allow a server that accepts writes; use read-write",
    },
    Restriction {
        names: &["gssencmode"],
        accepted_values: &["disable", "prefer"],
        problem: "must be disable or prefer, because GSSAPI is not supported; \
                  encrypt with sslmode=verify-full",
    },
    Restriction {
        names: &["require_auth"],
        accepted_values: &[""],
        problem: "is not supported; use channel_binding=require, which requires SCRAM over TLS",
    },
    Restriction {
        names: &["requirepeer"],
        accepted_values: &[""],
        problem: "is not supported; remove it, and use a socket directory that only the server's \
                  user can write to",
    },
    Restriction {
        names: &["sslcrl", "sslcrldir"],
        accepted_values: &[""],
        problem: "is not supported, because revocation lists are not checked; remove it",
    },
    Restriction {
        names: &["sslpassword"],
        accepted_values: &[""],
        problem: "is not supported; remove it, and decrypt sslkey with `openssl pkey`",
    },
    Restriction {
        names: &["sslkeylogfile"],
        accepted_values: &[""],
        problem: "is not supported; remove it",
    },
    Restriction {
        names: &[
            "oauth_client_id",
            "oauth_client_secret",
            "oauth_issuer",
            "oauth_scope",
            "scram_client_key",
            "scram_server_key",
        ],
        accepted_values: &[""],
        problem: "is not supported; authenticate with a password or with sslcert",
    },
    Restriction {
        names: &["replication"],
        accepted_values: &["", "0", "false", "no", "off"],
        problem: "is not supported, because hookrelay needs a regular session; remove it",
    },
    Restriction {
        names: &["min_protocol_version"],
        accepted_values: &["3.0"],
        problem: "must be 3.0, the only supported version",
    },
    Restriction {
        names: &["max_protocol_version"],
        accepted_values: &["3.0", "3.2", "latest"],
        problem: "must be 3.0, 3.2 or latest",
    },
    Restriction {
        names: &["schema"],
        accepted_values: &["public"],
        problem: "is specific to Prisma; write options=-csearch_path%3DSCHEMA",
    },
    Restriction {
        names: &["sslaccept"],
        accepted_values: &["accept_invalid_certs"],
        problem: "is specific to Prisma; use sslmode=verify-full",
    },
    Restriction {
        names: &["sslidentity"],
        accepted_values: &[""],
        problem: "is specific to Prisma; set sslcert and sslkey to PEM files",
    },
    Restriction {
        names: &["ssl"],
        accepted_values: &["true"],
        problem: "must be true; or use sslmode",
    },
];

struct Parameter {
    /// UTF-8, except for `password`.
    value: Vec<u8>,
    /// Where the parameter is set, for error messages.
    origin: &'static str,
}

pub struct Parameters {
    by_name: HashMap<&'static str, Parameter>,
    home_directory: Option<PathBuf>,
}

impl Parameters {
    /// `get_variable` returns the value of an environment variable.
    pub fn collect(
        url: &str,
        home_directory: Option<PathBuf>,
        get_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, StoreError> {
        let get_variable = |name: &str| get_variable(name).filter(|value| !value.is_empty());
        let pairs = parse_url(url, |name| find_known_name(name).is_some()).ok_or_else(|| {
            StoreError::Configuration(
                "the database URL is malformed; write \
                 postgres://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, with the password \
                 percent-encoded, and check the parameter names"
                    .into(),
            )
        })?;
        let mut parameters = Self { by_name: HashMap::new(), home_directory };
        // The last occurrence in the URL takes precedence.
        for (name, value) in pairs.into_iter().rev() {
            parameters.add_if_absent(&name, value, "the database URL")?;
        }
        parameters.add_variable("service", "PGSERVICE", get_variable)?;
        for (name, value) in parameters.read_service(get_variable)? {
            parameters.add_if_absent(&name, value.into(), "the service file")?;
        }
        for (name, variable) in LIBPQ_PARAMETERS.into_iter().filter(|entry| !entry.1.is_empty()) {
            parameters.add_variable(name, variable, get_variable)?;
        }
        if parameters.get_text("sslmode").is_none() {
            parameters.add_variable("requiressl", "PGREQUIRESSL", get_variable)?;
        }
        parameters.check_restrictions()?;
        Ok(parameters)
    }

    fn add_variable(
        &mut self,
        name: &str,
        variable: &'static str,
        get_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(), StoreError> {
        get_variable(variable)
            .map_or(Ok(()), |value| self.add_if_absent(name, value.into(), variable))
    }

    fn add_if_absent(
        &mut self,
        name: &str,
        value: Vec<u8>,
        origin: &'static str,
    ) -> Result<(), StoreError> {
        let name = if name == "keepalives_retries" { "keepalives_count" } else { name };
        let name = find_known_name(name).ok_or_else(|| {
            StoreError::Configuration(format!(
                "{origin} has the unknown parameter {name:?}; remove it, or use libpq's name for it"
            ))
        })?;
        let is_valid =
            !value.contains(&0) && (name == "password" || str::from_utf8(&value).is_ok());
        if let Entry::Vacant(entry) = self.by_name.entry(name) {
            entry.insert(Parameter { value, origin });
            if !is_valid {
                return Err(self.build_error(name, "must be UTF-8 without NUL characters"));
            }
        }
        Ok(())
    }

    /// Returns the parameters in the section that `service` names, from the first service file that
    /// has that section.
    fn read_service(
        &self,
        get_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<(String, String)>, StoreError> {
        let Some(service) = self.get_text("service") else { return Ok(Vec::new()) };
        let user_path = get_variable("PGSERVICEFILE").map(PathBuf::from);
        let user_path = user_path.or_else(|| self.get_home_path(".pg_service.conf"));
        let system_directory = get_variable("PGSYSCONFDIR");
        let system_directory = system_directory.as_deref().unwrap_or("/etc/postgresql-common");
        let system_path = PathBuf::from(system_directory).join("pg_service.conf");
        let header = format!("[{service}]");
        for path in user_path.into_iter().chain([system_path]).filter(|path| path.exists()) {
            let build_file_error = |problem: &dyn Display| {
                let path = path.display();
                StoreError::Configuration(format!("the service file {path} is invalid: {problem}"))
            };
            let text = std::fs::read_to_string(&path).map_err(|error| build_file_error(&error))?;
            let mut lines = text.lines().map(str::trim);
            if lines.any(|line| line.starts_with(&header)) {
                return lines
                    .take_while(|line| !line.starts_with('['))
                    .filter(|line| !line.is_empty() && !line.starts_with('#'))
                    .map(|line| {
                        line.split_once('=').map(|(name, value)| (name.into(), value.into()))
                    })
                    .collect::<Option<_>>()
                    .ok_or_else(|| build_file_error(&"expected NAME=VALUE on each line"));
            }
        }
        Err(self.build_error("service", "is not defined in a service file; set PGSERVICEFILE"))
    }

    fn check_restrictions(&self) -> Result<(), StoreError> {
        for restriction in &RESTRICTIONS {
            for name in restriction.names {
                let value = self.get_text_or_empty(name);
                if value.is_some_and(|value| !restriction.accepted_values.contains(&value)) {
                    return Err(self.build_error(name, restriction.problem));
                }
            }
        }
        Ok(())
    }

    /// `problem` completes a sentence about the parameter `name`.
    pub fn build_error(&self, name: &str, problem: impl Display) -> StoreError {
        let origin =
            self.by_name.get(name).map_or("the database URL", |parameter| parameter.origin);
        StoreError::Configuration(format!("{name} in {origin} {problem}"))
    }

    fn get_text_or_empty(&self, name: &str) -> Option<&str> {
        str::from_utf8(&self.by_name.get(name)?.value).ok()
    }

    /// Returns `None` for an empty value, which selects the default.
    pub fn get_text(&self, name: &str) -> Option<&str> {
        self.get_text_or_empty(name).filter(|text| !text.is_empty())
    }

    pub fn get_password(&self) -> Option<&[u8]> {
        Some(&self.by_name.get("password")?.value[..]).filter(|password| !password.is_empty())
    }

    pub fn get_integer<T: FromStr>(&self, name: &str) -> Result<Option<T>, StoreError> {
        let result = self.get_text(name).map(|text| text.trim().parse()).transpose();
        result.map_err(|_| self.build_error(name, "is not an integer in the valid range"))
    }

    /// Returns the member of `choices` that the parameter `name` selects.
    pub fn get_choice<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, StoreError> {
        let Some(text) = self.get_text_or_empty(name) else { return Ok(None) };
        let choice = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text));
        choice.map(|choice| Some(choice.1)).ok_or_else(|| {
            let values: Vec<_> = choices.iter().map(|choice| choice.0).collect();
            self.build_error(name, format!("must be one of {}", values.join(", ")))
        })
    }

    /// Returns the path in the parameter `name`, or else `default_path` in the home directory if
    /// that file exists.
    pub fn get_path(&self, name: &str, default_path: &str) -> Option<PathBuf> {
        let path = self.get_text(name).map(PathBuf::from);
        path.or_else(|| self.get_home_path(default_path).filter(|path| path.is_file()))
    }

    fn get_home_path(&self, relative_path: &str) -> Option<PathBuf> {
        Some(self.home_directory.as_ref()?.join(relative_path))
    }
}

fn find_known_name(name: &str) -> Option<&'static str> {
    let libpq_names = LIBPQ_PARAMETERS.iter().map(|entry| entry.0);
    libpq_names.chain(OTHER_PARAMETERS).find(|known_name| *known_name == name)
}
