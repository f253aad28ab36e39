//! The links and attachments of an email event, which its description omits.

use hookrelay_engine::{routing::get_event_provider, run_cpu_bound};
use hookrelay_model::{Grant, ValidationError};
use hookrelay_providers::{Attachment, EmailLink, ParsedEmail, Provider};

use super::History;
use crate::{authorization::principal::Principal, error::Error};

impl History {
    pub async fn list_email_links(
        &self,
        principal: &Principal,
        event_id: &str,
    ) -> Result<Vec<EmailLink>, Error> {
        self.read_email(principal, event_id, ParsedEmail::list_links).await
    }

    pub async fn list_email_attachments(
        &self,
        principal: &Principal,
        event_id: &str,
    ) -> Result<Vec<Attachment>, Error> {
        self.read_email(principal, event_id, |email| email.attachments().into()).await
    }

    async fn read_email<T>(
        &self,
        principal: &Principal,
        event_id: &str,
        extract: fn(&ParsedEmail) -> T,
    ) -> Result<T, Error> {
        principal.require_grant(Grant::Payloads)?;
        let event = self.history_lookup.find_event(principal, event_id, Grant::Payloads).await?;
        if get_event_provider(&event) != Provider::email() {
            return Err(ValidationError::new("this event is not an email").into());
        }
        let _permit =
            self.history_lookup.payload_budget.acquire_for_processing(event.size_bytes).await?;
        let payload = self.history_lookup.load_payload(&event).await?;
        Ok(run_cpu_bound(event.size_bytes, || extract(&ParsedEmail::from_stored_payload(&payload))))
    }
}
