//! Tests loading of valid and invalid config files.
#![cfg(test)]

use std::{fs, time::Duration};

use hookrelay_config::{Config, ConfigError, DedupeMode, Environment};
use hookrelay_model::{hash_parts, policy::RetryPolicy};
use proptest::prelude::*;

const SHOP_CONFIG: &str = r#"
listen = "127.0.0.1:8080"
data = "state"
public_url = "https://hooks.example.com/relay"
ingest = { allow_networks = ["10.1.2.3/16", "::1"], signature = "hex" }

[sources.shop]
provider = "Generic"
secret = [{ env = "SHOP_SECRET" }, "old-secret"]
sinks = ["phone", "erp"]
filter = { types = ["order.*"], exclude_types = ["order.viewed"] }
dedupe = "payload.order_id"

[sources.shop.routes.erp]
order_by = "payload.order_id"

[sources.shop.routes.phone]
filter = { when = "payload.total > 100000" }
body = { file = "order.md.j2" }
digest = "5m"

[sinks.erp]
type = "webhook"
url = "https://erp.example.com/hooks"
secret = { file = "erp.secret" }
retry = { first = "2h", attempts = { env = "ATTEMPTS" } }

[sinks.phone]
type = "discord"
url = "https://discord.example.com/api/webhooks/1/token"
"#;

const SHOP_FILES: [(&str, &str); 3] = [
    (".env", "SHOP_SECRET=new-secret\nATTEMPTS=7\n"),
    ("order.md.j2", "Order {{ payload.order_id }}\n"),
    ("erp.secret", "\u{feff}erp-secret\r\n"),
];

const SOURCE_CONFIG: &str = "[sinks.out]\ntype = 'log'\n[sources.in]\nsecret = 'abc'\n";
const WEBHOOK_SINK_CONFIG: &str =
    "[sinks.out]\ntype = 'webhook'\nurl = 'https://a.example'\nsecret = 'abc'\n";

fn load_config(config_text: &str, extra_files: &[(&str, &str)]) -> Result<Config, ConfigError> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in extra_files.iter().chain(&[("hookrelay.toml", config_text)]) {
        fs::write(directory.path().join(name), text).unwrap();
    }
    let env = Environment::from_parts([], vec![directory.path().join(".env")])?;
    Config::load(&directory.path().join("hookrelay.toml"), &env)
}

fn expect_load_error(config_text: &str) -> ConfigError {
    load_config(config_text, &[])
        .err()
        .unwrap_or_else(|| panic!("expected a load error for:\n{config_text}"))
}

/// Returns the line number of each diagnostic in `error`.
fn list_error_lines(error: &ConfigError) -> Vec<usize> {
    let report = error.to_string();
    let locations = report.split("hookrelay.toml:").skip(1);
    locations.map(|location| location.split_once(':').unwrap().0.parse().unwrap()).collect()
}

fn load_dotenv(text: &str) -> Result<Environment, ConfigError> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join(".env"), text).unwrap();
    Environment::from_parts([], vec![directory.path().join(".env")])
}

#[test]
fn loads_full_config_with_defaults() {
    let config = load_config(SHOP_CONFIG, &SHOP_FILES).unwrap();
    assert_eq!(config.listen.as_deref(), Some("127.0.0.1:8080"));
    assert_eq!(config.data_directory.unwrap(), config.watched_files[0].with_file_name("state"));
    assert_eq!(
        config.ingest.allow_networks,
        ["10.1.0.0/16", "::1/128"].map(|network| network.parse().unwrap())
    );
    assert_eq!(config.ingest.limits.concurrency, 64);
    let watched_names: Vec<_> =
        config.watched_files.iter().map(|file| file.file_name().unwrap()).collect();
    assert_eq!(watched_names, ["hookrelay.toml", ".env", "erp.secret", "order.md.j2"]);
    assert_eq!(config.warnings, [""; 0]);

    let shop_source = &config.sources["shop"];
    assert_eq!(
        (shop_source.is_enabled, shop_source.success_status_code, shop_source.max_body_bytes),
        (true, 200, 25 << 20)
    );
    std::assert_matches!(shop_source.dedupe, DedupeMode::ByExpression(_));
    let [phone_route, erp_route] = &shop_source.routes[..] else { panic!("expected two routes") };
    assert_eq!(
        (&*phone_route.sink_name, phone_route.digest_window),
        ("phone", Some(Duration::from_mins(5)))
    );
    assert!(!phone_route.templates.is_empty() && erp_route.order_by.is_some());

    let (erp_sink, phone_sink) = (&config.sinks["erp"], &config.sinks["phone"]);
    assert!(erp_sink.sink.secrets().iter().any(|secret| secret.expose() == "erp-secret"));
    assert_eq!(
        (erp_sink.limits.concurrency, erp_sink.limits.rate, erp_sink.is_catch_up_enabled),
        (16, None, false)
    );
    let two_hours = Duration::from_hours(2);
    let expected_retry_policy = RetryPolicy {
        initial_delay: two_hours,
        max_delay: two_hours,
        max_attempts: Some(7),
        ..Default::default()
    };
    assert_eq!(erp_sink.limits.retry_policy, expected_retry_policy);
    assert_eq!((phone_sink.limits.concurrency, phone_sink.is_catch_up_enabled), (1, true));
    assert!(phone_sink.limits.rate.is_some());
}

#[test]
fn fingerprint_depends_on_values_not_formatting() {
    let get_fingerprint = |config_text: &str, files| {
        load_config(config_text, files).unwrap().sinks["erp"].fingerprint
    };
    let reformatted_config = format!("\u{feff}{}", SHOP_CONFIG.replace('\n', " \r\n"));
    let rotated_files = [SHOP_FILES[0], SHOP_FILES[1], ("erp.secret", "another")];
    assert_eq!(
        get_fingerprint(SHOP_CONFIG, &SHOP_FILES),
        get_fingerprint(&reformatted_config, &SHOP_FILES)
    );
    assert_ne!(
        get_fingerprint(SHOP_CONFIG, &SHOP_FILES),
        get_fingerprint(SHOP_CONFIG, &rotated_files)
    );
}

#[test]
fn false_disables_default_rate_and_catch_up() {
    let config =
        load_config(&format!("{SHOP_CONFIG}rate = false\ncatch_up = false"), &SHOP_FILES).unwrap();
    assert_eq!(
        (config.sinks["phone"].limits.rate, config.sinks["phone"].is_catch_up_enabled),
        (None, false)
    );
}

#[test]
fn loads_private_unauthenticated_and_wildcard_sources() {
    let hash = hash_parts(&[b"slug"]);
    let config_text = format!(
        "[sources.'github:acme/site']\nslug_hash = ['{}']\n[sources.'*']\nunauthenticated = true",
        hex::encode_upper(hash)
    );
    let config = load_config(&config_text, &[]).unwrap();
    assert_eq!(config.sources["github:acme/site"].slug_hashes, [hash]);
    assert!(config.sources["github:acme/site"].provider_verifiers.is_empty());
    assert!(!config.sources["*"].provider_verifiers.is_empty());
    let is_unauthenticated_warning =
        |warning: &String| warning.contains("`*`") && warning.contains("anyone");
    assert!(config.warnings.iter().any(is_unauthenticated_warning), "{:?}", config.warnings);
}

#[test]
fn each_error_reports_line_key_and_reason() {
    let slug_hash_setting = format!("slug_hash = '{}'", "0".repeat(64));
    // A syntax error has no key. The last column is a substring of the expected message or hint.
    #[rustfmt::skip]
    let cases = [
        ("lisen = 'a:1'".into(), 1, "lisen", "`listen`"),
        ("\nlisten = 8080".into(), 2, "listen", "host:port"),
        ("listen = 'a:1'\nadmin_listen = 'a:1'".into(), 2, "admin_listen", "`listen`"),
        ("database = 'mysql://a'".into(), 1, "database", "postgres://"),
        ("public_url = 'hooks.example.com'".into(), 1, "public_url", "https://"),
        ("[ingest]\nallow_networks = [\n'::1',\n'lan']".into(), 4, "ingest.allow_networks.1", "10.1.0.0/16"),
        ("[[sinks]]\ntype = 'log'".into(), 1, "sinks", "[sinks.NAME]"),
        ("listen = 'a:1'\nlisten = 'a:2'".into(), 2, "", "once"),
        ("\rlisten =\u{a0}'a:1'".into(), 2, "", "no-break space"),
        ("listen = “a:1”".into(), 1, "", "typographic"),
        ("```toml\nlisten = 'a:1'\n```".into(), 1, "", "Markdown"),
        (format!("{SOURCE_CONFIG}title = '{{{{\u{a0}payload }}}}'"), 5, "sources.in.title", "no-break space"),
        (format!("{SOURCE_CONFIG}filter.when = 'payload.a == “b”'"), 5, "sources.in.filter.when", "typographic"),
        (format!("{SOURCE_CONFIG}filter.when = 'payload.a && payload.b'"), 5, "sources.in.filter.when", "`and`"),
        ("\n[sources.in]".into(), 2, "sources.in", "unauthenticated = true"),
        ("[sources.in]\nsecert = 'abc'".into(), 2, "sources.in.secert", "`secret`"),
        ("[sources.in]\nsecret = { env = 'NOT_SET' }".into(), 2, "sources.in.secret", "NOT_SET="),
        ("[sources.in]\nsecret = { file = 'absent.txt' }".into(), 2, "sources.in.secret", "path"),
        ("[sources.in]\nsecret = ''".into(), 2, "sources.in.secret", "empty"),
        ("[sources.in]\nslug_hash = 'abc'".into(), 2, "sources.in.slug_hash", "sha256sum"),
        ("[sources.Ingest]\nsecret = 'abc'".into(), 1, "sources.Ingest", "reserved"),
        ("[sources.'a b']\nsecret = 'abc'".into(), 1, "sources.a b", "A-Z"),
        ("[sinks.'*']\ntype = 'log'".into(), 1, "sinks.*", "A-Z"),
        (format!("[sources.a]\n{slug_hash_setting}\n[sources.b]\n{slug_hash_setting}"), 4, "sources.b.slug_hash", "`a`"),
        (format!("{SOURCE_CONFIG}provider = 'githb'"), 5, "sources.in.provider", "`github`"),
        (format!("{SOURCE_CONFIG}provider = 'twilio'"), 5, "sources.in.provider", "public_url"),
        (format!("{SOURCE_CONFIG}unauthenticated = true"), 5, "sources.in.unauthenticated", "`secret`"),
        (format!("{SOURCE_CONFIG}sinks = ['ot']"), 5, "sources.in.sinks.0", "`out`"),
        (format!("{SOURCE_CONFIG}sinks = 'out'"), 5, "sources.in.sinks", "list"),
        (format!("{SOURCE_CONFIG}sinks = [\n'out',\n'out']"), 7, "sources.in.sinks.1", "twice"),
        (format!("{SOURCE_CONFIG}[sources.in.routes.out]"), 5, "sources.in.routes.out", "`sinks`"),
        (format!("{SOURCE_CONFIG}sinks = ['out']\nroutes.out.payload = '1'"), 6, "sources.in.routes.out.payload", "`title`"),
        (format!("{SOURCE_CONFIG}max_body = '101MiB'"), 5, "sources.in.max_body", "100 MiB"),
        (format!("{SOURCE_CONFIG}status = 404"), 5, "sources.in.status", "200 to 202"),
        (format!("{SOURCE_CONFIG}filter.when = 'paylod.a'"), 5, "sources.in.filter.when", "`payload`"),
        (format!("{SOURCE_CONFIG}title = '''\n{{{{ a'''"), 5, "sources.in.title", "syntax"),
        (format!("{SOURCE_CONFIG}renamed_from = 'in'"), 5, "sources.in.renamed_from", "`in`"),
        ("[sinks.out]\nurl = 'https://a.example'".into(), 1, "sinks.out", "webhook"),
        ("[sinks.out]\ntype = 'webhok'\nurl = 'a'".into(), 2, "sinks.out.type", "`webhook`"),
        ("[sinks.out]\ntype = 'webhook'\nulr = 'a'".into(), 3, "sinks.out.ulr", "`url`"),
        (format!("{WEBHOOK_SINK_CONFIG}concurrency = 0"), 5, "sinks.out.concurrency", "1 to 10000"),
        (format!("{WEBHOOK_SINK_CONFIG}concurrency = 10001"), 5, "sinks.out.concurrency", "1 to 10000"),
        (format!("{WEBHOOK_SINK_CONFIG}rate = 5"), 5, "sinks.out.rate", "2/s"),
        (format!("{WEBHOOK_SINK_CONFIG}timeout = 15"), 5, "sinks.out.timeout", "15s"),
        (format!("{WEBHOOK_SINK_CONFIG}retry = {{ first = '2m', max = '1m' }}"), 5, "sinks.out.retry.first", "`max`"),
        (format!("{WEBHOOK_SINK_CONFIG}[sources.in]\nsecret = 'a'\nsinks = ['out']\nroutes.out.digest = '1m'"), 8, "sources.in.routes.out.digest", "`digest`"),
    ];
    for (config_text, line, key, expected_substring) in cases {
        let error = expect_load_error(&config_text);
        let (report, log_line) = (error.to_string(), error.to_log_line());
        assert_eq!(list_error_lines(&error), [line], "{report}");
        let key_prefix = if key.is_empty() { String::new() } else { format!("{key}: ") };
        assert!(
            report.contains(&key_prefix) && report.contains(expected_substring),
            "{expected_substring}: {report}"
        );
        let reason = log_line.split_once(&format!("hookrelay.toml:{line}: {key_prefix}"));
        assert!(
            reason.is_some_and(|(_, reason)| reason.contains(expected_substring)),
            "{key}, {expected_substring}: {log_line}"
        );
    }
}

#[test]
fn each_invalid_section_is_reported_once() {
    let config_text = "[sources.a]\nsecret = { env = 'NOT_SET' }\n[sources.b]\n\
        [sources.c]\nsecret = 'abc'\nsinks = ['x']\n[sinks.x]\ntype = 'nothing'\n[sinks.y]";
    let error = expect_load_error(config_text);
    assert_eq!(list_error_lines(&error), [2, 3, 8, 9], "{error}");
}

#[test]
fn snippet_shows_only_non_secret_values() {
    let config_text =
        "sinks.a = { type = 'webhook', url = 'https://a.example/t', concurrency = 0 } # key";
    let message = expect_load_error(config_text).to_string();
    let line = r#"1 | sinks.a = { type = 'webhook', url = "***", concurrency = 0 }"#;
    let caret_line = format!("  | {}^\n", " ".repeat(57));
    assert!(message.contains(&format!("{line}\n{}", caret_line.trim_end())), "{message}");
}

#[test]
fn diagnostics_never_contain_secrets() {
    let lines = [
        "secret = S3cr3t",
        "secret = a.S3cr3t,S3cr3t=b",
        "secret = \"S3cr3t",
        "secret = \"a\"S3cr3t\"",
        "secret = \"S3cr3t\\q\"",
        "secret: S3cr3t",
        "secret = “S3cr3t”",
        "secret = '''\nS3cr3t",
        "title = \"\"\"a\nsecret = 'S3cr3t'",
        "title = \"a, secret = \"S3cr3t\"",
        "secret = [\n[S3cr3t]\n]",
        "S3cr3t",
        "S3cr3t==",
        "secret = ['S3cr3t', 5]",
        "secret = { env = 'S3cr3t' }",
        "secret = { file = 'S3cr3t' }",
        "secret = { value = 'S3cr3t' }",
        "secert = 'S3cr3t' # was S3cr3t",
        "slug_hash = 'S3cr3t'",
        "scheme = 'S3cr3t'",
        "scheme = { env = 'TOKEN' }",
        "provider = { env = 'TOKEN' }",
        "secret = 'a'\nsinks = ['https://chat.example/S3cr3t']",
        "secret = 'a'\n[sources.in.routes.'https://chat.example/S3cr3t']",
        "secret = 'a'\nfallback_url = 'https://a:S3cr3t@a.example'",
        "secret = 'a'\n[sinks.a]\ntype = 'webhook'\nurl = 'ftp://a.example/S3cr3t'",
        "secret = 'a'\n[sinks.a]\nheaders = { type = 'S3cr3t' }\ntype = 'log'",
        "secret = 'a'\n[sinks]\na = 'https://chat.example/S3cr3t'",
    ];
    let config_errors = lines.map(|line| {
        load_config(&format!("[sources.in]\n{line}"), &[(".env", "TOKEN=S3cr3t")]).err()
    });
    let dotenv_texts =
        ["S3cr3t", "A S3cr3t", "A='S3cr3t", "A='a'S3cr3t", "S3cr3t='", "HOOKRELAY_KEY=${S3cr3t}"];
    for error in config_errors.into_iter().chain(dotenv_texts.map(|text| load_dotenv(text).err())) {
        let error = error.unwrap();
        let message = format!("{error}\n{}\n{error:?}", error.to_log_line());
        assert!(!message.to_lowercase().contains("s3cr3t"), "{message}");
    }
}

#[test]
fn dotenv_values_are_literal() {
    let cases = [
        ("A=pa$$w0rd$x#1", "pa$$w0rd$x#1"),
        ("A=#abc", "#abc"),
        ("A=it's a\\b", "it's a\\b"),
        ("\u{feff}  export A = abc==  # note\r\n", "abc=="),
        ("# B=1\n\nB='1\n2'\nA=\"a #b $c\\n\\\"\" # note", "a #b $c\n\""),
        ("A='${B}'\nC=${D}", "${B}"),
        ("A=\"1\r\n2\"\r\n", "1\n2"),
        ("A=old\nA=new", "new"),
    ];
    for (text, expected) in cases {
        assert_eq!(load_dotenv(text).unwrap().get("A"), Some(expected));
    }
    assert!(load_dotenv("A='1\n2'\n\nB").unwrap_err().to_log_line().contains(".env:4:"));
    for text in ["A=${B}", "A=\"$OTHER_NAME\""] {
        let result = load_config("[sources.in]\nsecret = { env = 'A' }", &[(".env", text)]);
        assert!(result.err().unwrap().to_log_line().contains("'single quotes'"));
    }
}

#[test]
fn process_variables_override_files_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let files = ["first", "second", "absent"].map(|name| directory.path().join(name));
    fs::write(&files[0], "A=1\nB=1").unwrap();
    fs::write(&files[1], "A=2\nB=2\nC=2").unwrap();
    let env = Environment::from_parts([("A".into(), "0".into())], files.into()).unwrap();
    assert_eq!(["A", "B", "C"].map(|name| env.get(name).unwrap()), ["0", "1", "2"]);
}

#[test]
fn documentation_examples_load() {
    let pages = [
        include_str!("../../../docs/configuration.md"),
        include_str!("../../../docs/filters-and-templates.md"),
    ];
    let files =
        [(".env", "SHOP_SECRET=a\nERP_SECRET=b\nCHAT_URL=https://chat.example/api/webhooks/1/a")];
    for page in pages {
        // The examples of one page form one config file.
        let blocks = page.split("```toml").skip(1).filter_map(|block| block.split("\n```").next());
        let config = load_config(&blocks.collect::<String>(), &files)
            .unwrap_or_else(|error| panic!("{error}"));
        assert!(!config.sources.is_empty());
    }
}

proptest! {
    #![proptest_config(hookrelay_fuzz::build_proptest_config(256))]

    #[test]
    fn fuzz_errors_for_mutated_file_never_contain_secrets(offset in 0..SHOP_CONFIG.len(), deleted_len in 0..4usize, inserted in "[\"'\\[\\]{}=,.#\\\\\n\r\té ]{0,3}") {
        let toml = [&SHOP_CONFIG[..offset], &inserted, &SHOP_CONFIG[SHOP_CONFIG.len().min(offset + deleted_len)..]].concat();
        if let Err(error) = load_config(&toml, &SHOP_FILES) {
            let message = error.to_string();
            prop_assert!(!message.contains("-secret") && !message.contains("1/token"), "{}", message);
        }
    }
}

#[test]
fn provider_and_sink_numbers_and_flags_accept_env_references() {
    let config_text = r#"
        sources.a = { secret = "abc", sender_ids.env = "FLAG" }
        sources.b = { provider = "email", unauthenticated = true, forward_raw.env = "FLAG" }
        sinks.c = { type = "telegram", token = "1:a", chat_id = 1, thread_id.env = "NUMBER" }
        sinks.d = { type = "webhook", url = "https://a.example", secret = "abc", success = [{ env = "NUMBER" }] }
    "#;
    let config = load_config(config_text, &[(".env", "FLAG=True\nNUMBER=409\n")]).unwrap();
    let verifier = &config.sources["b"].verifier;
    assert!(!verifier.provider().withholds_payload(Some(verifier)));
}

#[test]
fn env_file_overrides_dotenv_but_not_the_process() {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name| directory.path().join(name);
    let config_text = "env_file = 'old.vars'\nlisten = { env = 'A' }\nadmin_listen = { env = 'B' }\n\
         data = { env = 'C' }";
    fs::write(get_path("hookrelay.toml"), config_text).unwrap();
    fs::write(get_path(".env"), "A=127.0.0.1:1\nB=127.0.0.1:2").unwrap();
    let process_variables = [("B".into(), "127.0.0.1:5".into())];
    let env = Environment::from_parts(process_variables, vec![get_path(".env")]).unwrap();
    let error = Config::load(&get_path("hookrelay.toml"), &env).err().unwrap().to_string();
    assert!(error.contains("old.vars") && error.contains("cannot read"), "{error}");

    fs::write(get_path("old.vars"), "A=127.0.0.1:3\nB=127.0.0.1:4\nC=store").unwrap();
    let config = Config::load(&get_path("hookrelay.toml"), &env).unwrap();
    assert_eq!(
        [config.listen.unwrap(), config.admin_listen.unwrap()],
        ["127.0.0.1:3", "127.0.0.1:5"]
    );
    assert!(config.watched_files.contains(&get_path("old.vars")));
    let data_directory = Config::read_data_directory(&get_path("hookrelay.toml"), &env).unwrap();
    assert_eq!(data_directory, Some(get_path("store")));
}

#[test]
fn invalid_token_is_reported_without_its_secret() {
    const TOKEN: &str = "{ secret = 'hush-hush', grants = ['read'] }";
    for (config_text, expected_substring) in [
        ("tokens.a = { secret = 'hush', grants = ['read'] }".into(), "8 characters"),
        ("tokens.a = { secret = 'hush-hush', grants = [] }".into(), "at least one grant"),
        ("tokens.a = { secret = 'hush-hush', grants = ['raed'] }".into(), "`read`"),
        ("tokens.a = 'hush-hush'".into(), "tokens.a"),
        (format!("tokens.a = {TOKEN}\ntokens.b = {TOKEN}"), "same secret"),
    ] {
        let report = expect_load_error(&config_text).to_string();
        assert!(report.contains(expected_substring) && !report.contains("hush"), "{report}");
    }
}
