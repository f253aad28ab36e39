//! A sink renders a request and classifies the response. This crate does no I/O.
//!
//! `types/` defines one [`SinkType`] per module, and `registry` lists them. The other modules are
//! the parts that the types share.

mod digest;
mod email;
mod endpoint;
mod markdown;
mod notification;
mod redaction;
mod registry;
mod service;
mod sink;
mod sink_type;
mod text;
mod tls;
mod types;
mod validation;

pub use digest::build_digest;
pub use markdown::{render_markdown_as_html, sanitize_link};
pub use registry::{configure_sink, list_sink_type_names};
pub use sink::{
    Classification, ConnectionSettings, MailSecurity, MailServer, Message, OAuth2, Outbound,
    OutboundEmail, Sink, SinkCapabilities, SinkResponse, SinkTlsConfig,
};
pub use sink_type::SinkType;
pub use tls::parse_certified_key;
pub use types::webhook::{Signature, Webhook};
