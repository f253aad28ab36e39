//! Shopify. Shopify Events omit the `X-` prefix from header names, and send the resource and
//! the action in separate headers.

use hookrelay_model::hmac::{HmacScheme, TimestampFormat};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::AuthStrategy,
    dedupe_key::IdExtractor,
    describe::{EventContext, Layout},
};

pub static PROVIDER: Provider = Provider {
    name: "shopify",
    instructions: SetupInstructions::with_provider_secret(
        "The key that signs the shop's webhooks",
        "In Shopify: Settings > Notifications > Webhooks. Paste the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        let headers = ["x-shopify-hmac-sha256", "shopify-hmac-sha256"];
        context.build_any_hmac(headers.map(|header| HmacScheme::new(header).base64()))
    }),
    id_extractors: &[
        IdExtractor::Header("x-shopify-webhook-id"),
        IdExtractor::Header("shopify-webhook-id"),
    ],
    event_header: Some("x-shopify-topic"),
    get_event_type: |event| {
        event.render("{@shopify-topic}/{@shopify-action} || {@x-shopify-topic|@shopify-topic}")
    },
    build_description,
    forwarded_header_prefixes: &["x-shopify-", "shopify-"],
    is_event_type_in_headers: true,
    sample_template: include_str!("../../samples/shopify.http"),
    ..Provider::DEFAULTS
};

const ORDER_LAYOUT: Layout =
    Layout::with_title("<{$verb} >order {name|order_number|id}<: {total_price} {currency}>")
        .fields(&[
            ("Customer", "{customer.first_name}< {customer.last_name}> || {customer.last_name}"),
            ("Email", "{email|customer.email}"),
            ("Payment", "{financial_status:humanize}"),
            ("Fulfilment", "{fulfillment_status:humanize}"),
            ("Cancelled because", "{cancel_reason}"),
            ("Note", "{note}"),
        ])
        .url("https://{$shop}/admin/orders/{id:url_encode}");

const PRODUCT_LAYOUT: Layout = Layout::with_title("<{$verb} >product {title|id}")
    .fields(&[("Vendor", "{vendor}"), ("Status", "{status}"), ("Price", "{variants.0.price}")])
    .url("https://{$shop}/admin/products/{id:url_encode}");

const CUSTOMER_LAYOUT: Layout = Layout::with_title(
    "<{$verb} >customer {first_name}< {last_name}> || <{$verb} >customer {email|id}",
)
.fields(&[("Email", "{email}"), ("Orders", "{orders_count}")])
.url("https://{$shop}/admin/customers/{id:url_encode}");

const FALLBACK_LAYOUT: Layout =
    Layout::with_title("{$type:sentence_case}<: {name|title|order_id|id|@shopify-resource-id}>")
        .url("https://{$shop}/admin/orders/{order_id:url_encode} || https://{$shop}/admin");

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let (resource, action) = event.event_type.split_once('/').unwrap_or_default();
    let verb = match action {
        "create" => "New",
        "update" | "updated" | "edited" => "Updated",
        "delete" => "Deleted",
        "paid" => "Paid",
        "cancelled" => "Cancelled",
        "fulfilled" => "Fulfilled",
        "partially_fulfilled" => "Partly fulfilled",
        _ => "",
    };
    let shop = event.render("{@x-shopify-shop-domain|@shopify-shop-domain}").unwrap_or_default();
    let variables = [("verb", verb), ("shop", &*shop)];
    let event = event.with_variables(&variables);
    let specific_builder = match resource {
        _ if verb.is_empty() => None,
        "orders" => ORDER_LAYOUT
            .to_builder(event)
            .map(|builder| builder.add_list("line_items", "<{quantity} × >{name|title}")),
        "products" => PRODUCT_LAYOUT.to_builder(event),
        "customers" => CUSTOMER_LAYOUT.to_builder(event),
        _ => None,
    };
    let builder = specific_builder.or_else(|| {
        Some(FALLBACK_LAYOUT.to_builder(event.require_object()?)?.add_payload_code_block())
    })?;
    let builder = builder.add_fields_if_body_empty(&[("Shop", "{$shop}")]);
    Some(
        builder
            .time("{@x-shopify-triggered-at|@shopify-triggered-at}", TimestampFormat::Rfc3339)
            .build(),
    )
}
