//! Parsers for flags that accept a timestamp, or a duration relative to now.

use hookrelay_engine::Clock;
use hookrelay_model::{Interval, Time};

pub fn parse_past_time(text: &str) -> Result<Time, &'static str> {
    parse_time(text, |interval| Clock::default().now().saturating_sub(interval.0))
}

pub fn parse_future_time(text: &str) -> Result<Time, &'static str> {
    parse_time(text, |interval| Clock::default().now() + interval.0)
}

fn parse_time(text: &str, resolve_interval: fn(Interval) -> Time) -> Result<Time, &'static str> {
    let time = text.parse().or_else(|_| text.parse().map(resolve_interval));
    time.map_err(
        |_| "expected a duration such as 90m or 3d, or a time such as 2027-01-02T15:04:05Z",
    )
}
