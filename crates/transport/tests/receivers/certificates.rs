//! Certificates that `tls.ca` trusts, compared with `curl --cacert`.

use std::{fs, process::Command, sync::Arc};

use hookrelay_model::ErrorKind;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, GeneralSubtree, IsCa, Issuer, KeyPair,
    NameConstraints, date_time_ymd,
};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

use crate::support::{Client, NodeServer, OK_RESPONSE, post_with_curl};

/// Without a config file, OpenSSL 3.0 adds no extensions and creates a version 1 certificate.
const VERSION_1_ARGUMENTS: &str = "-subj /CN=localhost -config /dev/null";

/// Returns a certificate from `openssl req -x509` and its key.
fn create_with_openssl(arguments: &str) -> [String; 2] {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new("openssl");
    command.args("req -x509 -nodes -out cert.pem -keyout key.pem".split(' '));
    if !arguments.contains("-newkey") {
        command.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]);
    }
    let output = command.args(arguments.split(' ')).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    ["cert.pem", "key.pem"].map(|name| fs::read_to_string(directory.path().join(name)).unwrap())
}

fn build_params(common_name: &str, is_ca: bool) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.is_ca =
        if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
    params
}

/// Serves `identity`, and asserts that the client and curl, both trusting `ca_pem`, accept it for
/// exactly `expected_hosts`.
async fn assert_accepted_hosts(identity: &[String; 2], ca_pem: &str, expected_hosts: &[&str]) {
    let server = NodeServer::start("response.end()", Some([&identity[0], &identity[1]])).await;
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&ca_file, ca_pem).unwrap();
    for host in ["localhost", "127.0.0.1"] {
        let url = format!("https://{host}:{}/", server.port);
        let curl_outcome =
            post_with_curl(&url, &["--cacert", ca_file.path().to_str().unwrap()]).await;
        let result = Client::with_ca(ca_pem).post(&url, 0).await;
        let is_expected = expected_hosts.contains(&host);
        let context = format!("{host}: {result:?}\n{}", identity[0]);
        assert_eq!(
            (result.is_ok(), curl_outcome.is_some()),
            (is_expected, is_expected),
            "{context}"
        );
        assert!(result.err().is_none_or(|error| error.kind == ErrorKind::Tls), "{context}");
    }
}

#[tokio::test]
async fn own_certificate_from_openssl_is_trusted_for_its_names() {
    for (arguments, expected_hosts) in [
        ("-subj /CN=localhost -newkey rsa:2048", &["localhost"][..]),
        (VERSION_1_ARGUMENTS, &["localhost"]),
        ("-subj /CN=127.0.0.1", &["127.0.0.1"]),
        ("-subj /CN=*.0.0.1", &[]),
        (
            "-subj /CN=a -addext subjectAltName=DNS:localhost,IP:127.0.0.1",
            &["localhost", "127.0.0.1"],
        ),
        ("-subj /CN=localhost -addext subjectAltName=DNS:other.test", &[]),
        ("-subj /CN=localhost -addext extendedKeyUsage=serverAuth", &["localhost"]),
        ("-subj /CN=localhost -addext extendedKeyUsage=clientAuth", &[]),
    ] {
        let identity = create_with_openssl(arguments);
        assert_accepted_hosts(&identity, &identity[0], expected_hosts).await;
    }
}

#[tokio::test]
async fn other_certificate_with_the_same_name_is_rejected() {
    for arguments in ["-subj /CN=localhost", VERSION_1_ARGUMENTS] {
        let [identity, other_identity] = [arguments; 2].map(create_with_openssl);
        assert_accepted_hosts(&identity, &other_identity[0], &[]).await;
    }
}

#[tokio::test]
async fn version_1_certificate_is_trusted_only_through_the_ca_that_signed_it() {
    let [ca_identity, other_ca_identity] = ["-subj /CN=CA"; 2].map(create_with_openssl);
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&ca_file, ca_identity.concat()).unwrap();
    let identity =
        create_with_openssl(&format!("{VERSION_1_ARGUMENTS} -CA {}", ca_file.path().display()));
    assert_accepted_hosts(&identity, &ca_identity[0], &["localhost"]).await;
    assert_accepted_hosts(&identity, &other_ca_identity[0], &[]).await;
}

#[tokio::test]
async fn server_needs_the_private_key_of_the_trusted_certificate() {
    for arguments in ["-subj /CN=localhost", VERSION_1_ARGUMENTS] {
        let [[certificate, own_key], [_, other_key]] = [arguments; 2].map(create_with_openssl);
        for (version, key) in
            [(&TLS12, &own_key), (&TLS12, &other_key), (&TLS13, &own_key), (&TLS13, &other_key)]
        {
            let provider = Arc::new(aws_lc_rs::default_provider());
            let key_der = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
            let certified_key = CertifiedKey::new(
                vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()],
                provider.key_provider.load_private_key(key_der).unwrap(),
            );
            let config = ServerConfig::builder_with_provider(provider)
                .with_protocol_versions(&[version])
                .unwrap()
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key)));
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("https://localhost:{}/", listener.local_addr().unwrap().port());
            tokio::spawn(async move {
                let (stream, _) = listener.accept().await?;
                let mut stream = TlsAcceptor::from(Arc::new(config)).accept(stream).await?;
                stream.write_all(OK_RESPONSE).await?;
                stream.read_to_end(&mut Vec::new()).await
            });

            let result = Client::with_ca(&certificate).post(&url, 0).await;
            let outcome = result.map(|response| response.status).map_err(|error| error.kind);
            let expected = if key == &own_key { Ok(200) } else { Err(ErrorKind::Tls) };
            assert_eq!(outcome, expected, "{arguments}, {version:?}");
        }
    }
}

#[tokio::test]
async fn own_certificate_is_rejected_outside_its_validity_period() {
    for (start_year, end_year) in [(2001, 2002), (2201, 2202)] {
        let (mut params, key) = (build_params("localhost", true), KeyPair::generate().unwrap());
        params.not_before = date_time_ymd(start_year, 1, 1);
        params.not_after = date_time_ymd(end_year, 1, 1);
        let identity = [params.self_signed(&key).unwrap().pem(), key.serialize_pem()];
        assert_accepted_hosts(&identity, &identity[0], &[]).await;
    }
}

#[tokio::test]
async fn private_ca_may_issue_a_common_name_unless_it_has_name_constraints() {
    for (excluded_domain, expected_hosts) in [(None, &["127.0.0.1"][..]), (Some("0.0.1"), &[])] {
        let (mut ca_params, ca_key) = (build_params("CA", true), KeyPair::generate().unwrap());
        ca_params.name_constraints = excluded_domain.map(|domain| NameConstraints {
            permitted_subtrees: Vec::new(),
            excluded_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
        });
        let ca_pem = ca_params.self_signed(&ca_key).unwrap().pem();
        let (issuer, key) = (Issuer::new(ca_params, ca_key), KeyPair::generate().unwrap());
        let certificate = build_params("127.0.0.1", false).signed_by(&key, &issuer).unwrap();
        let identity = [certificate.pem(), key.serialize_pem()];
        assert_accepted_hosts(&identity, &ca_pem, expected_hosts).await;
    }
}
