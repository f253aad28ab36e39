//! Measures email intake over SMTP.

use anyhow::Result;

use super::start_receiver;
use crate::{
    Options,
    report::{Table, format_thousands},
    system_under_test::RelaySetup,
    traffic::{Corpus, EventFlow, IntakeEndpoint, Load, Receiver, ResponseMode},
};

const SOURCE_SETTINGS: &str =
    "allowed_senders = ['@status.example']\nprimary_link_labels = ['View incident']";

pub async fn run_email(options: &Options) -> Result<Table> {
    let mut table = options.measure_plain_baseline().await?;
    let runs = [
        (Corpus::generate_emails(512, 0), options.build_default_load()),
        (Corpus::generate_emails(1, 20_000_000), Load::for_count(5, 1)),
    ];
    for (corpus, load) in runs {
        let name =
            format!("mail of {} bytes", format_thousands(corpus.compute_mean_bytes() as u64));
        let flow = start_receiver(
            EventFlow::new(IntakeEndpoint::Email, corpus, 1, Receiver::bind(1)?),
            ResponseMode::Immediate,
        )?;
        let setup = RelaySetup::new(options).with_source_and_sinks(
            &flow,
            1,
            SOURCE_SETTINGS,
            &options.format_sink_settings(),
        );
        table.add_row(name, options.measure_relay(&setup, &flow, load).await?);
    }
    table.add_note(
        "Each message has a plain and an HTML body, and is sent over a persistent \
             connection without TLS. Large messages are sent sequentially. Accept latency is \
             measured from MAIL to the last 250."
            .into(),
    );
    Ok(table)
}
