//! SQL that runs unchanged on both backends, in one module per subject, such as alerts or pauses.
//!
//! `fragments` has the SQL that several modules share. A list of events or deliveries starts with a
//! `HistoryFilter`: `index_scan` finds the matching row ids, and `history` reads the rows.
//! `migrations` maps the SQL names to their Rust names.

pub mod alerts;
pub mod chunked_bodies;
mod ciphertexts;
pub mod dead_letters;
mod due_times;
pub mod fragments;
pub mod history;
pub mod index_scan;
mod metadata;
pub mod names;
pub mod order_keys;
pub mod pauses;
pub mod pending;
mod plans;
pub mod queue_stats;
pub mod receipts;
pub mod records;
pub mod rejected_requests;
pub mod retention;
mod sessions;
pub mod signals;
mod single_use_tokens;
pub mod template_history;
pub mod time_series;
pub mod transitions;
pub mod watermarks;

/// Declares one type for each group of queries, and the method of [`crate::Store`] that returns it.
macro_rules! subjects {
    ($($accessor:ident -> $name:ident,)*) => {
        $(
            #[derive(Clone, Copy)]
            pub struct $name<'a> {
                store: &'a crate::Store,
            }
        )*

        impl crate::Store {
            $(
                pub fn $accessor(&self) -> $name<'_> {
                    $name { store: self }
                }
            )*
        }
    };
}

subjects! {
    alerts -> AlertsQueries,
    chunked_bodies -> ChunkedBodiesQueries,
    ciphertexts -> CiphertextsQueries,
    dead_letters -> DeadLettersQueries,
    history -> HistoryQueries,
    metadata -> MetadataQueries,
    names -> NamesQueries,
    order_keys -> OrderKeysQueries,
    due_times -> DueTimesQueries,
    pauses -> PausesQueries,
    pending -> PendingQueries,
    plans -> PlansQueries,
    queue_stats -> QueueStatsQueries,
    receipts -> ReceiptsQueries,
    records -> RecordsQueries,
    rejected_requests -> RejectedRequestsQueries,
    retention -> RetentionQueries,
    sessions -> SessionsQueries,
    signals -> SignalsQueries,
    single_use_tokens -> SingleUseTokensQueries,
    template_history -> TemplateHistoryQueries,
    time_series -> TimeSeriesQueries,
    transitions -> TransitionsQueries,
    watermarks -> WatermarksQueries,
}
