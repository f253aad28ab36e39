//! A client for the relay's HTTP API.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use reqwest::Client;
use serde_json::Value;

pub struct ApiClient {
    client: Client,
    address: SocketAddr,
    token: String,
}

impl ApiClient {
    pub fn new(address: SocketAddr, token: &str) -> Result<Self> {
        let client = Client::builder().no_proxy().tls_certs_only([]).build()?;
        Ok(Self { client, address, token: token.into() })
    }

    /// Returns the JSON response, or `Value::Null` if the body is not JSON. Fails on a non-2xx
    /// status.
    pub async fn send_request(&self, method: &str, path: &str, body: &str) -> Result<Value> {
        let request =
            self.client.request(method.parse()?, format!("http://{}{path}", self.address));
        let response = request.bearer_auth(&self.token).body(body.to_owned()).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "{method} {path} returned {status}: {text}");
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    pub async fn get_json(&self, path: &str) -> Result<Value> {
        self.send_request("GET", path, "").await
    }
}
