//! Background work that keeps the store and the signals up to date.

mod clock_monitor;
mod health_monitor;
mod key_rotation;
mod orphaned_deliveries;
mod retention;
mod rotation_usage;
mod sink_changes;
mod store_monitor;
mod store_repair;
mod template_recorder;
mod wait_tracker;

pub(crate) use self::{
    clock_monitor::ClockMonitor,
    health_monitor::{HealthMonitor, compute_check_interval},
    key_rotation::{KeyReporter, try_select_store_key},
    orphaned_deliveries::OrphanDetector,
    retention::RetentionTask,
    sink_changes::SinkChangeDetector,
    store_monitor::StoreMonitor,
    store_repair::StoreRepairTask,
    template_recorder::TemplateRecorder,
};
pub use self::{
    key_rotation::{rotate_key, select_store_key},
    rotation_usage::RotationUsageLog,
};
