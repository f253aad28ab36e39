use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use serde_json::json;

use super::{
    VALID_SECRET, build_github_source_config, build_webhook_sink_config, compute_hmac_sha256_hex,
    data_directory_contains, get_list, post_github_event, run_cli_expecting_success,
};
use crate::harness::{MockReceiver, TestServer, wait_for_signal, wait_until};

#[tokio::test]
async fn fixing_secret_recovers_only_validly_signed_requests() {
    let erp_receiver = MockReceiver::start().await;
    let build_config = |secret| {
        build_github_source_config(secret, "sinks = ['erp']")
            + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "concurrency = 1")
    };
    let server = TestServer::start(&build_config("the rihgt secret")).await;
    for number in 0..100 {
        assert_eq!(post_github_event(&server, VALID_SECRET, number, "").await.status, 401);
        assert_eq!(post_github_event(&server, "a guess", 1000 + number, "").await.status, 401);
    }
    assert_eq!(
        wait_for_signal(&server, "ingress-authentication-rejected", "open").await["count"],
        200
    );
    let server = server.restart(Signal::TERM).await;
    assert!(
        run_cli_expecting_success(&server.installation, &["rejected"]).await.contains("mismatch")
    );
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 0);

    server.reload_config(&build_config(VALID_SECRET)).await;
    // The provider redelivers one event manually. It must not be delivered twice.
    post_github_event(&server, VALID_SECRET, 7, "").await.expect_status(200);
    let preview =
        run_cli_expecting_success(&server.installation, &["rejected", "verify", "--dry-run"]).await;
    assert!(preview.starts_with("admit 100 requests"), "{preview}");
    assert!(
        run_cli_expecting_success(&server.installation, &["rejected", "verify", "-y"])
            .await
            .starts_with("Applied")
    );
    server.wait_for_stats(json!({ "delivered": 100, "pending": 0 })).await;
    let mut numbers: Vec<_> = erp_receiver
        .requests()
        .iter()
        .map(|request| request.json()["number"].as_u64().unwrap())
        .collect();
    numbers.sort_unstable();
    assert_eq!(numbers, (0..100).collect::<Vec<_>>());
    assert_eq!(
        post_github_event(&server, VALID_SECRET, 8, "").await.expect_status(200)["duplicate"],
        true
    );
    assert_eq!(get_list(&server, "/rejected?limit=500").await.len(), 100);

    server.reload_config("[sources.hub]\nprovider = 'github'\nunauthenticated = true").await;
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 0);
}

#[tokio::test]
async fn timestamp_is_verified_against_arrival_time() {
    let build_config = |secret, tolerance_seconds| {
        format!(
            "[sources.pay]\nprovider = 'stripe'\nsecret = '{secret}'\ntolerance = '{tolerance_seconds}s'"
        )
    };
    let server = TestServer::start(&build_config("wrong", 300)).await;
    let get_now_seconds = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let start_seconds = get_now_seconds();
    for signed_at_seconds in [start_seconds, start_seconds - 412] {
        let body = json!({ "id": format!("evt_{signed_at_seconds}"), "type": "charge.succeeded" })
            .to_string();
        let signature = format!(
            "t={signed_at_seconds},v1={}",
            compute_hmac_sha256_hex(VALID_SECRET, &format!("{signed_at_seconds}.{body}"))
        );
        assert_eq!(
            server
                .post_webhook("/hooks/pay", &[("stripe-signature", &signature)], body)
                .await
                .status,
            401
        );
    }
    server.post_webhook("/hooks/pay", &[], "{}").await;
    let tolerance_seconds = get_now_seconds() - start_seconds + 1;
    server.reload_config(&build_config(VALID_SECRET, tolerance_seconds)).await;
    let poll_expiry =
        async || (get_now_seconds() > start_seconds + tolerance_seconds + 1).then_some(());
    wait_until("the timestamp to be older than the tolerance", poll_expiry).await;

    assert_eq!(
        server.post("/rejected/verify", json!({ "source": "pay" })).await.expect_status(200)["count"],
        1
    );
    let rejected_requests = get_list(&server, "/rejected").await;
    let [unsigned_reason, expired_reason] =
        [0, 1].map(|index| rejected_requests[index]["reason"].as_str().unwrap());
    assert!(
        unsigned_reason.contains("stripe-signature") && unsigned_reason.contains("missing"),
        "{unsigned_reason}"
    );
    let age_seconds: u64 =
        expired_reason.replace(|c: char| !c.is_ascii_digit(), "").parse().unwrap();
    assert!(
        expired_reason.contains("timestamp") && (412..500).contains(&age_seconds),
        "{expired_reason}"
    );
}

#[tokio::test]
async fn rejected_request_credential_is_stored_encrypted() {
    const TOKEN: &str = "Zq8vN2xLp0Tk4WbY";
    let build_config = |secret| format!("[sources.lab]\nprovider = 'gitlab'\nsecret = '{secret}'");
    let server = TestServer::start(&build_config("mistyped")).await;
    let headers = [("x-gitlab-token", TOKEN), ("x-gitlab-event", "Push Hook")];
    assert_eq!(server.post_webhook("/hooks/lab", &headers, "{}").await.status, 401);
    assert_eq!(get_list(&server, "/rejected").await.len(), 1);
    server.reload_config(&build_config(TOKEN)).await;
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 1);
    assert!(!data_directory_contains(&server.installation, TOKEN) && !server.log().contains(TOKEN));
}

#[tokio::test]
async fn rejected_email_token_is_stored_encrypted() {
    const TOKEN: &str = "5f0c9e27b41d8a63c7e2904fd1b8a635";
    let slug_hash = hex::encode(hookrelay_model::hash_parts(&[TOKEN.as_bytes()]));
    let source_config = format!("[sources.mail]\nprovider = 'email'\nslug_hash = '{slug_hash}'\n");
    let server =
        TestServer::start(&format!("{source_config}allowed_senders = ['@a.example']")).await;
    // Mailing lists embed the recipient in the bounce address (VERP).
    let sender = format!("bounce-relay+{TOKEN}=mail.example@b.example");
    let headers = [("x-envelope-from", &*sender), ("x-envelope-to", &*sender)];
    let (path, raw_email) = (format!("/hook/email/{TOKEN}"), format!("From: {sender}\r\n\r\nText"));
    server.post_webhook(&path, &headers, raw_email).await.expect_error(403, "sender_not_allowed");
    let rejected_requests = get_list(&server, "/rejected").await;
    assert_eq!(rejected_requests.len(), 1);
    assert!(!format!("{rejected_requests:?}{}", server.log()).contains(TOKEN));
    assert!(!data_directory_contains(&server.installation, TOKEN));

    server.reload_config(&source_config).await;
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 1);
    assert!(!format!("{:?}", get_list(&server, "/events").await).contains(TOKEN));
}

#[tokio::test]
async fn full_quarantine_evicts_only_from_flooding_address() {
    let build_config = |secret| {
        "trusted_proxies = ['127.0.0.1']\n".to_owned() + &build_github_source_config(secret, "")
    };
    let server = TestServer::start(&build_config("mistyped")).await;
    for number in 0..5 {
        post_github_event(&server, VALID_SECRET, number, "192.0.2.1").await;
    }
    let invalid_body = bytes::Bytes::from(vec![b'x'; 9 << 20]);
    for host_number in 0..9 {
        let client_ip = format!("2001:db8::{host_number}");
        assert_eq!(
            server
                .post_webhook(
                    "/hooks/hub",
                    &[("x-forwarded-for", &client_ip)],
                    invalid_body.clone()
                )
                .await
                .status,
            401
        );
        get_list(&server, "/rejected").await;
    }
    assert_eq!(
        get_list(&server, "/rejected").await.len(),
        5 + 7,
        "the 64 MiB limit fits seven bodies of 9 MiB"
    );
    server.reload_config(&build_config(VALID_SECRET)).await;
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 5);
}
