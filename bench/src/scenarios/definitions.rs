//! Measures a relay with many sources and sinks created through the API.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Map, json};

use super::start_orders_flow;
use crate::{
    Options,
    report::{Table, format_percentiles, format_thousands},
    system_under_test::SystemUnderTest,
    traffic::{self, Percentiles},
};

pub async fn run_many_definitions(options: &Options) -> Result<Table> {
    let mut table = options.measure_plain_baseline().await?;
    let flow = start_orders_flow()?;
    let setup = options.build_setup(&flow);
    let relay = SystemUnderTest::start_sqlite_node(options, &setup).await?;
    let call_api = async |route: &str, body| {
        traffic::call_api(relay.get_first_intake_address()?, &setup.admin_token, route, &body).await
    };
    let url = format!("http://{}/idle", flow.receiver.addresses()[0]);
    let sink_settings = json!({ "type": "webhook", "url": url });
    let generate_names = || (0..options.definitions).map(|number| format!("idle-{number}"));
    let sinks: Map<_, _> = generate_names().map(|name| (name, sink_settings.clone())).collect();
    let sources: Map<_, _> =
        generate_names().map(|name| (name.clone(), json!({ "sinks": [name] }))).collect();
    let start_time = Instant::now();
    call_api("POST /manifest", json!({ "sources": sources, "sinks": sinks })).await?;
    let (definition_count, creation_seconds) =
        (format_thousands(options.definitions.into()), start_time.elapsed().as_secs_f64());
    table.add_row(
        format!("{definition_count} of each"),
        relay.measure_load(&flow, options.build_default_load()).await?,
    );

    let apply_changes = async {
        let (mut latency_micros, deadline) =
            (Vec::new(), Instant::now() + Duration::from_secs(options.seconds));
        while Instant::now() < deadline {
            let (number, start_time) = (latency_micros.len(), Instant::now());
            let (route, settings) = match number % 3 {
                0 => ("PATCH /sinks/idle-0", json!({ "timeout": format!("{}s", number + 1) })),
                1 => ("PATCH /sources/idle-0", json!({ "max_body": number + 1000 })),
                _ => ("POST /sinks", sink_settings.clone()),
            };
            let mut body = json!({ "settings": settings });
            if route.starts_with("POST") {
                body["name"] = json!(format!("new-{number}"));
            }
            call_api(route, body).await?;
            latency_micros.push(start_time.elapsed().as_micros().try_into()?);
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(format_percentiles(Percentiles::from_micros(&mut latency_micros)))
    };
    let (run_result, change_latency) =
        tokio::try_join!(relay.measure_load(&flow, options.build_default_load()), apply_changes)?;
    table.add_row("during config changes", run_result);
    table.add_note(format!(
        "One manifest created {definition_count} sources and {definition_count} sinks in {creation_seconds:.1} \
             s. Under load, at five changes per second, a change took {change_latency} ms (p50 \
             / p99)."
    ));
    Ok(table)
}
