use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::{Installation, wait_until};

#[tokio::test]
async fn curl_command_from_first_start_delivers_event() {
    let server = Installation::new().await.start_server().await;
    let inbox_path = server.installation.path("hookrelay-data/inbox.txt");
    let curl_command = wait_until("the curl command in inbox.txt", async || {
        std::fs::read_to_string(&inbox_path).ok()
    })
    .await;

    let mut curl = tokio::process::Command::new("sh");
    let output = curl.args(["-c", &curl_command]).env("no_proxy", "*").output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(r#""queued":1"#), "{output:?}");
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    server.wait_for_log("Hello from curl").await;

    let slug = curl_command.split(['/', ' ']).nth(6).unwrap();
    assert_eq!(slug.len(), 22);
    assert!(server.log().contains("inbox.txt") && !server.log().contains(slug));
    let get_file_mode =
        |name| server.installation.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(get_file_mode("hookrelay-data"), 0o700);
    assert_eq!(["hookrelay-data/inbox.txt", "hookrelay-data/key"].map(get_file_mode), [0o600; 2]);
}
