//! Gives the same URLs, variables and files to psql and to a node, and compares the outcomes.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc};

use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use self::Outcome::*;
use super::{
    database_connection::{create_certificate_authority, issue_certificate},
    nodes::*,
    psql::{get_psql_major_version, query_with_psql},
    servers::{Postgres, parse_password_and_host},
};
use crate::harness::{Installation, connect_to_database, wait_until};

const PASSWORD: &str = "hunter2";

#[derive(Clone, Copy)]
enum Outcome {
    /// Both clients connect, as the same user, to the same database and with the same transport.
    BothConnect,
    /// Both clients fail. The node's error contains the term.
    BothFail(&'static str),
    /// The node connects. psql rejects the URL.
    OnlyNodeConnects,
    /// The node's error contains the term, whatever psql does.
    NodeRefuses(&'static str),
}

/// A server with TLS and a Unix socket. Each user has `PASSWORD`, except for `symbols`.
struct Fixture {
    postgres: Postgres,
    /// Its directory is also the home directory.
    installation: Installation,
    /// The placeholders in URLs and variables, with their values.
    placeholders: Vec<(&'static str, String)>,
    is_psql_latest: bool,
}

impl Fixture {
    async fn create() -> Self {
        let (postgres, authority) =
            (Postgres::create().await, create_certificate_authority("trusted"));
        let client = connect_to_database(&postgres.url).await;
        for user in ["relay", "scram", "plain", "encrypted", "certified", "relay@server", "symbols"]
        {
            let password = if user == "symbols" { r"hunter2?#+:\é" } else { PASSWORD };
            let sql = format!(r#"CREATE USER "{user}" SUPERUSER PASSWORD '{password}'"#);
            client.batch_execute(&sql).await.unwrap();
        }
        client.batch_execute("CREATE DATABASE relay").await.unwrap();
        postgres.run_action("stop").await;
        let [certificate, key] = issue_certificate("localhost", &authority);
        postgres.write_data_file("server.crt", certificate);
        postgres.write_data_file("server.key", key);
        postgres.write_data_file("ca.crt", authority.pem());
        let socket_directory = postgres.get_directory().to_str().unwrap().to_owned();
        postgres.write_data_file(
            "postgresql.auto.conf",
            format!(
                "ssl = on\nssl_ca_file = 'ca.crt'\nfsync = off\n\
                 unix_socket_directories = '{socket_directory}'"
            ),
        );
        // `password` avoids SCRAM's key derivation, which is slow in a debug build.
        postgres.write_data_file(
            "pg_hba.conf",
            "hostssl all plain all reject\nhostnossl all encrypted,certified all reject\n\
             hostssl all certified all cert\nhost all scram all scram-sha-256\n\
             host all all all password\nlocal all all password",
        );
        postgres.run_action("start").await;

        let installation = create_node_installation("");
        let home_directory = installation.path("").to_str().unwrap().to_owned();
        let port = parse_password_and_host(&postgres.url).1.split_once(':').unwrap().1;
        let placeholders = vec![
            ("{url}", "postgres://relay:hunter2@{server}/relay".into()),
            ("{server}", "127.0.0.1:{port}".into()),
            ("{port}", port.into()),
            ("{encoded_socket}", socket_directory.replace('/', "%2F")),
            ("{socket}", socket_directory),
        ];
        let fixture = Self {
            postgres,
            installation: installation
                .with_env("HOME", &home_directory)
                .with_env("PGSYSCONFDIR", &home_directory)
                .with_env("HOOKRELAY_DATABASE_WAIT", "100ms"),
            placeholders,
            is_psql_latest: get_psql_major_version().await >= 18,
        };
        let [client_certificate, client_key] = issue_certificate("certified", &authority);
        fixture.write_private_file("trusted.pem", &authority.pem());
        fixture.write_private_file("client.pem", &client_certificate);
        fixture.write_private_file("client.key", &client_key);
        fixture
    }

    fn expand_placeholders(&self, text: &str) -> String {
        self.placeholders.iter().fold(text.into(), |text, (name, value)| text.replace(name, value))
    }

    fn write_private_file(&self, name: &str, text: &str) {
        let path = self.installation.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, self.expand_placeholders(text)).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    }

    /// `case` is a URL, optionally after variables in the form `NAME=VALUE `.
    fn build_installation(&self, case: &str) -> Installation {
        let case = self.expand_placeholders(case);
        let mut words = case.split(' ');
        let url = words.next_back().unwrap();
        let variables = words.map(|word| word.split_once('=').unwrap());
        variables.fold(
            self.installation.clone().with_env("HOOKRELAY_DATABASE", url),
            |installation, (name, value)| installation.with_env(name, value),
        )
    }

    async fn check_cases(&self, cases: &[(&str, Outcome)]) {
        for &(case, outcome) in cases {
            self.check_case(case, outcome, true).await;
        }
    }

    /// For parameters that an older psql does not have. The node is checked in any case.
    async fn check_cases_for_latest_psql(&self, cases: &[(&str, Outcome)]) {
        for &(case, outcome) in cases {
            self.check_case(case, outcome, self.is_psql_latest).await;
        }
    }

    async fn check_case(&self, case: &str, outcome: Outcome, should_compare: bool) {
        println!("checking {case}");
        let installation = self.build_installation(case);
        let run_psql = async || {
            let sql = format!("{SESSIONS_SQL} WHERE pid = pg_backend_pid()");
            query_with_psql(&installation, &sql).await
        };
        match outcome {
            BothConnect if should_compare => {
                assert_eq!(Ok(self.describe_node_sessions(&installation).await), run_psql().await);
            }
            BothConnect | OnlyNodeConnects => {
                self.describe_node_sessions(&installation).await;
            }
            BothFail(term) | NodeRefuses(term) => {
                let output = expect_failure_output(installation.run_command(&["serve"]).await);
                assert!(output.contains(term) && !output.contains(PASSWORD), "{output}");
            }
        }
        if matches!(outcome, BothFail(_) | OnlyNodeConnects) {
            run_psql().await.unwrap_err();
        }
    }

    /// Starts a node, and returns the result of `SESSIONS_SQL` for its connections.
    async fn describe_node_sessions(&self, installation: &Installation) -> String {
        let client = connect_to_database(&self.postgres.url).await;
        let start_time: String = client.query_one("SELECT now()::TEXT", &[]).await.unwrap().get(0);
        let node = installation.start_server().await;
        node.get("/ready").await.expect_status(200);
        assert!(!node.log().contains(PASSWORD));
        let sql = format!("{SESSIONS_SQL} WHERE backend_start > '{start_time}' AND state = 'idle'");
        wait_until("an idle connection", async || {
            client.query_opt(&sql, &[]).await.unwrap().map(|row| row.get(0))
        })
        .await
    }
}

/// Describes sessions. Each client's default `application_name` is left out.
const SESSIONS_SQL: &str = "
    SELECT DISTINCT concat_ws(' ', usename, datname, client_addr, version, client_dn,
        nullif(nullif(application_name, 'psql'), 'hookrelay'))
    FROM pg_stat_activity JOIN pg_stat_ssl USING (pid)";

#[tokio::test]
async fn url_forms_and_parameters_match_psql() {
    let fixture = Fixture::create().await;
    let cases = [
        ("postgresql://relay:hunter2@{server}", BothConnect),
        ("postgres://relay%40server:hunter%32@localhost:{port}/rel%61y?", BothConnect),
        (r"postgres://symbols:hunter2?#+:\é@{server}/relay", BothConnect),
        ("postgres://?host=127.0.0.1&port={port}&user=relay&password=hunter2", BothConnect),
        ("postgres://relay:hunter2@{encoded_socket}:{port}/relay?sslmode=require", BothConnect),
        ("{url}?host={socket}&user=scram&application_name=a+b%20c", BothConnect),
        ("{url}?host={socket}/absent,127.0.0.1", BothConnect),
        (
            "postgres://relay:hunter2@/relay?hostaddr=127.0.0.1&port={port}&sslmode=require",
            BothConnect,
        ),
        (
            "{url}?host=localhost&hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert=trusted.pem",
            BothConnect,
        ),
        ("{url}?sslmode=require&sslmode=disable", BothConnect),
        ("{url}?sslmode=disable&ssl=true", BothConnect),
        ("{url}?user=plain", BothConnect),
        ("{url}?user=encrypted&sslmode=allow", BothConnect),
        (
            "{url}?user=scram&sslmode=require&channel_binding=require&options=-cgeqo%3Doff",
            BothConnect,
        ),
        (
            "{url}?ssl_min_protocol_version=TLSv1&ssl_max_protocol_version=TLSv1.2&sslsni=0",
            BothConnect,
        ),
        (
            "{url}?target_session_attrs=primary&gssencmode=disable&client_encoding=LATIN1\
             &keepalives=1&keepalives_idle=5&keepalives_interval=2&keepalives_count=2\
             &tcp_user_timeout=9000&connect_timeout=0&sslcompression=0&krbsrvname=postgres\
             &gsslib=gssapi&replication=false&sslrootcert=&fallback_application_name=a&application_name=b",
            BothConnect,
        ),
        ("{url}?user=plain&sslmode=require", BothFail("pg_hba.conf")),
        ("{url}?user=plain&requiressl=1", BothFail("pg_hba.conf")),
        ("{url}?channel_binding=require", BothFail("channel binding")),
        ("{url}?password=wrong", BothFail("authentication")),
        ("{url}?port={port},{port}", BothFail("port")),
        ("{url}?port=65536", BothFail("port")),
        ("{url}?hostaddr=localhost", BothFail("hostaddr")),
        ("{url}?connect_timeout=soon", BothFail("connect_timeout")),
        ("{url}?keepalives_count=many", BothFail("keepalives_count")),
        ("{url}?sslmode=", BothFail("sslmode")),
        ("{url}?ssl=false", BothFail("ssl in")),
        ("{url}?ssl_mode=require", BothFail("ssl_mode")),
        ("{url}?application_name=a%00", BothFail("application_name")),
        ("{url}?sslmode", BothFail("malformed")),
        ("{url}?target_session_attrs=standby", BothFail("target_session_attrs")),
        ("{url}?ssl_max_protocol_version=TLSv1.1", BothFail("ssl_max_protocol_version")),
        ("{url}?sslnegotiation=direct", BothFail("sslnegotiation")),
        ("{url}?schema=relay", BothFail("search_path")),
        ("{url}?sslaccept=strict", BothFail("sslaccept")),
        ("{url}?sslidentity=client.p12", BothFail("sslidentity")),
        (
            "{url}?schema=public&pgbouncer=true&connection_limit=1&supa=base-pooler.x",
            OnlyNodeConnects,
        ),
        ("{url}?keepalives_retries=2", OnlyNodeConnects),
        ("{url}?gssencmode=require", NodeRefuses("gssencmode")),
        ("{url}?require_auth=scram-sha-256", NodeRefuses("require_auth")),
        ("{url}?host={socket}&requirepeer=postgres", NodeRefuses("requirepeer")),
        ("{url}?sslcrl=revoked.pem", NodeRefuses("sslcrl")),
        ("{url}?sslcrldir=revoked", NodeRefuses("sslcrldir")),
        ("{url}?sslcertmode=require", NodeRefuses("sslcertmode")),
        ("{url}?sslpassword=hunter2", NodeRefuses("sslpassword")),
        ("{url}?oauth_client_secret=hunter2", NodeRefuses("oauth_client_secret")),
        ("{url}?min_protocol_version=3.2", NodeRefuses("min_protocol_version")),
        ("{url}?replication=database", NodeRefuses("replication")),
    ];
    fixture.check_cases(&cases).await;

    let (proxy_port, _proxy_task) = start_direct_tls_proxy(&fixture.postgres).await;
    let direct_url = format!("{{url}}?port={proxy_port}&sslmode=require&sslnegotiation=direct");
    let recent_parameters_url = "{url}?sslnegotiation=postgres&sslcertmode=allow&gssdelegation=0\
         &load_balance_hosts=random&min_protocol_version=3.0&max_protocol_version=latest";
    let cases = [(direct_url.as_str(), BothConnect), (recent_parameters_url, BothConnect)];
    fixture.check_cases_for_latest_psql(&cases).await;
}

/// Terminates TLS as PostgreSQL 17 does for `sslnegotiation=direct`, which requires ALPN. Returns
/// the proxy's port.
async fn start_direct_tls_proxy(postgres: &Postgres) -> (u16, AbortOnDropHandle<()>) {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
    config.alpn_protocols = vec![b"postgresql".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let server_address = parse_password_and_host(&postgres.url).1.to_owned();
    let accept_task = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            let (handshake, server_address) = (acceptor.accept(stream), server_address.clone());
            connections.spawn(async move {
                let mut client_stream = handshake.await.ok()?;
                client_stream.get_ref().1.alpn_protocol()?;
                let mut server_stream = TcpStream::connect(server_address).await.ok()?;
                copy_bidirectional(&mut client_stream, &mut server_stream).await.ok()
            });
        }
    });
    (port, AbortOnDropHandle::new(accept_task))
}

#[tokio::test]
async fn variables_and_files_match_psql() {
    let fixture = Fixture::create().await;
    fixture.write_private_file(
        "passwords",
        "# comment\n*:*:other:*:wrong\n127.0.0.1:{port}:relay:symbols:hunter2?#+\\:\\\\é\r\n*:*:*:*:wrong",
    );
    fixture.write_private_file(
        ".pg_service.conf",
        "[other]\nuser=other\n[relay]\n# comment\nhost=127.0.0.1\nport={port}\nuser=relay\n\
         password=hunter2\nsslmode=disable\n[last]\ndbname=absent",
    );
    fixture.installation.write_file("public-passwords", "*:*:*:*:hunter2");
    let public_path = fixture.installation.path("public-passwords");
    fs::set_permissions(public_path, fs::Permissions::from_mode(0o644)).unwrap();
    let cases = [
        (
            "PGHOST=127.0.0.1 PGPORT={port} PGUSER=scram PGPASSWORD=hunter2 PGDATABASE=relay PGAPPNAME=a postgres://",
            BothConnect,
        ),
        ("PGUSER=other PGPASSWORD=wrong PGSSLMODE=require {url}?sslmode=disable", BothConnect),
        ("PGPASSFILE=passwords postgres://symbols@{server}/relay", BothConnect),
        ("PGSERVICE=relay PGUSER=other postgres://?application_name=a", BothConnect),
        ("PGSSLMODE=require {url}?user=plain", BothFail("pg_hba.conf")),
        ("PGREQUIRESSL=1 {url}?user=plain", BothFail("pg_hba.conf")),
        ("PGSSLMODE=yes {url}", BothFail("PGSSLMODE")),
        ("PGSSLCRL=revoked.pem {url}", NodeRefuses("PGSSLCRL")),
        ("{url}?service=absent", BothFail("service")),
        ("postgres://relay@{server}/relay?passfile=public-passwords", BothFail("0600")),
        ("postgres://relay@{server}/relay", BothFail("password")),
    ];
    fixture.check_cases(&cases).await;

    let read_file = |name| fs::read_to_string(fixture.installation.path(name)).unwrap();
    fixture.write_private_file(".pgpass", "localhost:*:*:relay:hunter2");
    fixture.write_private_file(".postgresql/root.crt", &read_file("trusted.pem"));
    fixture.write_private_file(".postgresql/postgresql.crt", &read_file("client.pem"));
    fixture.write_private_file(".postgresql/postgresql.key", &read_file("client.key"));
    let cases = [
        ("postgres://relay@localhost:{port}/relay?sslmode=verify-full", BothConnect),
        ("postgres://certified@{server}/relay?sslmode=verify-ca", BothConnect),
    ];
    fixture.check_cases(&cases).await;
    fixture.check_cases_for_latest_psql(&[("{url}?sslcertmode=disable", BothConnect)]).await;

    fixture
        .write_private_file(".postgresql/root.crt", &create_certificate_authority("other").pem());
    fixture.check_cases(&[("{url}?sslmode=require", BothFail("UnknownIssuer"))]).await;
    fixture.write_private_file(".postgresql/root.crl", "");
    fixture.check_cases(&[("{url}?sslmode=verify-ca", NodeRefuses("root.crl"))]).await;
}

#[tokio::test]
async fn rotated_password_is_read_without_restart() {
    let postgres = Postgres::create().await;
    let (old_password, _) = parse_password_and_host(&postgres.url);
    let installation = create_node_installation(&postgres.url.replace(old_password, ""))
        .with_env("PGPASSFILE", "passwords");
    installation.write_file("passwords", format!("*:*:*:*:{old_password}"));
    fs::set_permissions(installation.path("passwords"), fs::Permissions::from_mode(0o600)).unwrap();
    let node = installation.start_server().await;
    installation.write_file("passwords", format!("*:*:*:*:{PASSWORD}"));
    let client = connect_to_database(&postgres.url).await;
    client.batch_execute(&format!("ALTER USER hookrelay PASSWORD '{PASSWORD}'")).await.unwrap();
    postgres.run_action("stop").await;
    postgres.run_action("start").await;
    wait_until("a query to succeed", async || {
        (node.get("/stats").await.status == 200).then_some(())
    })
    .await;
}
