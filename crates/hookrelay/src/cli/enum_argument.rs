use serde::de::DeserializeOwned;

/// Parses a flag's value, ignoring case, as the API enum variant with that name.
pub fn parse_enum_argument<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_value(text.to_ascii_lowercase().into())
}
