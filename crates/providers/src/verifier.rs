use std::{fmt, sync::Arc};

use bytes::Bytes;
use hookrelay_model::{
    Json, JsonKind, Payload, Secret, Secrets, SettingsGroup, SettingsReader, Time, ValidationError,
    declare_settings,
};
use http::{HeaderMap, Method, header::CONTENT_TYPE};
use serde::Deserialize;
use serde_json::json;

use crate::{
    EmailSettings, Provider, ReceiveError, ReceiveOutcome, ReceivedEvent, Request,
    auth::{self, AuthOutcome, AuthStrategy, Authenticator, ConfigContext, OutgoingRequest},
    dedupe_key::{apply_scheme_id, identify_event},
    describe::EventContext,
    provider::{MAX_BATCH_HEADER_BYTES, MAX_BATCH_SIZE},
    redact,
    request::{self, CONTENT_TYPE_JSON},
    settings::ProviderSettings,
};

/// A provider with one source's secrets and settings.
#[derive(Clone)]
pub struct Verifier {
    provider: &'static Provider,
    secrets: Vec<Secret>,
    /// `None` if the source has no secret.
    authenticator: Option<Arc<dyn Authenticator>>,
    provider_settings: ProviderSettings,
}

impl Provider {
    /// Builds a verifier, consuming `secret` and this provider's specific keys from `settings`.
    pub fn configure(
        &'static self,
        settings: &mut SettingsReader,
    ) -> Result<Verifier, ValidationError> {
        declare_settings! {
            #[derive(Deserialize, schemars::JsonSchema)]
            struct SecretSettings {
                #[setting(Secret, role = Credential, label = "Secret")]
                #[serde(default)]
                secret: Secrets,
            }
        }
        self.build_verifier(settings.take_declared::<SecretSettings>()?.secret.0, settings)
    }

    /// Returns the declarations of every key that [`Provider::configure`] can consume.
    ///
    /// The keys depend on the authenticator, so this configures the provider and records them. A
    /// `scheme` adds its own keys, and `timestamped` has all of them.
    pub fn list_settings(&'static self) -> Vec<SettingsGroup> {
        let mut groups = Vec::new();
        for table in [json!({}), json!({ "scheme": "timestamped" })] {
            let mut reader = SettingsReader::new(table).unwrap_or_default();
            _ = self.configure(&mut reader);
            groups.extend(reader.taken_groups());
        }
        groups
    }

    /// Whether a raw webhook sink receives the description instead of the payload.
    /// `source_verifier` is `None` if the event's source was deleted.
    pub fn withholds_payload(&self, source_verifier: Option<&Verifier>) -> bool {
        self.is_confidential
            && !source_verifier
                .is_some_and(|source_verifier| source_verifier.email_settings().forward_raw.0)
    }

    fn build_verifier(
        &'static self,
        secrets: Vec<Secret>,
        settings: &mut SettingsReader,
    ) -> Result<Verifier, ValidationError> {
        let mut context =
            ConfigContext { secrets, settings, provider_settings: ProviderSettings::default() };
        (self.parse_settings)(&mut context)?;
        let authenticator = self.auth.build_authenticator(&mut context)?;
        let ConfigContext { secrets, provider_settings, .. } = context;
        let authenticator = (!secrets.is_empty()).then(|| authenticator.into());
        Ok(Verifier { provider: self, secrets, authenticator, provider_settings })
    }
}

impl Verifier {
    pub fn provider(&self) -> &'static Provider {
        self.provider
    }

    /// Without a secret, [`Verifier::receive`] does not authenticate requests.
    pub fn has_secret(&self) -> bool {
        self.authenticator.is_some()
    }

    pub fn signs_url(&self) -> bool {
        self.authenticator.as_ref().is_some_and(|authenticator| authenticator.signs_url())
    }

    pub fn uses_basic_authentication(&self) -> bool {
        self.authenticator.as_ref().is_some_and(|authenticator| authenticator.is_basic())
    }

    /// The event type filter derived from the GitHub event profiles.
    pub fn default_event_types(&self) -> Option<&[String]> {
        self.provider_settings.default_event_types.as_deref()
    }

    /// Returns the provider's event id if `sender_ids` is enabled. The response then contains it
    /// instead of hookrelay's id.
    pub fn get_response_event_id(&self, events: &[ReceivedEvent]) -> Option<String> {
        self.provider_settings
            .id_extractors_override
            .and_then(|_| events.first()?.provider_event_id.clone())
    }

    pub fn email_settings(&self) -> &EmailSettings {
        &self.provider_settings.email
    }

    /// Sets the hashes of the slugs to redact. An email contains its recipient address, which
    /// includes the slug.
    pub fn with_redacted_slugs(mut self, redacted_slug_hashes: &[[u8; 32]]) -> Self {
        self.provider_settings.email.redacted_slug_hashes = redacted_slug_hashes.into();
        self
    }

    /// For dry runs: copies the email settings of `source_verifier`, without its `allowed_senders`
    /// restriction.
    pub fn with_email_settings_from(mut self, source_verifier: &Self) -> Self {
        self.provider_settings.email = source_verifier.email_settings().without_sender_allowlist();
        self
    }

    /// For the wildcard source `*`: builds one verifier per provider, with the same secrets. A
    /// provider without a built-in authenticator uses this verifier's. A provider that cannot use
    /// the secrets rejects every request.
    pub fn build_wildcard_verifiers(&self) -> Vec<Self> {
        let build_with_authenticator = |provider, authenticator| {
            let secret_header = self.provider_settings.secret_header.clone();
            let provider_settings =
                ProviderSettings { secret_header, ..ProviderSettings::default() };
            Self { provider, secrets: self.secrets.clone(), authenticator, provider_settings }
        };
        let build_wildcard_verifier = |provider: &'static Provider| match provider.auth {
            _ if provider == self.provider => self.clone(),
            AuthStrategy::Configured(_) => {
                let mut verifier = build_with_authenticator(provider, self.authenticator.clone());
                verifier.provider_settings.id_header.clone_from(&self.provider_settings.id_header);
                verifier
            }
            _ => provider
                .build_verifier(self.secrets.clone(), &mut SettingsReader::default())
                .map_or_else(
                    |_| build_with_authenticator(provider, Some(Arc::new(auth::RejectAll))),
                    |provider_verifier| {
                        build_with_authenticator(provider, provider_verifier.authenticator)
                    },
                ),
        };
        Provider::all().map(build_wildcard_verifier).collect()
    }

    /// Returns whether [`Verifier::receive`] may split a request with `headers` into several events.
    pub fn may_split_batch(&self, headers: &HeaderMap) -> bool {
        let content_type =
            headers.get(CONTENT_TYPE).map(|value| String::from_utf8_lossy(value.as_bytes()));
        (self.provider.get_batch_item_content_type)(content_type.as_deref().map(str::trim))
            .is_some()
    }

    /// Verifies `request` and extracts its events.
    pub fn receive(&self, request: &Request, now: Time) -> Result<ReceiveOutcome, ReceiveError> {
        self.receive_decompressed(request, None, now)
    }

    /// Like [`Verifier::receive`], but also verifies against `compressed_body`, because providers
    /// sign either the compressed or the decompressed body.
    pub fn receive_decompressed(
        &self,
        request: &Request,
        compressed_body: Option<&Bytes>,
        now: Time,
    ) -> Result<ReceiveOutcome, ReceiveError> {
        let provider = self.provider;
        if let Some(result) = (provider.handle_unsigned_handshake)(&self.provider_settings, request)
        {
            return result.map(ReceiveOutcome::Handshake);
        }
        // Senders such as Trello and Mailchimp probe a URL before they save it.
        let is_bare_get =
            request.method == Method::GET && request.query.is_empty() && request.body.is_empty();
        if is_bare_get || request.method == Method::HEAD {
            return Ok(build_no_events_outcome());
        }
        if !provider.methods.contains(&request.method.as_str()) {
            return Err(ReceiveError::MethodNotAllowed);
        }
        let verify_request = |authenticator: &Arc<dyn Authenticator>| match (
            authenticator.verify(request, now),
            compressed_body,
        ) {
            (Err(_), Some(body)) => authenticator.verify(&Request { body, ..*request }, now),
            (auth_outcome, _) => auth_outcome,
        };
        let auth_outcome = self.authenticator.as_ref().map(verify_request).transpose()?;
        let single_use_token = match auth_outcome {
            Some(AuthOutcome::Challenge(response)) => {
                return Ok(ReceiveOutcome::Handshake(*response));
            }
            Some(AuthOutcome::SingleUseToken(token)) => Some(token),
            Some(AuthOutcome::Authenticated) | None => None,
        };

        // Not for batch items, which share the request's headers.
        let build_single_event = |mut event| {
            let id_header = self.provider_settings.id_header.as_ref();
            if let Some(id) = id_header.and_then(|name| request.get_header(name.as_str())) {
                apply_scheme_id(&mut event, id);
            }
            vec![ReceivedEvent { single_use_token, ..event }]
        };
        if let Some(build_event) = provider.build_event {
            return Ok(ReceiveOutcome::Events {
                events: build_single_event(build_event(&self.provider_settings, request)?),
                response: None,
            });
        }
        let payload = redact::redact_request(
            request,
            self.provider_settings.secret_header.as_ref(),
            &self.secrets,
        );
        let json = provider.parse_payload(&payload);
        let request_event = EventContext::new(&payload, &json);
        if let Some(response) = (provider.handle_handshake)(request_event) {
            return Ok(ReceiveOutcome::Handshake(response));
        }
        let response = (provider.build_custom_response)(request_event);
        let header_bytes = payload.headers.as_lines().len() + request.query.len();
        let extracted_batch = (provider.extract_batch)(&json);
        let batch = EventContext::new(&payload, extracted_batch.as_ref().unwrap_or(&json));
        let events = match (provider.get_batch_item_content_type)(payload.content_type())
            .filter(|_| is_splittable_batch(batch.json, header_bytes))
        {
            Some(content_type) => self.split_batch(request, batch, content_type)?,
            None => build_single_event(self.build_received_event(request, payload, json)?),
        };
        if events.is_empty() {
            return Ok(build_no_events_outcome());
        }
        Ok(ReceiveOutcome::Events { events, response })
    }

    fn split_batch(
        &self,
        request: &Request,
        batch: EventContext,
        content_type: &str,
    ) -> Result<Vec<ReceivedEvent>, ReceiveError> {
        let other_headers =
            batch.payload.headers.iter().filter(|(name, _)| *name != "content-type");
        let headers = other_headers.chain([("content-type", content_type)]).collect();
        let shared_payload = Payload { headers, ..batch.payload.clone() };
        let build_item = |json: &Json| {
            // Copy the bytes, so that one pending item does not keep the whole batch in memory.
            let payload =
                Payload { body: Bytes::copy_from_slice(json.raw()), ..shared_payload.clone() };
            self.build_received_event(request, payload, json.clone())
        };
        batch.json.items().map(build_item).collect()
    }

    fn build_received_event(
        &self,
        request: &Request,
        payload: Payload,
        json: Json,
    ) -> Result<ReceivedEvent, ReceiveError> {
        let event = EventContext::new(&payload, &json);
        (self.provider.validate_event)(event).map_err(ReceiveError::Invalid)?;
        let id_extractors =
            self.provider_settings.id_extractors_override.unwrap_or(self.provider.id_extractors);
        let (provider_event_id, dedupe_rule) = identify_event(id_extractors, request, event);
        Ok(ReceivedEvent { payload, json, provider_event_id, dedupe_rule, single_use_token: None })
    }

    /// Signs `payload` as its provider would for a POST to `url`, so that this verifier accepts it.
    pub fn sign(&self, payload: Payload, url: &str, now: Time) -> Result<Payload, ValidationError> {
        let payload = self.provider.add_default_headers(payload, now);
        let Some(authenticator) = &self.authenticator else { return Ok(payload) };
        let mut outgoing = OutgoingRequest::new(payload, url)?;
        authenticator.sign(&mut outgoing, now)?;
        Ok(outgoing.into_payload())
    }
}

fn build_no_events_outcome() -> ReceiveOutcome {
    ReceiveOutcome::Handshake(request::build_response(
        CONTENT_TYPE_JSON,
        r#"{"ok":true,"queued":0}"#,
    ))
}

/// `header_bytes` is the size of the headers and query, which each item gets a copy of.
fn is_splittable_batch(json: &Json, header_bytes: usize) -> bool {
    json.kind() == JsonKind::Array
        && !json.exceeds_child_limit()
        && json.items().len() <= MAX_BATCH_SIZE
        && json.items().len() * header_bytes <= MAX_BATCH_HEADER_BYTES
        && json.items().all(|item| item.kind() == JsonKind::Object)
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verifier").field("provider", self.provider).finish_non_exhaustive()
    }
}
