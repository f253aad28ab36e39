//! Converts the original relays' port, API tokens and variables files.

use std::path::Path;

use hookrelay_model::ValidationError;
use serde_json::json;

use super::{Import, build_env_reference};
use crate::MIN_TOKEN_LENGTH;

pub const PORT_VARIABLE: &str = "PORT";

/// An API token that the original relay reads from a variable.
pub struct TokenVariable {
    pub variable_name: &'static str,
    pub token_name: &'static str,
    pub grants: &'static [&'static str],
}

pub fn convert_port(import: &mut Import) -> Result<(), ValidationError> {
    let Some(port) = import.get_integer_variable(PORT_VARIABLE)? else { return Ok(()) };
    if !(1..=u64::from(u16::MAX)).contains(&port) {
        let error = ValidationError::new("expected a port from 1 to 65535");
        return Err(error.prepend_path(PORT_VARIABLE));
    }
    import.set_key("listen", json!(format!("0.0.0.0:{port}")));
    import.add_warning(format!(
        "{PORT_VARIABLE} is imported as `listen`, for every interface; behind a proxy on the same \
         host, change it to \"127.0.0.1:{port}\""
    ));
    Ok(())
}

pub fn convert_token(token: &TokenVariable, import: &mut Import) -> Result<(), ValidationError> {
    let TokenVariable { variable_name, token_name, grants } = token;
    let warning = match import.get_variable(variable_name)?.map(str::len) {
        None => format!("{variable_name} is not set; to keep that token, set it and import again"),
        Some(..MIN_TOKEN_LENGTH) => format!(
            "{variable_name} is not imported; give it {MIN_TOKEN_LENGTH} characters or more, and \
             import again"
        ),
        Some(_) => {
            let table = json!({ "secret": build_env_reference(variable_name), "grants": grants });
            import.add_definition("tokens", token_name, table)?;
            format!(
                "{variable_name} is imported as the token `{token_name}`; clients must send it as \
                 `Authorization: Bearer <token>`"
            )
        }
    };
    import.add_warning(warning);
    Ok(())
}

/// Sets `env_file` to `file`, unless the relay reads that file by default. The config file is
/// assumed to be saved in the working directory, so any other directory becomes an absolute path.
pub fn set_env_file(file: &Path, import: &mut Import) {
    let file = file.strip_prefix(".").unwrap_or(file);
    if file == Path::new(".env") || !file.is_file() {
        return;
    }
    let absolute_path = file.canonicalize().ok().filter(|_| file.components().count() > 1);
    let path = absolute_path.as_deref().unwrap_or(file).to_string_lossy();
    import.set_key("env_file", json!(path));
    import.add_warning(format!("variables are read from {path}; keep it, or change `env_file`"));
}
