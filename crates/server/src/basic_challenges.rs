//! Tells a client that waits for a Basic challenge from one that has no credentials. Both begin with
//! a request without `Authorization`, but only the second is a problem to report.

use std::{collections::HashMap, time::Duration};

use hookrelay_model::{SourceId, Time};
use parking_lot::Mutex;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// For each source, the time of the first challenge since its last verified request.
#[derive(Default)]
pub struct BasicChallenges(Mutex<HashMap<SourceId, Time>>);

impl BasicChallenges {
    /// Records a challenge. Returns `false` if an earlier one was not answered within
    /// `ANSWER_TIMEOUT`.
    pub fn record_challenge(&self, source_id: SourceId, now: Time) -> bool {
        now.duration_since(*self.0.lock().entry(source_id).or_insert(now)) <= ANSWER_TIMEOUT
    }

    pub fn record_answer(&self, source_id: SourceId) {
        self.0.lock().remove(&source_id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answer_is_expected_until_a_challenge_times_out() {
        let (challenges, source_id) = (BasicChallenges::default(), SourceId(1));
        let challenge_at =
            |seconds: i64| challenges.record_challenge(source_id, Time(seconds * 1000));
        assert!(challenge_at(0) && challenge_at(1));
        challenges.record_answer(source_id);
        assert!(challenge_at(3600));
        assert!(!challenge_at(7200));
        assert!(challenges.record_challenge(SourceId(2), Time(7_200_000)));
    }
}
