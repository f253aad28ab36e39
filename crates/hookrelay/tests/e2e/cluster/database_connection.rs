//! Database URLs, TLS modes and settings that a node accepts or rejects at startup.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    nodes::*,
    servers::{Postgres, parse_password_and_host},
};
use crate::harness::{Installation, connect_to_database, create_test_database, wait_until};

async fn get_startup_error(url: &str) -> String {
    expect_failure_output(create_node_installation(url).run_command(&["serve"]).await)
}

#[tokio::test]
async fn invalid_url_or_password_is_reported_without_leaking() {
    let database_url = create_test_database().await;
    let (password, host_port) = parse_password_and_host(&database_url);
    let build_url =
        |password: &str| format!("postgres://hookrelay:{password}@{host_port}/postgres");
    let closed_address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let cases = [
        (build_url("hunter2"), "authentication"),
        (build_url("hunter2@a/b#c:d"), "authentication"),
        (build_url("hunter2?a"), "authentication"),
        (build_url("a@b?hunter2=c"), "malformed"),
        (build_url("hunter2").replace("postgres:", "mysql:"), "postgres://"),
        (build_url("hunter2").replace(host_port, "127.0.0.1:port"), "malformed"),
        (format!("host=127.0.0.1 password={password}"), "postgres://"),
        (format!("{database_url}_absent"), "_absent"),
        (format!("{database_url}?unknown=1"), "parameter"),
        (format!("{database_url}?sslmode=yes"), "sslmode"),
        (format!("{database_url}?sslmode=require"), "TLS"),
        (format!("{database_url}?sslmode=verify-ca"), "sslrootcert"),
        (format!("{database_url}?sslmode=verify-full&sslrootcert=absent"), "sslrootcert"),
    ];
    for (url, expected_term) in cases {
        let output = get_startup_error(&url).await;
        assert!(output.contains(expected_term), "{url}: {output}");
        assert!(!output.contains("hunter2") && !output.contains(password), "{url}: {output}");
    }

    let multi_host_url = database_url.replace(host_port, &format!("{closed_address},{host_port}"));
    let node =
        create_node_installation(&format!(" {multi_host_url}?target_session_attrs=read-write\n"))
            .start_server()
            .await;
    node.get("/ready").await.expect_status(200);
    assert!(!node.log().contains(password));
}

#[tokio::test]
async fn database_wait_times_out() {
    let postgres = Postgres::create().await;
    postgres.run_action("stop").await;
    let installation =
        create_node_installation(&postgres.url).with_env("HOOKRELAY_DATABASE_WAIT", "100ms");
    let output = expect_failure_output(installation.run_command(&["serve"]).await);
    let error_line = output.lines().last().unwrap();
    assert!(error_line.contains("100ms") && error_line.contains("refused"), "{output}");
    assert!(!output.contains(parse_password_and_host(&postgres.url).0));

    assert_starts_after_recovery(&postgres.url, "refused", async {
        _ = postgres.run_action("start").await
    })
    .await;
}

#[tokio::test]
async fn node_retries_join_after_timeout() {
    let database_url = create_test_database().await;
    create_node_installation(&database_url).start_server().await.stop(Signal::TERM).await;
    let client = connect_to_database(&database_url).await;
    client.batch_execute("BEGIN; LOCK nodes IN EXCLUSIVE MODE").await.unwrap();
    assert_starts_after_recovery(&database_url, "respond", async {
        client.batch_execute("COMMIT").await.unwrap()
    })
    .await;
}

/// Starts a node, waits until it logs a `cause` that contains `cause_term`, runs `recover`, and
/// waits until the node listens.
async fn assert_starts_after_recovery(
    database_url: &str,
    cause_term: &str,
    recover: impl Future<Output = ()>,
) {
    let installation =
        create_node_installation(database_url).with_env("HOOKRELAY_DATABASE_WAIT", "5m");
    let log = std::fs::File::create(installation.path("log")).unwrap();
    let mut process = installation.build_command(&["serve"]).stderr(log).spawn().unwrap();
    let mut wait_for_log_value = async |field: &str, substring: &str| {
        wait_until(&format!("`{substring}` in the log field `{field}`"), async || {
            let log = std::fs::read_to_string(installation.path("log")).unwrap();
            assert!(process.try_wait().unwrap().is_none(), "the process exited: {log}");
            let mut entries =
                log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            entries.find(|entry| entry[field].as_str().is_some_and(|text| text.contains(substring)))
        })
        .await;
    };
    wait_for_log_value("message", "5m").await;
    wait_for_log_value("cause", cause_term).await;
    recover.await;
    wait_for_log_value("address", "127.0.0.1").await;
}

#[tokio::test]
async fn incompatible_database_is_rejected_at_startup() {
    let database_url = create_test_database().await;
    let (client, database_name) =
        (connect_to_database(&database_url).await, database_url.rsplit('/').next().unwrap());
    let create_latin1_sql =
        format!("CREATE DATABASE {database_name}_latin ENCODING 'LATIN1' TEMPLATE template0");
    client.batch_execute(&create_latin1_sql).await.unwrap();
    assert!(get_startup_error(&format!("{database_url}_latin")).await.contains("UTF8"));

    client.batch_execute("CREATE TABLE events (unrelated TEXT)").await.unwrap();
    assert_failure_contains(
        create_node_installation(&database_url).run_command(&["serve"]).await,
        &[r#""events""#, "schema"],
    );

    let set_serializable_sql =
        format!("ALTER DATABASE {database_name} SET default_transaction_isolation = serializable");
    client.batch_execute(&set_serializable_sql).await.unwrap();
    assert!(get_startup_error(&database_url).await.contains("read committed"));
}

#[tokio::test]
async fn schema_owner_privileges_are_sufficient() {
    let database_url = create_test_database().await;
    let (database_name, (password, _)) =
        (database_url.rsplit('/').next().unwrap(), parse_password_and_host(&database_url));
    let setup_sql = format!(
        "CREATE TABLE events (unrelated TEXT); CREATE USER {database_name} PASSWORD '{password}';
         CREATE SCHEMA AUTHORIZATION {database_name}"
    );
    connect_to_database(&database_url).await.batch_execute(&setup_sql).await.unwrap();
    let receiver = crate::harness::MockReceiver::start().await;
    let url = database_url.replace("hookrelay:", &format!("{database_name}:"));
    let node = create_node_installation(&url)
        .with_config(&build_shop_config(&receiver))
        .start_server()
        .await;
    node.post_webhook("/hooks/shop", &[], super::load::build_order_body(0, 0))
        .await
        .expect_status(200);
    node.wait_for_stats(json!({ "delivered": 2 })).await;
}

#[tokio::test]
async fn concurrent_first_start_creates_one_schema_and_inbox() {
    let database_url = create_test_database().await;
    let [a, b, c] = [(); 3].map(|()| create_node_installation(&database_url));
    let nodes = <[_; 3]>::from(tokio::join!(a.start_server(), b.start_server(), c.start_server()));
    for node in &nodes {
        assert_eq!(node.get("/sources").await.expect_status(200).as_array().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn node_with_different_encryption_key_fails_to_start() {
    let database_url = create_test_database().await;
    let create_installation =
        || Installation::new_sqlite().with_env("HOOKRELAY_DATABASE", &database_url);
    let first_node = create_installation().start_server().await;
    let second_installation = create_installation();
    let output = expect_failure_output(second_installation.run_command(&["serve"]).await);
    assert!(output.contains("encryption key") && output.contains("HOOKRELAY_KEY"));

    let key = std::fs::read_to_string(first_node.installation.path("hookrelay-data/key")).unwrap();
    assert!(!output.contains(key.trim()));
    let _second_node = second_installation.with_env("HOOKRELAY_KEY", &key).start_server().await;
    wait_until_balanced(&database_url, 2).await;
}

#[tokio::test]
async fn newer_postgresql_format_is_rejected_unmodified() {
    let database_url = create_test_database().await;
    create_node_installation(&database_url).start_server().await.stop(Signal::TERM).await;
    let client = connect_to_database(&database_url).await;
    client.batch_execute("UPDATE hookrelay_format SET version = 99").await.unwrap();
    let dump_database = async || {
        let dump = expect_success_output(
            Command::new("pg_dump").arg(&database_url).output().await.unwrap(),
        );
        // The `\restrict` lines contain a random token.
        dump.lines().filter(|line| !line.contains("restrict ")).collect::<String>()
    };
    let original_dump = dump_database().await;
    assert!(get_startup_error(&database_url).await.contains("version 99"));
    assert_eq!(dump_database().await, original_dump);
}

#[tokio::test]
async fn newer_sqlite_format_is_rejected_unmodified() {
    let installation = Installation::new_sqlite();
    let mut server = installation.start_server().await;
    let connection =
        rusqlite::Connection::open(installation.path("hookrelay-data/hookrelay.db")).unwrap();
    connection.execute_batch("PRAGMA user_version = 99").unwrap();
    drop(connection);
    // SIGKILL leaves the WAL uncheckpointed.
    server.stop(Signal::KILL).await;

    let read_file = |name| std::fs::read(installation.path("hookrelay-data").join(name)).ok();
    let read_database_files = || ["hookrelay.db", "hookrelay.db-wal"].map(read_file);
    let (original_files, target_database_url) =
        (read_database_files(), create_test_database().await);
    for command in
        [&["serve"][..], &["db", "backup", "out"], &["db", "copy", "--to", &target_database_url]]
    {
        let output = expect_failure_output(installation.run_command(command).await);
        assert!(output.contains("version 99"), "{output}");
        assert!(read_database_files() == original_files, "{command:?} modified the database files");
    }
}

pub fn create_certificate_authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::new([name.into()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Returns the certificate and its private key as PEM.
pub fn issue_certificate(name: &str, authority: &CertifiedIssuer<'static, KeyPair>) -> [String; 2] {
    let (mut params, key) =
        (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
    params.distinguished_name.push(DnType::CommonName, name);
    [params.signed_by(&key, authority).unwrap().pem(), key.serialize_pem()]
}

#[tokio::test]
async fn sslmode_matches_libpq_semantics() {
    let (postgres, trusted_ca) =
        (Postgres::create().await, create_certificate_authority("trusted"));
    let (installation, self_signed_ca) =
        (create_node_installation(""), create_certificate_authority("localhost"));
    let [client_cert, client_key] = issue_certificate("hookrelay", &trusted_ca);
    installation.write_file("trusted.pem", trusted_ca.pem());
    installation.write_file("untrusted.pem", create_certificate_authority("untrusted").pem());
    installation.write_file("self-signed.pem", self_signed_ca.pem());
    installation.write_file("client.pem", client_cert);
    installation.write_file("client.key", client_key);
    postgres.write_data_file("ca.crt", trusted_ca.pem());
    postgres.write_data_file("postgresql.auto.conf", "ssl = on\nssl_ca_file = 'ca.crt'");

    // The server accepts only TLS, so a successful start proves that the connection is encrypted.
    let restart_with_certificate = async |[cert, key]: [String; 2], auth_method: &str| {
        postgres.run_action("stop").await;
        postgres.write_data_file("server.crt", cert);
        postgres.write_data_file("server.key", key);
        postgres
            .write_data_file("pg_hba.conf", format!("hostssl all all 127.0.0.1/32 {auth_method}"));
        postgres.run_action("start").await;
    };
    let check_connection = async |host: &str, query: &str, expected_error: Option<&str>| {
        let url = format!("{}?{query}", postgres.url.replace("127.0.0.1", host));
        let installation = installation.clone().with_env("HOOKRELAY_DATABASE", &url);
        match expected_error {
            None => _ = installation.start_server().await.get("/ready").await.expect_status(200),
            Some(expected_term) => {
                let output = expect_failure_output(installation.run_command(&["serve"]).await);
                assert!(output.contains(expected_term), "{query}: {output}");
            }
        }
    };
    let (matching_host, mismatched_host, untrusted_issuer_error) =
        ("localhost", "127.0.0.1", Some("UnknownIssuer"));

    restart_with_certificate(issue_certificate(matching_host, &trusted_ca), "scram-sha-256").await;
    for (host, query, expected_error) in [
        (matching_host, "sslmode=disable", Some("no encryption")),
        (mismatched_host, "", None),
        (mismatched_host, "sslmode=allow", None),
        (mismatched_host, "sslmode=prefer", None),
        (mismatched_host, "sslmode=require&channel_binding=require", None),
        (matching_host, "sslmode=require&sslrootcert=untrusted.pem", untrusted_issuer_error),
        (mismatched_host, "sslmode=verify-ca&sslrootcert=trusted.pem", None),
        (matching_host, "sslmode=verify-ca&sslrootcert=untrusted.pem", untrusted_issuer_error),
        (matching_host, "sslmode=verify-full&sslrootcert=trusted.pem", None),
        (
            mismatched_host,
            "sslmode=verify-full&sslrootcert=trusted.pem",
            Some("not valid for name"),
        ),
        (matching_host, "sslmode=verify-full", untrusted_issuer_error),
        (matching_host, "sslrootcert=system", untrusted_issuer_error),
    ] {
        check_connection(host, query, expected_error).await;
    }

    restart_with_certificate([self_signed_ca.pem(), self_signed_ca.key().serialize_pem()], "cert")
        .await;
    let pinned_query = "sslmode=verify-full&sslrootcert=self-signed.pem";
    check_connection(matching_host, pinned_query, Some("client certificate")).await;
    check_connection(
        matching_host,
        &format!("{pinned_query}&sslcert=client.pem&sslkey=client.key"),
        None,
    )
    .await;

    // Without extensions, OpenSSL 3.0 creates an X.509 v1 certificate.
    let openssl_command =
        "openssl req -new -key client.key -subj /CN=old | openssl x509 -req -key client.key";
    let v1_certificate = Command::new("sh")
        .args(["-c", openssl_command])
        .current_dir(installation.path(""))
        .output()
        .await;
    let key = std::fs::read_to_string(installation.path("client.key")).unwrap();
    restart_with_certificate(
        [expect_success_output(v1_certificate.unwrap()), key],
        "scram-sha-256",
    )
    .await;
    check_connection(matching_host, "sslmode=require", None).await;
}
