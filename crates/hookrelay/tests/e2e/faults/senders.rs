//! Simulated webhook senders. Each retries on random nodes until one accepts, and occasionally
//! resends an earlier message.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use reqwest::{Client, RequestBuilder};
use serde_json::Value;
use tokio::{task::JoinSet, time::sleep};

use super::{
    history::History,
    messages::{Message, SourceKind},
};
use crate::{engine::support::expect_string, harness::ADMIN_TOKEN};

const SENDER_SOURCE_KINDS: [SourceKind; 10] = {
    use SourceKind::*;
    [Orders, Orders, Orders, Orders, News, News, Ticks, Ingest, Ingest, Bulk]
};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum SendRate {
    #[default]
    Steady,
    /// No delay between requests, so that a commit is always in progress.
    Unthrottled,
    /// Like `Steady`, and the `SourceKind::Bulk` sender is active too.
    SteadyWithBulk,
    Stopped,
}

/// A node's address and the counts of its responses to the senders.
#[derive(Clone, Default)]
pub struct NodeEndpoint {
    /// `None` while the node is down, because another test may reuse its port.
    pub address: Option<String>,
    pub accepted_count: u64,
    pub unavailable_count: u64,
    pub no_response_count: u64,
}

/// State shared by the senders, the receiver and the fault injector.
#[derive(Default)]
pub struct TrafficState {
    pub history: History,
    pub send_rate: SendRate,
    pub endpoints: Vec<NodeEndpoint>,
    pub in_flight_count: usize,
}

pub fn spawn_senders(
    seed: u64,
    traffic: &Arc<Mutex<TrafficState>>,
    receiver_url: &str,
) -> JoinSet<()> {
    let client = Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(10));
    let client = client.build().unwrap();
    let run_sender = |(source_kind, id)| {
        let (client, traffic, receiver_url) =
            (client.clone(), traffic.clone(), receiver_url.into());
        Sender {
            seed,
            source_kind,
            id,
            rng: Rng::with_seed(seed ^ id),
            client,
            traffic,
            receiver_url,
        }
        .run()
    };
    SENDER_SOURCE_KINDS.into_iter().zip(0..).map(run_sender).collect()
}

struct Sender {
    seed: u64,
    source_kind: SourceKind,
    id: u64,
    rng: Rng,
    client: Client,
    traffic: Arc<Mutex<TrafficState>>,
    receiver_url: String,
}

impl Sender {
    async fn run(mut self) {
        let mut next_number = 0;
        loop {
            let send_rate = self.traffic.lock().send_rate;
            match (send_rate, self.source_kind) {
                (SendRate::Stopped, _) => return,
                (SendRate::Steady | SendRate::Unthrottled, SourceKind::Bulk) => {
                    self.sleep_random_delay(50).await;
                    continue;
                }
                (SendRate::Unthrottled, _) | (SendRate::SteadyWithBulk, SourceKind::Bulk) => {}
                _ => self.sleep_random_delay(100).await,
            }
            let is_resend = next_number > 0 && self.rng.u8(..20) == 0;
            let first_number = if is_resend { self.rng.u64(..next_number) } else { next_number };
            let end_number = first_number
                + if self.source_kind == SourceKind::Ingest { self.rng.u64(1..4) } else { 1 };
            let build_message = |number| Message::new(self.seed, self.source_kind, self.id, number);
            self.send_until_accepted(&Vec::from_iter(
                (first_number..end_number).map(build_message),
            ))
            .await;
            next_number = next_number.max(end_number);
        }
    }

    async fn sleep_random_delay(&mut self, max_delay_ms: u64) {
        sleep(Duration::from_millis(self.rng.u64(..max_delay_ms))).await;
    }

    async fn send_until_accepted(&mut self, messages: &[Message]) {
        for message in messages {
            let sent_messages = &mut self.traffic.lock().history.sent_messages;
            sent_messages.entry(message.name.clone()).or_insert_with(|| message.to_sent_message());
        }
        let response = loop {
            match self.try_send_to_random_node(messages).await {
                Some(response) => break response,
                None => self.sleep_random_delay(100).await,
            }
        };
        let responses = response.as_array().map_or(std::slice::from_ref(&response), Vec::as_slice);
        assert_eq!(responses.len(), messages.len());
        for (message, response) in messages.iter().zip(responses) {
            let sent_messages = &mut self.traffic.lock().history.sent_messages;
            sent_messages
                .get_mut(&message.name)
                .unwrap()
                .event_ids
                .push(expect_string(&response["eventId"]));
        }
    }

    /// Sends `messages` once. Returns the response body if the node accepted them.
    async fn try_send_to_random_node(&mut self, messages: &[Message]) -> Option<Value> {
        let node_index = self.rng.usize(..self.traffic.lock().endpoints.len());
        let address = self.traffic.lock().endpoints[node_index].address.clone()?;
        self.traffic.lock().in_flight_count += 1;
        let round_trip = async {
            let response = self.build_request(&address, messages).send().await?;
            reqwest::Result::Ok((response.status().as_u16(), response.bytes().await?))
        };
        let response = round_trip.await;
        let mut traffic = self.traffic.lock();
        traffic.in_flight_count -= 1;
        let endpoint = &mut traffic.endpoints[node_index];
        match response {
            Ok((200 | 202, body)) => {
                endpoint.accepted_count += 1;
                return Some(serde_json::from_slice(&body).unwrap());
            }
            Ok((503, _)) => endpoint.unavailable_count += 1,
            // On an overloaded machine, a sender can be slow enough to get a 408.
            Ok((408, _)) | Err(_) => endpoint.no_response_count += 1,
            Ok(unexpected_response) => {
                panic!("unexpected response to {}: {unexpected_response:?}", messages[0].name)
            }
        }
        None
    }

    fn build_request(&self, address: &str, messages: &[Message]) -> RequestBuilder {
        if self.source_kind == SourceKind::Ingest {
            let format_item = |Message { name, receiver_paths: paths, body, .. }: &Message| {
                let (url, payload) = (self.receiver_url.clone() + &paths[0], str::from_utf8(body));
                let payload = payload.unwrap();
                format!(r#"{{"id":"{name}","url":"{url}","secret":"s3cret","payload":{payload}}}"#)
            };
            let items = Vec::from_iter(messages.iter().map(format_item)).join(",");
            let body = if messages.len() > 1 { format!("[{items}]") } else { items };
            let request = self.client.post(format!("http://{address}/ingest"));
            return request.bearer_auth(ADMIN_TOKEN).body(body);
        }
        let Message { name, content_type, body, .. } = &messages[0];
        let request = self.client.post(format!("http://{address}/hooks/{:?}", self.source_kind));
        let request = request.header("x-event-id", name).header("x-sender-id", self.id);
        request.header("content-type", *content_type).body(body.clone())
    }
}
