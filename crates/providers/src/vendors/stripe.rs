//! Stripe.

use hookrelay_model::{
    Severity,
    hmac::{HmacScheme, TimestampFormat},
    text::format_money,
};

use crate::{
    DescribedEvent, Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor,
    describe::EventContext,
};

pub static PROVIDER: Provider = Provider {
    name: "stripe",
    instructions: SetupInstructions::with_provider_secret(
        "The endpoint's signing secret",
        "In Stripe: Developers > Webhooks > add a destination, with the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(HmacScheme::timestamped().header("stripe-signature"))
    }),
    id_extractors: &[IdExtractor::Field("id")],
    build_description,
    sample_template: include_str!("../../samples/stripe.http"),
    ..Provider::DEFAULTS
};

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let object = event.at_path("data.object");
    let amount = format_amount(object).unwrap_or_default();
    let variables = [("amount", &*amount)];
    let title = match event.event_type {
        "customer.subscription.created" => "New subscription: {id}",
        "customer.subscription.deleted" => "Subscription ended: {id}",
        _ => "{$type:sentence_case}<: {$amount|name|email|id}>",
    };
    let dashboard_link = if event.get_field_or_empty("livemode") == "false" {
        "https://dashboard.stripe.com/test/events/{id:url_encode}"
    } else {
        "https://dashboard.stripe.com/events/{id:url_encode}"
    };
    let is_invoice = event.event_type.starts_with("invoice.");
    let builder = object.with_variables(&variables).start_description(title)?.add_fields(&[
        ("Amount", "{$amount}"),
        (
            "Customer",
            "{customer_email|customer_details.email|billing_details.email|receipt_email|email\
             |customer|customer.id}",
        ),
        if is_invoice { ("Invoice", "{number|id}") } else { ("Id", "{id}") },
        ("Status", "{status:humanize}"),
        (
            "Reason",
            "{last_payment_error.message|failure_message|reason|cancellation_details.reason}",
        ),
        ("Description", "{description}"),
    ]);
    let builder =
        builder.url_if_unset("{hosted_invoice_url} || {receipt_url}").with_root(event.json);
    let builder = builder
        .add_fields(&[("Object", "{related_object.id}")])
        .add_payload_code_block_if_body_empty()
        .url_if_unset(dashboard_link);
    Some(
        builder
            .severity(get_severity(event.event_type))
            .time("{created}", TimestampFormat::Seconds)
            // The format of a thin event.
            .time("{created}", TimestampFormat::Rfc3339)
            .build(),
    )
}

fn get_severity(event_type: &str) -> Severity {
    match event_type {
        "charge.dispute.created" | "payout.failed" => Severity::Error,
        "radar.early_fraud_warning.created" => Severity::Warning,
        _ if event_type.ends_with("failed") => Severity::Warning,
        _ => Severity::Info,
    }
}

fn format_amount(object: EventContext) -> Option<String> {
    let amount = object.render(match object.event_type {
        "invoice.paid" | "invoice.payment_succeeded" => "{amount_paid}",
        "charge.refunded" => "{amount_refunded}",
        "charge.captured" => "{amount_captured|amount}",
        "payment_intent.succeeded" => "{amount_received|amount}",
        _ => "{amount_due|amount_total|amount|unit_amount}",
    })?;
    let (amount, currency) = (amount.parse::<i128>().ok()?, object.render("{currency:upper}")?);
    // Stripe's minor units for these three currencies differ from ISO 4217.
    Some(match &*currency {
        "ISK" | "UGX" if amount % 100 == 0 => format_money(amount / 100, &currency),
        "ISK" | "UGX" => format!("{} {currency}", format_money(amount, "")),
        "MGA" => format!("{amount} MGA"),
        _ => format_money(amount, &currency),
    })
}
