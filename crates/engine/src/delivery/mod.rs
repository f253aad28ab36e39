//! Sends pending deliveries.
//!
//! The `dispatcher` task owns one `destination_queue` for each active destination, and receives every
//! input as a `command`. A queue starts `attempt`s and `store_tasks`, which run as separate tasks
//! and report back with a command.

mod attempt;
mod attempt_result;
mod command;
mod destination_queue;
mod digest;
mod dispatcher;
mod job;
mod order_keys;
mod order_probe;
mod poller;
mod prefetch_buffer;
mod queue_context;
mod queue_control;
mod queue_schedule;
mod render;
mod resource_limiter;
mod store_tasks;
mod url_target;

pub(crate) use self::{
    attempt::AttemptRunner,
    command::{Command, CommitNotification, DispatcherHandle},
    digest::DigestBuilder,
    dispatcher::Dispatcher,
    job::{Job, LoadedEvent},
    poller::QueuePoller,
    queue_context::QueueWorkers,
    store_tasks::StoreTasks,
    url_target::{UrlTarget, decrypt_url_and_signature},
};
pub use self::{order_keys::update_settled_order_keys, queue_control::QueueControl};
