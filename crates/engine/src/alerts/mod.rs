//! Alerts about open signals: when each is due, what it says, and how it is sent.

mod message;
mod scheduler;
mod sender;

pub use self::{scheduler::AlertScheduler, sender::AlertSender};
