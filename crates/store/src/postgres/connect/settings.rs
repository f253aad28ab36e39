//! Validates the connection parameters, and applies their defaults.

use std::{
    fmt,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio_postgres::Config;

use super::{parameters::Parameters, password_file::read_password, tls::TlsSettings};
use crate::StoreError;

const DEFAULT_PORT: u16 = 5432;

pub struct Host {
    /// A host name, an IP address, or the directory of a Unix socket.
    pub name: String,
    /// From `hostaddr`. If set, `name` is not resolved.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn is_unix_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.name, self.port)
    }
}

pub struct Settings {
    pub hosts: Vec<Host>,
    pub tls: TlsSettings,
    /// The timeout for each address, from the TCP handshake to the first query's result.
    pub connect_timeout: Option<Duration>,
    pub should_shuffle_hosts: bool,
    /// The driver's settings that are the same for all hosts.
    base_config: Config,
    password_path: Option<PathBuf>,
}

impl Settings {
    pub fn from_parameters(parameters: &Parameters) -> Result<Self, StoreError> {
        let tls = TlsSettings::from_parameters(parameters)?;
        let mut base_config = build_base_config(parameters)?;
        tls.apply_to(&mut base_config);
        let load_balancing_modes = [("disable", false), ("random", true)];
        let should_shuffle = parameters.get_choice("load_balance_hosts", &load_balancing_modes)?;
        let password_path = parameters.get_path("passfile", ".pgpass");
        Ok(Self {
            hosts: list_hosts(parameters)?,
            tls,
            connect_timeout: get_positive(parameters, "connect_timeout")?.map(Duration::from_secs),
            should_shuffle_hosts: should_shuffle.unwrap_or(false),
            password_path: password_path.filter(|_| base_config.get_password().is_none()),
            base_config,
        })
    }

    /// Returns the driver's settings for each of `hosts`. Reads the password file, and so blocks.
    pub fn load_host_configs(&self) -> Vec<Config> {
        let load_config = |host: &Host| {
            let mut config = self.base_config.clone();
            config.host(&host.name).port(host.port);
            if let Some(password) = self.find_password(host) {
                config.password(password);
            }
            config
        };
        self.hosts.iter().map(load_config).collect()
    }

    fn find_password(&self, host: &Host) -> Option<String> {
        let (path, config) = (self.password_path.as_ref()?, &self.base_config);
        let is_default_socket = host.name == get_default_socket_directory();
        let host_name = if is_default_socket { "localhost" } else { &host.name };
        let port = host.port.to_string();
        read_password(path, [host_name, &port, config.get_dbname()?, config.get_user()?])
            .inspect_err(|error| {
                tracing::warn!(%error, "ignoring the password file {}", path.display());
            })
            .ok()?
    }
}

fn build_base_config(parameters: &Parameters) -> Result<Config, StoreError> {
    let user = match parameters.get_text("user") {
        Some(user) => user.to_owned(),
        None => whoami::username().map_err(|_| parameters.build_error("user", "is missing"))?,
    };
    let application_name = parameters.get_text("application_name");
    let application_name = application_name.or(parameters.get_text("fallback_application_name"));
    let get_seconds = |name, default| {
        get_positive(parameters, name).map(|value| Duration::from_secs(value.unwrap_or(default)))
    };
    let keepalive_count = parameters.get_integer("keepalives_count")?.filter(|count| *count > 0);
    let mut config = Config::new();
    config
        .dbname(parameters.get_text("dbname").unwrap_or(&user))
        .user(user)
        .application_name(application_name.unwrap_or("hookrelay"))
        .keepalives(parameters.get_integer::<i32>("keepalives")? != Some(0))
        .keepalives_idle(get_seconds("keepalives_idle", 30)?)
        .keepalives_interval(get_seconds("keepalives_interval", 10)?)
        .keepalives_retries(keepalive_count.unwrap_or(3));
    if let Some(timeout_ms) = get_positive(parameters, "tcp_user_timeout")? {
        config.tcp_user_timeout(Duration::from_millis(timeout_ms));
    }
    if let Some(password) = parameters.get_password() {
        config.password(password);
    }
    if let Some(options) = parameters.get_text("options") {
        config.options(options);
    }
    Ok(config)
}

/// Returns `None` for zero or a negative number, which selects the default.
fn get_positive(parameters: &Parameters, name: &str) -> Result<Option<u64>, StoreError> {
    let value = parameters.get_integer::<i32>(name)?;
    Ok(value.filter(|value| *value > 0).map(|value| value.unsigned_abs().into()))
}

/// libpq's default depends on its build: Linux distributions use the first directory.
fn get_default_socket_directory() -> &'static str {
    Some("/var/run/postgresql").filter(|path| Path::new(path).is_dir()).unwrap_or("/tmp")
}

fn list_hosts(parameters: &Parameters) -> Result<Vec<Host>, StoreError> {
    let [names, addresses, ports] = ["host", "hostaddr", "port"]
        .map(|name| parameters.get_text(name).map_or(Vec::new(), |list| list.split(',').collect()));
    let host_count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(parameters.build_error("hostaddr", "must have one address for each host"));
    }
    if ports.len() > 1 && ports.len() != host_count {
        return Err(parameters.build_error("port", "must have one number, or one for each host"));
    }
    let build_host = |index| {
        let [name, address, port] =
            [names.get(index), addresses.get(index), ports.get(index).or(ports.first())]
                .map(|text| text.copied().filter(|text| !text.is_empty()));
        let name = name.or(address).unwrap_or_else(|| get_default_socket_directory());
        if name.starts_with('@') {
            let problem = "is an abstract socket, which is not supported; use a socket directory";
            return Err(parameters.build_error("host", problem));
        }
        let address = address.map(str::parse).transpose();
        let port = port.map_or(Some(DEFAULT_PORT), |port| port.trim().parse().ok());
        Ok(Host {
            name: name.into(),
            address: address
                .map_err(|_| parameters.build_error("hostaddr", "must be an IP address"))?,
            port: port
                .filter(|port| *port > 0)
                .ok_or_else(|| parameters.build_error("port", "must be from 1 to 65535"))?,
        })
    };
    (0..host_count).map(build_host).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_settings(url: &str) -> Result<Settings, StoreError> {
        Settings::from_parameters(&Parameters::collect(url, None, |_| None)?)
    }

    #[test]
    fn url_forms_select_hosts_and_ports() {
        let default_host = format!("{} port 5432", get_default_socket_directory());
        for (url, expected_hosts) in [
            ("postgres://", default_host.as_str()),
            (
                "postgres://me@[::1]:5433,two,[::2]/relay",
                "::1 port 5433|two port 5432|::2 port 5432",
            ),
            ("postgres://me@%2Frun%2Fdb:6000/relay", "/run/db port 6000"),
            ("postgres://me@unused/relay?host=one,two&port=7", "one port 7|two port 7"),
            ("postgres://one?application_name=a@b", "one port 5432"),
            ("postgres://me:p?a=b@one/relay", "one port 5432"),
        ] {
            let hosts = parse_settings(url).unwrap().hosts;
            let hosts: Vec<_> = hosts.iter().map(Host::to_string).collect();
            assert_eq!(hosts.join("|"), expected_hosts, "{url}");
        }
    }

    #[test]
    fn tcp_parameters_reach_the_driver() {
        let query =
            "keepalives_idle=7&keepalives_interval=8&keepalives_count=9&tcp_user_timeout=10";
        let config = parse_settings(&format!("postgres://me@one?{query}")).unwrap().base_config;
        assert_eq!(config.get_keepalives_idle(), Duration::from_secs(7));
        assert_eq!(config.get_keepalives_interval(), Some(Duration::from_secs(8)));
        assert_eq!(config.get_keepalives_retries(), Some(9));
        assert_eq!(config.get_tcp_user_timeout(), Some(&Duration::from_millis(10)));
    }

    #[test]
    fn fragment_of_unencoded_password_is_not_reported_as_parameter_name() {
        for url in [
            "postgres://me:a@b?SECRET=c@one/relay",
            "postgres://me:1/b?SECRET=c&d=e@one/relay",
            "postgres://me@one/relay?password=a&SECRET=b",
        ] {
            let message = parse_settings(url).err().unwrap().to_string();
            assert!(!message.contains("SECRET"), "{message}");
        }
    }

    #[test]
    fn fuzz_errors_do_not_leak_url() {
        let samples = [
            "postgres://me:SECRET@db.example:5432/relay?sslmode=require&application_name=a@b",
            "postgresql://me:p@SECRET%3F@one,[::1]:5433/relay?connect_timeout=3",
            "postgres:///relay?host=/run/postgresql&password=SECRET&sslmode=disable",
        ];
        hookrelay_fuzz::fuzz_text(1000, &samples, |url| {
            let error = parse_settings(url).err().map(|error| error.to_string());
            assert!(error.as_ref().is_none_or(|text| !text.contains("SECRET")), "{error:?}");
            error.is_none()
        });
    }
}
