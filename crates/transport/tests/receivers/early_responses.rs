//! Servers that respond before they have read the request body.

use std::time::Duration;

use hookrelay_model::ErrorKind;
use tokio::{io::AsyncWriteExt, join};

use crate::support::{Client, NodeServer, OK_RESPONSE, RawServer};

const BODY_BYTES: usize = 8_000_000;
/// More than the send and receive buffers of a loopback connection hold.
const UNBUFFERED_BODY_BYTES: usize = 25 << 20;

/// Starts an HTTP and an HTTPS server, and returns each with its URL and a client.
async fn start_node_servers(handler_source: &str) -> [(NodeServer, String, Client); 2] {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
    let (http_server, https_server) = join!(
        NodeServer::start(handler_source, None),
        NodeServer::start(handler_source, Some([&certificate, &key]))
    );
    [("http", http_server), ("https", https_server)].map(|(scheme, server)| {
        let url = format!("{scheme}://127.0.0.1:{}/", server.port);
        (server, url, Client::with_ca(&certificate))
    })
}

#[tokio::test]
async fn node_server_receives_whole_body_after_early_200() {
    let handler_source = "
        let length = 0;
        const countBytes = () => request
            .on('data', chunk => length += chunk.length)
            .on('end', () => console.log(String(length)));
        if (request.url == '/end') {
            countBytes();
            response.end('ok');
        } else if (request.url == '/echo') {
            countBytes().pipe(response);
        } else {
            response.flushHeaders();
            setTimeout(() => countBytes().on('end', () => response.end()), 700);
        }";
    for (mut server, url, client) in start_node_servers(handler_source).await {
        // The smaller body fits in the socket buffers, so it is written before the 200 arrives.
        for (path, body_length) in
            [("end", BODY_BYTES), ("echo", BODY_BYTES), ("delay", BODY_BYTES), ("delay", 500_000)]
        {
            let response = client.post(&format!("{url}{path}"), body_length).await.unwrap();
            assert_eq!(response.status, 200);
            assert_eq!(server.read_output_line().await, body_length.to_string(), "{url}{path}");
        }
    }
}

#[tokio::test]
async fn early_413_is_returned_whether_or_not_the_server_closes() {
    let handler_source = "
        const socket = request.socket.pause();
        socket.write('HTTP/1.1 413 Too Large\\r\\nContent-Length: 9\\r\\n\\r\\ntoo large', () => {
            if (request.url == '/close') socket.destroy();
        });";
    for (_server, url, client) in start_node_servers(handler_source).await {
        for path in ["stall", "close", "close", "close"] {
            let response = client.post(&format!("{url}{path}"), BODY_BYTES).await.unwrap();
            assert_eq!((response.status, &*response.body), (413, &b"too large"[..]), "{url}{path}");
        }
    }
}

#[tokio::test]
async fn early_200_is_an_error_if_the_request_cannot_be_written() {
    for (should_close, expected_kind) in [(true, ErrorKind::Network), (false, ErrorKind::Timeout)] {
        let (server, mut client) = (RawServer::bind().await, Client::new());
        if !should_close {
            client.timeout = Duration::from_secs(1);
        }
        let (result, _open_stream) =
            join!(client.post(&server.url, UNBUFFERED_BODY_BYTES), async {
                let (mut stream, _) = server.accept_request().await;
                stream.write_all(OK_RESPONSE).await.unwrap();
                (!should_close).then_some(stream)
            });
        let error = result.unwrap_err();
        assert!(error.kind == expected_kind && error.message.contains("200"), "{error:?}");
    }
}
