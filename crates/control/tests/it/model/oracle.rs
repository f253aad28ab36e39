//! The expected state of every delivery. It is derived from the operations and from what the
//! receivers got, and is compared with what the API reports.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    time::Duration,
};

use hookrelay_api_types::{DeliveryView, ReplayOptions, SignalView};
use hookrelay_model::{DeliveryId, EventId, Reason, SignalCode, Status};
use tokio::time::Instant;

use super::{
    receiver::{Request, Response},
    topology::{
        ConfigChange, FINAL_STATUSES, MAX_ATTEMPTS, OrderKey, PRIVATE_TEXT, SINK_COUNT,
        SOURCE_COUNT, Topology, build_payload, compute_order_key, format_templated_title,
        format_title,
    },
};

/// How often the relay looks for the deliveries of removed sinks, whatever `stale_after` is.
const MISSING_SINK_CHECK_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug)]
pub enum Invariant {
    /// A delivery is `delivered` only if the receiver got all of it.
    DeliveredOnlyIfReceived,
    /// Nothing is sent after it was cancelled or acknowledged, to another destination, or without
    /// its route's templates.
    SentOnlyAsIntended,
    /// Order keys stay in order unless an operator forced a replay.
    KeysStayInOrder,
    /// Once the receiver is healthy, everything pending is delivered within a bound. A delivery is
    /// therefore never dead or deleted without a cause.
    PendingIsDelivered,
    /// Whatever waits longer than `stale_after` has an open signal.
    WaitIsSignalled,
}
use Invariant::*;

/// Panics with the invariant, the delivery's key and a message, unless the condition is true.
macro_rules! check {
    ($invariant:expr, $key:expr, $condition:expr, $($message:tt)+) => {
        assert!($condition, "{:?} is violated: {:?} {}", $invariant, $key, format!($($message)+))
    };
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeliveryKey {
    pub sink_index: usize,
    pub event_number: usize,
}

impl fmt::Debug for DeliveryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {} to sink {}", self.event_number, self.sink_index)
    }
}

#[derive(Clone, Debug)]
pub enum Selector {
    One(DeliveryKey),
    Listed(Vec<DeliveryKey>),
    Matching { sink_index: Option<usize>, source_index: Option<usize> },
}

impl Selector {
    fn selects(&self, key: DeliveryKey, delivery: &Delivery) -> bool {
        match self {
            Self::One(selected_key) => *selected_key == key,
            Self::Listed(keys) => keys.contains(&key),
            Self::Matching { sink_index, source_index } => {
                sink_index.is_none_or(|index| index == key.sink_index)
                    && source_index.is_none_or(|index| index == delivery.source_index)
            }
        }
    }
}

struct Delivery {
    event_id: EventId,
    /// `None` until the API has listed the delivery.
    id: Option<DeliveryId>,
    source_index: usize,
    /// Whether its route had a `digest` window at intake. Such a delivery has no order key.
    is_digest_member: bool,
    /// `None` once retention has deleted it.
    status: Option<Status>,
    replay_count: u32,
    /// Whether it was blocked at the previous check; see [`Oracle::is_blocked`].
    was_blocked: bool,
    /// When its current wait began. Pauses and downtime do not count.
    waiting_since: Instant,
    /// The later events that the receiver accepted while they had the same order key as this one.
    /// It omits those that overtook it during a pause, and a forced replay clears it.
    superseded_by: Vec<usize>,
    generation: Generation,
}

/// The state of a delivery that a replay resets.
#[derive(Default)]
struct Generation {
    is_forced: bool,
    /// Its order key when it was replayed, and the number of requests until then.
    replay_position: Option<(OrderKey, usize)>,
    /// Whether it was cancelled or acknowledged.
    is_dismissed: bool,
    /// When the first successful response returned, or will return.
    accepted_at: Option<Instant>,
    /// The order key and the index of a successful request, unless the relay cannot record it.
    accepted_position: Option<(OrderKey, usize)>,
    /// A later event with its order key that was sent first.
    overtaken_by: Option<usize>,
    /// The attempts that count towards `retry.attempts`.
    attempt_count: usize,
    /// The index of the first request that got 3xx, 401, 403, 404 or 410.
    first_refusal_index: Option<usize>,
    /// Whether a response permits the reason `rejected`.
    may_be_rejected: bool,
    /// Whether the attempts permit the reason `retries-exhausted`.
    may_be_exhausted: bool,
}

/// What is known about the templates of a route, including one that has been removed.
#[derive(Clone, Copy, Default)]
struct TemplateHistory {
    had_template_last: bool,
    had_template_ever: bool,
}

pub struct Oracle {
    pub topology: Topology,
    pub event_count: usize,
    pub request_count: usize,
    deliveries: BTreeMap<DeliveryKey, Delivery>,
    template_histories: [[TemplateHistory; SINK_COUNT]; SOURCE_COUNT],
    /// For each sink, the index of its latest successful request.
    last_success_indexes: [Option<usize>; SINK_COUNT],
    /// Signals are not checked before this time, because they may still have an old name.
    signals_expected_at: Instant,
}

impl Oracle {
    pub fn new(topology: Topology) -> Self {
        let mut oracle = Self {
            topology,
            event_count: 0,
            request_count: 0,
            deliveries: BTreeMap::new(),
            template_histories: Default::default(),
            last_success_indexes: Default::default(),
            signals_expected_at: Instant::now(),
        };
        oracle.record_templates();
        oracle
    }

    pub fn list_deliveries(&self, status: Status) -> Vec<DeliveryKey> {
        let deliveries = self.deliveries.iter();
        deliveries
            .filter(|(_, delivery)| delivery.status == Some(status))
            .map(|(key, _)| *key)
            .collect()
    }

    /// Returns the pending deliveries that a healthy receiver must get.
    pub fn list_sendable_deliveries(&self) -> Vec<DeliveryKey> {
        let mut keys = self.list_deliveries(Status::Pending);
        keys.retain(|key| !self.is_paused(*key) && !self.is_blocked(*key));
        keys
    }

    /// Returns the index of each sink that has a digest waiting for a retry, once per member.
    pub fn list_sinks_with_failed_digests(&self) -> Vec<usize> {
        let pending_keys = self.list_deliveries(Status::Pending).into_iter();
        let is_in_failed_digest = |key: &DeliveryKey| {
            let Delivery { is_digest_member, generation, .. } = &self.deliveries[key];
            *is_digest_member && generation.attempt_count > 0
        };
        pending_keys.filter(is_in_failed_digest).map(|key| key.sink_index).collect()
    }

    pub fn get_delivery_id(&self, key: DeliveryKey) -> DeliveryId {
        self.deliveries[&key].id.unwrap()
    }

    /// Records the event with the number `event_count`.
    pub fn record_event(&mut self, source_index: usize, event_id: EventId) {
        for sink_index in 0..SINK_COUNT {
            let Some(route) = self.topology.get_route(source_index, sink_index) else { continue };
            let delivery = Delivery {
                event_id,
                id: None,
                source_index,
                is_digest_member: route.has_digest,
                status: Some(Status::Pending),
                replay_count: 0,
                was_blocked: false,
                waiting_since: Instant::now(),
                superseded_by: Vec::new(),
                generation: Generation::default(),
            };
            let key = DeliveryKey { sink_index, event_number: self.event_count };
            self.deliveries.insert(key, delivery);
        }
        self.event_count += 1;
    }

    pub fn record_config_change(&mut self, change: ConfigChange) {
        self.topology.apply_change(change);
        self.record_templates();
        self.signals_expected_at = Instant::now() + self.get_signal_latency();
    }

    /// Records that the selected deliveries with `status` were cancelled or acknowledged.
    pub fn record_dismissal(&mut self, selector: &Selector, status: Status) {
        for (key, delivery) in &mut self.deliveries {
            if delivery.status == Some(status) && selector.selects(*key, delivery) {
                delivery.status = Some(Status::Dead);
                delivery.generation.is_dismissed = true;
                delivery.generation.accepted_position = None;
            }
        }
    }

    /// Records which deliveries a replay requeued, according to the `views` read after it.
    pub fn record_replay(
        &mut self,
        selector: &Selector,
        ReplayOptions { force, include_resolved }: ReplayOptions,
        views: &[DeliveryView],
    ) {
        let replay_counts: HashMap<_, _> =
            views.iter().map(|view| (view.id, view.replays)).collect();
        for key in Vec::from_iter(self.deliveries.keys().copied()) {
            let order_key = self.get_order_key(key);
            let delivery = self.deliveries.get_mut(&key).unwrap();
            let replay_count = delivery.id.and_then(|id| replay_counts.get(&id).copied());
            let Some(replay_count) = replay_count.filter(|count| *count > delivery.replay_count)
            else {
                continue;
            };
            let is_requested = match (selector, delivery.status) {
                (Selector::One(_), Some(Status::Dead)) => true,
                (_, Some(Status::Dead)) => include_resolved || !delivery.generation.is_dismissed,
                (Selector::One(_), Some(Status::Delivered)) => force,
                _ => false,
            };
            let is_requested = is_requested && selector.selects(key, delivery);
            check!(SentOnlyAsIntended, key, is_requested, "was replayed without a request");
            (delivery.status, delivery.replay_count) = (Some(Status::Pending), replay_count);
            delivery.waiting_since = Instant::now();
            if force {
                delivery.superseded_by.clear();
            }
            delivery.generation = Generation {
                is_forced: force,
                replay_position: order_key.map(|order_key| (order_key, self.request_count)),
                ..Generation::default()
            };
        }
    }

    /// Records that the responses to the requests in flight will not reach the relay.
    pub fn record_crash(&mut self) {
        for Delivery { generation, .. } in self.deliveries.values_mut() {
            if generation.accepted_at.is_some_and(|accepted_at| accepted_at > Instant::now()) {
                generation.accepted_position = None;
            }
        }
    }

    pub fn record_start(&mut self) {
        self.deliveries.values_mut().for_each(|delivery| delivery.waiting_since = Instant::now());
    }

    pub fn check_request(&mut self, request: &Request) {
        let sink_index = request.sink_index;
        assert!(!request.event_numbers.is_empty(), "no event is in {:?}", request.body);
        for &event_number in &request.event_numbers {
            let key = DeliveryKey { sink_index, event_number };
            self.check_destination_and_content(key, request);
            self.check_order(key, request);
            self.record_response(key, request);
        }
        if request.response.is_success() {
            self.last_success_indexes[sink_index] = Some(self.request_count);
        }
        self.request_count += 1;
    }

    /// Compares the expected state with `views`, which are all deliveries that the API lists.
    pub fn check_statuses(&mut self, views: &[DeliveryView]) {
        let mut views: HashMap<_, _> =
            views.iter().map(|view| ((view.event_id, view.sink.clone()), view)).collect();
        for key in Vec::from_iter(self.deliveries.keys().copied()) {
            let sink_name = self.topology.sinks[key.sink_index].name.clone();
            self.check_status(key, views.remove(&(self.deliveries[&key].event_id, sink_name)));
        }
        assert!(views.is_empty(), "{SentOnlyAsIntended:?} is violated: unexpected {views:?}");
    }

    pub fn check_signals(&mut self, open_signals: &[SignalView]) {
        use SignalCode::{DeliveryStale, RouteMissing, SinkMissing, SinkUnhealthy};
        let (now, timing) = (Instant::now(), self.topology.timing);
        let max_unsignalled_wait = timing.stale_after + self.get_signal_latency();
        for key in self.list_deliveries(Status::Pending) {
            let (is_paused, is_blocked) = (self.is_paused(key), self.is_blocked(key));
            let delivery = self.deliveries.get_mut(&key).unwrap();
            if std::mem::replace(&mut delivery.was_blocked, is_blocked) != is_blocked || is_paused {
                delivery.waiting_since = now;
            }
            let window = timing.digest_window * u32::from(delivery.is_digest_member);
            let is_sink_missing = !self.topology.is_sink_present[key.sink_index];
            let check_delay = MISSING_SINK_CHECK_INTERVAL * u32::from(is_sink_missing);
            let wait = (now - delivery.waiting_since).saturating_sub(window + check_delay);
            let has_signal = open_signals.iter().any(|signal| {
                matches!(signal.code, DeliveryStale | SinkUnhealthy | SinkMissing | RouteMissing)
                    && signal.sink.as_ref() == Some(&self.topology.sinks[key.sink_index].name)
            });
            let is_expected = wait > max_unsignalled_wait && now >= self.signals_expected_at;
            check!(WaitIsSignalled, key, has_signal || !is_expected, "has waited for {wait:?}");
        }
    }

    fn check_destination_and_content(&self, key: DeliveryKey, request: &Request) {
        let (topology, body) = (&self.topology, &request.body);
        let settings = topology.sink_settings[key.sink_index];
        let is_destination = self.deliveries.contains_key(&key)
            && topology.is_sink_present[key.sink_index]
            && settings.url_version == request.url_version;
        check!(SentOnlyAsIntended, key, is_destination, "was sent to another destination");
        let Delivery { status, source_index, generation, .. } = &self.deliveries[&key];
        check!(SentOnlyAsIntended, key, !generation.is_dismissed, "was sent after its dismissal");
        let is_pending = *status == Some(Status::Pending);
        check!(SentOnlyAsIntended, key, is_pending, "was sent with the status {status:?}");

        let route = topology.get_route(*source_index, key.sink_index);
        if let Some(version) = route.and_then(|route| route.template_version) {
            let title = format_templated_title(version, &format_title(key.event_number));
            let is_templated = body.contains(&title) && !body.contains(PRIVATE_TEXT);
            check!(SentOnlyAsIntended, key, is_templated, "was sent without its template: {body}");
        } else {
            let history = self.template_histories[*source_index][key.sink_index];
            check!(
                SentOnlyAsIntended,
                key,
                !history.had_template_last,
                "was sent without its route"
            );
            let is_complete = settings.is_push || *body == build_payload(key.event_number);
            check!(DeliveredOnlyIfReceived, key, is_complete, "was altered: {body}");
        }
    }

    fn check_order(&mut self, key: DeliveryKey, request: &Request) {
        self.check_not_overtaken(key);
        let Delivery { source_index, superseded_by, generation, .. } = &self.deliveries[&key];
        let Some(order_key) = self.get_order_key(key).filter(|_| !generation.is_forced) else {
            return;
        };
        let mut overtaken_keys = Vec::new();
        for (&other_key, other) in &self.deliveries {
            if other_key.sink_index != key.sink_index
                || request.event_numbers.contains(&other_key.event_number)
            {
                continue;
            }
            if other_key > key {
                let had_same_key = superseded_by.contains(&other_key.event_number);
                let is_late = (generation.replay_position.zip(other.generation.accepted_position))
                    .is_some_and(
                        |((replayed_key, replay_index), (accepted_key, accepted_index))| {
                            [replayed_key, accepted_key] == [order_key; 2]
                                && accepted_index < replay_index
                        },
                    );
                check!(
                    KeysStayInOrder,
                    key,
                    !(had_same_key && is_late),
                    "was replayed after {other_key:?}"
                );
            } else if other.status == Some(Status::Pending)
                && self.get_order_key(other_key) == Some(order_key)
                && other.generation.accepted_at.is_none_or(|time| time > request.received_at)
                // The events of other sources overtake those of a paused source.
                && (other.source_index == *source_index
                    || !self.topology.sources[other.source_index].is_paused)
            {
                overtaken_keys.push(other_key);
            }
        }
        // The earlier delivery may have become dead since its status was read. It was overtaken
        // only if it is sent again, or is still pending at the next check.
        for other_key in overtaken_keys {
            let other = self.deliveries.get_mut(&other_key).unwrap();
            other.generation.overtaken_by = Some(key.event_number);
        }
    }

    fn check_not_overtaken(&self, key: DeliveryKey) {
        let overtaken_by = self.deliveries[&key].generation.overtaken_by;
        check!(KeysStayInOrder, key, overtaken_by.is_none(), "was overtaken by {overtaken_by:?}");
    }

    fn record_response(&mut self, key: DeliveryKey, request: &Request) {
        let (order_key, request_index) = (self.get_order_key(key), self.request_count);
        if order_key.is_some() && request.response.is_success() {
            let earlier_deliveries =
                self.deliveries.range(DeliveryKey { event_number: 0, ..key }..key);
            for earlier_key in Vec::from_iter(earlier_deliveries.map(|(key, _)| *key)) {
                let is_held = self.deliveries[&earlier_key].status == Some(Status::Pending)
                    && self.is_paused(earlier_key);
                if !is_held && self.get_order_key(earlier_key) == order_key {
                    self.deliveries
                        .get_mut(&earlier_key)
                        .unwrap()
                        .superseded_by
                        .push(key.event_number);
                }
            }
        }
        let settings = self.topology.sink_settings[key.sink_index];
        let generation = &mut self.deliveries.get_mut(&key).unwrap().generation;
        match request.response {
            Response::Status(200..300) => {
                generation.accepted_at.get_or_insert(request.responded_at);
                generation.accepted_position = order_key.map(|key| (key, request_index));
            }
            Response::Status(429) | Response::RetryAfter(_) => return,
            Response::Status(408 | 425 | 500..) | Response::Error(_) => {}
            Response::Status(status @ (300..=399 | 401 | 403 | 404 | 410)) => {
                let first_index = *generation.first_refusal_index.get_or_insert(request_index);
                generation.may_be_rejected |= self.last_success_indexes[key.sink_index]
                    .is_some_and(|success_index| success_index > first_index)
                    || settings.has_final_statuses && FINAL_STATUSES.contains(&status);
            }
            Response::Status(_) => generation.may_be_rejected = true,
        }
        generation.attempt_count += 1;
        generation.may_be_exhausted |=
            settings.has_max_attempts && generation.attempt_count >= MAX_ATTEMPTS;
    }

    fn check_status(&mut self, key: DeliveryKey, view: Option<&DeliveryView>) {
        let Delivery { status: previous_status, generation, replay_count, .. } =
            &self.deliveries[&key];
        let is_accepted = generation.accepted_at.is_some();
        match view.map(|view| (view.status, view.reason)) {
            None => {
                let is_prunable = is_accepted || generation.is_dismissed;
                check!(PendingIsDelivered, key, is_prunable, "was deleted");
            }
            Some((Status::Delivered, _)) => {
                check!(DeliveredOnlyIfReceived, key, is_accepted, "got no successful response");
            }
            Some((Status::Pending, _)) => {
                let was_pending = *previous_status == Some(Status::Pending);
                check!(SentOnlyAsIntended, key, was_pending, "left the status {previous_status:?}");
                self.check_not_overtaken(key);
            }
            Some((_, reason)) => {
                let has_cause = match reason {
                    _ if generation.is_dismissed => true,
                    Some(Reason::Rejected) => generation.may_be_rejected,
                    Some(Reason::RetriesExhausted) => generation.may_be_exhausted,
                    Some(Reason::OutOfOrder) => *replay_count > 0 && !generation.is_forced,
                    _ => false,
                };
                check!(PendingIsDelivered, key, has_cause, "ended as {reason:?} without a cause");
            }
        }
        let delivery = self.deliveries.get_mut(&key).unwrap();
        delivery.status = view.map(|view| view.status);
        delivery.id = view.map(|view| view.id);
    }

    fn record_templates(&mut self) {
        for (source_index, histories) in self.template_histories.iter_mut().enumerate() {
            for (sink_index, history) in histories.iter_mut().enumerate() {
                if let Some(route) = self.topology.get_route(source_index, sink_index) {
                    history.had_template_last = route.template_version.is_some();
                    history.had_template_ever |= history.had_template_last;
                }
            }
        }
    }

    /// Returns the key that the delivery's route gives it now.
    fn get_order_key(&self, key: DeliveryKey) -> Option<OrderKey> {
        let delivery = &self.deliveries[&key];
        let field = self.topology.get_route(delivery.source_index, key.sink_index)?.order_by?;
        (!delivery.is_digest_member).then(|| compute_order_key(field, key.event_number))
    }

    fn is_paused(&self, key: DeliveryKey) -> bool {
        self.topology.sinks[key.sink_index].is_paused
            || self.topology.sources[self.deliveries[&key].source_index].is_paused
    }

    /// Returns whether the delivery may wait for a removed sink, or for a removed route's templates.
    fn is_blocked(&self, key: DeliveryKey) -> bool {
        let source_index = self.deliveries[&key].source_index;
        !self.topology.is_sink_present[key.sink_index]
            || self.topology.get_route(source_index, key.sink_index).is_none()
                && self.template_histories[source_index][key.sink_index].had_template_ever
    }

    /// Returns the time for two health checks: one finds a wait, and the next one signals it.
    fn get_signal_latency(&self) -> Duration {
        2 * (self.topology.timing.max_tick + Duration::from_secs(5))
    }
}
