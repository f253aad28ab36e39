//! Generates 1 KiB shop orders. Like real payloads, they have the same keys and different values.

use fastrand::Rng;
use serde_json::{Value, json};

const ORDER_BYTES: usize = 1024;

pub fn generate_order(rng: &mut Rng) -> Vec<u8> {
    let items: Vec<_> = (0..rng.u8(1..=3)).map(|_| generate_item(rng)).collect();
    let mut order = json!({
        "id": format!("evt_{}", generate_token(rng, 24)),
        "type": rng.choice(["order.created", "order.paid", "order.shipped", "order.refunded"]),
        "created_at": format!(
            "2026-{:02}-{:02}T{:02}:{:02}:{:02}Z",
            rng.u8(1..=12), rng.u8(1..=28), rng.u8(..24), rng.u8(..60), rng.u8(..60),
        ),
        "order_id": rng.u64(1 << 40..1 << 50),
        "currency": rng.choice(["usd", "eur", "gbp", "jpy"]),
        "total": rng.u32(100..500_000),
        "customer": {
            "id": format!("cus_{}", generate_token(rng, 14)),
            "name": generate_words(rng, 2),
            "email": format!("{}@{}.example", generate_words(rng, 1), generate_words(rng, 1)),
            "phone": format!("+{}", rng.u64(10_000_000_000..99_999_999_999)),
            "verified": rng.bool(),
        },
        "shipping": {
            "street": format!("{} {}", rng.u16(1..999), generate_words(rng, 2)),
            "city": generate_words(rng, 1),
            "postal_code": rng.u32(10_000..99_999).to_string(),
            "country": rng.choice(["US", "DE", "GB", "JP", "BR", "IN"]),
        },
        "payment": { "id": format!("pay_{}", generate_token(rng, 24)), "last4": rng.u16(1000..9999) },
        "items": items,
        "receipt_url": format!("https://shop.example/receipts/{}", generate_token(rng, 32)),
        "note": "",
    });
    let padding_bytes = ORDER_BYTES.saturating_sub(order.to_string().len());
    order["note"] = generate_words(rng, padding_bytes / 4)
        .chars()
        .take(padding_bytes)
        .collect::<String>()
        .into();
    order.to_string().into_bytes()
}

fn generate_item(rng: &mut Rng) -> Value {
    json!({
        "sku": generate_token(rng, 10).to_uppercase(),
        "name": generate_words(rng, 3),
        "quantity": rng.u8(1..9),
        "price": format!("{}.{:02}", rng.u16(1..900), rng.u8(..100)),
    })
}

fn generate_token(rng: &mut Rng, length: usize) -> String {
    (0..length).map(|_| rng.alphanumeric()).collect()
}

pub fn generate_words(rng: &mut Rng, word_count: usize) -> String {
    let generate_syllable =
        |rng: &mut Rng| [rng.choice("bcdfghklmnprstvw".as_bytes()), rng.choice(b"aeiou")];
    let generate_word = |rng: &mut Rng| -> String {
        let letters = (0..rng.u8(2..=4)).flat_map(|_| generate_syllable(rng)).flatten();
        letters.map(|letter| char::from(*letter)).collect()
    };
    (0..word_count).map(|_| generate_word(rng)).collect::<Vec<_>>().join(" ")
}

#[test]
fn orders_are_one_kib_each() {
    let mut rng = Rng::with_seed(1);
    assert!((0..500).all(|_| generate_order(&mut rng).len() == ORDER_BYTES));
}
