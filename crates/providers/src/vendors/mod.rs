//! One module per provider, and the list of all providers.

mod alertmanager;
mod bitbucket;
mod cal;
mod cloudevents;
mod cloudflare;
mod discord;
pub mod email;
pub mod generic;
mod gitea;
pub mod github;
mod gitlab;
mod grafana;
mod hubspot;
mod linear;
mod mailgun;
mod meta;
mod paddle;
mod pagerduty;
mod sendgrid;
mod sentry;
mod shopify;
mod slack;
mod square;
mod standard;
mod statuspage;
mod stripe;
mod twilio;
mod typeform;
mod uptime;
mod uptime_kuma;
mod vercel;
mod woocommerce;
mod zoom;

use crate::Provider;

pub static ALL_PROVIDERS: &[&Provider] = &[
    &generic::PROVIDER,
    &alertmanager::PROVIDER,
    &bitbucket::PROVIDER,
    &cal::PROVIDER,
    &cloudevents::PROVIDER,
    &cloudflare::PROVIDER,
    &discord::PROVIDER,
    &email::PROVIDER,
    &gitea::PROVIDER,
    &github::PROVIDER,
    &gitlab::PROVIDER,
    &grafana::PROVIDER,
    &hubspot::PROVIDER,
    &linear::PROVIDER,
    &mailgun::PROVIDER,
    &meta::PROVIDER,
    &paddle::PROVIDER,
    &pagerduty::PROVIDER,
    &sendgrid::PROVIDER,
    &sentry::PROVIDER,
    &shopify::PROVIDER,
    &slack::PROVIDER,
    &square::PROVIDER,
    &standard::PROVIDER,
    &statuspage::PROVIDER,
    &stripe::PROVIDER,
    &twilio::PROVIDER,
    &typeform::PROVIDER,
    &uptime::PROVIDER,
    &uptime_kuma::PROVIDER,
    &vercel::PROVIDER,
    &woocommerce::PROVIDER,
    &zoom::PROVIDER,
];
