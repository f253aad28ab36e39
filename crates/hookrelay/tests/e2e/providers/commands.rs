use aws_lc_rs::{
    encoding::AsDer,
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use hookrelay_providers::Provider;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{assert_contains_all, collect_field, expect_failure, expect_success};
use crate::harness::{ADMIN_TOKEN, Installation, MockReceiver, MockResponse, TestServer};

const ORDER_JSON: &str = "{\"type\":\"order.paid\",\n \"id\":9007199254740993,\"total\":1250}";

fn build_shop_config(receiver_url: &str) -> String {
    format!(
        r#"
        [sources.shop]
        secret = "SECRETsource"
        sinks = ["erp", "chat", "large", "broken"]
        title = "Order {{{{ payload.id }}}}: {{{{ payload.total | money('kwd') }}}}"
        routes.large.filter.when = "payload.total > 100000"
        routes.broken.filter.when = "payload.type > 5"
        [sinks]
        erp = {{ type = "webhook", url = "{receiver_url}/SECRETpath", secret = "SECRETsink" }}
        chat = {{ type = "discord", url = "{receiver_url}/api/webhooks/1/SECRETtoken" }}
        large.type = "log"
        broken.type = "log"
        "#
    )
}

#[tokio::test]
async fn test_command_explains_file_without_running_server() {
    let receiver = MockReceiver::start().await;
    let installation =
        Installation::new_sqlite().with_config(&build_shop_config(&receiver.url("")));
    installation.write_file("order.json", ORDER_JSON);
    let output = expect_success(installation.run_command(&["test", "shop", "order.json"]).await);
    assert_contains_all(
        &output,
        &[
            "Order 9007199254740993: 1.250 KWD",
            "erp would be sent",
            "webhook-signature: [redacted]",
            "large would be filtered (route-filter): `payload.total > 100000` is false",
            "broken would be dead (expression-failed)",
        ],
    );
    assert!(!output.contains("SECRET"), "{output}");
    assert!(receiver.requests().is_empty() && !installation.path("hookrelay-data").exists());

    assert_contains_all(
        &expect_failure(installation.run_command(&["test", "shpo"]).await),
        &["`shpo`", "`shop`"],
    );
    installation.write_file("broken.json", "{\n\"total\": 1,\n}");
    assert_contains_all(
        &expect_failure(installation.run_command(&["test", "shop", "broken.json"]).await),
        &["line 3"],
    );
    installation.write_file("form.txt", "id=7&total=1250\n");
    assert_contains_all(
        &expect_failure(installation.run_command(&["test", "shop", "form.txt"]).await),
        &["Content-Type"],
    );
    let form_args =
        ["test", "shop", "form.txt", "-H", "Content-Type: application/x-www-form-urlencoded"];
    assert_contains_all(
        &expect_success(installation.run_command(&form_args).await),
        &["Order 7: 1.250 KWD"],
    );
    let utf16_bytes =
        "\u{feff}".encode_utf16().chain(ORDER_JSON.encode_utf16()).flat_map(u16::to_le_bytes);
    installation.write_file("windows.json", utf16_bytes.collect::<Vec<_>>());
    assert_contains_all(
        &expect_success(installation.run_command(&["test", "shop", "windows.json"]).await),
        &["1.250 KWD"],
    );
    installation.write_file("escape.json", r#"{"id":"\u001b]0;x\u0007\u009b"}"#);
    let output = expect_success(installation.run_command(&["test", "shop", "escape.json"]).await);
    assert!(!output.contains(['\u{1b}', '\u{7}', '\u{9b}']));
}

#[tokio::test]
async fn test_command_output_matches_delivered_requests() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_shop_config(&receiver.url(""))).await;
    server.installation.write_file("order.json", ORDER_JSON);
    let send_output = expect_success(
        server.installation.run_command(&["send", "shop", "order.json", "--json"]).await,
    );
    let send_output: Value = serde_json::from_str(&send_output).unwrap();
    let event_id = send_output["events"][0]["eventId"].as_str().unwrap();

    let output = expect_success(
        server.installation.run_command(&["test", "--event", event_id, "--json"]).await,
    );
    let output: Value = serde_json::from_str(&output).unwrap();
    let deliveries = &output["events"][0]["deliveries"];
    assert_eq!(
        collect_field(deliveries, "status"),
        json!(["pending", "pending", "filtered", "dead"])
    );
    let received_requests = receiver.wait_for_requests(2).await;
    for (index, path) in ["/SECRETpath", "/api/"].iter().enumerate() {
        let received_request =
            received_requests.iter().find(|request| request.path.starts_with(path)).unwrap();
        let explained_request = &deliveries[index]["request"];
        assert_eq!(received_request.body, explained_request["body"].as_str().unwrap());
        for header in explained_request["headers"].as_array().unwrap() {
            let header_name = header[0].as_str().unwrap();
            if !["webhook-signature", "webhook-timestamp"].contains(&header_name) {
                assert_eq!(header[1], received_request.header(header_name));
            }
        }
    }
    let second_output =
        expect_success(server.installation.run_command(&["send", "shop", "order.json"]).await);
    assert_contains_all(&second_output, &["A repeat of", event_id]);
}

#[tokio::test]
async fn draft_source_is_explained_and_not_saved() {
    let server = TestServer::start("sinks.out.type = 'log'").await;
    let explain_draft = |title| {
        let draft = json!({ "provider": "stripe", "sinks": ["out"], "title": title });
        server.post("/explain", json!({ "source": "new", "draft": draft }))
    };
    let explanation = explain_draft("From {{ event.provider }}").await.expect_status(200);
    assert_eq!(explanation["events"][0]["title"], "From stripe");
    assert_contains_all(
        &explain_draft("{{ paylod }}").await.expect_error(400, "invalid"),
        &["draft.title"],
    );
    assert_eq!(server.post_webhook("/hooks/new", &[], "{}").await.status, 404);
    assert_eq!(server.get("/events").await.json(), json!([]));
}

#[tokio::test]
async fn every_providers_sample_is_signed_verified_and_described() {
    let ecdsa_key_pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap();
    let mut config =
        "public_url = 'https://hooks.example.com'\nsinks.out.type = 'log'\n".to_owned();
    for provider_name in Provider::all().map(Provider::name) {
        let secret = match provider_name {
            "discord" => hex::encode(Ed25519KeyPair::generate().unwrap().public_key()),
            "sendgrid" => {
                BASE64_STANDARD.encode(ecdsa_key_pair.public_key().as_der().unwrap().as_ref())
            }
            _ => "a secret".into(),
        };
        let credential_setting = match provider_name {
            "statuspage" | "email" => format!("slug_hash = '{:0>64}'", hex::encode(provider_name)),
            _ => format!("secret = '{secret}'"),
        };
        config += &format!(
            "[sources.{provider_name}]\nprovider = '{provider_name}'\nsinks = ['out']\n{credential_setting}\n"
        );
    }
    let server = TestServer::start(&config).await;
    for provider_name in Provider::all().map(Provider::name) {
        assert_contains_all(
            &expect_success(server.installation.run_command(&["send", provider_name]).await),
            &["Accepted as evt_"],
        );
        let explanation =
            server.post("/explain", json!({ "source": provider_name })).await.expect_status(200);
        assert_eq!(explanation["events"][0]["signals"], json!([]), "{provider_name}");
        let stored_events = server.get("/events?limit=1").await.json();
        assert_eq!(stored_events[0]["provider"], provider_name);
        assert_eq!(stored_events[0]["type"], explanation["events"][0]["type"]);
    }
    server.wait_for_stats(json!({ "delivered": Provider::all().count() })).await;
}

#[tokio::test]
async fn missing_event_type_header_is_an_error() {
    let server =
        TestServer::start("sources.shop = { provider = 'shopify', secret = 'hush' }").await;
    let installation = &server.installation;
    installation.write_file("order.json", r##"{"id":1,"name":"#1001"}"##);
    for command in ["test", "send"] {
        let output_without_event_name =
            installation.run_command(&[command, "shop", "order.json"]).await;
        assert_contains_all(
            &expect_failure(output_without_event_name),
            &["event name", "`x-shopify-topic`"],
        );
        for event_name_args in
            [["--event-name", "orders/paid"], ["-H", "X-Shopify-Topic: orders/paid"]]
        {
            let output_with_event_name = installation
                .run_command(&[
                    command,
                    "shop",
                    "order.json",
                    event_name_args[0],
                    event_name_args[1],
                ])
                .await;
            assert_contains_all(&expect_success(output_with_event_name), &["orders/paid"]);
        }
    }
}

#[tokio::test]
async fn commands_discover_local_server_and_do_not_send_its_token_elsewhere() {
    let config = "data = 'custom-data'\nsources.a.secret = { env = 'SERVER_ONLY_SECRET' }";
    let mut installation = Installation::new().await.with_config(config);
    installation.env.remove("HOOKRELAY_ADMIN_TOKEN");
    assert_contains_all(
        &expect_failure(installation.run_command(&["send", "a"]).await),
        &["data directory", "hookrelay serve"],
    );
    let server_installation = installation.clone().with_env("SERVER_ONLY_SECRET", "hush");
    let mut server =
        server_installation.with_env("HOOKRELAY_ADMIN_LISTEN", "127.0.0.1:0").start_server().await;

    let other_server = MockReceiver::start().await;
    let installation_with_proxy =
        installation.clone().with_env("HTTP_PROXY", &other_server.url(""));
    expect_success(installation_with_proxy.run_command(&["send", "a"]).await);
    expect_success(installation.run_command(&["test", "a"]).await);
    let remote_args = ["send", "a", "--server", &other_server.url("/prefix")];
    assert_contains_all(
        &expect_failure(installation.run_command(&remote_args).await),
        &["HOOKRELAY_TOKEN"],
    );
    assert!(other_server.requests().is_empty());

    let installation_with_token = installation.clone().with_env("HOOKRELAY_TOKEN", ADMIN_TOKEN);
    assert_contains_all(
        &expect_failure(installation_with_token.run_command(&["send", "a"]).await),
        &["HOOKRELAY_TOKEN", "refused"],
    );
    let redirect_headers = vec![("location", other_server.url("/moved"))];
    other_server
        .respond_with(move |_| MockResponse { headers: redirect_headers.clone(), ..307.into() });
    assert_contains_all(
        &expect_failure(installation_with_token.run_command(&remote_args).await),
        &["redirect", "--server"],
    );
    let paths: Vec<_> = other_server.requests().into_iter().map(|request| request.path).collect();
    assert_eq!(paths, ["/prefix/sources/a/send"]);

    server.stop(Signal::KILL).await;
    assert_contains_all(
        &expect_failure(installation.run_command(&["send", "a"]).await),
        &["data directory", "hookrelay serve"],
    );
}
