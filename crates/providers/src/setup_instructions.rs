//! Instructions for connecting a provider to a source.

#[derive(Clone, Copy)]
pub struct SetupInstructions {
    pub auth_method: AuthMethod,
    /// Where to enter the URL and the secret in the provider's settings.
    pub steps: &'static str,
}

/// The credential that protects a provider's sources by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthMethod {
    /// hookrelay generates the secret, and the user enters it at the provider.
    GeneratedSecret,
    /// The provider issues the secret. The value is the provider's name for it.
    ProviderSecret(&'static str),
    PrivateUrl,
}

impl SetupInstructions {
    pub(crate) const fn with_generated_secret(steps: &'static str) -> Self {
        Self { auth_method: AuthMethod::GeneratedSecret, steps }
    }

    pub(crate) const fn with_provider_secret(
        secret_name: &'static str,
        steps: &'static str,
    ) -> Self {
        Self { auth_method: AuthMethod::ProviderSecret(secret_name), steps }
    }

    pub(crate) const fn with_private_url(steps: &'static str) -> Self {
        Self { auth_method: AuthMethod::PrivateUrl, steps }
    }
}
