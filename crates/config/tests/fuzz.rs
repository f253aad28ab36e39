//! Fuzz tests for config files, `.env` files and imported files.
#![cfg(test)]

use std::{fs, path::PathBuf};

use hookrelay_config::{Config, Environment, Import, load_toml_table, to_toml};
use hookrelay_fuzz::{fuzz_bytes, fuzz_text};
use tempfile::TempDir;

const CONFIGS: [&str; 3] = [
    r#"listen = "127.0.0.1:8080"
public_url = "https://hooks.example.com/relay"
trusted_proxies = ["10.1.2.3/16", "::1"]
retention = { payloads = "30d", events = "90d" }
smtp = { address = "relay@mail.example.com", idle_timeout = "2m" }
ingest = { signature = "hex", rate = "25/5m" }
"#,
    r#"[sources.shop]
provider = "github"
secret = [{ env = "SECRET" }, 'old']
sinks = ["erp"]
max_body = "1MiB"
filter = { types = ["order.*"], when = "payload.total > 5" }
routes.erp = { order_by = "payload.id", title = """{{ payload.id }}""" }
[sinks.erp]
type = "webhook"
url = "https://me:word@erp.example.com/hooks?a=1"
secret = "whsec_c2VjcmV0"
headers = { X-Key = "a" }
retry = { first = "2h", attempts = 3 }
"#,
    r#"[sinks.mail]
type = "smtp"
url = "smtp://me:word@mail.example.com:587"
from = "Relay <relay@example.com>"
to = ["ann@example.com", "\"Bo, B\" <bo@example.org>"]
[sinks.chat]
type = "discord"
url = "https://discord.example.com/api/webhooks/1/token" # a note
[sinks.phone]
type = "telegram"
token = "123:abc"
chat_id = -1001
"#,
];

fn write_file(directory: &TempDir, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = directory.path().join(name);
    // Overwriting a file makes some file systems sync it.
    fs::remove_file(&path).ok();
    fs::write(&path, contents).unwrap();
    path
}

#[test]
fn fuzz_config_loads_or_reports_error_and_matches_toml_crate() {
    let directory = TempDir::new().unwrap();
    let env = Environment::from_parts([("SECRET".into(), "new".into())], Vec::new()).unwrap();
    fuzz_text(3000, &CONFIGS, |text| {
        let file = write_file(&directory, "hookrelay.toml", text);
        if !text.contains("env")
            && !text.contains('\r')
            && let (Ok(actual), Ok(expected)) =
                (load_toml_table(&file, &env), text.parse::<toml::Table>())
        {
            let serialized_toml = to_toml(actual.as_object().unwrap());
            let is_valid = Config::new(actual).is_ok();
            assert!(
                !is_valid
                    || serialized_toml
                        .parse::<toml::Table>()
                        .is_ok_and(|table| tables_match(table, expected))
            );
        }
        Config::load(&file, &env).inspect_err(|error| assert_ne!(error.to_string(), "")).is_ok()
    });
}

/// Ignores empty `sources` and `sinks` tables, which `to_toml` omits.
fn tables_match(actual: toml::Table, mut expected: toml::Table) -> bool {
    let is_empty = |value: &toml::Value| value.as_table().is_some_and(toml::Table::is_empty);
    expected.retain(|key, value| !(matches!(key, "sources" | "sinks") && is_empty(value)));
    actual == expected
}

#[test]
fn fuzz_dotenv_preserves_quoted_values_and_redacts_errors() {
    let sample =
        "# note\nexport A = pa$$word#1 # note\r\nB='one\n# ${two}'\nC=\"a\\n\\\"\\$b\"\nD=\n";
    let directory = TempDir::new().unwrap();
    let load_dotenv =
        |text: &str| Environment::from_parts([], vec![write_file(&directory, ".env", text)]);
    fuzz_text(2000, &[sample], |text| {
        if !text.contains(['\0', '\r']) && !text.contains("${") && !text.starts_with('$') {
            let escaped_text = text.replace('\\', r"\\").replace('"', "\\\"");
            assert_eq!(load_dotenv(&format!("A=\"{escaped_text}\"")).unwrap().get("A"), Some(text));
        }
        load_dotenv(text)
            .inspect_err(|error| assert!(!error.to_string().contains("pa$$word")))
            .is_ok()
    });
}

#[test]
fn fuzz_import_produces_valid_config() {
    let fixture_directory =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../hookrelay/tests/e2e/commands/fixtures/");
    let directory = TempDir::new().unwrap();
    for name in ["routes.jsonc", "sources.json", "variables.env"] {
        fuzz_bytes(700, &[fs::read(format!("{fixture_directory}{name}")).unwrap()], |input| {
            let import = Import::read(&write_file(&directory, name, input), Environment::default());
            let import = import.inspect_err(|error| assert_ne!(error.to_string(), ""));
            let Ok(import) = import else { return false };
            let serialized_toml = to_toml(import.resolve_variables().0.as_object().unwrap());
            let load_result = Config::load(
                &write_file(&directory, "new.toml", &serialized_toml),
                &Environment::default(),
            );
            assert!(load_result.is_ok(), "{}\n{serialized_toml}", load_result.err().unwrap());
            true
        });
    }
}
