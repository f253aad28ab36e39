//! Decides when the signals of one topic require an alert or a recovery notice.

use std::time::Duration;

use crate::{SignalCode, SignalState, Time};

/// The last notice sent for a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AlertState {
    pub last_alert_at: Time,
    /// Whether the last alert has not been followed by a recovery or closure.
    pub is_open: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Alert,
    Recovery,
    /// An operator acknowledged the signal, so the alert closes without a message.
    Closure,
}

impl AlertState {
    pub fn get_due_notice(
        self,
        signals: &[SignalState],
        cooldown: Duration,
        now: Time,
    ) -> Option<Notice> {
        let is_new_occurrence =
            |state: &SignalState| state.needs_attention() && state.last_seen > self.last_alert_at;
        if signals.iter().any(is_new_occurrence) && now >= self.last_alert_at + cooldown {
            return Some(Notice::Alert);
        }
        // Dead deliveries remain after an outage, and must not suppress the recovery notice.
        let (dead_letter_signals, other_signals): (Vec<_>, Vec<_>) =
            signals.iter().partition(|state| state.signal.code == SignalCode::DeliveryDead);
        if !self.is_open || other_signals.iter().any(|state| state.is_open()) {
            None
        } else if other_signals.iter().any(|state| state.resolved_at >= Some(self.last_alert_at)) {
            Some(Notice::Recovery)
        } else if dead_letter_signals.iter().any(|state| state.is_open()) {
            None
        } else if dead_letter_signals.iter().any(|state| state.acknowledgement().is_some()) {
            Some(Notice::Closure)
        } else {
            Some(Notice::Recovery)
        }
    }

    pub fn record_notice(self, notice: Notice, now: Time) -> Self {
        match notice {
            Notice::Alert => Self { last_alert_at: now, is_open: true },
            Notice::Recovery | Notice::Closure => Self { is_open: false, ..self },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SignalCode::{DeliveryDead, DeliveryStale, SinkUnhealthy};

    const HOUR_MS: i64 = 3_600_000;
    const OPEN_ALERT_STATE: AlertState = AlertState { last_alert_at: Time(HOUR_MS), is_open: true };

    fn get_due_notice(
        alert_state: AlertState,
        signals: &[(SignalCode, i64, Option<i64>)],
        now_ms: i64,
    ) -> Option<Notice> {
        let build_signal_state =
            |(code, last_seen, resolved_at): &(SignalCode, i64, Option<i64>)| SignalState {
                resolved_at: resolved_at.map(Time),
                ..SignalState::new((*code).into(), Time(*last_seen))
            };
        alert_state.get_due_notice(
            &signals.iter().map(build_signal_state).collect::<Vec<_>>(),
            Duration::from_hours(1),
            Time(now_ms),
        )
    }

    #[test]
    fn alert_requires_new_occurrence_and_expired_cooldown() {
        assert_eq!(
            get_due_notice(AlertState::default(), &[(DeliveryDead, HOUR_MS, None)], HOUR_MS),
            Some(Notice::Alert)
        );
        assert_eq!(
            get_due_notice(OPEN_ALERT_STATE, &[(DeliveryDead, HOUR_MS, None)], 9 * HOUR_MS),
            None
        );
        assert_eq!(
            get_due_notice(
                OPEN_ALERT_STATE,
                &[(SinkUnhealthy, HOUR_MS + 1, None)],
                2 * HOUR_MS - 1
            ),
            None
        );
        assert_eq!(
            get_due_notice(OPEN_ALERT_STATE, &[(SinkUnhealthy, HOUR_MS + 1, None)], 2 * HOUR_MS),
            Some(Notice::Alert)
        );
    }

    #[test]
    fn recovery_requires_outage_signals_resolved_but_ignores_dead_deliveries() {
        let recovered_signal = (SinkUnhealthy, HOUR_MS, Some(HOUR_MS + 5));
        assert_eq!(
            get_due_notice(
                OPEN_ALERT_STATE,
                &[recovered_signal, (DeliveryStale, HOUR_MS, None)],
                HOUR_MS + 6
            ),
            None
        );
        assert_eq!(
            get_due_notice(
                OPEN_ALERT_STATE,
                &[recovered_signal, (DeliveryDead, 1, None)],
                HOUR_MS + 6
            ),
            Some(Notice::Recovery)
        );
        assert_eq!(
            get_due_notice(
                OPEN_ALERT_STATE.record_notice(Notice::Recovery, Time(0)),
                &[recovered_signal],
                HOUR_MS + 6
            ),
            None
        );
        let previously_resolved_signal = (SinkUnhealthy, 1, Some(2));
        assert_eq!(
            get_due_notice(
                OPEN_ALERT_STATE,
                &[previously_resolved_signal, (DeliveryDead, HOUR_MS, None)],
                HOUR_MS + 6
            ),
            None
        );
    }
}
