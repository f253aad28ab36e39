//! The checks of `hookrelay doctor`. They do not need a running relay, and connect only to
//! configured addresses.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use hookrelay_api_types::CheckResult;
use hookrelay_config::{Certificate, Config, SinkConfig};
use hookrelay_model::{
    Description, ErrorKind, EventId, Interval, Payload, SignalCode, Time, policy::AddressFilter,
};
use hookrelay_registry::{ConfigureError, Keyring, Registry};
use hookrelay_sinks::{ConnectionSettings, Message, Outbound};
use hookrelay_store::{DiskSpace, Store};
use hookrelay_transport::{ConnectionPolicy, Transport, redact_and_truncate};

use tokio::time::{Instant, timeout};

use crate::{clock::Clock, maintenance::try_select_store_key, telemetry::Signals};

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_SINK_CHECKS: usize = 64;
/// Providers typically tolerate five minutes of skew in signature timestamps.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(1);
const DAMAGE_HINT: &str = "check the disk, then restore a backup or repair the database; see \
     \"Repair a damaged database\" in docs/backups.md";
const CLOCK_HINT: &str = "turn on time synchronisation, such as `timedatectl set-ntp true`";

/// Runs all checks against a running relay.
pub struct Doctor {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) registry: Registry,
    pub(crate) signals: Arc<Signals>,
    pub(crate) transport: Arc<dyn Transport>,
}

impl Doctor {
    pub async fn run_checks(&self) -> Vec<CheckResult> {
        let (snapshot, transport) = (self.registry.snapshot(), &*self.transport);
        let mut results = check_store(&self.store, Some(&self.keyring), &self.clock).await;
        if self.signals.is_open(&SignalCode::StoreDamaged.into()) {
            let message = "the signal `store-damaged` is open; the log has the cause";
            results.push(CheckResult::failed("integrity", message, DAMAGE_HINT));
        } else {
            // A long read prevents SQLite from resetting its WAL.
            results.extend(
                timeout(CHECK_TIMEOUT, check_integrity(&self.store)).await.unwrap_or_else(|_| {
                    let message = "no damage was found in 10 s; stop the relay to check every page";
                    Some(CheckResult::ok("integrity", message))
                }),
            );
        }
        results.extend(self.store.get_disk_space().map(check_disk));
        results.push(check_alerts(&snapshot.to_merged_config()));
        for (topic, record) in self.store.alerts().list_alerts().await.unwrap_or_default() {
            let message = record.error.map(|error| {
                format!("the last alert on {topic} was not delivered to any sink: {error}")
            });
            let hint = "fix that sink, or add another to `alerts.sinks`";
            results.extend(message.map(|message| CheckResult::warning("alerts", message, hint)));
        }
        results.extend(check_certificates(&snapshot.config));
        results.extend(check_public_url(&snapshot.config, transport).await);
        let sinks = snapshot.sinks().map(|sink| (&*sink.config, &sink.connection_policy));
        results.extend(check_sinks(sinks.collect(), transport).await);
        results
    }
}

/// Checks that the store is writable, that the encryption key matches it, and that the clock is
/// correct.
pub async fn check_store(
    store: &Store,
    keyring: Option<&Keyring>,
    clock: &Clock,
) -> Vec<CheckResult> {
    let query_future = async {
        let started_at = Instant::now();
        store.metadata().check_writable(clock.now()).await?;
        let write_duration = started_at.elapsed();
        let has_key = match keyring {
            Some(keyring) => try_select_store_key(store, keyring).await?,
            None => true,
        };
        Ok::<_, hookrelay_store::StoreError>((
            write_duration,
            has_key,
            store.history().get_max_row_id().await?,
        ))
    };
    let hint = "check that the database is running, has free disk space, and is not locked by another \
         program";
    let (write_duration, has_key, newest_row_id) = match timeout(CHECK_TIMEOUT, query_future).await
    {
        Ok(Ok(values)) => values,
        Ok(Err(error)) => return vec![CheckResult::failed("store", error, hint)],
        Err(_) => {
            return vec![CheckResult::failed(
                "store",
                "the database did not respond within 10 s",
                hint,
            )];
        }
    };
    let mut results =
        vec![CheckResult::ok("store", format_args!("a synced write took {write_duration:.1?}"))];
    results.extend(keyring.map(|_| match has_key {
        true => CheckResult::ok("secrets", "the encryption key matches the store"),
        false => CheckResult::failed(
            "secrets",
            "the encryption key does not match the store",
            &ConfigureError::WrongKey.to_string(),
        ),
    }));
    // On PostgreSQL the relay's clock follows the database's.
    let system_time = Clock::default().now();
    let clock_lag = EventId::time_from_row_id(newest_row_id).duration_since(clock.now());
    results.push(if clock_lag > MAX_CLOCK_SKEW {
        let message = format!("the clock is {} behind the newest event", Interval(clock_lag));
        CheckResult::failed("clock", message, CLOCK_HINT)
    } else {
        check_clock_skew(system_time, clock.now(), "the database")
            .unwrap_or(CheckResult::ok("clock", system_time))
    });
    results
}

/// Returns `None` on PostgreSQL.
pub async fn check_integrity(store: &Store) -> Option<CheckResult> {
    match store.check_integrity().await {
        Ok(was_checked) => {
            was_checked.then(|| CheckResult::ok("integrity", "every database page is valid"))
        }
        Err(error) => Some(CheckResult::failed("integrity", error, DAMAGE_HINT)),
    }
}

fn check_clock_skew(local_time: Time, remote_time: Time, remote_name: &str) -> Option<CheckResult> {
    let skew = local_time.duration_since(remote_time).max(remote_time.duration_since(local_time));
    let message = format!("the clock differs by {} from that of {remote_name}", Interval(skew));
    (skew > MAX_CLOCK_SKEW).then(|| CheckResult::failed("clock", message, CLOCK_HINT))
}

pub fn check_disk(disk_space: DiskSpace) -> CheckResult {
    let message = format!(
        "{} MiB of {} MiB are free",
        disk_space.free_bytes >> 20,
        disk_space.total_bytes >> 20
    );
    match disk_space.is_low() {
        true => CheckResult::failed("disk", message, "free disk space, or set `retention`"),
        false => CheckResult::ok("disk", message),
    }
}

pub fn check_alerts(config: &Config) -> CheckResult {
    if let Some(error) = config.find_unknown_alert_sinks().next() {
        let hint = "correct `alerts.sinks`, or add the sink. A sink created through the API is \
             visible only while the relay is running";
        return CheckResult::warning("alerts", error, hint);
    }
    let is_non_log_sink = |name: &&String| {
        config
            .sinks
            .get(*name)
            .is_some_and(|sink| !matches!(render_sample_request(sink), Some(Outbound::Log(_))))
    };
    let alert_sinks: Vec<_> =
        config.alerts.sink_names.iter().filter(is_non_log_sink).map(String::as_str).collect();
    let is_routed = |name: &str| {
        config
            .sources
            .values()
            .flat_map(|source| &source.routes)
            .any(|route| route.sink_name == name)
    };
    match alert_sinks[..] {
        [] => {
            let hint = r#"configure a monitored sink: alerts = { sinks = ["NAME"] }"#;
            CheckResult::warning(
                "alerts",
                "`alerts.sinks` has no sink other than a log sink, so alerts are not delivered",
                hint,
            )
        }
        [sink_name] if is_routed(sink_name) => {
            let message = format!("no alert is delivered when `{sink_name}` itself fails");
            CheckResult::warning("alerts", message, "add a second sink to `alerts.sinks`")
        }
        _ => {
            CheckResult::ok("alerts", format_args!("alerts are sent to {}", alert_sinks.join(", ")))
        }
    }
}

/// Renewal is usually due when a third of the validity period remains, so this warns at a sixth.
pub fn check_certificates(config: &Config) -> Vec<CheckResult> {
    let (tls, now) = (config.tls.as_ref(), Clock::default().now());
    let admin_certificate = config.admin_tls.as_ref().filter(|admin_tls| {
        tls.is_none_or(|public_tls| public_tls.certified_key.cert != admin_tls.certified_key.cert)
    });
    let smtp_certificate = config.smtp.as_ref().and_then(|smtp| smtp.tls.as_ref());
    let hint = "renew the certificate; the relay reloads its files automatically";
    let check_certificate = |(config_key, certificate): (_, Option<&Certificate>)| {
        let Certificate { issued_at, expires_at, .. } = certificate?;
        let warning_threshold =
            (expires_at.duration_since(*issued_at) / 6).min(Duration::from_hours(30 * 24));
        let message = format!("the certificate expires at {expires_at}");
        Some(match expires_at.duration_since(now) {
            Duration::ZERO => CheckResult::failed(
                config_key,
                format_args!("the certificate expired at {expires_at}"),
                hint,
            ),
            remaining_validity if remaining_validity < warning_threshold => {
                CheckResult::warning(config_key, message, hint)
            }
            _ => CheckResult::ok(config_key, message),
        })
    };
    [("tls", tls), ("admin_tls", admin_certificate), ("smtp.tls", smtp_certificate)]
        .into_iter()
        .filter_map(check_certificate)
        .collect()
}

/// Requests `/health` at `public_url`, and compares the response's `Date` header with the local
/// clock.
async fn check_public_url(config: &Config, transport: &dyn Transport) -> Vec<CheckResult> {
    const CHECK_NAME: &str = "public_url";
    let Some((public_url, health_url)) =
        config.public_url.as_ref().zip(config.build_public_url("/health"))
    else {
        let hint = r#"set `public_url = "https://…"` to the address that senders call"#;
        return vec![CheckResult::warning(CHECK_NAME, "`public_url` is not set", hint)];
    };
    let request_future = async {
        let request = http::Request::get(&health_url)
            .body(Default::default())
            .map_err(|error| error.to_string())?;
        let policy = ConnectionPolicy::new(AddressFilter::Trusted, &ConnectionSettings::default())?;
        let response =
            transport.send(Outbound::Http(request), &policy, Instant::now() + CHECK_TIMEOUT);
        response.await.map_err(|error| error.message)
    };
    let hint = "check DNS, the certificate, and that the proxy passes this address to `listen`";
    let response = match request_future.await {
        Ok(response) => response,
        Err(error) => {
            return vec![CheckResult::failed(
                CHECK_NAME,
                format_args!("{health_url}: {error}"),
                hint,
            )];
        }
    };
    let body = response.parse_json();
    let result = if body["ok"] != true || body["status"] != "ok" {
        CheckResult::failed(
            CHECK_NAME,
            format_args!(
                "{health_url} returned HTTP {}, which is not hookrelay's health response",
                response.status
            ),
            hint,
        )
    } else if public_url.scheme() == "http" {
        CheckResult::warning(
            CHECK_NAME,
            format_args!("{public_url} is reachable, without TLS"),
            "serve it over https://",
        )
    } else {
        CheckResult::ok(CHECK_NAME, format_args!("{public_url} is reachable"))
    };
    let date = response.get_header("date").and_then(Time::from_http_date);
    let skew = date.and_then(|date| check_clock_skew(Clock::default().now(), date, CHECK_NAME));
    [result].into_iter().chain(skew).collect()
}

/// Opens a connection to each of `sinks` without sending a request.
pub async fn check_sinks(
    mut sinks: Vec<(&SinkConfig, &ConnectionPolicy)>,
    transport: &dyn Transport,
) -> Vec<CheckResult> {
    sinks.sort_by_key(|(config, _)| &config.name);
    let checks: Vec<_> =
        sinks.into_iter().map(|(config, policy)| check_sink(config, policy, transport)).collect();
    stream::iter(checks).buffered(MAX_CONCURRENT_SINK_CHECKS).collect().await
}

async fn check_sink(
    config: &SinkConfig,
    policy: &ConnectionPolicy,
    transport: &dyn Transport,
) -> CheckResult {
    let check_name = format!("sink {}", config.name);
    let Some(outbound) =
        render_sample_request(config).filter(|outbound| !matches!(outbound, Outbound::Log(_)))
    else {
        return CheckResult::ok(&check_name, "the sink has no network address to check");
    };
    let deadline = Instant::now() + config.limits.timeout.min(CHECK_TIMEOUT);
    let Err(error) = transport.test_connection(outbound, policy, deadline).await else {
        return CheckResult::ok(&check_name, "the sink accepts connections");
    };
    let hint = match error.kind {
        ErrorKind::Dns => "check the host's spelling, and this machine's DNS",
        ErrorKind::Tls => "check its certificate; for a private one, set the sink's `tls.ca`",
        ErrorKind::Proxy => "check HTTPS_PROXY and NO_PROXY",
        ErrorKind::Blocked => "use a public address, or define the sink in the config file",
        _ => "check that the receiver runs, its port, and any firewall in between",
    };
    CheckResult::failed(
        &check_name,
        redact_and_truncate(error.message.as_bytes(), config.sink.secrets()),
        hint,
    )
}

/// Renders an empty message, to obtain the sink's destination address.
fn render_sample_request(config: &SinkConfig) -> Option<Outbound> {
    let (event_id, description, payload) =
        (EventId { row_id: 0, nonce: 0 }, Description::default(), Payload::default());
    config
        .sink
        .render(&Message::from_relay(event_id, &config.name, &description, &payload, Time(0)))
        .ok()
}
