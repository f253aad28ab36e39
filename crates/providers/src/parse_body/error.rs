/// Why a body or a query cannot be parsed. The message contains no part of it, because the message
/// is kept after the payload is erased.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    #[error("its content encoding is unsupported, or its compressed data is invalid")]
    ContentEncoding,
    #[error("its declared charset is unknown; use a name such as utf-8 or iso-8859-1")]
    UnknownCharset,
    #[error("it is not valid {0}, so the sender must declare the charset that it uses")]
    InvalidText(&'static str),
    #[error("it is not valid JSON when decoded as {charset_name}: {cause}")]
    InvalidJson { charset_name: &'static str, cause: serde_json::Error },
    #[error("a form field that must contain JSON is not valid JSON")]
    InvalidJsonField,
    #[error("it is not a complete multipart form")]
    InvalidMultipart,
    #[error("it is not well-formed XML in {charset_name}, near byte {offset}")]
    InvalidXml { charset_name: &'static str, offset: u64 },
    #[error("it refers to an XML entity that is not predefined, and those are not expanded")]
    CustomXmlEntity,
    #[error("it has more than {0} {1}")]
    LimitExceeded(usize, &'static str),
    #[error("it is not JSON, and is not declared as a form or as XML")]
    UnknownFormat,
    #[error("it is declared as a form, but does not start with `name=`, and is not JSON")]
    InvalidForm,
}
