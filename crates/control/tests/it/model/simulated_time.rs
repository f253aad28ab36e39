//! A Tokio runtime whose clock advances only when the test advances it.
//!
//! Tokio advances a paused clock whenever no task is runnable, even while a PostgreSQL query is in
//! flight, so every query would time out. A running blocking task inhibits that.

use std::{
    sync::{Arc, OnceLock, mpsc},
    time::Duration,
};

use hookrelay_store::Store;
use tokio::{runtime::Builder, sync::Notify, task::spawn_blocking};

/// Real time. Ends a history in which the relay never becomes idle.
const HISTORY_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct SimulatedRuntime {
    store: OnceLock<Store>,
    idle_notify: Notify,
}

impl SimulatedRuntime {
    /// Runs `history` on a new runtime, and then drops all tasks that remain.
    pub fn run<T>(history: impl AsyncFnOnce(Arc<Self>) -> T) -> T {
        let simulated_runtime = Arc::new(Self::default());
        let notify_if_idle = {
            let runtime = simulated_runtime.clone();
            move || {
                if runtime.store.get().is_some_and(|store| !store.has_active_operations()) {
                    runtime.idle_notify.notify_waiters();
                }
            }
        };
        let mut builder = Builder::new_current_thread();
        builder.enable_all().start_paused(true).on_thread_park(notify_if_idle);
        builder.build().unwrap().block_on(async {
            let (_end_sender, end_receiver) = mpsc::channel::<()>();
            let auto_advance_inhibitor =
                spawn_blocking(move || end_receiver.recv_timeout(HISTORY_TIMEOUT));
            tokio::select! {
                output = history(simulated_runtime) => output,
                _ = auto_advance_inhibitor => panic!("the history took over {HISTORY_TIMEOUT:?}"),
            }
        })
    }

    /// Sets the store whose operations [`Self::wait_until_idle`] waits for.
    pub fn set_store(&self, store: &Store) {
        assert!(self.store.set(store.clone()).is_ok(), "the runtime already has a store");
    }

    /// Waits until every task is waiting for a timer or a new input. No simulated time passes.
    pub async fn wait_until_idle(&self) {
        self.idle_notify.notified().await;
    }
}
