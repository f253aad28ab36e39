//! The interface of a periodic background task, and the group in which all tasks are spawned.

use std::{sync::Arc, time::Duration};

use hookrelay_store::StoreError;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Work that the scheduler runs at startup and then repeatedly.
pub trait Task: Send + 'static {
    /// An error is logged, and the task runs again after [`Task::wait_for_next_run`].
    fn run(&mut self) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// `interval` is the one that the task was scheduled with.
    fn wait_for_next_run(
        &mut self,
        interval: Duration,
        _last_run: LastRun,
    ) -> impl Future<Output = ()> + Send {
        sleep(interval)
    }

    /// Called instead of [`Task::run`] if the task runs only on the leader and this node is not the
    /// leader.
    fn skip_run(&mut self) {}
}

#[derive(Clone, Copy)]
pub struct LastRun {
    pub duration: Duration,
    pub has_failed: bool,
}

/// A task that calls one function on a shared component.
pub struct FunctionTask<C, F> {
    component: Arc<C>,
    function: F,
    get_trigger: Option<fn(&C) -> &Notify>,
}

impl<C, F> FunctionTask<C, F> {
    pub fn new<R>(component: &Arc<C>, function: F) -> Self
    where
        F: Fn(Arc<C>) -> R,
    {
        Self { component: component.clone(), function, get_trigger: None }
    }

    /// Makes the task run before its interval has elapsed whenever the trigger is notified.
    pub fn with_trigger(self, get_trigger: fn(&C) -> &Notify) -> Self {
        Self { get_trigger: Some(get_trigger), ..self }
    }
}

impl<C, F, R> Task for FunctionTask<C, F>
where
    C: Send + Sync + 'static,
    F: Fn(Arc<C>) -> R + Send + 'static,
    R: Future<Output = Result<(), StoreError>> + Send,
{
    fn run(&mut self) -> impl Future<Output = Result<(), StoreError>> + Send {
        (self.function)(self.component.clone())
    }

    async fn wait_for_next_run(&mut self, interval: Duration, _last_run: LastRun) {
        match self.get_trigger {
            Some(get_trigger) => {
                _ = timeout(interval, get_trigger(&self.component).notified()).await
            }
            None => sleep(interval).await,
        }
    }
}

/// Futures that are cancelled together at shutdown. Clones share the group.
#[derive(Clone, Default)]
pub struct TaskGroup {
    shutdown: CancellationToken,
    tracker: TaskTracker,
}

impl TaskGroup {
    /// Runs `future` until it ends or the group is stopped.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.shutdown.clone().run_until_cancelled_owned(future));
    }

    pub async fn stop(&self) {
        self.shutdown.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
