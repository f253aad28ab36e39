//! Unusual and malformed responses.

use std::time::Duration;

use hookrelay_fuzz::InputGenerator;
use hookrelay_model::ErrorKind;
use hookrelay_sinks::SinkResponse;
use hookrelay_transport::{ResponseSizeLimit, TransportError};
use tokio::{io::AsyncWriteExt, join};

use self::Expectation::*;
use crate::support::{Client, OK_RESPONSE, RawServer, post_with_curl, read_request_head};

#[derive(Clone, Copy)]
enum Expectation {
    /// Both clients return this status and the same body.
    BothAccept(u16),
    BothFail,
    /// Deliberately more lenient than curl, which fails: only the status decides, and a retry would
    /// deliver the event twice.
    OnlyStatusDecides,
    /// Like `OnlyStatusDecides`, but curl 7.88 and 8.23 disagree about this response.
    CurlVersionsDiffer,
}

fn build_with_status_line(line: impl AsRef<[u8]>) -> Vec<u8> {
    [line.as_ref(), b"\r\nContent-Length: 2\r\n\r\nok"].concat()
}

fn build_with_header(line: impl AsRef<[u8]>) -> Vec<u8> {
    build_with_status_line([b"HTTP/1.1 200 OK\r\n", line.as_ref()].concat())
}

fn build_with_repeated_header(count: usize, value_length: usize) -> Vec<u8> {
    let lines = (0..count).map(|index| format!("X-{index}: {}", "a".repeat(value_length)));
    build_with_header(lines.collect::<Vec<_>>().join("\r\n"))
}

fn build_with_length(value: &str) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {value}\r\n\r\nok").into()
}

fn build_chunked(body: &str) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{body}").into()
}

fn build_with_transfer_encoding(value: &str) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: {value}\r\n\r\n2\r\nok\r\n0\r\n\r\n").into()
}

#[rustfmt::skip]
fn list_cases() -> Vec<(&'static str, Vec<u8>, Expectation)> {
    let accepted = BothAccept(200);
    vec![
        ("no reason", build_with_status_line("HTTP/1.1 200"), accepted),
        ("no space before reason", build_with_status_line("HTTP/1.1 200OK"), accepted),
        ("binary reason", build_with_status_line(b"HTTP/1.1 200 \x01\xff"), accepted),
        ("lowercase protocol", build_with_status_line("http/1.1 200 ok"), accepted),
        ("HTTP/1.0", build_with_status_line("HTTP/1.0 201 Created"), BothAccept(201)),
        ("HTTP/2 as text", build_with_status_line("HTTP/2 200"), accepted),
        ("HTTP/2.0 as text", build_with_status_line("HTTP/2.0 200 OK"), accepted),
        ("status 999", build_with_status_line("HTTP/1.1 999 Denied"), BothAccept(999)),
        ("interim 100", build_with_status_line("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK"), accepted),
        ("interim 102 and 103", build_with_status_line("HTTP/1.1 102\r\n\r\nHTTP/1.1 103\r\nLink: </a>\r\n\r\nHTTP/1.1 503"), BothAccept(503)),
        ("bare LF", "HTTP/1.1 200 OK\nContent-Length: 2\n\nok".into(), accepted),
        ("space before colon", build_with_header("Cache-Control : no-store"), accepted),
        ("obs-fold", build_with_header("X-A: b\r\n c\r\n\td"), accepted),
        ("empty name", build_with_header(": a"), accepted),
        ("empty value", build_with_header("X-A:"), accepted),
        ("space in name", build_with_header("X A: b"), accepted),
        ("non-ASCII name", build_with_header("X-Größe: 1"), accepted),
        ("Latin-1 value", build_with_header(b"X-A: caf\xe9"), accepted),
        ("control bytes in value", build_with_header(b"X-A: \x01\x7f"), accepted),
        ("150 headers", build_with_repeated_header(150, 1), accepted),
        ("4,000 headers", build_with_repeated_header(4000, 1), accepted),
        ("100 KB header", build_with_repeated_header(1, 100_000), accepted),
        ("290 KB of headers", build_with_repeated_header(29, 10_000), accepted),
        ("duplicate length", build_with_header("Content-Length: 2"), accepted),
        ("length list", build_with_length("2, 2"), accepted),
        ("zero-padded length", build_with_length("002"), accepted),
        ("overflowing length", build_with_length("99999999999999999999999"), accepted),
        ("bytes after body", build_with_length("1"), accepted),
        ("close without length", "HTTP/1.1 200 OK\r\n\r\nok".into(), accepted),
        ("close after status line", "HTTP/1.1 200 OK\r\n".into(), accepted),
        ("close within headers", "HTTP/1.1 200 OK\r\nX-A: b".into(), accepted),
        ("204 with body", build_with_status_line("HTTP/1.1 204 No Content"), BothAccept(204)),
        ("304 with body", build_with_status_line("HTTP/1.1 304 Not Modified"), BothAccept(304)),
        ("false content encoding", build_with_header("Content-Encoding: gzip"), accepted),
        ("identity with length", build_with_header("Transfer-Encoding: identity"), accepted),
        ("chunked with length", build_with_transfer_encoding("chunked\r\nContent-Length: 1"), accepted),
        ("chunked twice", build_with_transfer_encoding("Chunked, chunked"), accepted),
        ("chunks with bare LF", build_chunked("1\no\n1\nk\n0\n\n"), accepted),
        ("padded chunk size", build_chunked("00A \r\n0123456789\r\n0\r\n\r\n"), accepted),
        ("extension and trailer", build_chunked("2;a=b\r\nok\r\n0\r\nX-A: b\r\n\r\n"), accepted),

        ("no response", Vec::new(), BothFail),
        ("HTTP/0.9", "ok\n".into(), BothFail),
        ("other protocol", build_with_status_line("ICY 200 OK"), BothFail),
        ("no version", build_with_status_line("HTTP 200 OK"), BothFail),
        ("no status", build_with_status_line("HTTP/1.1 OK"), BothFail),
        ("two-digit status", build_with_status_line("HTTP/1.1 20 OK"), BothFail),
        ("status 099", build_with_status_line("HTTP/1.1 099 OK"), BothFail),
        ("byte order mark", build_with_status_line("\u{feff}HTTP/1.1 200 OK"), BothFail),
        ("close within status line", "HTTP/1.1 200".into(), BothFail),
        ("close after interim", "HTTP/1.1 100 Continue\r\n\r\n".into(), BothFail),

        ("leading empty line", build_with_status_line("\r\nHTTP/1.1 200 OK"), OnlyStatusDecides),
        ("HTTP/1.2", build_with_status_line("HTTP/1.2 200 OK"), OnlyStatusDecides),
        ("no colon", build_with_header("warning"), OnlyStatusDecides),
        ("NUL in value", build_with_header("X-A: \0"), OnlyStatusDecides),
        ("400 KB of headers", build_with_repeated_header(40, 10_000), OnlyStatusDecides),
        ("negative length", build_with_length("-1"), OnlyStatusDecides),
        ("non-numeric length", build_with_length("two"), OnlyStatusDecides),
        ("truncated body", build_with_length("5"), OnlyStatusDecides),
        ("unknown transfer encoding", build_with_transfer_encoding("other"), OnlyStatusDecides),
        ("invalid chunk size", build_chunked("ok\r\n"), OnlyStatusDecides),
        ("oversized chunk", build_chunked("1\r\nok\r\n0\r\n\r\n"), OnlyStatusDecides),
        ("no last chunk", build_chunked("2\r\nok\r\n"), OnlyStatusDecides),

        ("two spaces before status", build_with_status_line("HTTP/1.1  200 OK"), CurlVersionsDiffer),
        ("tabs in status line", build_with_status_line("HTTP/1.1\t200\tOK"), CurlVersionsDiffer),
        ("indented first header", build_with_header(" X-A: b"), CurlVersionsDiffer),
        ("bare CR in value", build_with_header("X-A: b\rc"), CurlVersionsDiffer),
        ("CR CR LF", "HTTP/1.1 200 OK\r\r\nX-A: b\r\r\n\r\r\nok".into(), CurlVersionsDiffer),
        ("conflicting lengths", build_with_header("Content-Length: 1"), CurlVersionsDiffer),
        ("6,000 headers", build_with_repeated_header(6000, 1), CurlVersionsDiffer),
    ]
}

/// Serves one request with `response`, in writes of `write_bytes`, and closes the connection.
async fn serve_once(server: &RawServer, response: &[u8], write_bytes: usize) {
    let (mut stream, _) = server.accept_request().await;
    for part in response.chunks(write_bytes) {
        // The client may close the connection before the response ends.
        if stream.write_all(part).await.is_err() {
            break;
        }
        tokio::task::yield_now().await;
    }
}

async fn fetch_response(
    server: &RawServer,
    response: &[u8],
    write_bytes: usize,
) -> Result<SinkResponse, TransportError> {
    let client = Client::new();
    join!(client.post(&server.url, 0), serve_once(server, response, write_bytes)).0
}

#[tokio::test]
async fn outcome_matches_curl() {
    let (server, mut mismatches) = (RawServer::bind().await, Vec::new());
    for (name, response, expectation) in list_cases() {
        let (curl_outcome, ()) =
            join!(post_with_curl(&server.url, &[]), serve_once(&server, &response, usize::MAX));
        // The second size splits a short response into single bytes.
        for write_bytes in [usize::MAX, response.len() / 200 + 1] {
            let result = fetch_response(&server, &response, write_bytes).await;
            let outcome = result.ok().map(|response| (response.status, response.body.to_vec()));
            let [status, curl_status] = [&outcome, &curl_outcome]
                .map(|outcome| outcome.as_ref().map(|(status, _)| *status));
            let is_expected = match expectation {
                BothAccept(expected) => status == Some(expected) && outcome == curl_outcome,
                BothFail => status.is_none() && curl_status.is_none(),
                OnlyStatusDecides => status == Some(200) && curl_status.is_none(),
                CurlVersionsDiffer => {
                    status == Some(200) && matches!(curl_status, None | Some(200))
                }
            };
            if !is_expected {
                mismatches.push(format!("{name}: {outcome:?}, curl: {curl_outcome:?}"));
            }
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[tokio::test]
async fn irregular_headers_are_available_to_sinks() {
    let lines = "Retry-After : 7\r\ninvalid\r\nX-Folded: a\r\n\tb";
    let response = build_with_header("X-A: b\r\n".repeat(150) + lines);
    let response = fetch_response(&RawServer::bind().await, &response, usize::MAX).await.unwrap();
    assert_eq!(response.get_header("retry-after"), Some("7"));
    assert_eq!(response.get_header("x-folded"), Some("a b"));
}

#[tokio::test]
async fn connection_is_reused_only_after_an_unambiguous_response() {
    let cases = [
        (OK_RESPONSE.to_vec(), true),
        (build_chunked("2\r\nok\r\n0\r\nX-A: b\r\n\r\n"), true),
        ("HTTP/1.1 204 No Content\r\n\r\n".into(), true),
        (build_with_status_line("HTTP/1.0 200 OK\r\nConnection: Keep-Alive"), true),
        (build_with_status_line("HTTP/1.0 200 OK"), false),
        (build_with_header("Connection: upgrade, close"), false),
        (build_with_header("Transfer-Encoding: \x01chunked"), false),
        (build_with_header("Content-Length: 1"), false),
        (build_with_transfer_encoding("chunked\r\nContent-Length: 1"), false),
        ("HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n".into(), false),
        (OK_RESPONSE.repeat(2), false),
    ];
    for (first_response, is_reusable) in cases {
        let (server, client) = (RawServer::bind().await, Client::new());
        let post_twice = async {
            client.post(&server.url, 0).await.unwrap();
            client.post(&server.url, 0).await.unwrap()
        };
        let serve_twice = async {
            let (mut stream, _) = server.accept_request().await;
            stream.write_all(&first_response).await.unwrap();
            if is_reusable {
                read_request_head(&mut stream).await;
            } else {
                stream = server.accept_request().await.0;
            }
            stream.write_all(&build_with_status_line("HTTP/1.1 503")).await.unwrap();
        };
        assert_eq!(
            join!(post_twice, serve_twice).0.status,
            503,
            "{}",
            first_response.escape_ascii()
        );
    }
}

#[tokio::test]
async fn bytes_sent_on_an_idle_connection_are_not_the_next_response() {
    let (server, client) = (RawServer::bind().await, Client::new());
    let (_, mut stream) = join!(client.post(&server.url, 0), async {
        let (mut stream, _) = server.accept_request().await;
        stream.write_all(OK_RESPONSE).await.unwrap();
        stream
    });
    stream.write_all(&build_with_status_line("HTTP/1.1 408 Request Timeout")).await.unwrap();
    // The runtime polls its sockets during the sleep.
    tokio::time::sleep(Duration::from_millis(50)).await;

    let (result, ()) = join!(client.post(&server.url, 0), serve_once(&server, OK_RESPONSE, 100));
    assert_eq!(result.unwrap().status, 200);
}

#[tokio::test]
async fn invalid_response_on_a_reused_connection_is_not_resent() {
    let (server, client) = (RawServer::bind().await, Client::new());
    let post_twice = async {
        client.post(&server.url, 0).await.unwrap();
        client.post(&server.url, 0).await
    };
    let (result, ()) = join!(post_twice, async {
        let (mut stream, _) = server.accept_request().await;
        stream.write_all(OK_RESPONSE).await.unwrap();
        read_request_head(&mut stream).await;
        stream.write_all(b"invalid\r\n").await.unwrap();
    });
    // A resent request would time out, because the server accepts no second connection.
    assert_eq!(result.unwrap_err().kind, ErrorKind::Network);
}

#[tokio::test]
async fn api_response_must_be_complete_and_within_its_size_limit() {
    let (server, client) = (RawServer::bind().await, Client::new());
    for (response, max_bytes, is_accepted) in [
        (OK_RESPONSE.to_vec(), 2, true),
        (OK_RESPONSE.to_vec(), 1, false),
        (build_with_length("5"), 100, false),
        (build_chunked("2\r\nok\r\n"), 100, false),
        ("HTTP/1.1 200 OK\r\nX-A: b".into(), 100, false),
    ] {
        let request = http::Request::post(&server.url).extension(ResponseSizeLimit(max_bytes));
        let request = request.body("".into()).unwrap();
        let (result, ()) = join!(client.send(request), serve_once(&server, &response, usize::MAX));
        assert_eq!(result.is_ok(), is_accepted, "{}", response.escape_ascii());
    }
}

#[tokio::test]
async fn fuzz_response_does_not_depend_on_read_boundaries() {
    let samples = list_cases().into_iter().map(|(_, response, _)| response);
    let samples: Vec<_> = samples.filter(|response| response.len() < 200).collect();
    let (server, mut generator) = (RawServer::bind().await, InputGenerator::new(200, &samples));
    while let Some(input) = generator.next_input() {
        let fetch_outcome = async |write_bytes| {
            let response = fetch_response(&server, &input, write_bytes).await.ok()?;
            Some((response.status, response.headers, response.body))
        };
        let outcome = fetch_outcome(usize::MAX).await;
        assert_eq!(outcome, fetch_outcome(input.len() / 20 + 1).await, "{}", input.escape_ascii());
        if outcome.is_some() {
            generator.record_accepted();
        }
    }
}
