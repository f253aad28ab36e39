//! What a node reports about itself: logs, signals, metrics, time series, watermarks and store
//! health.

mod log_queue;
mod metrics;
mod signals;
mod store_health;
mod time_series;
mod watermarks;

pub use self::{
    log_queue::{LOG_QUEUE, LogQueue},
    metrics::Metrics,
    signals::Signals,
    store_health::StoreHealth,
    time_series::{TimeBucket, TimeSeries},
    watermarks::WatermarkTracker,
};
