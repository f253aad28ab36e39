//! Corrects stored times after the wall clock has stepped backwards.

use std::sync::Arc;

use hookrelay_store::{Store, StoreError};

use crate::{clock::Clock, delivery::DispatcherHandle, task::Task, telemetry::Signals};

pub struct ClockMonitor {
    store: Store,
    clock: Clock,
    signals: Arc<Signals>,
    dispatcher: DispatcherHandle,
    seen_step_count: u64,
    remaining_correction_count: u8,
}

impl ClockMonitor {
    pub fn new(
        store: Store,
        clock: Clock,
        signals: Arc<Signals>,
        dispatcher: DispatcherHandle,
    ) -> Self {
        // The clock may have stepped while the relay was stopped.
        Self {
            store,
            clock,
            signals,
            dispatcher,
            seen_step_count: 0,
            remaining_correction_count: 1,
        }
    }
}

impl Task for ClockMonitor {
    async fn run(&mut self) -> Result<(), StoreError> {
        let step_count = self.clock.count_backward_steps();
        if std::mem::replace(&mut self.seen_step_count, step_count) != step_count {
            // The second one corrects the writes that were in flight during the first.
            self.remaining_correction_count = 2;
        }
        if self.remaining_correction_count == 0 {
            return Ok(());
        }
        self.signals.sync(|_| true).await?;
        match self.store.due_times().clamp_future_times(self.clock.now()).await {
            Ok(false) | Err(StoreError::Damaged(_)) => {}
            Ok(true) => self.dispatcher.request_full_poll(),
            Err(error) => return Err(error),
        }
        self.remaining_correction_count -= 1;
        self.signals.sync(|_| false).await
    }
}
