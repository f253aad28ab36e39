//! A database or an encryption key that is lost between two starts.

use std::fs;

use rustix::process::Signal;

use crate::{
    cluster::nodes::expect_failure_output,
    harness::{Installation, create_test_database, uses_postgres},
    operations::assert_doctor_finding,
};

const DATABASE_PATH: &str = "hookrelay-data/hookrelay.db";
const KEY_PATH: &str = "hookrelay-data/key";
const ADDRESS_PATH: &str = "hookrelay-data/api-address";

/// Asserts that `serve` and `doctor` both fail with `expected_text`. `serve` runs last, so it also
/// detects a replacement that `doctor` created.
async fn assert_start_is_refused(
    installation: &Installation,
    check_name: &str,
    expected_text: &str,
) {
    let report = installation.run_command(&["doctor"]).await.stdout;
    assert_doctor_finding(&String::from_utf8_lossy(&report), "FAILED", check_name, expected_text);
    for _ in 0..2 {
        let output = expect_failure_output(installation.run_command(&["serve"]).await);
        assert!(output.contains(expected_text), "{output}");
    }
}

async fn remove_database(installation: Installation) -> Installation {
    if uses_postgres() {
        return installation.with_env("HOOKRELAY_DATABASE", &create_test_database().await);
    }
    fs::remove_file(installation.path(DATABASE_PATH)).unwrap();
    installation
}

#[tokio::test]
async fn missing_database_is_refused_until_the_named_files_are_removed() {
    let installation = Installation::new().await;
    installation.start_server().await.stop(Signal::TERM).await;
    let installation = remove_database(installation).await;

    let output = expect_failure_output(installation.run_command(&["key", "rotate"]).await);
    assert!(output.contains("missing or empty"), "{output}");
    assert_start_is_refused(&installation, "store", "move `key` and `api-address` out of").await;
    fs::remove_file(installation.path(ADDRESS_PATH)).unwrap();
    assert_start_is_refused(&installation, "store", "move `key` out of").await;
    fs::remove_file(installation.path(KEY_PATH)).unwrap();
    installation.start_server().await.get("/ready").await.expect_status(200);
}

#[tokio::test]
async fn missing_database_is_refused_with_key_from_environment() {
    let installation = Installation::new().await.with_env("HOOKRELAY_KEY", &"ab".repeat(32));
    installation.start_server().await.stop(Signal::TERM).await;
    let installation = remove_database(installation).await;
    assert_start_is_refused(&installation, "store", "move `api-address` out of").await;
}

#[tokio::test]
async fn zero_length_database_is_refused_and_its_wal_is_preserved() {
    let installation = Installation::new_sqlite();
    installation.start_server().await.stop(Signal::KILL).await;
    installation.write_file(DATABASE_PATH, "");
    let read_wal = || fs::read(installation.path("hookrelay-data/hookrelay.db-wal")).unwrap();
    let original_wal = read_wal();

    assert_start_is_refused(&installation, "store", "missing or empty").await;
    let output = expect_failure_output(installation.run_command(&["db", "backup", "out"]).await);
    assert!(output.contains("missing or empty"), "{output}");
    assert!(read_wal() == original_wal);
}

#[tokio::test]
async fn missing_key_is_refused_without_writing_a_new_key() {
    let installation = Installation::new().await;
    installation.start_server().await.stop(Signal::TERM).await;
    fs::rename(installation.path(KEY_PATH), installation.path("saved-key")).unwrap();

    assert_start_is_refused(&installation, "secrets", "encryption key is missing").await;
    assert!(!installation.path(KEY_PATH).exists());
    fs::rename(installation.path("saved-key"), installation.path(KEY_PATH)).unwrap();
    installation.start_server().await.get("/ready").await.expect_status(200);
}

#[tokio::test]
async fn interrupted_first_start_can_be_repeated() {
    let installation = Installation::new().await;
    fs::create_dir(installation.path("hookrelay-data")).unwrap();
    installation.write_file(DATABASE_PATH, "");
    // Binding fails after the key is written and before the store records its fingerprint.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let used_address = listener.local_addr().unwrap().to_string();
    expect_failure_output(installation.run_command(&["serve", "--listen", &used_address]).await);
    assert!(installation.path(KEY_PATH).exists());

    installation.start_server().await.get("/ready").await.expect_status(200);
}
