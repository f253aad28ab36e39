use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Grant {
    /// Call `/ingest`, and read the events sent that way.
    Send,
    Read,
    /// Read raw payloads, titles, bodies and receivers' responses, and choose where they are sent.
    Payloads,
    /// Replay and cancel.
    Retry,
    /// Acknowledge signals and dead deliveries.
    Resolve,
    /// Pause, resume, enable, and edit routes, filters and limits.
    Configure,
    /// Create, rename, rotate and retire, and edit addresses and authentication.
    Provision,
    /// Create a source for someone else to install.
    Handoff,
    /// Reveal a private URL or secret that the relay generated.
    Custody,
    /// Every other grant.
    Admin,
}

impl Grant {
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;
}
