//! Signs a sample request as the source's provider would, and submits it to the normal intake.

use std::sync::Arc;

use hookrelay_api_types::{InjectedEvent, SampleRequest};
use hookrelay_config::WILDCARD_SOURCE;
use hookrelay_engine::{
    Clock, WebhookError, WebhookIntake,
    admission::{AdmissionError, RequestOrigin, admit_request},
    run_cpu_bound,
};
use hookrelay_model::Grant;
use hookrelay_registry::{Registry, SourceSelector};

use super::sample_request::{build_payload, extract_events, find_source};
use crate::{authorization::principal::Principal, error::Error};

pub struct EventInjector {
    pub(crate) clock: Clock,
    pub(crate) registry: Registry,
    pub(crate) hook_intake: Arc<WebhookIntake>,
}

impl EventInjector {
    /// Submits `request` to the source `source_name`. Requires `admin`, because it impersonates the
    /// provider.
    pub async fn inject_event(
        &self,
        principal: &Principal,
        source_name: &str,
        request: &SampleRequest,
    ) -> Result<Vec<InjectedEvent>, Error> {
        principal.require_grant(Grant::Admin)?;
        let (snapshot, now) = (self.registry.snapshot(), self.clock.now());
        find_source(&snapshot.to_merged_config(), source_name)?;
        // Lookup by name also finds a source with a private URL, whose slug the relay may not know.
        let source_by_name = snapshot.get_source_by_name(source_name);
        let source = source_by_name
            .or_else(|| Some(snapshot.resolve_source(SourceSelector::Name(source_name))?.0));
        let source = source.filter(|_| source_name != WILDCARD_SOURCE).ok_or_else(|| {
            Error::Conflict("use a concrete source name, as in a /hooks/ URL".into())
        })?;
        let verifier = source.config.select_verifier(source_name);
        let verifier = &verifier.clone().with_email_settings_from(verifier);
        let url =
            snapshot.config.build_public_url(&format!("/hooks/{source_name}")).unwrap_or_default();
        let sign_and_verify = || {
            run_cpu_bound(request.body.as_ref().map_or(0, String::len), || {
                let payload = build_payload(request, &source.config, verifier.provider(), now)?;
                extract_events(verifier, &verifier.sign(payload, &url, now)?, &url, now)
            })
        };
        let events = admit_request(source, RequestOrigin::Operator, now, sign_and_verify).map_err(
            |error| match error {
                AdmissionError::Verification(error) => error.into(),
                error => Error::Conflict(format!("cannot send to `{source_name}`: {error}")),
            },
        )?;
        let accepted_events = match self
            .hook_intake
            .accept_webhook(source, source_name, verifier.provider(), events)
            .await
        {
            Ok(accepted_events) => accepted_events.into_iter(),
            Err(WebhookError::Store(error)) => return Err(error.into()),
            Err(error) => return Err(Error::Conflict(error.to_string())),
        };
        let injected_events = accepted_events.map(|event| InjectedEvent {
            event_id: event.id,
            queued: event.queued_delivery_count,
            duplicate: event.is_duplicate,
        });
        Ok(injected_events.collect())
    }
}
