//! Outputs new URLs, secrets and tokens: printed once on a terminal, or else appended to a private
//! file.

use std::{
    fs::{File, Permissions},
    io::{IsTerminal, Write, stdout},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use rustix::fs::OFlags;
use serde_json::{Value, json};

use super::output::{format_details, format_value};

const DEFAULT_SECRETS_FILE: &str = "hookrelay-secrets.jsonl";
const STDOUT_PATH: &str = "-";

#[derive(Clone, clap::Args)]
pub struct CredentialOutputOptions {
    /// Append new URLs and secrets to this file, with mode 0600; - prints them [default without a
    /// terminal: hookrelay-secrets.jsonl]
    #[arg(long, value_name = "FILE")]
    secrets_file: Option<PathBuf>,
}

/// Writes credentials to the open file, or formats them for printing if there is none.
pub struct CredentialWriter(Option<(PathBuf, File)>);

impl CredentialOutputOptions {
    /// Writes to a file even on a terminal, unless `--secrets-file` is set.
    pub fn default_to_file(self) -> Self {
        Self { secrets_file: self.secrets_file.or(Some(DEFAULT_SECRETS_FILE.into())) }
    }

    /// Prints even without a terminal, unless `--secrets-file` is set.
    pub fn default_to_stdout(self) -> Self {
        Self { secrets_file: self.secrets_file.or(Some(STDOUT_PATH.into())) }
    }

    pub fn open_writer(&self) -> anyhow::Result<CredentialWriter> {
        let default_path = if stdout().is_terminal() { STDOUT_PATH } else { DEFAULT_SECRETS_FILE };
        let path = self.secrets_file.as_deref().unwrap_or(Path::new(default_path));
        if path == Path::new(STDOUT_PATH) {
            return Ok(CredentialWriter(None));
        }
        let file = open_private_file(path).with_context(|| {
            format!("nothing was changed, as --secrets-file {} cannot be used", path.display())
        })?;
        Ok(CredentialWriter(Some((path.into(), file))))
    }
}

/// Opens `path` append-only, because it may hold the only copy of earlier credentials.
fn open_private_file(path: &Path) -> anyhow::Result<File> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    let file = File::options().append(true).create(true).custom_flags(flags).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    file.set_permissions(Permissions::from_mode(0o600))?;
    // Another command that wrote nothing may remove the file while this one waits for the lock.
    file.lock()?;
    if file.metadata()?.nlink() == 0 { open_private_file(path) } else { Ok(file) }
}

impl CredentialWriter {
    /// Returns a human-readable report. Values written to the file are removed from `credentials`.
    /// `fallback_base_url` is used if `public_url` is not set.
    pub fn write_credentials(
        mut self,
        credentials: &mut Value,
        fallback_base_url: Option<&str>,
    ) -> anyhow::Result<String> {
        let (mut report, mut uses_fallback_url) = (String::new(), false);
        for credential in credentials.as_array_mut().into_iter().flatten() {
            if let (Some(path), None) = (credential["path"].as_str(), credential["url"].as_str()) {
                (credential["url"], uses_fallback_url) =
                    (json!(fallback_base_url.map(|base_url| format!("{base_url}{path}"))), true);
            }
            let has_private_url = format_value(&credential["path"]).starts_with("/hook/");
            let secret_keys = ["secret", "token", "email", "url", "path"].into_iter();
            let secret_keys = secret_keys.take(if has_private_url { 5 } else { 3 });
            let secret_keys: Vec<_> =
                secret_keys.filter(|key| credential[key].is_string()).collect();
            let mut displayed_credential = credential.clone();
            if let Some((path, file)) = self.0.as_mut().filter(|_| !secret_keys.is_empty()) {
                file.write_all(format!("{credential}\n").as_bytes())
                    .with_context(|| format_write_error(path))?;
                for key in secret_keys {
                    (credential[key], displayed_credential[key]) =
                        (Value::Null, json!(format!("in {}", path.display())));
                }
                credential["savedIn"] = json!(path.display().to_string());
            }
            let url_field = if displayed_credential["url"].is_null() {
                ("Path", "path")
            } else {
                ("URL", "url")
            };
            let labels =
                [url_field, ("Address", "email"), ("Secret", "secret"), ("Token", "token")];
            let lines = format_details(
                labels.map(|(label, key)| (label, format_value(&displayed_credential[key]))),
            );
            let lines = lines.replace('\n', "\n  ");
            report += &format!(
                "\n\n{} {}\n  {lines}",
                format_value(&credential["kind"]),
                format_value(&credential["name"])
            );
        }
        if let Some((path, file)) = &self.0 {
            file.sync_all().with_context(|| format_write_error(path))?;
        }
        if uses_fallback_url {
            report += "\n\n`public_url` is not set. A remote sender must use this path with the \
                 relay's public address.";
        }
        Ok(report)
    }
}

fn format_write_error(path: &Path) -> String {
    format!(
        "the change is applied, but {} could not be written; use `reveal` or `rotate` to \
             get the credentials again",
        path.display()
    )
}

impl Drop for CredentialWriter {
    fn drop(&mut self) {
        if let Some((path, file)) = &self.0
            && file.metadata().is_ok_and(|metadata| metadata.len() == 0)
        {
            std::fs::remove_file(path).ok();
        }
    }
}
