//! Parses email messages, for the `email` provider and the SMTP listener.
//!
//! The raw message contains the route token and links that act on behalf of the subscriber, so
//! users, rules and sinks get only the summary of a [`ParsedEmail`]. `mime` splits a message into
//! parts, `html` and `links` extract its text without links, `token` redacts the token, and
//! `settings` holds a source's settings.

mod html;
mod links;
mod message;
mod mime;
mod settings;
mod token;

pub use self::{
    links::EmailLink, message::ParsedEmail, mime::Attachment, settings::EmailSettings,
    token::parse_route_token,
};

/// Headers that hookrelay adds to the stored payload, so that the message can be parsed again
/// without its source.
pub(crate) const ENVELOPE_FROM_HEADER: &str = "x-envelope-from";
const SLUG_HASHES_HEADER: &str = "x-slug-hashes";
const PRIMARY_LINK_HEADER: &str = "x-primary-link";
