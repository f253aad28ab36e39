//! Static assets embedded in the binary: styles, script, icons and font.

use axum::{extract::Path, response::IntoResponse};
use hookrelay_model::hash_parts;
use http::{HeaderMap, StatusCode, header};

use crate::response::{ApiError, Response};

const STYLES: &str =
    concat!(include_str!("assets/layout.css"), include_str!("assets/components.css"));

pub async fn serve_asset(Path(name): Path<String>, headers: HeaderMap) -> Response {
    let (content_type, bytes): (_, &[u8]) = match name.as_str() {
        "dashboard.css" => ("text/css; charset=utf-8", STYLES.as_bytes()),
        "dashboard.js" => ("text/javascript", include_bytes!("assets/dashboard.js")),
        "icons.svg" => ("image/svg+xml", include_bytes!("assets/icons.svg")),
        "chevron.svg" => ("image/svg+xml", include_bytes!("assets/chevron.svg")),
        "logo.svg" => ("image/svg+xml", include_bytes!("assets/logo.svg")),
        "inter.woff2" => ("font/woff2", include_bytes!("assets/inter.woff2")),
        "inter.LICENSE" => ("text/plain; charset=utf-8", include_bytes!("assets/inter.LICENSE")),
        _ => return ApiError::route_not_found().into(),
    };
    let etag = format!("\"{}\"", hex::encode(&hash_parts(&[bytes])[..12]));
    let response_headers = [
        (header::CONTENT_TYPE, content_type),
        (header::ETAG, &etag),
        (header::CACHE_CONTROL, "max-age=300"),
    ];
    match headers.get(header::IF_NONE_MATCH).is_some_and(|cached_etag| *cached_etag == *etag) {
        true => (StatusCode::NOT_MODIFIED, response_headers).into_response(),
        false => (response_headers, bytes).into_response(),
    }
}
