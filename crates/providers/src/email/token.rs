//! The route token: the part of an address that is the source's secret.

use hookrelay_model::hash_parts;

const TOKEN_HEX_DIGITS: usize = 32;
const REDACTED: &str = "REDACTED";

/// Returns the lowercase token if `recipient` is `base_address` with `+<token>` before the `@`.
pub fn parse_route_token(recipient: &str, base_address: &str) -> Option<String> {
    let (local_part, domain) = recipient.rsplit_once('@')?;
    let (local_part, token) = local_part.rsplit_once('+')?;
    let matches_base =
        format!("{local_part}@{domain}").to_lowercase() == base_address.to_lowercase();
    let is_token =
        token.len() == TOKEN_HEX_DIGITS && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    (matches_base && is_token).then(|| token.to_ascii_lowercase())
}

/// Redacts every token whose hash is in `hashes`, and any token that follows a `+` as in an
/// address. Other hex strings are kept, because checksums and ids have the same format.
pub(super) fn redact_tokens(text: &str, hashes: &[[u8; 32]]) -> String {
    let bytes = text.as_bytes();
    let (mut redacted, mut copied_len, mut hex_run_len) = (String::with_capacity(text.len()), 0, 0);
    for (index, byte) in bytes.iter().enumerate() {
        hex_run_len = if byte.is_ascii_hexdigit() { hex_run_len + 1 } else { 0 };
        if hex_run_len < TOKEN_HEX_DIGITS {
            continue;
        }
        let (start, end) = (index + 1 - TOKEN_HEX_DIGITS, index + 1);
        let follows_plus = ["+", "%2B", "%2b"].iter().any(|plus| text[..start].ends_with(plus));
        let is_in_address = follows_plus && !bytes.get(end).is_some_and(u8::is_ascii_hexdigit);
        if is_in_address || hashes.contains(&hash_parts(&[&bytes[start..end].to_ascii_lowercase()]))
        {
            redacted.extend([&text[copied_len..start], REDACTED]);
            (copied_len, hex_run_len) = (end, 0);
        }
    }
    redacted + &text[copied_len..]
}
