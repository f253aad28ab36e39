//! Runs named background tasks at their intervals, on every node or only on the leader.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    cluster::Leadership,
    task::{LastRun, Task, TaskGroup},
};

/// The nodes on which a task runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaskScope {
    EveryNode,
    Leader,
}

pub struct Scheduler {
    pub tasks: TaskGroup,
    pub leadership: Arc<Leadership>,
}

impl Scheduler {
    pub fn add_task(
        &self,
        name: &'static str,
        interval: Duration,
        scope: TaskScope,
        mut task: impl Task,
    ) {
        let leadership = self.leadership.clone();
        self.tasks.spawn(async move {
            loop {
                let (started_at, mut has_failed) = (Instant::now(), false);
                if scope == TaskScope::Leader && !leadership.is_leader() {
                    task.skip_run();
                } else if let Err(error) = task.run().await {
                    has_failed = true;
                    tracing::debug!(task = name, %error, "a background task could not access the store");
                }
                task.wait_for_next_run(interval, LastRun { duration: started_at.elapsed(), has_failed }).await;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use hookrelay_store::{Store, StoreError};
    use tokio::{sync::Notify, time::sleep};

    use super::*;
    use crate::{clock::Clock, task::FunctionTask, telemetry::Signals};

    #[derive(Default)]
    struct RunCounter {
        run_count: AtomicUsize,
        trigger: Notify,
    }

    #[tokio::test(start_paused = true)]
    async fn runs_tasks_by_interval_trigger_and_scope_and_continues_after_errors() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open_sqlite(directory.path()).unwrap();
        let signals = Arc::new(Signals::new(store.clone(), Clock::default()));
        let leadership = Arc::new(Leadership::new(store, signals));
        let scheduler = Scheduler { tasks: TaskGroup::default(), leadership: leadership.clone() };
        let counters = [TaskScope::EveryNode, TaskScope::Leader].map(|scope| {
            let counter = Arc::new(RunCounter::default());
            let task = FunctionTask::new(&counter, async |counter| {
                counter.run_count.fetch_add(1, Relaxed);
                Err(StoreError::Unavailable("test".into()))
            });
            let task = task.with_trigger(|counter| &counter.trigger);
            scheduler.add_task("count", Duration::from_secs(10), scope, task);
            counter
        });
        let get_run_counts_after = async |seconds| {
            sleep(Duration::from_secs(seconds)).await;
            counters.each_ref().map(|counter| counter.run_count.load(Relaxed))
        };

        assert_eq!(get_run_counts_after(25).await, [3, 0]);
        leadership.refresh().await.unwrap();
        assert_eq!(get_run_counts_after(10).await, [4, 1]);
        counters[1].trigger.notify_one();
        assert_eq!(get_run_counts_after(1).await, [4, 2]);
        scheduler.tasks.stop().await;
        assert_eq!(get_run_counts_after(60).await, [4, 2]);
    }
}
