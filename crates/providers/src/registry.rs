//! The list of all providers.

use crate::{Provider, vendors};

static ALL_PROVIDERS: &[&Provider] = &[
    &vendors::generic::PROVIDER,
    &vendors::alertmanager::PROVIDER,
    &vendors::bitbucket::PROVIDER,
    &vendors::cal::PROVIDER,
    &vendors::cloudevents::PROVIDER,
    &vendors::cloudflare::PROVIDER,
    &vendors::discord::PROVIDER,
    &vendors::email::PROVIDER,
    &vendors::gitea::PROVIDER,
    &vendors::github::PROVIDER,
    &vendors::gitlab::PROVIDER,
    &vendors::grafana::PROVIDER,
    &vendors::hubspot::PROVIDER,
    &vendors::linear::PROVIDER,
    &vendors::mailgun::PROVIDER,
    &vendors::meta::PROVIDER,
    &vendors::paddle::PROVIDER,
    &vendors::pagerduty::PROVIDER,
    &vendors::sendgrid::PROVIDER,
    &vendors::sentry::PROVIDER,
    &vendors::shopify::PROVIDER,
    &vendors::slack::PROVIDER,
    &vendors::square::PROVIDER,
    &vendors::standard::PROVIDER,
    &vendors::statuspage::PROVIDER,
    &vendors::stripe::PROVIDER,
    &vendors::twilio::PROVIDER,
    &vendors::typeform::PROVIDER,
    &vendors::uptime::PROVIDER,
    &vendors::uptime_kuma::PROVIDER,
    &vendors::vercel::PROVIDER,
    &vendors::woocommerce::PROVIDER,
    &vendors::zoom::PROVIDER,
];

impl Provider {
    /// Finds a provider by `name`, ignoring case.
    pub fn find(name: &str) -> Option<&'static Self> {
        Self::all().find(|provider| provider.name.eq_ignore_ascii_case(name.trim()))
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        ALL_PROVIDERS.iter().copied()
    }

    pub fn generic() -> &'static Self {
        &vendors::generic::PROVIDER
    }

    pub fn email() -> &'static Self {
        &vendors::email::PROVIDER
    }
}
