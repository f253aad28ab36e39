//! Measures the CPU time per event for each provider, each sink type, and HTTPS.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use hookrelay_model::SettingsReader;
use hookrelay_providers::Provider;
use serde_json::{Map, Value, json};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{ClientConfig, RootCertStore, ServerConfig, client::Resumption, crypto::aws_lc_rs},
};

use super::start_orders_flow;
use crate::{
    Options,
    report::{Table, format_thousands},
    system_under_test::{RelaySetup, SystemUnderTest},
    traffic::{Load, PUBLIC_URL, RequestGenerator, SECRET, Target, discard_server},
};

/// Events to send for each second of `--seconds`.
const EVENTS_PER_RUN_SECOND: usize = 1500;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(120);

/// Rows of name, events per second and CPU microseconds per event. The first row is the baseline.
#[derive(Default)]
struct CostTable(Vec<(String, f64, f64)>);

impl CostTable {
    /// Sends `requests` to `target`, waits until all are delivered and adds a row called `name`.
    async fn measure_requests(
        &mut self,
        name: &str,
        (relay, setup): (&SystemUnderTest, &RelaySetup),
        (target, requests): (&Target, Vec<Vec<u8>>),
        connection_count: u16,
    ) -> Result<()> {
        let api = relay.create_api_client(setup)?;
        let get_stat =
            async |field| anyhow::Ok(api.get_json("/stats").await?[field].as_u64().unwrap_or(0));
        let (delivered_count_before, cpu_time_before, start_time) =
            (get_stat("delivered").await?, relay.read_cpu_time()?, Instant::now());
        target.send_requests(&requests, connection_count).await.with_context(|| name.to_owned())?;
        while get_stat("pending").await? > 0 && start_time.elapsed() < DRAIN_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let (elapsed, cpu_time) = (start_time.elapsed(), relay.read_cpu_time()? - cpu_time_before);
        let (sent_count, delivered_count) =
            (requests.len() as u64, get_stat("delivered").await? - delivered_count_before);
        ensure!(
            delivered_count >= sent_count,
            "{name}: {delivered_count} of {sent_count} events were delivered"
        );
        self.add_row(name, delivered_count, elapsed, cpu_time);
        Ok(())
    }

    fn add_row(&mut self, name: &str, event_count: u64, elapsed: Duration, cpu_time: Duration) {
        let cpu_micros = cpu_time.as_secs_f64() * 1e6 / event_count as f64;
        eprintln!("  {name}: {cpu_micros:.0} µs");
        self.0.push((name.into(), event_count as f64 / elapsed.as_secs_f64(), cpu_micros));
    }

    fn into_table(self, heading: &str, note: &str) -> Table {
        let Some((baseline_name, _, baseline_cpu_micros)) = self.0.first() else {
            return Table::default();
        };
        let mut text = format!(
            "| {heading} | Events/s | CPU/event (µs) | CPU relative to {baseline_name} \
                 |\n|---|--:|--:|--:|"
        );
        for (name, rate, cpu_micros) in &self.0 {
            let (rate, ratio) = (format_thousands(*rate as u64), cpu_micros / baseline_cpu_micros);
            text += &format!("\n| {name} | {rate} | {cpu_micros:.0} | {ratio:.1} |");
        }
        Table::from_text(format!("{text}\n\n{note}"))
    }
}

impl Options {
    fn get_events_per_run(&self) -> usize {
        self.seconds as usize * EVENTS_PER_RUN_SECOND
    }

    fn build_webhook_sink_config(&self, name: &str, url: &str) -> String {
        let settings = self.format_sink_settings();
        format!(
            "[sinks.{name}]\ntype = 'webhook'\nurl = '{url}'\nsecret = '{SECRET}'\n{settings}\n"
        )
    }
}

pub async fn run_providers(options: &Options) -> Result<Table> {
    let generators = Provider::all().map(RequestGenerator::new).collect::<Result<Vec<_>>>()?;
    let sources_config: String = generators
        .iter()
        .map(|generator| generator.build_source_config(generator.provider_name(), "out"))
        .collect();
    let sink_config = options.build_webhook_sink_config(
        "out",
        &format!("http://{}/", discard_server::start_http_server(None).await?),
    );
    let flow = start_orders_flow()?;
    let setup = options
        .build_setup(&flow)
        .with_config_prefix(&format!("public_url = '{PUBLIC_URL}'\n{sources_config}{sink_config}"));
    let (relay, mut cost_table) =
        (SystemUnderTest::start_sqlite_node(options, &setup).await?, CostTable::default());

    let plain_result = relay.measure_load(
        &flow,
        Load::for_count(options.get_events_per_run() as u32, options.connections),
    );
    let plain_result = plain_result.await?;
    cost_table.add_row(
        "plain",
        plain_result.stats.delivered_count,
        plain_result.stats.duration,
        plain_result.cpu_time,
    );
    let target = Target::expecting_success(relay.get_first_intake_address()?);
    for generator in &generators {
        let load = (
            &target,
            generator.generate_requests(generator.provider_name(), options.get_events_per_run())?,
        );
        cost_table
            .measure_requests(
                generator.provider_name(),
                (&relay, &setup),
                load,
                options.connections,
            )
            .await?;
    }
    Ok(cost_table
        .into_table("Provider", "Each provider's sample, signed, with new ids, to one webhook."))
}

pub async fn run_sinks(options: &Options) -> Result<Table> {
    let (http_address, smtp_address) = (
        discard_server::start_http_server(None).await?,
        discard_server::start_smtp_server().await?,
    );
    let (generator, mut config_text) = (RequestGenerator::for_github()?, String::new());
    for sink_type in hookrelay_sinks::list_sink_type_names() {
        let url = match sink_type {
            "smtp" => format!("smtp+plain://{smtp_address}"),
            _ => format!("http://{http_address}/api/webhooks/1/a-token"),
        };
        let settings = build_sink_settings(sink_type, &url, &format!("http://{http_address}"))?;
        config_text += &format!(
            "{}[sinks.{sink_type}]\ntype = '{sink_type}'\n{settings}",
            generator.build_source_config(sink_type, sink_type)
        );
        config_text +=
            &format!("rate = false\ncatch_up = false\n{}\n", options.format_sink_settings());
    }
    let setup = RelaySetup::new(options).with_config_prefix(&config_text);
    let (relay, mut cost_table) =
        (SystemUnderTest::start_sqlite_node(options, &setup).await?, CostTable::default());
    let target = Target::expecting_success(relay.get_first_intake_address()?);
    for sink_type in hookrelay_sinks::list_sink_type_names() {
        let load =
            (&target, generator.generate_requests(sink_type, options.get_events_per_run() / 2)?);
        cost_table.measure_requests(sink_type, (&relay, &setup), load, options.connections).await?;
    }
    Ok(cost_table.into_table("Sink", "GitHub's sample, to a local server, with no rate limit."))
}

/// Returns, as TOML, the subset of the candidate settings that `sink_type` supports.
fn build_sink_settings(sink_type: &str, url: &str, server_url: &str) -> Result<String> {
    let candidates = json!({
        "url": url, "server": server_url, "secret": SECRET, "token": "1:token", "chat_id": "1",
        "room": "!room:example.test", "topic": "topic", "user": "user", "routing_key": "key",
        "from": "relay@example.test", "to": "ops@example.test",
    });
    let mut settings = SettingsReader::new(candidates.clone())?;
    hookrelay_sinks::configure_sink(sink_type, &mut settings)
        .with_context(|| format!("sink {sink_type}"))?;
    let supported_settings = settings
        .known_keys()
        .iter()
        .filter_map(|key| Some(((*key).into(), candidates.get(key)?.clone())));
    let supported_settings: Map<String, Value> = supported_settings.collect();
    let uses_local_url = supported_settings.is_empty()
        || supported_settings.contains_key("url")
        || supported_settings.contains_key("server");
    ensure!(uses_local_url, "sink type {sink_type} has neither a `url` nor a `server` setting");
    Ok(supported_settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect())
}

pub async fn run_https(options: &Options) -> Result<Table> {
    let certified_key =
        rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()])?;
    let (cert, key) = (certified_key.cert.pem(), certified_key.signing_key.serialize_pem());
    let crypto_provider = Arc::new(aws_lc_rs::default_provider());
    let server_config = ServerConfig::builder_with_provider(crypto_provider.clone());
    let server_config = server_config.with_safe_default_protocol_versions()?.with_no_client_auth();
    let server_config = server_config.with_single_cert(
        vec![certified_key.cert.der().clone()],
        certified_key.signing_key.into(),
    )?;
    let mut roots = RootCertStore::empty();
    roots.add(certified_key.cert.der().clone())?;
    let client_config = ClientConfig::builder_with_provider(crypto_provider)
        .with_safe_default_protocol_versions()?;
    let mut client_config = client_config.with_root_certificates(roots).with_no_client_auth();
    client_config.resumption = Resumption::disabled();
    let (acceptor, connector) =
        (TlsAcceptor::from(Arc::new(server_config)), TlsConnector::from(Arc::new(client_config)));

    let generator = RequestGenerator::for_github()?;
    let config_sections = [
        generator.build_source_config("plain", "plain"),
        generator.build_source_config("secure", "secure"),
        options.build_webhook_sink_config(
            "plain",
            &format!("http://{}/", discard_server::start_http_server(None).await?),
        ),
        options.build_webhook_sink_config(
            "secure",
            &format!("https://{}/", discard_server::start_http_server(Some(acceptor)).await?),
        ),
        format!("tls.ca = '''{cert}'''\n"),
    ];
    let listener_config = format!(
        "admin_listen = '127.0.0.1:0'\nadmin_tls = false\n\
         tls.cert = '''{cert}'''\ntls.key = '''{key}'''\n"
    );
    let mut cost_table = CostTable::default();
    for (name, is_inbound_tls, source, keep_alive) in [
        ("HTTP", false, "plain", true),
        ("HTTPS out", false, "secure", true),
        ("HTTPS in", true, "plain", true),
        ("HTTPS both ways", true, "secure", true),
        ("HTTP, a connection for each event", false, "plain", false),
        ("HTTPS in, a handshake for each event", true, "plain", false),
    ] {
        let setup = RelaySetup::new(options).with_config_prefix(&config_sections.concat());
        let setup = if is_inbound_tls { setup.with_config_prefix(&listener_config) } else { setup };
        let relay = SystemUnderTest::start_sqlite_node(options, &setup).await?;
        let tls = is_inbound_tls.then(|| connector.clone());
        let target = Target {
            tls,
            keep_alive,
            ..Target::expecting_success(relay.get_first_intake_address()?)
        };
        let request_count = if keep_alive {
            options.get_events_per_run() * 4
        } else {
            options.get_events_per_run() / 2
        };
        let load = (&target, generator.generate_requests(source, request_count)?);
        cost_table.measure_requests(name, (&relay, &setup), load, options.connections).await?;
    }
    Ok(cost_table
        .into_table("Run", "GitHub's sample. TLS 1.3 with a P-256 certificate, never resumed."))
}
