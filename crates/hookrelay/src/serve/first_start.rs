//! Output on first start: an example request for the source `inbox`, which has a private URL and
//! delivers to the log, and a dashboard login link.

use std::io::{IsTerminal, stdout};

use hookrelay_control::Sessions;

use crate::{data_directory, installation::Installation};

const INBOX_FILE: &str = "inbox.txt";

/// Shows a curl command that posts to `url`. `url` is a credential, so it is written to a terminal
/// or a private file, never to the log.
pub fn show_inbox_example(url: &str, installation: &Installation) -> anyhow::Result<()> {
    let curl_command = format!(
        "curl {url} -H 'Content-Type: application/json' \
         -d '{{\"type\":\"hello\",\"title\":\"Hello from curl\"}}'"
    );
    if stdout().is_terminal() {
        let file = installation.config_file.display();
        println!(
            "\nThere is no {file}, so the source `inbox` delivers to this log. Try it:\n\n  {curl_command}\n"
        );
    } else {
        let path = installation.data_directory.join(INBOX_FILE);
        data_directory::write_atomically(&path, &curl_command)?;
        let file = path.display();
        tracing::info!(%file, "there is no config file; a curl line for the source `inbox` is in {file}");
    }
    Ok(())
}

/// Prints the initial login link. It is a credential, so it is printed only to a terminal.
pub async fn print_login_link(sessions: &Sessions, url: &str) -> anyhow::Result<()> {
    if stdout().is_terminal()
        && let Some(code) = sessions.create_initial_login_link().await?
    {
        let link = format!("{url}{}", hookrelay_server::build_login_link_path(&code));
        println!("\nOpen the dashboard with this link, or get another from `hookrelay login`:");
        println!("\n  {link}\n");
    }
    Ok(())
}
