//! The system under test: one node on SQLite or two on PostgreSQL, with senders and a receiver.

use std::{collections::BTreeSet, os::unix::process::ExitStatusExt, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::task::JoinSet;

use super::{
    disk::TestDisk,
    faulty_receiver::FaultyReceiver,
    history::{ContentFingerprint, History, ORDERED_PATH},
    senders::{self, NodeEndpoint, SendRate, TrafficState},
};
use crate::{
    cluster::{
        nodes::create_node_installation,
        servers::{PartitionProxy, Postgres},
    },
    engine::support::build_sink_config,
    harness::{
        DirectConnection, Installation, MockReceiver, TestServer, uses_postgres, wait_until,
    },
};

/// Limits how often the backlog is counted while it drains.
const BACKLOG_POLL_DELAY: Duration = Duration::from_millis(100);

/// Returns the config file. Each `config_version` changes the concurrency limits, one sink URL and
/// one sink name.
fn build_config(receiver: &MockReceiver, config_version: usize) -> String {
    let retry_settings = "timeout = '2s'\nretry = { first = '20ms', max = '200ms' }";
    let settings = format!("{retry_settings}\nconcurrency = {}", [16, 4, 32][config_version % 3]);
    let audit_sink_name = format!("audit-{config_version}");
    let rename_setting = config_version
        .checked_sub(1)
        .map(|previous_version| format!("\nrenamed_from = 'audit-{previous_version}'"));
    let build_source_config = |name, sink_names: &[&str], settings| {
        format!("[sources.{name}]\nunauthenticated = true\nsinks = {sink_names:?}\n{settings}\n")
    };
    [
        format!("[ingest]\nallow_networks = ['127.0.0.1']\n{settings}\n"),
        build_source_config(
            "Orders",
            &["erp", &audit_sink_name],
            "routes.erp.order_by = 'headers.x_sender_id'",
        ),
        build_source_config("News", &[&audit_sink_name, "archive"], ""),
        build_source_config("Ticks", &["archive"], "dedupe = false"),
        build_source_config("Bulk", &["archive"], ""),
        build_sink_config(
            "erp",
            &receiver.url(&format!("{ORDERED_PATH}?version={config_version}")),
            &settings,
        ),
        build_sink_config("archive", &receiver.url("/archive"), retry_settings),
        build_sink_config(
            &audit_sink_name,
            &receiver.url("/audit"),
            &(settings + &rename_setting.unwrap_or_default()),
        ),
    ]
    .concat()
}

pub struct Deployment {
    senders: JoinSet<()>,
    pub traffic: Arc<Mutex<TrafficState>>,
    pub receiver: Arc<FaultyReceiver>,
    pub nodes: Vec<TestServer>,
    /// The PostgreSQL server, and the TCP proxy through which the last node connects to it.
    pub postgres: Option<(Postgres, PartitionProxy)>,
    pub disk: TestDisk,
    config_version: usize,
}

impl Deployment {
    pub async fn start() -> Self {
        let (disk, traffic) = (TestDisk::new(), Arc::<Mutex<TrafficState>>::default());
        let receiver = Arc::new(FaultyReceiver::start(&traffic).await);
        let (installations, postgres) = if uses_postgres() {
            let postgres_server = Postgres::create_in(disk.path()).await;
            let proxy = PartitionProxy::start(&postgres_server.url).await;
            (
                vec![
                    create_node_installation(&postgres_server.url),
                    create_node_installation(&proxy.url),
                ],
                Some((postgres_server, proxy)),
            )
        } else {
            let data_directory = disk.path().join("data");
            (
                vec![
                    Installation::new_sqlite()
                        .with_env("HOOKRELAY_DATA", data_directory.to_str().unwrap()),
                ],
                None,
            )
        };
        let config = build_config(&receiver.mock, 0);
        let start_node = async |installation: Installation| {
            installation.with_config(&config).start_server().await
        };
        let nodes = join_all(installations.into_iter().map(start_node)).await;
        let build_endpoint = |node: &TestServer| NodeEndpoint {
            address: Some(node.address.clone()),
            ..NodeEndpoint::default()
        };
        traffic.lock().endpoints = nodes.iter().map(build_endpoint).collect();
        Self {
            senders: JoinSet::new(),
            traffic,
            receiver,
            nodes,
            postgres,
            disk,
            config_version: 0,
        }
    }

    pub fn start_senders(&mut self, seed: u64) {
        self.senders = senders::spawn_senders(seed, &self.traffic, &self.receiver.mock.url(""));
    }

    pub fn set_send_rate(&self, send_rate: SendRate) {
        self.traffic.lock().send_rate = send_rate;
    }

    /// Stops the senders. Each keeps retrying until its current message is accepted.
    pub async fn stop_senders(&mut self) {
        self.set_send_rate(SendRate::Stopped);
        wait_until("the senders to finish", async || {
            while let Some(sender) = self.senders.try_join_next() {
                sender.unwrap();
            }
            self.senders.is_empty().then_some(())
        })
        .await;
    }

    pub async fn kill_node(&mut self, node_index: usize) {
        self.traffic.lock().endpoints[node_index].address = None;
        assert_eq!(self.nodes[node_index].stop(Signal::KILL).await.signal(), Some(9));
    }

    pub async fn restart_killed_nodes(&mut self) {
        for (node_index, node) in self.nodes.iter_mut().enumerate() {
            if self.traffic.lock().endpoints[node_index].address.is_none() {
                *node = node.installation.start_server().await;
                self.traffic.lock().endpoints[node_index].address = Some(node.address.clone());
            }
        }
    }

    pub async fn reload_config(&mut self) {
        self.config_version += 1;
        let config = build_config(&self.receiver.mock, self.config_version);
        join_all(self.nodes.iter().map(|node| node.reload_config(&config))).await;
    }

    /// Waits until a sender gets a 503, which means that the store is not writable.
    pub async fn wait_for_503_response(&self) {
        let count_503_responses = || {
            self.traffic
                .lock()
                .endpoints
                .iter()
                .map(|endpoint| endpoint.unavailable_count)
                .sum::<u64>()
        };
        let initial_count = count_503_responses();
        wait_until("a 503", async || (count_503_responses() > initial_count).then_some(())).await;
    }

    /// Waits until every node has accepted more than 20 further requests.
    pub async fn wait_until_nodes_accept_events(&self) {
        let get_endpoints = || self.traffic.lock().endpoints.clone();
        let initial_endpoints = get_endpoints();
        wait_until("every node to accept events", async || {
            get_endpoints()
                .iter()
                .zip(&initial_endpoints)
                .all(|(current, previous)| current.accepted_count > previous.accepted_count + 20)
                .then_some(())
        })
        .await;
    }

    /// Waits until no delivery is pending, reads every payload back and returns the history.
    pub async fn collect_history(&self) -> History {
        let node = &self.nodes[0];
        // A page of `/deliveries?status=pending` is empty if its rows settle while it is read.
        let database = DirectConnection::open(&node.installation).await;
        // The timeout restarts whenever the backlog shrinks.
        let mut min_pending_count = i64::MAX;
        while min_pending_count > 0 {
            min_pending_count = wait_until("the backlog to shrink", async || {
                tokio::time::sleep(BACKLOG_POLL_DELAY).await;
                let pending_count = database.query_integer("SELECT count(*) FROM queue").await;
                (pending_count < min_pending_count).then_some(pending_count)
            })
            .await;
        }
        let mut history = self.traffic.lock().history.clone();
        let event_ids = BTreeSet::from_iter(history.iter_event_ids().cloned());
        let read_payload = async |event_id: String| {
            let path = format!("/events/{event_id}/raw");
            let poll_payload =
                async || Some(node.get(&path).await).filter(|response| response.status != 503);
            let response = wait_until("a payload", poll_payload).await;
            (response.status == 200).then(|| {
                (event_id, ContentFingerprint::from_headers(&response.headers, &response.body))
            })
        };
        let payloads: Vec<_> =
            stream::iter(event_ids).map(read_payload).buffer_unordered(4).collect().await;
        history.stored_payloads = payloads.into_iter().flatten().collect();
        history
    }
}
