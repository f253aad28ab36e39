//! Parses JSON, URL-encoded forms, multipart forms, query strings and XML into JSON.

mod charset;
mod error;
mod form;
mod tree;
mod xml;

use std::collections::HashSet;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use hookrelay_model::{Json, JsonKind, Payload, text::truncate};
use serde::de::IgnoredAny;
use serde_json::Value;

pub(crate) use self::form::{MAX_FIELDS, NameLayout};
use self::{
    charset::{decode_text, get_charset},
    error::ParseError,
    form::{Form, has_subtype},
};

pub(crate) const CONTENT_TYPE_FORM: &str = "application/x-www-form-urlencoded";
const MAX_REPORTED_HEADER_CHARS: usize = 100;

/// Parses the body, or the query if the body is empty. Returns a `Missing` value if that fails.
pub(crate) fn parse_payload(payload: &Payload) -> Json {
    parse_content(payload, NameLayout::FlatAndNested).unwrap_or_default()
}

pub(crate) fn parse_json(text: Bytes) -> Json {
    Json::parse(text).unwrap_or_default()
}

/// Like [`parse_payload`], but the JSON may be wrapped in a form field named `payload`.
pub(crate) fn parse_wrapped_payload(payload: &Payload) -> Json {
    extract_payload_field(&payload.query, &payload.body)
        .map_or_else(|| parse_payload(payload), parse_json)
}

/// Returns the `payload` field if it is the body's only field or, for an empty body, occurs once in
/// the query. Gitea signs only this value, so the request must contain no other data that a
/// receiver might read.
pub(crate) fn extract_payload_field(query: &str, body: &[u8]) -> Option<Bytes> {
    let form = match body {
        [] => query.as_bytes(),
        _ if body.starts_with(b"payload=") && !body.contains(&b'&') => body,
        _ => return None,
    };
    let mut values = form_urlencoded::parse(form).filter(|(name, _)| name == "payload");
    let (_, value) = values.next()?;
    values.next().is_none().then(|| value.into_owned().into())
}

/// Parses the body as JSON regardless of the content type, which providers often mislabel. A form
/// or XML must be declared as such. Parses the query if the body is empty.
pub(crate) fn parse_content(
    payload: &Payload,
    name_layout: NameLayout,
) -> Result<Json, ParseError> {
    let (content_type, body) = (payload.content_type().unwrap_or_default(), &payload.body);
    if body.trim_ascii_start().is_empty() {
        return match payload.query.is_empty() {
            true => Ok(Json::default()),
            false => {
                Form::from_urlencoded(&payload.query.clone().into()).into_json(None, name_layout)
            }
        };
    }
    let declared_charset = get_charset(content_type, body)?;
    let charset = declared_charset.unwrap_or(UTF_8);
    // `Json::parse` validates UTF-8 itself. A form or XML is not worth a decoded copy here.
    let needs_decoding =
        charset != UTF_8 && !starts_with_form_field(body) && !body.starts_with(b"<");
    let text = if needs_decoding { decode_text(charset, body) } else { Ok(body.clone()) };
    if let Some(json) = text.ok().and_then(Json::parse) {
        return Ok(json);
    }
    if is_xml(payload) {
        return xml::parse_xml(content_type, body);
    }
    // A byte order mark applies to the text of a form, not to the bytes that it percent-encodes.
    let (form_body, form_charset) = match Encoding::for_bom(body) {
        Some(_) => (decode_text(charset, body)?, None),
        None => (body.clone(), declared_charset),
    };
    if let Some(form) = split_form(content_type, &form_body)? {
        return form.into_json(form_charset, name_layout);
    }
    let text = decode_text(charset, body)?;
    let is_meant_as_json = has_subtype(content_type, "json") || text.starts_with(b"{");
    Err(match serde_json::from_slice::<IgnoredAny>(&text) {
        Err(cause) if is_meant_as_json => {
            ParseError::InvalidJson { charset_name: charset.name(), cause }
        }
        _ if starts_with_ignore_case(content_type, CONTENT_TYPE_FORM) => ParseError::InvalidForm,
        _ => ParseError::UnknownFormat,
    })
}

/// Says why the provider's parser returned a `Missing` value for `payload`. Returns `None` if the
/// request has no content.
pub(crate) fn describe_parse_failure(payload: &Payload) -> Option<String> {
    let content_encoding = payload
        .headers
        .get("content-encoding")
        .filter(|name| !name.eq_ignore_ascii_case("identity"));
    let error = match parse_content(payload, NameLayout::FlatAndNested) {
        Ok(json) if json.kind() == JsonKind::Missing => return None,
        Ok(_) => ParseError::InvalidJsonField,
        // The listener removes this header from a body that it has decompressed.
        Err(_) if content_encoding.is_some() => ParseError::ContentEncoding,
        Err(error) => error,
    };
    let [content_type, content_encoding] = [payload.content_type(), content_encoding]
        .map(|value| truncate(value.unwrap_or("none"), MAX_REPORTED_HEADER_CHARS));
    Some(format!("{error} (content type: {content_type}, content encoding: {content_encoding})"))
}

/// Whether the content type or an XML declaration says that the body is XML.
pub(crate) fn is_xml(payload: &Payload) -> bool {
    let body = payload.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&payload.body);
    let has_xml_type =
        payload.content_type().is_some_and(|content_type| has_subtype(content_type, "xml"));
    has_xml_type && !body.is_empty() || body.trim_ascii_start().starts_with(b"<?xml")
}

/// Returns the body as UTF-8, or `None` if it is not valid in its declared charset.
pub(crate) fn decode_body(payload: &Payload) -> Option<Bytes> {
    let content_type = payload.content_type().unwrap_or_default();
    let charset = match is_xml(payload) {
        true => xml::get_xml_charset(content_type, &payload.body).ok()?,
        false => get_charset(content_type, &payload.body).ok()?.unwrap_or(UTF_8),
    };
    decode_text(charset, &payload.body).ok()
}

/// Parses `body` as JSON, or else returns the form fields with these `names`. The other fields are
/// not decoded, so they cannot fail the verification of a request.
pub(crate) fn parse_credential_fields(content_type: &str, body: &Bytes, names: &[&str]) -> Json {
    let parse_fields = || {
        let mut form = split_form(content_type, body).ok()??;
        form.retain_fields(names);
        form.into_json(None, NameLayout::Flat).ok()
    };
    Json::parse(body.clone()).or_else(parse_fields).unwrap_or_default()
}

/// Returns `None` if `body` is not a form.
fn split_form(content_type: &str, body: &Bytes) -> Result<Option<Form>, ParseError> {
    if starts_with_ignore_case(content_type, "multipart/form-data") {
        return Form::from_multipart(content_type, body).map(Some);
    }
    let is_form =
        starts_with_ignore_case(content_type, CONTENT_TYPE_FORM) && starts_with_form_field(body);
    Ok(is_form.then(|| Form::from_urlencoded(body)))
}

/// `curl -d` labels any text as a form, so the content type alone is not reliable.
fn starts_with_form_field(body: &[u8]) -> bool {
    body.iter().find(|byte| b"=<{\" \n".contains(byte)) == Some(&b'=')
}

/// Whether `text` starts with `prefix`, ignoring ASCII case.
pub(crate) fn starts_with_ignore_case(text: &str, prefix: &str) -> bool {
    text.get(..prefix.len()).is_some_and(|actual| actual.eq_ignore_ascii_case(prefix))
}

/// Parses a query string into a JSON object. An error completes the sentence "the query cannot be
/// read: …".
pub fn parse_query(query: &str) -> Result<Json, String> {
    let form = Form::from_urlencoded(&query.to_owned().into());
    form.into_json(None, NameLayout::FlatAndNested).map_err(|error| error.to_string())
}

pub(crate) fn get_form_field(text: &[u8], field_name: &str) -> Option<String> {
    form_urlencoded::parse(text).find(|(name, _)| name == field_name).map(|(_, value)| value.into())
}

/// Merges two objects, preserving the raw text of values. Members of `overrides` take precedence.
pub(crate) fn merge_objects(base: &Json, overrides: &Json) -> Json {
    if overrides.kind() != JsonKind::Object {
        return base.clone();
    }
    let overridden_keys: HashSet<_> = overrides.members().map(|(key, _)| key).collect();
    let members =
        base.members().filter(|(key, _)| !overridden_keys.contains(key)).chain(overrides.members());
    let members: Vec<_> = members
        .map(|(key, value)| {
            format!("{}:{}", Value::from(key), String::from_utf8_lossy(value.raw()))
        })
        .collect();
    parse_json(format!("{{{}}}", members.join(",")).into())
}

/// Returns `object` with the member `name` set to the JSON text `value`.
pub(crate) fn set_member(object: &Json, name: &str, value: &[u8]) -> Json {
    let member = format!("{{{}:{}}}", Value::from(name), String::from_utf8_lossy(value));
    merge_objects(object, &parse_json(member.into()))
}
