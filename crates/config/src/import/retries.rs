//! Converts the retry settings that the original relays read from environment variables.

use std::time::Duration;

use hookrelay_model::{Interval, ValidationError};
use serde_json::{Value, json};

use super::Import;

impl Import {
    /// Builds a sink's `retry` table. `variable_names` are those of the attempt limit, the initial
    /// delay and the maximum delay.
    pub(super) fn convert_retry_settings(
        &mut self,
        variable_names: [&str; 3],
    ) -> Result<Value, ValidationError> {
        let [max_attempts, initial_delay_ms, max_delay_ms] =
            variable_names.map(|name| self.get_integer_variable(name));
        let (max_attempts, initial_delay_ms, max_delay_ms) =
            (max_attempts?, initial_delay_ms?, max_delay_ms?);
        let attempts_variable = variable_names[0];
        self.add_warning(match max_attempts {
            Some(_) => format!(
                "{attempts_variable} is imported, but while a sink fails for every event, \
                     its deliveries wait without counting attempts; `breaker = false` turns \
                     that off"
            ),
            None => format!("{attempts_variable} is not set, so a delivery is retried for 3 days"),
        });
        self.add_warning(
            "a 4xx response is not retried, apart from 408, 425 and 429, and those of 401, 403, 404 \
             and 410 that are not in `retry.final_statuses`",
        );
        let initial_delay_ms = initial_delay_ms
            .map(|initial_delay_ms| initial_delay_ms.min(max_delay_ms.unwrap_or(initial_delay_ms)));
        Ok(json!({
            "attempts": max_attempts.map(|count| count.max(1)),
            "first": initial_delay_ms.map(format_millis),
            "max": max_delay_ms.map(format_millis),
        }))
    }

    pub(super) fn get_integer_variable(&self, name: &str) -> Result<Option<u64>, ValidationError> {
        let to_parse_error = |_| {
            ValidationError::new("expected a whole number")
                .with_hint("use digits only")
                .prepend_path(name)
        };
        self.get_variable(name)?.map(|text| text.parse().map_err(to_parse_error)).transpose()
    }
}

/// Formats `millis` as a duration of at least 1 ms, the minimum that the config accepts.
pub fn format_millis(millis: u64) -> String {
    Interval(Duration::from_millis(millis.max(1))).to_string()
}
