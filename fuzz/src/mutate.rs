//! Applies one random mutation. Most mutations replace whole tokens, so that the surrounding syntax
//! stays valid.

use std::ops::Range;

use fastrand::Rng;

const MAX_INPUT_BYTES: usize = 32 << 10;

/// Tokens that parsers often mishandle. Case conversion changes the length of `İ`, `ß` and the
/// kelvin sign.
#[rustfmt::skip]
const EDGE_CASE_TOKENS: &[&str] = &[
    "", " ", "\t", "\n", "\r", "\r\n", "\r\n\r\n", "\0", "\x0c", "\x7f", "\u{85}", "\u{a0}", "\u{feff}",
    "\u{202e}", "\u{2028}", "\u{301}", "é", "İ", "ß", "\u{212a}", "漢", "😀", "\"", "'", "`", "\\", "\\\\",
    "\\u0000", "\\ud800", "\\n", "%", "%00", "%ff", "%2", "&", "&#0;", "&#x110000;", "=", ",", ";", ":", ".",
    "..", "/", "?", "#", "$", "@", "*", "+", "-", "_", "|", "<", ">", "(", ")", "[", "]", "{", "}", "[]", "{}",
    "\"\"", "null", "true", "0", "-1", "-0", "00", "0.5", "255", "65536", "2147483648", "4294967296",
    "9223372036854775807", "-9223372036854775808", "18446744073709551616",
    "-170141183460469231731687303715884105728", "1e308", "1e999", "NaN", "inf", "9999-12-31T23:59:59Z",
];

pub fn mutate_input(input: &mut Vec<u8>, splice_source: &[u8], rng: &mut Rng) {
    let range = pick_range(input, rng);
    let replacement = match rng.u8(..16) {
        0 => vec![rng.u8(..)],
        1 => Vec::new(),
        2 => return input.truncate(range.start),
        3 => input[range.clone()].repeat(1 << rng.u8(1..10)),
        4 => input[pick_range(input, rng)].to_vec(),
        5..10 => splice_source[pick_range(splice_source, rng)].to_vec(),
        _ => EDGE_CASE_TOKENS[rng.usize(..EDGE_CASE_TOKENS.len())].into(),
    };
    let replaced_range = if rng.u8(..4) == 0 { range.start..range.start } else { range };
    input.splice(replaced_range, replacement);
    input.truncate(MAX_INPUT_BYTES);
}

/// Picks a random range of `text`: a few bytes, a word, a quoted string or a line.
fn pick_range(text: &[u8], rng: &mut Rng) -> Range<usize> {
    let offset = rng.usize(..=text.len());
    let (is_delimiter, delimiter_width): (fn(&u8) -> bool, _) = match rng.u8(..8) {
        0 => return offset..text.len().min(offset + 1),
        1 => return offset..text.len().min(offset + rng.usize(..30)),
        2..5 => (|byte| !byte.is_ascii_alphanumeric() && *byte != b'_', 0),
        5 => (|byte| *byte == b'"', 0),
        6 => (|byte| *byte == b'"', 1),
        _ => (|byte| *byte == b'\n', 0),
    };
    let start = text[..offset]
        .iter()
        .rposition(is_delimiter)
        .map_or(0, |index| index + 1 - delimiter_width);
    start
        ..text[offset..]
            .iter()
            .position(is_delimiter)
            .map_or(text.len(), |index| offset + index + delimiter_width)
}
