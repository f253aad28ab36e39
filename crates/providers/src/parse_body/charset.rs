//! Converts bytes to UTF-8 from their declared charset. Nothing is detected or replaced.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};

use super::error::ParseError;

/// Limits memory use: text can triple in size when it is converted to UTF-8.
const MAX_CONVERTED_BYTES: usize = 8 << 20;

/// Returns the value of the `charset` parameter of `content_type`, or `None` if it has none.
pub fn get_declared_charset(content_type: &str) -> Result<Option<&'static Encoding>, ParseError> {
    let parameters = content_type.split(';').skip(1).filter_map(|text| text.split_once('='));
    let mut labels = parameters
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case("charset"))
        .map(|(_, label)| label.trim().trim_matches(['"', '\'']));
    labels.find(|label| !label.is_empty()).map(parse_charset).transpose()
}

pub fn parse_charset(label: &str) -> Result<&'static Encoding, ParseError> {
    Encoding::for_label(label.as_bytes()).ok_or(ParseError::UnknownCharset)
}

/// Returns the charset of the byte order mark of `bytes`, or else of `content_type`.
pub fn get_charset(
    content_type: &str,
    bytes: &[u8],
) -> Result<Option<&'static Encoding>, ParseError> {
    match Encoding::for_bom(bytes) {
        Some((charset, _)) => Ok(Some(charset)),
        None => get_declared_charset(content_type),
    }
}

/// Fails if too much of `texts` needs a conversion from `charset`.
pub fn check_conversion_limit<'a>(
    charset: &'static Encoding,
    texts: impl IntoIterator<Item = &'a Bytes>,
) -> Result<(), ParseError> {
    let needs_conversion =
        |text: &&Bytes| charset != UTF_8 && !(charset.is_ascii_compatible() && text.is_ascii());
    let byte_count: usize = texts.into_iter().filter(needs_conversion).map(Bytes::len).sum();
    if byte_count > MAX_CONVERTED_BYTES {
        return Err(ParseError::LimitExceeded(MAX_CONVERTED_BYTES, "bytes to convert to UTF-8"));
    }
    Ok(())
}

/// Returns `bytes` as UTF-8 without a byte order mark. Copies them only if they change.
pub fn decode_text(charset: &'static Encoding, bytes: &Bytes) -> Result<Bytes, ParseError> {
    check_conversion_limit(charset, [bytes])?;
    let bom = Encoding::for_bom(bytes).filter(|(bom_charset, _)| *bom_charset == charset);
    let content = &bytes[bom.map_or(0, |(_, bom_length)| bom_length)..];
    // This stops at the first invalid byte. Replacing them would triple a binary body in memory.
    match charset.decode_without_bom_handling_and_without_replacement(content) {
        None => Err(ParseError::InvalidText(charset.name())),
        Some(Cow::Borrowed(text)) => Ok(bytes.slice_ref(text.as_bytes())),
        Some(Cow::Owned(text)) => Ok(text.into_bytes().into_boxed_slice().into()),
    }
}
