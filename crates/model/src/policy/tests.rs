use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{Rate, Reason, ResponseClass, ResponseClass::*, Time};

const START_TIME: Time = Time(1_800_000_000_000);

fn build_proptest_config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

fn build_default_settings() -> FlowControlSettings {
    let outage_limit = Some(Duration::from_hours(720));
    FlowControlSettings {
        rate: None,
        retry_policy: RetryPolicy::default(),
        outage_limit,
        is_paused: false,
    }
}

/// Starts the first attempt of the delivery `row_id` at `START_TIME`.
fn start_first_attempt(
    flow_control: &mut FlowControl,
    row_id: i64,
    response_class: ResponseClass,
) -> AttemptObservation {
    AttemptObservation {
        row_id,
        response_class,
        retry_after: None,
        finished_count_at_start: flow_control.start_attempt(&build_default_settings(), START_TIME),
        duration: Duration::ZERO,
        retry_usage: RetryUsage::default(),
        is_retry: false,
        role: match flow_control.is_circuit_breaker_open() {
            true => AttemptRole::Probe,
            false => AttemptRole::Regular,
        },
    }
}

fn run_attempt(
    flow_control: &mut FlowControl,
    row_id: i64,
    response_class: ResponseClass,
) -> RetryDecision {
    let observation = start_first_attempt(flow_control, row_id, response_class);
    flow_control.finish_attempt(&observation, &build_default_settings(), START_TIME, 0.0)
}

fn run_retry(
    flow_control: &mut FlowControl,
    row_id: i64,
    response_class: ResponseClass,
) -> RetryDecision {
    let observation = start_first_attempt(flow_control, row_id, response_class);
    let observation = AttemptObservation { is_retry: true, ..observation };
    flow_control.finish_attempt(&observation, &build_default_settings(), START_TIME, 0.0)
}

fn open_circuit_breaker(response_class: ResponseClass) -> FlowControl {
    let mut flow_control = FlowControl::default();
    (1..=5).for_each(|row_id| _ = run_attempt(&mut flow_control, row_id, response_class));
    flow_control
}

fn any_response_class() -> impl Strategy<Value = ResponseClass> {
    let classes = [
        Delivered,
        Throttled,
        Busy,
        InternalError,
        Unavailable,
        Unreachable,
        EndpointRejected,
        PayloadRejected,
    ];
    prop::sample::select(classes.to_vec())
}

fn any_duration_ms(range: std::ops::Range<u64>) -> impl Strategy<Value = Duration> {
    range.prop_map(Duration::from_millis)
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn retry_delays_are_bounded_and_retries_terminate(
        initial_delay in any_duration_ms(100..10_000),
        max_delay in any_duration_ms(10_000..4_000_000),
        give_up_after in any_duration_ms(1..50_000_000),
        max_attempts in prop::option::of(1..30u32),
        retry_after in prop::option::of(any_duration_ms(0..9_000_000)),
        jitter in 0.0..=1.0,
    ) {
        let policy = RetryPolicy { initial_delay, max_delay, give_up_after, max_attempts };
        let mut usage = RetryUsage::default();
        while let Some((delay, next_usage)) = policy.plan_retry(usage, Duration::ZERO, retry_after, jitter) {
            prop_assert!(!delay.is_zero() && delay <= max_delay);
            prop_assert!(delay >= retry_after.unwrap_or_default().min(max_delay));
            prop_assert_eq!(next_usage, RetryUsage { attempt_count: usage.attempt_count + 1, elapsed: usage.elapsed + delay });
            usage = next_usage;
        }
        prop_assert!(usage.elapsed >= give_up_after || max_attempts == Some(usage.attempt_count + 1));
    }

    #[test]
    fn no_interval_exceeds_rate_plus_burst(
        count in 1..50u32,
        period in any_duration_ms(10..60_000),
        gaps in prop::collection::vec(any_duration_ms(0..300), 1..200),
    ) {
        let rate = Rate { count: count.try_into().unwrap(), period };
        let settings = FlowControlSettings { rate: Some(rate), ..build_default_settings() };
        let (mut flow_control, mut now, mut start_times) = (FlowControl::default(), START_TIME, Vec::new());
        for gap in gaps {
            now = now + gap;
            if let SendPermission::RateLimited(until) = flow_control.get_send_permission(&settings, true, now) {
                prop_assert!(until.duration_since(now) <= period / count + Duration::from_millis(1));
                now = until;
            }
            prop_assert_eq!(flow_control.get_send_permission(&settings, true, now), SendPermission::Allowed);
            flow_control.start_attempt(&settings, now);
            start_times.push(now);
        }
        for (index, window_start) in start_times.iter().enumerate() {
            let allowed_count = f64::from(count) * (1.0 + now.duration_since(*window_start).div_duration_f64(period));
            prop_assert!((start_times.len() - index) as f64 <= allowed_count + 0.001);
        }
    }

    #[test]
    fn circuit_opens_after_five_consecutive_failures(
        response_classes in prop::collection::vec(any_response_class(), 1..60),
    ) {
        let (mut flow_control, mut consecutive_failure_count) = (FlowControl::default(), 0);
        for (row_id, response_class) in (1..).zip(response_classes) {
            let is_probe = flow_control.is_circuit_breaker_open();
            let decision = run_attempt(&mut flow_control, row_id, response_class);
            consecutive_failure_count = match response_class {
                Throttled => consecutive_failure_count,
                Delivered | PayloadRejected => 0,
                _ => consecutive_failure_count + 1,
            };
            prop_assert_eq!(flow_control.is_circuit_breaker_open(), consecutive_failure_count >= 5);
            let is_uncounted = decision == RetryDecision::Retry { delay: Duration::ZERO, retry_usage: RetryUsage::default() };
            prop_assert_eq!(is_uncounted, response_class == Throttled || is_probe && response_class.is_sink_failure());
        }
    }

    /// Attempts in flight when a token expires can finish in any order, and some can succeed.
    #[test]
    fn expired_token_makes_no_delivery_dead(in_flight in prop::collection::vec(any::<bool>(), 0..40)) {
        let mut flow_control = FlowControl::default();
        let response_classes = in_flight.into_iter().map(|succeeds| if succeeds { Delivered } else { EndpointRejected });
        let early_attempts: Vec<_> = (1..).zip(response_classes).map(|(row_id, response_class)| start_first_attempt(&mut flow_control, row_id, response_class)).collect();
        let mut decisions: Vec<_> = early_attempts.iter().map(|observation| flow_control.finish_attempt(observation, &build_default_settings(), START_TIME, 0.0)).collect();
        let refused_attempts = early_attempts.iter().filter(|observation| observation.response_class == EndpointRejected);
        decisions.extend(refused_attempts.map(|observation| run_retry(&mut flow_control, observation.row_id, EndpointRejected)));
        prop_assert!(!decisions.contains(&RetryDecision::Dead(Reason::Rejected)));
    }

    #[test]
    fn each_priority_has_slots_that_lower_priorities_cannot_use(capacity in 12..5000usize) {
        let mut quota = PriorityQuota::new(capacity);
        for priority in Priority::ALL {
            prop_assert!(quota.can_acquire(0, priority));
            while quota.can_acquire(0, priority) {
                quota.acquire(&mut 0, priority);
            }
        }
        prop_assert_eq!(quota.quota.used_amount(), capacity);
    }

    #[test]
    fn quota_reserves_capacity_for_new_holder(capacity in 400..5000usize, holder_count in 1..50usize) {
        let (mut quota, mut held_amounts) = (FairQuota::new(capacity), vec![0; holder_count]);
        for iteration in 0..capacity * holder_count {
            let held_amount = &mut held_amounts[iteration % holder_count];
            if quota.can_acquire(*held_amount, 1) {
                quota.acquire(held_amount, 1);
            }
        }
        prop_assert!(held_amounts.iter().sum::<usize>() >= capacity * 7 / 10);
        prop_assert!(quota.can_acquire(0, 1));
        held_amounts.iter_mut().for_each(|held_amount| quota.release(held_amount, *held_amount));
        prop_assert!(quota.is_unused());
    }

    #[test]
    fn parse_retry_after_never_panics(value in "[0-9.eE+ ,:A-Za-z-]{0,32}") {
        let whole_seconds = value.trim().parse::<u32>().ok().filter(|_| !value.contains('+'));
        let parsed_delay = parse_retry_after(&value, START_TIME);
        prop_assert!(whole_seconds.is_none_or(|seconds| parsed_delay == Some(Duration::from_secs(seconds.into()))));
    }
}

#[test]
fn parse_retry_after_accepts_fractions_and_http_dates() {
    let now: Time = "1994-11-06T08:49:07Z".parse().unwrap();
    let parse_millis = |value| parse_retry_after(value, now).map(|delay| delay.as_millis());
    assert_eq!(parse_millis(" 1.5 "), Some(1500));
    assert_eq!(parse_millis("Sun, 06 Nov 1994 08:49:37 GMT"), Some(30_000));
    assert_eq!(parse_millis("Sunday, 06-Nov-94 08:49:37 GMT"), Some(30_000));
    assert_eq!(parse_millis("Sun Nov  6 08:49:37 1994"), Some(30_000));
    assert_eq!(parse_millis("Sun, 06 Nov 1994 08:00:00 GMT"), Some(0));
    assert_eq!([parse_millis("-1"), parse_millis("soon"), parse_millis("")], [None; 3]);
}

#[test]
fn repeated_failures_of_same_delivery_do_not_open_circuit_breaker() {
    let mut flow_control = FlowControl::default();
    (0..20).for_each(|_| _ = run_attempt(&mut flow_control, 1, Unreachable));
    assert!(!flow_control.is_circuit_breaker_open());
    (2..=5).for_each(|row_id| _ = run_retry(&mut flow_control, row_id, Unavailable));
    assert!(flow_control.is_circuit_breaker_open());
}

#[test]
fn refusal_is_final_only_if_repeated_after_a_later_delivery_succeeded() {
    let rejected = RetryDecision::Dead(Reason::Rejected);
    for (first_class, accepted_row_id, is_final) in
        [(EndpointRejected, 9, true), (EndpointRejected, 1, false), (Unavailable, 9, false)]
    {
        let mut flow_control = FlowControl::default();
        assert_ne!(run_attempt(&mut flow_control, 5, first_class), rejected);
        assert_ne!(run_retry(&mut flow_control, 5, first_class), rejected);
        run_attempt(&mut flow_control, accepted_row_id, Delivered);
        assert_eq!(run_retry(&mut flow_control, 5, EndpointRejected) == rejected, is_final);
    }
}

#[test]
fn probes_back_off_to_five_minutes_until_outage_limit() {
    let mut flow_control = open_circuit_breaker(Unreachable);
    let mut delay_seconds = Vec::new();
    for _ in 0..8 {
        let SendPermission::Blocked(blocked_until) =
            flow_control.get_send_permission(&build_default_settings(), true, START_TIME)
        else {
            panic!()
        };
        assert_eq!(
            flow_control.get_send_permission(&build_default_settings(), true, blocked_until),
            SendPermission::Probe
        );
        delay_seconds.push(blocked_until.duration_since(START_TIME).as_secs());
        run_attempt(&mut flow_control, 9, Unreachable);
    }
    assert_eq!(delay_seconds, [5, 10, 20, 40, 80, 160, 300, 300]);
    assert_eq!(
        flow_control.get_send_permission(
            &build_default_settings(),
            true,
            START_TIME + Duration::from_hours(720)
        ),
        SendPermission::GiveUp
    );
    flow_control.end_waits(START_TIME);
    assert_eq!(
        flow_control.get_send_permission(&build_default_settings(), true, START_TIME),
        SendPermission::Probe
    );
}

#[test]
fn invalid_payloads_queued_during_outage_do_not_reopen_circuit_breaker() {
    for response_class in [InternalError, EndpointRejected] {
        let mut flow_control = open_circuit_breaker(response_class);
        run_attempt(&mut flow_control, 100, Delivered);
        for row_id in 1..50 {
            let decision = run_retry(&mut flow_control, row_id, response_class);
            assert_eq!(
                decision == RetryDecision::Dead(Reason::Rejected),
                response_class == EndpointRejected && row_id <= 5
            );
        }
        assert!(!flow_control.is_circuit_breaker_open());
    }
}

#[test]
fn status_429_blocks_for_retry_after_up_to_max_delay() {
    for (retry_after, expected_seconds) in
        [(Some(7), 7), (Some(99_999), 3600), (Some(0), 5), (None, 5)]
    {
        let mut flow_control = FlowControl::default();
        let retry_after = retry_after.map(Duration::from_secs);
        let observation = AttemptObservation {
            retry_after,
            ..start_first_attempt(&mut flow_control, 1, Throttled)
        };
        flow_control.finish_attempt(&observation, &build_default_settings(), START_TIME, 0.0);
        let blocked_until = START_TIME + Duration::from_secs(expected_seconds);
        assert_eq!(
            flow_control.get_send_permission(&build_default_settings(), true, START_TIME),
            SendPermission::Blocked(blocked_until)
        );
        assert!(flow_control.is_limiting(&build_default_settings(), START_TIME));
        assert!(!flow_control.is_limiting(&build_default_settings(), blocked_until));
        flow_control.end_waits(START_TIME);
        assert!(!flow_control.is_limiting(&build_default_settings(), START_TIME));
    }
}

#[test]
fn takeover_allows_one_immediate_attempt_without_burst() {
    let rate = Some(Rate { count: 4.try_into().unwrap(), period: Duration::from_hours(4) });
    let (mut flow_control, settings) = (
        FlowControl::after_takeover(rate, START_TIME),
        FlowControlSettings { rate, ..build_default_settings() },
    );
    assert_eq!(
        flow_control.get_send_permission(&settings, true, START_TIME),
        SendPermission::Allowed
    );
    flow_control.start_attempt(&settings, START_TIME);
    assert_eq!(
        flow_control.get_send_permission(&settings, true, START_TIME),
        SendPermission::RateLimited(START_TIME + Duration::from_hours(1))
    );
}

#[test]
fn catch_up_starts_when_backlog_exceeds_ten_minutes() {
    let rate = Some(Rate { count: 30.try_into().unwrap(), period: Duration::from_mins(1) });
    assert!(needs_catch_up(301, Duration::ZERO, rate));
    assert!(!needs_catch_up(300, Duration::ZERO, rate));
    assert!(needs_catch_up(100, Duration::from_hours(1), rate));
    assert!(
        !needs_catch_up(20, Duration::from_hours(1), rate),
        "a small backlog is sent individually, even if it is old"
    );
    assert!(!needs_catch_up(5000, Duration::ZERO, None));
    assert_eq!(compute_window_end(Time(601_000), Duration::from_mins(5)), Time(900_000));
}
