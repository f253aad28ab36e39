//! Acknowledging signals and dead deliveries as needing no further action. Nothing is sent.

use std::sync::Arc;

use hookrelay_api_types::AcknowledgementInput;
use hookrelay_engine::Signals;
use hookrelay_model::{Acknowledgement, SignalState, Status, ValidationError};
use hookrelay_store::{HistoryFilter, Receipt, Store};

use super::deliveries::{DeliveryChanges, DeliverySelector};
use crate::{
    authorization::principal::Principal, diagnostics::signals::SignalReader, error::Error,
};

const MAX_NOTE_CHARS: usize = 1000;

pub(crate) struct Acknowledgements {
    pub store: Store,
    pub signals: Arc<Signals>,
    pub signal_reader: Arc<SignalReader>,
    pub delivery_changes: Arc<DeliveryChanges>,
}

impl Acknowledgements {
    pub(crate) async fn find_signal_to_acknowledge(
        &self,
        principal: &Principal,
        signal_id: &str,
        input: &AcknowledgementInput,
    ) -> Result<SignalState, Error> {
        validate_acknowledgement(input)?;
        let mut signal_states =
            self.signal_reader.load_visible_signals(principal).await.into_iter();
        signal_states
            .find(|state| state.signal.id().eq_ignore_ascii_case(signal_id.trim()))
            .ok_or(Error::NotFound("signal"))
    }

    pub(crate) async fn acknowledge_signal(
        &self,
        principal: &Principal,
        signal_id: &str,
        input: &AcknowledgementInput,
        receipt: &Receipt,
    ) -> Result<u64, Error> {
        let signal = self.find_signal_to_acknowledge(principal, signal_id, input).await?.signal;
        self.signals.sync(|candidate_signal| *candidate_signal == signal).await?;
        self.store
            .signals()
            .acknowledge_signal(&signal, &build_acknowledgement(input, receipt), receipt)
            .await?;
        Ok(1)
    }

    pub(crate) async fn build_acknowledgement_filters(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
        input: &AcknowledgementInput,
    ) -> Result<Vec<HistoryFilter>, Error> {
        validate_acknowledgement(input)?;
        let store_filter = self.delivery_changes.resolve_selector(principal, selector).await?;
        if store_filter.status.is_some_and(|status| status != Status::Dead) {
            return Err(Error::Conflict("only a dead delivery can be acknowledged".into()));
        }
        let store_filters = vec![HistoryFilter {
            status: Some(Status::Dead),
            needs_attention: true,
            ..store_filter
        }];
        if matches!(selector, DeliverySelector::One { .. })
            && self
                .delivery_changes
                .count_selected(store_filters.clone(), &mut String::new())
                .await?
                == 0
        {
            return Err(Error::Conflict(
                "the delivery was already cancelled or acknowledged".into(),
            ));
        }
        Ok(store_filters)
    }

    pub(crate) async fn acknowledge_deliveries(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
        input: &AcknowledgementInput,
        receipt: &Receipt,
    ) -> Result<u64, Error> {
        let acknowledgement = build_acknowledgement(input, receipt);
        let (mut batches, mut acknowledged_count) = (
            self.delivery_changes
                .start_batches(
                    self.build_acknowledgement_filters(principal, selector, input).await?,
                    receipt,
                )
                .await?,
            0,
        );
        // Flush signals first: the store resolves a sink's signal in the transaction that
        // acknowledges its last dead delivery.
        self.signals.sync(|_| true).await?;
        while let Some((batch, _)) = batches.next_batch().await? {
            acknowledged_count += self
                .store
                .dead_letters()
                .acknowledge_deliveries(&batch, &acknowledgement, receipt)
                .await?;
        }
        Ok(acknowledged_count)
    }
}

fn validate_acknowledgement(input: &AcknowledgementInput) -> Result<(), ValidationError> {
    match input.note.as_ref().is_some_and(|note| note.chars().count() > MAX_NOTE_CHARS) {
        true => Err(ValidationError::new(format!("longer than {MAX_NOTE_CHARS} characters"))
            .prepend_path("note")),
        false => Ok(()),
    }
}

pub(crate) fn build_acknowledgement(
    input: &AcknowledgementInput,
    receipt: &Receipt,
) -> Acknowledgement {
    let note = input.note.as_deref().map(str::trim).filter(|note| !note.is_empty());
    let (acknowledged_by, acknowledged_at) = (receipt.principal.clone(), receipt.applied_at);
    Acknowledgement {
        reason: input.reason,
        note: note.map(Into::into),
        by: acknowledged_by,
        at: acknowledged_at,
    }
}
