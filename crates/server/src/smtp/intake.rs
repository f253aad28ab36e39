//! Validates SMTP recipients and stores messages.

use std::{net::IpAddr, sync::Arc};

use bytes::Bytes;
use hookrelay_engine::{
    Clock, DefinitionSync, Signals, WebhookIntake,
    admission::{AdmissionError, RequestOrigin, admit_request},
    run_cpu_bound,
};
use hookrelay_model::{Signal, SignalCode};
use hookrelay_providers::{ParsedEmail, Provider, ReceiveError, ReceivedEvent, parse_route_token};
use hookrelay_registry::{CompiledSource, Snapshot, SourceSelector, metrics::IntakeResult};

use super::{
    replies::Reply,
    session::{Envelope, Recipient},
};

/// Returns the largest `max_body` of all email sources. Zero, if there is none, advertises no
/// limit.
pub fn get_max_message_bytes(snapshot: &Snapshot) -> usize {
    let sources = snapshot.sources().map(|source| &source.config);
    let email_sources = sources.filter(|source| source.verifier.provider() == Provider::email());
    email_sources.map(|source| source.max_body_bytes).max().unwrap_or(0)
}

/// Receives email.
pub struct EmailHandler {
    pub clock: Clock,
    pub definition_sync: Arc<DefinitionSync>,
    pub intake: Arc<WebhookIntake>,
    pub signals: Arc<Signals>,
}

impl EmailHandler {
    /// Finds the source of `recipient_address`, and checks that it admits the envelope.
    pub async fn resolve_recipient(
        &self,
        client_ip: IpAddr,
        recipient_address: &str,
        sender: &str,
        declared_size: usize,
    ) -> Result<Recipient, Reply> {
        let snapshot = self.definition_sync.snapshot();
        let token = snapshot
            .config
            .smtp
            .as_ref()
            .and_then(|smtp| parse_route_token(recipient_address, &smtp.address));
        let token = token.ok_or(Reply::UNKNOWN_RECIPIENT)?;
        let source_selector =
            SourceSelector::Slug { provider: Provider::email().name(), slug: &token };
        // Another node may have just created the source.
        let snapshot = match snapshot.resolve_source(source_selector) {
            Some(_) => snapshot.clone(),
            None => self
                .definition_sync
                .load_latest_snapshot()
                .await
                .map_err(|_| Reply::STORE_UNAVAILABLE)?,
        };
        let Some((source, _, verifier)) = snapshot.resolve_source(source_selector) else {
            return Err(
                match self.definition_sync.is_served_by_other_node(source_selector).await {
                    Ok(false) => Reply::UNKNOWN_RECIPIENT,
                    Ok(true) => Reply::ROLLING_OUT,
                    Err(_) => Reply::STORE_UNAVAILABLE,
                },
            );
        };
        let max_message_bytes = source.config.max_body_bytes;
        let verify_envelope = || {
            if verifier.has_secret() {
                Err(Reply::NEEDS_SECRET)
            } else if declared_size > max_message_bytes {
                Err(Reply::TOO_LARGE)
            } else if !verifier.email_settings().allows_sender(sender) {
                Err(Reply::SENDER_NOT_ALLOWED)
            } else {
                Ok(())
            }
        };
        match admit_request(
            source,
            RequestOrigin::SmtpEnvelope(client_ip),
            self.clock.now(),
            verify_envelope,
        ) {
            Ok(()) => Ok(Recipient { source_id: source.id, max_message_bytes }),
            // The size limit of a disabled source must not apply to the other recipients.
            Err(AdmissionError::Disabled) => Ok(Recipient {
                source_id: source.id,
                max_message_bytes: get_max_message_bytes(&snapshot),
            }),
            Err(error) => Err(self.record_rejection(source, to_reply(error))),
        }
    }

    /// Stores the message for all of its sources in one commit.
    pub async fn store_message(
        &self,
        envelope: Envelope,
        received_message: Result<Bytes, Reply>,
    ) -> Reply {
        let snapshot = self.definition_sync.snapshot();
        let mut sources: Vec<&CompiledSource> = Vec::new();
        for recipient in &envelope.recipients {
            // A reload may have removed the source. The client's retry then gets the specific error.
            let source = snapshot.get_source(recipient.source_id);
            let source =
                source.filter(|source| source.config.verifier.provider() == Provider::email());
            let Some(source) = source else { return Reply::ROLLING_OUT };
            if source.config.is_enabled && sources.iter().all(|other| other.id != source.id) {
                sources.push(source);
            }
        }
        let Some(strictest_source) =
            sources.iter().min_by_key(|source| source.config.max_body_bytes)
        else {
            return Reply::OK;
        };
        let raw_message = match received_message {
            Ok(raw_message) => raw_message,
            Err(reply) => return self.record_rejection(strictest_source, reply),
        };

        let events = run_cpu_bound(raw_message.len(), || {
            let email_settings =
                sources.iter().map(|source| source.config.verifier.email_settings());
            self.admit_message(
                &sources,
                &ParsedEmail::parse(&raw_message, &envelope.sender, email_settings),
            )
        });
        match events {
            Ok(events) => self
                .intake
                .accept_email(events)
                .await
                .map_or(Reply::STORE_UNAVAILABLE, |_| Reply::OK),
            Err(reply) => reply,
        }
    }

    /// Returns an event for each of `sources` that admits `email`. Fails if none does, or if one is
    /// over its rate, so that the client retries for all of them.
    fn admit_message<'a>(
        &self,
        sources: &[&'a CompiledSource],
        email: &ParsedEmail,
    ) -> Result<Vec<(&'a CompiledSource, ReceivedEvent)>, Reply> {
        let (mut events, mut last_rejection) = (Vec::new(), None);
        for &source in sources {
            let verify_sender = || {
                source
                    .config
                    .verifier
                    .email_settings()
                    .receive(email)
                    .map_err(|_| Reply::SENDER_NOT_ALLOWED)
            };
            match admit_request(source, RequestOrigin::SmtpMessage, self.clock.now(), verify_sender)
            {
                Ok(event) => events.push((source, event)),
                Err(error @ AdmissionError::RateLimited(_)) => {
                    return Err(self.record_rejection(source, to_reply(error)));
                }
                Err(error) => last_rejection = Some(self.record_rejection(source, to_reply(error))),
            }
        }
        last_rejection.filter(|_| events.is_empty()).map_or(Ok(events), Err)
    }

    /// Returns `reply`, after counting it and raising a signal if the email may have been
    /// legitimate.
    fn record_rejection(&self, source: &CompiledSource, reply: Reply) -> Reply {
        let rejected_signal_code = SignalCode::IngressAuthenticationRejected;
        let (signal_code, detail) = match reply {
            Reply::TOO_LARGE => (
                SignalCode::IngressPayloadTooLarge,
                "the message exceeds `max_body`; increase it if the message was legitimate".into(),
            ),
            Reply::SENDER_NOT_ALLOWED => {
                (rejected_signal_code, ReceiveError::SenderNotAllowed.to_string())
            }
            Reply::NEEDS_SECRET => (
                rejected_signal_code,
                "this source has a `secret`, which cannot be sent over SMTP".into(),
            ),
            Reply::CLIENT_NOT_ALLOWED => (
                rejected_signal_code,
                AdmissionError::<ReceiveError>::AddressNotAllowed.to_string(),
            ),
            Reply::RATE_LIMITED => {
                (SignalCode::IngressRateLimited, "the SMTP client will retry".into())
            }
            _ => return reply,
        };
        source.metrics.record_result(match reply {
            Reply::TOO_LARGE => IntakeResult::TooLarge,
            Reply::RATE_LIMITED => IntakeResult::RateLimited,
            _ => IntakeResult::Rejected,
        });
        self.signals.raise(Signal::for_source(signal_code, &source.config.name), &detail);
        reply
    }
}

fn to_reply(error: AdmissionError<Reply>) -> Reply {
    match error {
        // A disabled source discards email without notifying the client.
        AdmissionError::Disabled => Reply::OK,
        AdmissionError::AddressNotAllowed => Reply::CLIENT_NOT_ALLOWED,
        AdmissionError::Verification(reply) => reply,
        AdmissionError::RateLimited(_) => Reply::RATE_LIMITED,
    }
}
