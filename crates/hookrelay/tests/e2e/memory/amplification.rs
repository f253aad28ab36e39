//! Loads whose memory use would be many times the size of their requests.

use bytes::Bytes;
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use super::{assert_peak_memory_bounded, start_server_with_memory_limit};
use crate::{
    dashboard::DashboardClient,
    engine::support::{
        build_single_route_config, build_sink_config, build_unauthenticated_source_config,
        expect_string, post_webhook_event, wait_for_delivery,
    },
    harness::{ADMIN_TOKEN, MockReceiver},
};

const LARGE_BODY_BYTES: usize = 24_000_000;

#[tokio::test]
async fn memory_is_bounded_with_batches_that_have_large_headers() {
    let server = start_server_with_memory_limit(
        "[sources.cloud]\nprovider = 'cloudevents'\nunauthenticated = true\nsinks = []\n\
         [sources.mail]\nprovider = 'sendgrid'\nunauthenticated = true\nsinks = []\n",
    )
    .await;
    let post_batch = async |path: &str, header_value: &str, item_count: usize| {
        let build_item = |index| json!({ "specversion": "1.0", "id": format!("{index}"), "source": "s", "type": "t" });
        let body = (0..item_count).map(build_item).collect::<Value>().to_string();
        let headers =
            [("content-type", "application/cloudevents-batch+json"), ("x-padding", header_value)];
        server.post_webhook(path, &headers, body).await
    };
    let padding = "x".repeat(30_000);

    let message = post_batch("/hooks/cloud", &padding, 10_000).await.expect_error(400, "invalid");
    assert!(message.contains("size of the headers"), "{message}");
    post_batch("/hooks/mail", &padding, 10_000).await.expect_status(200);
    assert_eq!(server.get("/events").await.json().as_array().unwrap().len(), 1);

    // Each of these is just below the limit, and is split.
    let path = format!("/hooks/cloud?padding={padding}");
    for response in join_all((0..16).map(|_| post_batch(&path, "x", 550))).await {
        response.expect_status(200);
    }
    assert_peak_memory_bounded(&server);
}

#[tokio::test]
async fn memory_is_bounded_with_concurrent_reads_of_large_event() {
    const REQUESTS_PER_KIND: usize = 8;
    let server = start_server_with_memory_limit(&build_unauthenticated_source_config(&[])).await;
    // Not UTF-8, so that the unoptimized JSON parser does not dominate the test's duration.
    let body = [b"\xff marker ", &*vec![b'x'; LARGE_BODY_BYTES]].concat();
    let response = server.post_webhook("/hooks/in", &[], body).await.expect_status(200);
    let event_id = expect_string(&response["eventId"]);
    let dashboard = DashboardClient::sign_in_as_admin(&server).await;

    let download_payload = async |_| {
        let request = server.request(Method::GET, &format!("/events/{event_id}/raw"));
        let mut response = request.bearer_auth(ADMIN_TOKEN).send().await.unwrap();
        let mut byte_count = 0;
        while let Some(chunk) = response.chunk().await.unwrap() {
            byte_count += chunk.len();
        }
        assert!(byte_count > LARGE_BODY_BYTES, "{response:?}");
    };
    let search_payloads = async |_| {
        let events = server.get("/events?payload=MARKER").await.expect_status(200);
        assert_eq!(events[0]["id"], *event_id);
    };
    let open_page = async |_| dashboard.get_html(&format!("events/{event_id}")).await;
    tokio::join!(
        join_all((0..REQUESTS_PER_KIND).map(download_payload)),
        join_all((0..REQUESTS_PER_KIND).map(search_payloads)),
        join_all((0..REQUESTS_PER_KIND).map(open_page)),
    );
    assert_peak_memory_bounded(&server);
}

#[tokio::test]
async fn memory_is_bounded_with_template_that_splits_large_text() {
    let receiver = MockReceiver::start().await;
    let server = start_server_with_memory_limit(&format!(
        "{}routes.out.payload = '{{{{ payload.text | split(\",\") | length }}}}'\n{}",
        build_unauthenticated_source_config(&["out"]),
        build_sink_config("out", &receiver.url("/"), "")
    ))
    .await;
    let body = format!(r#"{{"text":"{}"}}"#, ",".repeat(20_000_000));
    let event_id = post_webhook_event(&server, body).await;
    let delivery = wait_for_delivery(&server, &event_id, "out", "dead").await;
    assert!(expect_string(&delivery["lastError"]).contains("memory limit"), "{delivery}");
    assert_peak_memory_bounded(&server);
}

#[tokio::test]
async fn memory_is_bounded_with_large_forms() {
    let receiver = MockReceiver::start().await;
    let server =
        start_server_with_memory_limit(&build_single_route_config(&receiver.url("/"), "")).await;
    // In JSON, a control character takes 6 bytes and an invalid byte takes 3.
    let bodies = [b'x', 1, 0xff]
        .map(|byte| Bytes::from([b"text=", &*vec![byte; LARGE_BODY_BYTES]].concat()));
    let headers = [("content-type", "application/x-www-form-urlencoded")];
    let post_form = |body: &Bytes| server.post_webhook("/hooks/in", &headers, body.clone());
    for response in join_all(bodies.iter().map(post_form)).await {
        response.expect_status(200);
    }
    let requests = receiver.wait_for_requests(bodies.len()).await;
    assert!(bodies.iter().all(|body| requests.iter().any(|request| request.body == body)));
    assert_peak_memory_bounded(&server);
}
