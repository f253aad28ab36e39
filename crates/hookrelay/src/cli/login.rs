//! `hookrelay login`

use hookrelay_api_types::LoginLink;

use super::{client::ConnectionOptions, output};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.connection_options.connect()?;
    let link = client.post_json::<LoginLink>(&["login-links"], &serde_json::json!({})).await?;
    let (url, path) = (output::format_value(&link.url), output::format_value(&link.path));
    eprintln!("Open this within 10 minutes. It signs in once, with this token's grants:\n");
    // With `--server`, that address is known to be reachable, so prefer it to `public_url`.
    let use_client_address = url.is_empty() || options.connection_options.server.is_some();
    let base_url = client.base_url_text();
    output::print_line(if use_client_address { format!("{base_url}{path}") } else { url })
}
