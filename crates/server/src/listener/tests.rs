use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::*;

const CHUNK_BYTES: usize = 1000;
const BODY_BYTES: usize = 20 * CHUNK_BYTES;

/// Returns the number of body bytes received by a client that sleeps for `delay` after each chunk.
async fn download_with_delay(delay: Duration) -> usize {
    let ((mut client, stream), shutdown) = (duplex(CHUNK_BYTES), CancellationToken::new());
    let handler = |_| async { Response::new("#".repeat(BODY_BYTES).into()) };
    let read_response = async {
        client.write_all(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n").await.unwrap();
        let mut received = Vec::new();
        while client.read_buf(&mut received).await.unwrap() > 0 {
            sleep(delay).await;
            received.reserve(CHUNK_BYTES);
        }
        received.iter().filter(|byte| **byte == b'#').count()
    };
    tokio::join!(serve_connection(stream, handler, &shutdown, || false), read_response).1
}

#[tokio::test(start_paused = true)]
async fn idle_timeout_closes_stalled_download_but_not_slow_download() {
    assert_eq!(download_with_delay(IDLE_TIMEOUT / 2).await, BODY_BYTES);
    assert!(download_with_delay(IDLE_TIMEOUT * 2).await < BODY_BYTES);
}

#[tokio::test]
async fn head_that_arrives_byte_by_byte_is_normalized() {
    let ((mut client, stream), shutdown) = (duplex(1), CancellationToken::new());
    let handler =
        |request: Request<Incoming>| async move { Response::new(request.uri().to_string().into()) };
    let exchange = async move {
        client.write_all(b"\r\nGET /?a=\"b\" HTTP/1.0\nX(1): 2\n\n").await.unwrap();
        let mut response = Vec::new();
        while !response.ends_with(b"/?a=%22b%22") {
            response.push(client.read_u8().await.unwrap());
        }
    };
    tokio::join!(serve_connection(stream, handler, &shutdown, || true), exchange);
}
