//! The domain types and pure policy of hookrelay. Nothing here does I/O or reads a clock.

mod delivery;
mod event;
mod grant;
mod id;
mod json;
mod schemas;
mod secret;
mod settings;
mod signal;
mod time;
mod units;

pub mod hmac;
pub mod policy;
pub mod text;

pub use delivery::{Attempt, ErrorKind, Reason, ResponseClass, Status};
pub use event::{Description, Headers, Payload, Severity};
pub use grant::Grant;
pub use id::{
    DeliveryId, DestinationKind, EventId, IdGenerator, QueueId, ShardId, SinkId, SourceId,
};
pub use json::{Json, JsonKind};
pub use secret::{Secret, Secrets, hash_parts};
pub use settings::{
    DeclaredSettings, SettingDescriptor, SettingInput, SettingRole, SettingsGroup, SettingsReader,
    ValidationError, ValidationErrorDetail, ValidationErrorKind, Visibility, parse_choice,
};
pub use signal::{Acknowledgement, AcknowledgementReason, Signal, SignalCode, SignalState};
pub use time::{CLOCK_STEP_THRESHOLD, Time};
pub use units::{BoundedU32, ByteSize, Flag, Interval, Rate};
