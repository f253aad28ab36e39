//! Parses and validates the configuration table of a custom HMAC scheme.

use http::HeaderName;
use serde::Deserialize;

use super::{Encoding, HashAlgorithm, HmacScheme, KeyFormat, TimestampFormat};

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table that describes an HMAC")]
pub(super) struct SchemeSettings {
    header: String,
    #[serde(default)]
    hash: HashAlgorithm,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    key: KeyFormat,
    #[serde(default)]
    prefix: String,
    signed: Option<String>,
    separator: Option<char>,
    timestamp_prefix: Option<String>,
    timestamp_header: Option<String>,
    #[serde(default)]
    timestamp_format: TimestampFormat,
    id_header: Option<String>,
}

impl TryFrom<SchemeSettings> for HmacScheme {
    type Error = String;

    fn try_from(settings: SchemeSettings) -> Result<Self, String> {
        let parse_optional_header =
            |key, name: Option<String>| name.map(|name| parse_header_name(key, &name)).transpose();
        let scheme = Self {
            header: parse_header_name("header", &settings.header)?,
            hash: settings.hash,
            encoding: settings.encoding,
            key_format: settings.key,
            prefix: settings.prefix.trim_start().into(),
            prefix_optional: false,
            signed_template: settings.signed.unwrap_or_else(|| "{body}".into()),
            separator: settings.separator.or(settings.timestamp_prefix.as_ref().map(|_| ',')),
            timestamp_prefix: settings.timestamp_prefix.map(|prefix| prefix.trim_start().into()),
            timestamp_header: parse_optional_header("timestamp_header", settings.timestamp_header)?,
            timestamp_format: settings.timestamp_format,
            id_header: parse_optional_header("id_header", settings.id_header)?,
        };
        find_scheme_error(&scheme).map_or(Ok(scheme), |message| Err(message.into()))
    }
}

fn parse_header_name(setting_key: &str, header_name: &str) -> Result<HeaderName, String> {
    header_name
        .trim()
        .parse()
        .map_err(|_| format!("`{setting_key}` must be a header name, such as X-Signature"))
}

fn find_scheme_error(scheme: &HmacScheme) -> Option<&'static str> {
    let has_placeholder = |placeholder| scheme.signed_template.contains(placeholder);
    let literal_text = ["{body}", "{timestamp}", "{id}"]
        .iter()
        .fold(scheme.signed_template.clone(), |text, placeholder| text.replace(placeholder, " "));
    let prefixes = format!("{}{}", scheme.prefix, scheme.timestamp_prefix.as_deref().unwrap_or(""));
    let is_printable = |c: char| c == ' ' || c.is_ascii_graphic();
    let has_timestamp = scheme.timestamp_header.is_some() || scheme.timestamp_prefix.is_some();
    let (signature_header, timestamp_header, id_header) =
        (Some(&scheme.header), &scheme.timestamp_header, &scheme.id_header);
    Some(if literal_text.contains(['{', '}']) {
        "`signed` supports only {body}, {timestamp} and {id}"
    } else if !has_placeholder("{body}") {
        "`signed` must contain {body}, or the signature would match any body"
    } else if has_placeholder("{timestamp}") && !has_timestamp {
        "`signed` contains {timestamp}, so set `timestamp_header` or `timestamp_prefix`"
    } else if has_placeholder("{id}") && scheme.id_header.is_none() {
        "`signed` contains {id}, so set `id_header`"
    } else if !prefixes.chars().chain(scheme.separator).all(is_printable) {
        "`prefix`, `timestamp_prefix` and `separator` must be printable ASCII"
    } else if scheme.separator.is_some_and(|separator| prefixes.contains(separator)) {
        "`prefix` and `timestamp_prefix` cannot contain the `separator`"
    } else if scheme.separator.is_some_and(|separator| can_occur_in_header_item(scheme, separator))
    {
        "a signature or timestamp can contain this `separator`; use another, such as a comma"
    } else if signature_header == timestamp_header.as_ref()
        || signature_header == id_header.as_ref()
        || (id_header.is_some() && id_header == timestamp_header)
    {
        "`header`, `timestamp_header` and `id_header` must differ; for a timestamp inside \
         `header`, set only `timestamp_prefix`"
    } else {
        return None;
    })
}

/// Whether `character` can occur in an encoded signature, or in a timestamp in the same header.
fn can_occur_in_header_item(scheme: &HmacScheme, character: char) -> bool {
    let signature_symbols = match scheme.encoding {
        Encoding::Hex => "",
        Encoding::Base64 => "+/=",
        Encoding::Base64Url => "-_",
    };
    let has_rfc3339_item =
        scheme.timestamp_prefix.is_some() && scheme.timestamp_format == TimestampFormat::Rfc3339;
    character.is_ascii_alphanumeric()
        || signature_symbols.contains(character)
        || (has_rfc3339_item && "-:.+".contains(character))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn table_can_express_built_in_scheme() {
        let table = json!({"header": " X-Signature", "prefix": "v1=", "timestamp_prefix": "t=",
            "signed": "{timestamp}.{body}"});
        assert_eq!(from_value::<HmacScheme>(table).unwrap(), HmacScheme::timestamped());
    }

    #[test]
    fn invalid_table_reports_reason() {
        for (table, expected) in [
            (json!({"header": "a b"}), "`header`"),
            (json!({"header": "a", "signed": "body"}), "must contain {body}"),
            (json!({"header": "a", "signed": "{ts}.{body}"}), "supports only"),
            (json!({"header": "a", "signed": "{timestamp}{body}"}), "`timestamp_header`"),
            (json!({"header": "a", "signed": "{id}{body}"}), "`id_header`"),
            (json!({"header": "a", "prefix": "a\r\n"}), "printable"),
            (json!({"header": "a", "prefix": "v1,", "separator": ","}), "cannot contain"),
            (json!({"header": "a", "encoding": "base64", "separator": "/"}), "can contain this"),
            (json!({"header": "a", "timestamp_header": "A"}), "must differ"),
            (json!({"header": "a", "hash": "md5"}), "sha256"),
        ] {
            let error = from_value::<HmacScheme>(table).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
