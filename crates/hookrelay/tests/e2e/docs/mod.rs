//! Tests that run the examples in the documentation and the files in `deploy/`.

mod guide_runner;
mod guides;
mod links;
mod proxies;

use std::path::{Path, PathBuf};

fn resolve_repo_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Reads the repository file `path`, and replaces its example addresses with those of the test.
fn read_with_replacements(path: &str, replacements: &[(&str, &str)]) -> String {
    let text = std::fs::read_to_string(resolve_repo_path(path)).unwrap();
    replacements.iter().fold(text, |text, (example, replacement)| {
        assert!(text.contains(example), "{path} does not contain {example}");
        text.replace(example, replacement)
    })
}
