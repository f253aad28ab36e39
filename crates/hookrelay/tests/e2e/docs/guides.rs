//! Runs the guides in `docs/guides/` against mock receivers.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::guide_runner::GuideRunner;
use crate::harness::{MockReceiver, ReceivedRequest, get_tool_path};

fn compute_hmac_sha256(secret: &str, body: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body.as_bytes())
}

/// Reads the generated URL and secret of `source_name`, which a user would enter at the provider.
fn read_credentials(runner: &GuideRunner, source_name: &str) -> Value {
    let secrets_jsonl =
        std::fs::read_to_string(runner.installation.path("hookrelay-secrets.jsonl")).unwrap();
    let mut entries =
        secrets_jsonl.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.find(|entry| entry["name"] == source_name).unwrap()
}

#[tokio::test]
async fn github_to_discord_guide_works() {
    let (discord_receiver, ntfy_receiver) =
        (MockReceiver::start().await, MockReceiver::start().await);
    let mut runner =
        GuideRunner::load("github-to-discord.md", &[("https://ntfy.sh", &ntfy_receiver.url(""))])
            .await;
    runner
        .installation
        .write_file("discord-url.txt", discord_receiver.url("/api/webhooks/1/token\n"));
    runner.run_section("Start the relay").await;
    let stdout = runner.run_section("Add the sinks").await;
    assert!(
        stdout.contains(
            ntfy_receiver.wait_for_requests(1).await[0].json()["topic"].as_str().unwrap()
        )
    );
    assert_eq!(discord_receiver.requests().len(), 1);

    runner.run_section("Add GitHub").await;
    let get_title = |message: &ReceivedRequest| message.json()["embeds"][0]["title"].to_string();
    assert!(get_title(&discord_receiver.wait_for_requests(2).await[1]).contains("main"));
    let repo_credentials = read_credentials(&runner, "repo");
    assert_eq!(repo_credentials["url"], "https://hooks.example.com/hooks/repo");

    assert!(runner.run_section("Add a status page").await.contains("filtered"));
    assert!(
        get_title(&discord_receiver.wait_for_requests(3).await[2]).contains("Elevated API errors")
    );
    let incident_payload = json!({ "incident": {
        "id": "1", "name": "Everything is down", "status": "investigating", "impact": "critical",
        "incident_updates": [{ "id": "2", "body": "We are on it." }],
    }});
    let status_page_credentials = read_credentials(&runner, "status");
    let path = status_page_credentials["path"].as_str().unwrap();
    runner.server().post_webhook(path, &[], incident_payload.to_string()).await.expect_status(200);
    assert!(
        ntfy_receiver.wait_for_requests(2).await[1].json()["title"]
            .to_string()
            .contains("Everything is down")
    );

    runner.run_section("Combine events into a digest").await;
    let push_body = r#"{"ref": "refs/heads/main", "repository": {"full_name": "acme/shop"}}"#;
    let signature = format!(
        "sha256={}",
        hex::encode(compute_hmac_sha256(repo_credentials["secret"].as_str().unwrap(), push_body))
    );
    let headers = [
        ("x-github-event", "push"),
        ("x-github-delivery", "1"),
        ("x-hub-signature-256", &signature),
    ];
    assert_eq!(
        runner.server().post_webhook("/hooks/repo", &headers, push_body).await.expect_status(200)["queued"],
        1
    );
    assert!(
        runner.server().get("/sources/repo").await.expect_status(200).to_string().contains("15m")
    );
    runner.assert_all_sections_ran();
}

#[tokio::test]
async fn shop_to_erp_guide_works() {
    let erp_receiver = MockReceiver::start().await;
    let mut runner =
        GuideRunner::load("shop-to-erp.md", &[("https://erp.example.com", &erp_receiver.url(""))])
            .await;
    runner.run_section("Start the relay").await;
    assert!(runner.run_section("Try an order").await.contains("erp would be sent"));
    let first_request = &erp_receiver.wait_for_requests(1).await[0];
    let expected_body = json!({
        "change": "orders/create", "order": 9_007_199_254_740_993_u64, "total": "129.50",
        "items": ["Teapot"],
    });
    assert_eq!(first_request.json(), expected_body);
    assert_eq!(first_request.header("authorization"), "Bearer the token from the ERP");

    assert!(runner.run_section("Hold orders during maintenance").await.contains("dlv_"));
    assert_eq!(erp_receiver.requests().len(), 1);
    runner.run_section("Resume deliveries").await;
    erp_receiver.wait_for_requests(2).await;

    erp_receiver.respond_with(|_| 422);
    let order_paid_body = r#"{"id": 7, "total_price": "5.00", "line_items": []}"#;
    let signature =
        BASE64_STANDARD.encode(compute_hmac_sha256("the key from Shopify", order_paid_body));
    let headers = [("x-shopify-topic", "orders/paid"), ("x-shopify-hmac-sha256", &signature)];
    runner.server().post_webhook("/hooks/shop", &headers, order_paid_body).await.expect_status(200);
    runner.server().wait_for_stats(json!({ "dead": 1 })).await;
    erp_receiver.respond_with(|_| 200);
    assert!(runner.run_section("Replay what the ERP refused").await.contains("dlv_"));
    let requests = erp_receiver.wait_for_requests(4).await;
    assert_eq!((&requests[3].json()["order"], requests[3].response_status), (&json!(7), 200));
    assert_eq!(requests[3].header("idempotency-key"), requests[2].header("idempotency-key"));
    runner.assert_all_sections_ran();
}

#[tokio::test]
async fn sending_webhooks_guide_works() {
    let customer_receiver = MockReceiver::start().await;
    customer_receiver.respond_with(|_| 400);
    let replacements = [("https://customer.example.com", &*customer_receiver.url(""))];
    let mut runner = GuideRunner::load("sending-webhooks.md", &replacements).await;
    runner.run_section("Start the relay").await;
    let config = std::fs::read_to_string(runner.installation.path("hookrelay.toml")).unwrap();
    runner.server().reload_config(&(config + "ingest.allow_networks = ['127.0.0.1']")).await;
    runner.run_section("Give your application a token").await;
    assert!(runner.run_section("Send an event").await.contains("queued"));
    runner.server().wait_for_stats(json!({ "dead": 1 })).await;
    assert!(runner.run_section("Check the delivery status").await.contains(r#""status":"dead""#));

    customer_receiver.respond_with(|_| 200);
    assert!(runner.run_section("Help a customer who missed events").await.contains("dlv_"));
    let request = &customer_receiver.wait_for_requests(2).await[1];
    assert_eq!(request.json(), json!({ "type": "invoice.paid", "invoice": 1042 }));
    let verify_script = "import os, sys, standardwebhooks
names = ['webhook-id', 'webhook-timestamp', 'webhook-signature']
standardwebhooks.Webhook(os.environ['SECRET']).verify(sys.argv[1], dict(zip(names, sys.argv[2:])))";
    let mut shell = tokio::process::Command::new("bash");
    shell.args(["-c", r#". ./.variables; "$@""#, "-"]).arg(get_tool_path("venv/bin/python"));
    shell.args(["-c", verify_script, str::from_utf8(&request.body).unwrap()]);
    shell.args(
        ["id", "timestamp", "signature"].map(|suffix| request.header(&format!("webhook-{suffix}"))),
    );
    let output = shell.current_dir(runner.installation.path("")).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    runner.assert_all_sections_ran();
}
