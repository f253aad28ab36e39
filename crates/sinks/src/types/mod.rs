//! One module per sink type. Each defines a `TYPE`, which `registry` lists.

pub mod discord;
pub mod google_chat;
pub mod gotify;
pub mod log;
pub mod matrix;
pub mod mattermost;
pub mod ntfy;
pub mod pagerduty;
pub mod pushover;
pub mod resend;
pub mod slack;
pub mod smtp;
pub mod teams;
pub mod telegram;
pub mod webhook;
