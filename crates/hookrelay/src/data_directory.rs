//! Files in the data directory: the encryption key, the initial admin token and the running relay's
//! address.

use std::{
    fs,
    io::{self, Write},
    net::SocketAddr,
    path::Path,
};

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use hookrelay_config::{MIN_TOKEN_LENGTH, read_text};
use hookrelay_model::Secret;
use hookrelay_registry::Keyring;
use serde::{Deserialize, Serialize};

use crate::installation::Installation;

pub const KEY_FILE: &str = "key";
pub const TOKEN_FILE: &str = "admin-token";
pub const ADDRESS_FILE: &str = "api-address";

pub fn has_encryption_key(installation: &Installation) -> bool {
    installation.get_variable("HOOKRELAY_KEY").is_some()
        || installation.data_directory.join(KEY_FILE).exists()
}

/// Returns the encryption key or, during a rotation, the new key followed by the old one.
pub fn load_encryption_keys(installation: &Installation) -> anyhow::Result<Vec<[u8; 32]>> {
    let (text, secret_location) =
        load_or_create_secret(installation, "HOOKRELAY_KEY", KEY_FILE, hex::encode)?;
    let keys = text.replace(',', " ").split_whitespace().map(hex::FromHex::from_hex).collect();
    Result::ok(keys).filter(|keys: &Vec<_>| !keys.is_empty()).ok_or_else(|| {
        anyhow!(
            "{secret_location} must be 64 hex digits; generate a key with `openssl rand -hex 32`"
        )
    })
}

pub fn build_keyring(keys: &[[u8; 32]]) -> anyhow::Result<Keyring> {
    Keyring::with_keys(keys).map_err(|_| anyhow!("the encryption key is unusable"))
}

pub fn generate_random_bytes() -> anyhow::Result<[u8; 32]> {
    let mut random_bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut random_bytes)
        .map_err(|_| anyhow!("the system's random number generator failed"))?;
    Ok(random_bytes)
}

pub fn load_or_create_admin_token(installation: &Installation) -> anyhow::Result<Secret> {
    let encode_token =
        |random_bytes| format!("hkr_{}", BASE64_URL_SAFE_NO_PAD.encode(random_bytes));
    let (token, secret_location) =
        load_or_create_secret(installation, "HOOKRELAY_ADMIN_TOKEN", TOKEN_FILE, encode_token)?;
    ensure!(
        token.len() >= MIN_TOKEN_LENGTH,
        "{secret_location} must have {MIN_TOKEN_LENGTH} characters or more"
    );
    Ok(Secret::new(&token))
}

/// Returns the admin token. Fails if none exists.
pub fn load_admin_token(installation: &Installation) -> anyhow::Result<Secret> {
    ensure!(
        installation.get_variable("HOOKRELAY_ADMIN_TOKEN").is_some()
            || installation.data_directory.join(TOKEN_FILE).exists(),
        "the relay's admin token is not in its data directory; set HOOKRELAY_TOKEN to a token"
    );
    load_or_create_admin_token(installation)
}

/// The API address of the relay that is running on a data directory.
#[derive(Serialize, Deserialize)]
pub struct LocalApi {
    /// The URL to display.
    pub url: String,
    pub socket: SocketAddr,
    /// With HTTPS, the PEM certificate that the relay presents for
    /// [`hookrelay_server::LOCAL_HOST`].
    pub certificate: Option<String>,
}

/// Writes the API address for commands to find. It is valid while the returned file is open and
/// locked. The lock ends with the process, so after a crash no token is sent to another process
/// that has taken the port.
pub fn publish_api_address(
    installation: &Installation,
    local_api: &LocalApi,
) -> anyhow::Result<fs::File> {
    let path = installation.data_directory.join(ADDRESS_FILE);
    write_atomically(&path, &serde_json::to_string(local_api)?)?;
    let file = fs::File::options().append(true).open(path)?;
    file.lock()?;
    Ok(file)
}

/// Returns `None` if no relay is running on the data directory.
pub fn read_api_address(installation: &Installation) -> anyhow::Result<Option<LocalApi>> {
    let path = installation.data_directory.join(ADDRESS_FILE);
    let read_result = fs::File::open(&path).and_then(|file| match file.try_lock_shared() {
        Ok(()) => Ok(None),
        Err(_) => Ok(Some(serde_json::from_reader(io::BufReader::new(file))?)),
    });
    match read_result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read_result => read_result.with_context(|| {
            format!("cannot read {}; run this as the relay's user, or use --server", path.display())
        }),
    }
}

/// Reads a secret from the environment variable `variable_name`, or else from `file_name`, which is
/// created if missing. Returns the secret and its location (the variable's name or the file's
/// path).
fn load_or_create_secret(
    installation: &Installation,
    variable_name: &str,
    file_name: &str,
    encode: fn([u8; 32]) -> String,
) -> anyhow::Result<(String, String)> {
    if let Some(value) = installation.get_variable(variable_name) {
        return Ok((value.into(), variable_name.into()));
    }
    let path = installation.data_directory.join(file_name);
    if !path.exists() {
        write_atomically(&path, &encode(generate_random_bytes()?))?;
    }
    let text = read_text(&path).with_context(|| path.display().to_string())?;
    Ok((text.trim().into(), path.display().to_string()))
}

/// Replaces the file at `path` with `line`, atomically and durably.
pub fn write_atomically(path: &Path, line: &str) -> anyhow::Result<()> {
    let write_and_rename = || {
        let temporary_path = path.with_extension("new");
        let mut file = fs::File::create(&temporary_path)?;
        writeln!(file, "{line}")?;
        file.sync_all()?;
        fs::rename(temporary_path, path)?;
        fs::File::open(path.with_file_name("."))?.sync_all()
    };
    write_and_rename().with_context(|| format!("cannot write {}", path.display()))
}
