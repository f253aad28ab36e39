//! The engine. An event passes through `intake`, `commit` and `delivery`, and each of them imports
//! only the later ones. Every component is given just what it uses; `engine.rs` wires them together
//! and lists the background tasks.

mod alerts;
mod batching;
mod clock;
mod cluster;
mod commit;
mod cpu_bound;
mod definition_sync;
mod delivery;
pub mod diagnostics;
mod engine;
mod intake;
mod maintenance;
mod outbound;
pub mod routing;
mod scheduler;
mod task;
mod telemetry;

pub use crate::{
    clock::Clock,
    cpu_bound::run_cpu_bound,
    definition_sync::DefinitionSync,
    delivery::{QueueControl, update_settled_order_keys},
    engine::{Engine, EngineDependencies},
    intake::{
        AcceptedEvent, IngestError, IngestIntake, IngestRequest, IngestResult, Quarantine,
        RawRequest, RequestHead, Reverifier, ReverifyCounts, WebhookError, WebhookIntake,
        admission, to_client_network,
    },
    maintenance::{RotationUsageLog, rotate_key, select_store_key},
    outbound::{OutboundClient, SendResult},
    telemetry::{
        LOG_QUEUE, LogQueue, Metrics, Signals, StoreHealth, TimeBucket, TimeSeries,
        WatermarkTracker,
    },
};
