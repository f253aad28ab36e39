//! Generates steady traffic for the `shop` config, and verifies its delivery.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::json;
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::harness::{MockReceiver, TestServer, wait_until};

const ORDER_KEY_COUNT: usize = 4;
const REQUEST_INTERVAL: Duration = Duration::from_millis(40);

/// Returns the body of event `number` with order key `key`.
pub fn build_order_body(key: usize, number: u64) -> String {
    json!({ "id": format!("{key}-{number}"), "key": key, "number": number }).to_string()
}

/// Returns the numbers of the events with order key `key` that reached `path`, in arrival order.
pub fn list_received_numbers(receiver: &MockReceiver, path: &str, key: usize) -> Vec<u64> {
    let requests = receiver.requests().into_iter().filter(|request| request.path == path);
    let bodies = requests.map(|request| request.json()).filter(|body| body["key"] == key);
    bodies.map(|body| body["number"].as_u64().unwrap()).collect()
}

/// Runs one task per order key. Each posts to the nodes round-robin and retries an event until a
/// node accepts it.
pub struct LoadGenerator {
    accepted_counts: Arc<[AtomicU64; ORDER_KEY_COUNT]>,
    target_urls: Arc<Mutex<Vec<String>>>,
    stop_token: CancellationToken,
    sender_tasks: JoinSet<()>,
}

impl LoadGenerator {
    pub fn start(nodes: &[TestServer]) -> Self {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let client = client.timeout(Duration::from_secs(1)).build().unwrap();
        let (accepted_counts, target_urls, stop_token, sender_tasks) = Default::default();
        let mut generator = Self { accepted_counts, target_urls, stop_token, sender_tasks };
        generator.set_targets(nodes);
        for key in 0..ORDER_KEY_COUNT {
            let (target_urls, client) = (generator.target_urls.clone(), client.clone());
            let (accepted_counts, stop_token) =
                (generator.accepted_counts.clone(), generator.stop_token.clone());
            generator.sender_tasks.spawn(async move {
                for request_index in key.. {
                    let url =
                        target_urls.lock().iter().cycle().nth(request_index).cloned().unwrap();
                    let body = build_order_body(key, accepted_counts[key].load(Relaxed));
                    let response = client.post(url).body(body).send().await;
                    if response.is_ok_and(|response| response.status() == 200) {
                        accepted_counts[key].fetch_add(1, Relaxed);
                        if stop_token.is_cancelled() {
                            return;
                        }
                    }
                    sleep(REQUEST_INTERVAL).await;
                }
            });
        }
        generator
    }

    pub fn set_targets(&self, nodes: &[TestServer]) {
        *self.target_urls.lock() = nodes.iter().map(|node| node.url("/hooks/shop")).collect();
    }

    /// Returns the number of accepted events per order key.
    pub fn get_accepted_counts(&self) -> [u64; ORDER_KEY_COUNT] {
        self.accepted_counts.each_ref().map(|count| count.load(Relaxed))
    }

    /// Waits until `erp` receives an event that had not been posted when this was called.
    pub async fn wait_for_new_delivery(&self, receiver: &MockReceiver) {
        let future_number = self.get_accepted_counts()[0] + 3;
        let poll_delivery = async || {
            list_received_numbers(receiver, "/erp", 0).contains(&future_number).then_some(())
        };
        wait_until("a new event to be delivered", poll_delivery).await;
    }

    /// Asserts that every event was stored once and reached both sinks, in order for `erp`. Returns
    /// the number of duplicate requests.
    pub async fn stop_and_verify(mut self, node: &TestServer, receiver: &MockReceiver) -> usize {
        self.stop_token.cancel();
        while self.sender_tasks.join_next().await.is_some() {}
        let delivery_count = 2 * self.get_accepted_counts().iter().sum::<u64>();
        node.wait_for_stats(json!({ "pending": 0, "delivered": delivery_count, "dead": 0 })).await;

        for (key, count) in self.get_accepted_counts().into_iter().enumerate() {
            let mut erp_numbers = list_received_numbers(receiver, "/erp", key);
            let mut seen_numbers = HashSet::new();
            erp_numbers.retain(|number| seen_numbers.insert(*number));
            let mut audit_numbers = list_received_numbers(receiver, "/audit", key);
            audit_numbers.sort_unstable();
            audit_numbers.dedup();
            let expected_numbers: Vec<_> = (0..count).collect();
            assert_eq!(
                [erp_numbers, audit_numbers],
                [expected_numbers.clone(), expected_numbers],
                "key {key}"
            );
        }
        receiver.requests().len() - delivery_count as usize
    }
}
