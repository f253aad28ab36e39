//! Verifies an HMAC signature that is sent in a header.

use std::{borrow::Cow, time::Duration};

use aws_lc_rs::hmac::Key;
use bytes::Bytes;
use hookrelay_model::{
    Secret, Time, ValidationError,
    hmac::{HmacScheme, HmacSigner, SignedMessage},
};

use super::{AuthOutcome, Authenticator, OutgoingRequest, check_timestamp_tolerance};
use crate::{Request, VerificationError, random_id::generate_id};

pub(crate) struct HmacAuthenticator {
    signer: HmacSigner,
    tolerance: Option<Duration>,
    get_signed_content: for<'a> fn(&Request<'a>) -> SignedContent<'a>,
}

/// A request's URL and body in the form that the provider signs.
pub(crate) struct SignedContent<'a> {
    pub url: Cow<'a, str>,
    pub body: Cow<'a, Bytes>,
}

impl<'a> SignedContent<'a> {
    pub fn from_request(request: &Request<'a>) -> Self {
        Self { url: request.url.into(), body: Cow::Borrowed(request.body) }
    }

    fn to_message(&'a self, method: &'a str) -> SignedMessage<'a> {
        SignedMessage { method, url: &self.url, body: &self.body }
    }
}

impl HmacAuthenticator {
    pub fn new(scheme: &HmacScheme, secrets: &[Secret], tolerance: Option<Duration>) -> Self {
        Self {
            signer: scheme.to_signer(secrets),
            tolerance,
            get_signed_content: |request| SignedContent::from_request(request),
        }
    }

    pub fn with_signed_content(
        self,
        get_signed_content: for<'a> fn(&Request<'a>) -> SignedContent<'a>,
    ) -> Self {
        Self { get_signed_content, ..self }
    }

    pub fn boxed(self) -> Box<dyn Authenticator> {
        Box::new(self)
    }

    /// Verifies `request` and returns the key that signed it.
    pub fn verify_and_get_key(
        &self,
        request: &Request,
        now: Time,
    ) -> Result<&Key, VerificationError> {
        let signed_content = (self.get_signed_content)(request);
        let verified_signature = self
            .signer
            .verify(request.headers, signed_content.to_message(request.method.as_str()))?;
        verified_signature.signed_at.map_or(Ok(()), |signed_at| {
            check_timestamp_tolerance(signed_at, now, self.tolerance)
        })?;
        Ok(verified_signature.key)
    }
}

impl Authenticator for HmacAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        self.verify_and_get_key(request, now).map(|_| AuthOutcome::Authenticated)
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        let request = outgoing.as_request();
        let id_header = self.signer.scheme().id_header.as_ref();
        let id = id_header.and_then(|name| request.get_header(name.as_str()));
        let id = id.map_or_else(generate_id, str::to_owned);
        let mut headers = outgoing.headers.clone();
        self.signer.sign_message(
            &id,
            (self.get_signed_content)(&request).to_message("POST"),
            now,
            &mut headers,
        );
        outgoing.headers = headers;
        Ok(())
    }

    fn signs_url(&self) -> bool {
        self.signer.scheme().signed_template.contains("{url}")
    }
}
