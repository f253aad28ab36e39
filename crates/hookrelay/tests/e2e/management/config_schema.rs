//! Validates configs against `hookrelay schema` with Python's `jsonschema`.

use super::*;
use crate::harness::get_tool_path;

const VALIDATION_SCRIPT: &str = r#"
import json, pathlib, re, sys, tomllib, jsonschema
schema = json.load(open("schema.json"))
jsonschema.Draft7Validator.check_schema(schema)
validator = jsonschema.Draft7Validator(schema)
pages = [page for page in pathlib.Path(sys.argv[1]).glob("*.md") if page.name != "management.md"]
examples = [block for page in pages for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.S)]

def is_config_file(example):
    is_manifest_or_fleet = re.search(r"^generate =|^\[profiles", example, re.M)
    return re.search(r"^\[|^listen", example, re.M) and not is_manifest_or_fleet

configs = [example for example in examples if is_config_file(example)]
assert len(configs) >= 3
for config in configs:
    validator.validate(tomllib.loads(config))
for valid_config in [
    "sinks.a = {type = 'webhook', url.env = 'A', secret = [{env = 'B'}, 'c'], auth.bearer.file = 'd', headers.e.env = 'F'}",
    "sinks.a = {type = 'telegram', token = 'x', chat_id = 1, thread_id.env = 'A', rate = false}",
    "sources.a = {scheme = {header = 'a', prefix.env = 'B'}, tolerance = '1m', dedupe = false}",
    "sources.a = {provider = 'grafana', tolerance = '1m', slug_hash = ['a', 'b']}",
]:
    validator.validate(tomllib.loads(valid_config))
for invalid_config in [
    "lisen = 'a:1'", "sources.a.secert = 'x'", "sources.a.provider = 'githb'", "sources.a.sinks = 'x'",
    "sources.a.routes.b.filter.type = []", "sinks.a.url = 'x'", "sinks.a = {type = 'log', retry.frist = '1s'}",
    "sinks.a = {type = 'ntfy', topik = 'x'}", "ingest.allow_network = []", "sources.a.status = 404",
    "sources.a.secret = 1", "sources.a.scheme = 'hmac'", "sources.a.scheme = {header = 'a', hash = 'md5'}",
    "sources.a.filter.types = 'x'", "sources.a.title = 1", "sources.a = {provider = 'stripe', events = 'push'}",
    "sinks.a = {type = 'slack'}", "sinks.a = {type = 'slack', url = 'x', topic = 'x'}",
    "sinks.a = {type = 'webhook', url = 'x', auth.barer = 'x'}", "sinks.a = {type = 'webhook', url = 1}",
]:
    assert not validator.is_valid(tomllib.loads(invalid_config)), invalid_config
"#;

#[tokio::test]
async fn schema_accepts_documented_configs_and_rejects_typos() {
    let installation = Installation::new_sqlite();
    installation.write_file("schema.json", installation.run_command(&["schema"]).await.stdout);
    let mut python = tokio::process::Command::new(get_tool_path("venv/bin/python"));
    python.args(["-c", VALIDATION_SCRIPT, concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs")]);
    let output = python.current_dir(installation.path("")).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
