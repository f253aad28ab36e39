//! A local HTTP server that records requests and returns the responses that the test configures.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Notify,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::wait_until;

#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub method: http::Method,
    /// The path, including the query string.
    pub path: String,
    pub headers: http::HeaderMap,
    pub body: Bytes,
    pub received_at: Instant,
    /// The client address, which identifies the connection.
    pub peer_address: SocketAddr,
    /// The status code that the mock responded with.
    pub response_status: u16,
}

impl ReceivedRequest {
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let value = self
            .headers
            .get(name)
            .unwrap_or_else(|| panic!("header {name} is missing from {:?}", self.headers));
        value.to_str().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// A response for [`MockReceiver`] to send. A `u16` status code converts into one.
#[derive(Clone, Debug, Default)]
pub struct MockResponse {
    /// The status code. 0 closes the connection without a response.
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
    pub delay: Duration,
}

impl From<u16> for MockResponse {
    fn from(status: u16) -> Self {
        Self { status, ..Self::default() }
    }
}

struct ReceiverState {
    responder: Box<dyn FnMut(&ReceivedRequest) -> MockResponse + Send>,
    requests: Vec<ReceivedRequest>,
}

/// A mock webhook receiver. Dropping it closes its listener and all connections.
pub struct MockReceiver {
    pub address: SocketAddr,
    scheme: &'static str,
    state: Arc<Mutex<ReceiverState>>,
    reset_trigger: Arc<Notify>,
    _accept_task: AbortOnDropHandle<()>,
}

impl MockReceiver {
    /// Starts on a free port. Responds with 200 until [`Self::respond_with`] is called.
    pub async fn start() -> Self {
        Self::start_at("127.0.0.1:0", None).await
    }

    pub async fn start_at(address: &str, tls_acceptor: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (address, scheme) =
            (listener.local_addr().unwrap(), if tls_acceptor.is_some() { "https" } else { "http" });
        let state = Arc::new(Mutex::new(ReceiverState {
            responder: Box::new(|_| 200.into()),
            requests: Vec::new(),
        }));
        let reset_trigger = Arc::new(Notify::new());
        let shared_state = (state.clone(), reset_trigger.clone());
        let accept_task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut stream, peer_address)) = listener.accept().await {
                let ((state, reset_trigger), tls_acceptor) =
                    (shared_state.clone(), tls_acceptor.clone());
                connections.spawn(async move {
                    let connection = async {
                        let Some(tls_acceptor) = tls_acceptor else {
                            return serve_connection(&mut stream, peer_address, &state).await;
                        };
                        serve_connection(
                            tls_acceptor.accept(&mut stream).await.ok()?,
                            peer_address,
                            &state,
                        )
                        .await
                    };
                    tokio::select! {
                        _ = connection => {}
                        () = reset_trigger.notified() => drop(stream.set_zero_linger()),
                    }
                });
            }
        });
        Self {
            address,
            scheme,
            state,
            reset_trigger,
            _accept_task: AbortOnDropHandle::new(accept_task),
        }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", self.scheme, self.address)
    }

    /// Sets the function that computes the response to each subsequent request.
    pub fn respond_with<R: Into<MockResponse>>(
        &self,
        mut responder: impl FnMut(&ReceivedRequest) -> R + Send + 'static,
    ) {
        self.state.lock().responder = Box::new(move |request| responder(request).into());
    }

    /// Closes every open connection with a TCP reset, including those with a request in flight.
    pub fn reset_connections(&self) {
        self.reset_trigger.notify_waiters();
    }

    pub fn clear_requests(&self) {
        self.state.lock().requests.clear();
    }

    pub fn requests(&self) -> Vec<ReceivedRequest> {
        self.state.lock().requests.clone()
    }

    /// Waits until at least `min_count` requests have arrived, then returns all of them.
    pub async fn wait_for_requests(&self, min_count: usize) -> Vec<ReceivedRequest> {
        let poll_request_count =
            async || (self.state.lock().requests.len() >= min_count).then_some(());
        wait_until(&format!("{min_count} requests"), poll_request_count).await;
        self.requests()
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer_address: SocketAddr,
    state: &Mutex<ReceiverState>,
) -> Option<()> {
    let service = service_fn(async |request: http::Request<Incoming>| {
        let (head, body) = request.into_parts();
        let body = Bytes::copy_from_slice(
            &body.collect().await.map_err(|_| "the request body was truncated")?.to_bytes(),
        );
        let (method, path, headers) = (head.method, head.uri.to_string(), head.headers);
        let request = ReceivedRequest {
            method,
            path,
            headers,
            body,
            received_at: Instant::now(),
            peer_address,
            response_status: 0,
        };
        let mock_response = {
            let mut state = state.lock();
            let mock_response = (state.responder)(&request);
            state
                .requests
                .push(ReceivedRequest { response_status: mock_response.status, ..request });
            mock_response
        };
        if !mock_response.delay.is_zero() {
            tokio::time::sleep(mock_response.delay).await;
        }
        let response = http::Response::builder().status(mock_response.status);
        let response = mock_response
            .headers
            .iter()
            .fold(response, |response, (name, value)| response.header(*name, value));
        response.body(Full::new(mock_response.body)).map_err(|_| "status 0 closes the connection")
    });
    http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok()
}
