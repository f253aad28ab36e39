//! WooCommerce. Events of one webhook within the same second share a delivery id, so that id is not
//! used for deduplication.

use hookrelay_model::{Secret, Severity, hmac::HmacScheme};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{AuthStrategy, AuthenticatorResult, ConfigContext},
    describe::{EventContext, Layout},
    request::{CONTENT_TYPE_TEXT, build_response},
};

pub static PROVIDER: Provider = Provider {
    name: "woocommerce",
    instructions: SetupInstructions::with_generated_secret(
        "In WooCommerce: Settings > Advanced > Webhooks. Paste the URL as Delivery URL and the \
         secret as Secret.",
    ),
    handle_unsigned_handshake: |_, request| {
        let id = request.body.strip_prefix(b"webhook_id=")?;
        id.iter().all(u8::is_ascii_digit).then(|| Ok(build_response(CONTENT_TYPE_TEXT, "")))
    },
    auth: AuthStrategy::BuiltIn(build_authenticator),
    event_header: Some("x-wc-webhook-topic"),
    get_event_type: |event| event.render("{@x-wc-webhook-topic}"),
    build_description,
    forwarded_header_prefixes: &["x-wc-webhook-"],
    is_event_type_in_headers: true,
    sample_template: include_str!("../../samples/woocommerce.http"),
    ..Provider::DEFAULTS
};

/// WooCommerce decodes these entities in the secret before signing. `&amp;` must be decoded last.
const HTML_ENTITIES: [(&str, &str); 5] =
    [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#039;", "'"), ("&amp;", "&")];

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    for secret in &mut context.secrets {
        let decode_entity =
            |text: String, (entity, character): (&str, &str)| text.replace(entity, character);
        *secret =
            Secret::new(&HTML_ENTITIES.into_iter().fold(secret.expose().into(), decode_entity));
    }
    context.build_hmac(HmacScheme::new("x-wc-webhook-signature").base64())
}

const ORDER_LAYOUT: Layout =
    Layout::with_title("{$type:sentence_case}: #{number|id}<, {total} {currency}>")
        .fields(&[
            ("Status", "{status}"),
            ("Customer", "{billing.first_name}< {billing.last_name}>"),
            ("Email", "{billing.email}"),
            ("Payment", "{payment_method_title}"),
            ("Note", "{customer_note}"),
        ])
        .url("{$site}/wp-admin/post.php?post={id:url_encode}&action=edit");

const FALLBACK_LAYOUT: Layout =
    Layout::with_title("{$type:sentence_case}: {name|code|email|arg|id}")
        .fields(&[
            ("Id", "{id}"),
            ("Name", "{first_name}< {last_name}>"),
            ("Status", "{status}"),
            ("SKU", "{sku}"),
            ("Price", "{price}"),
            ("In stock", "{stock_quantity}"),
            ("Discount", "{amount} ({discount_type:humanize})"),
        ])
        .url("{permalink} || {$site}/wp-admin/");

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let variables =
        [("site", event.get_header("x-wc-webhook-source").unwrap_or("").trim_end_matches('/'))];
    let event = event.with_variables(&variables);
    if !event.event_type.starts_with("order.") {
        return Some(FALLBACK_LAYOUT.to_builder(event)?.build());
    }
    let severity = if event.get_field_or_empty("status") == "failed" {
        Severity::Warning
    } else {
        Severity::Info
    };
    Some(
        ORDER_LAYOUT
            .to_builder(event)?
            .add_list("line_items", "<{quantity} × >{name}")
            .severity(severity)
            .build(),
    )
}
