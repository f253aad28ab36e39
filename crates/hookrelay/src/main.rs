//! The `hookrelay` command.

mod cli;
mod data_directory;
mod data_loss;
mod installation;
mod serve;

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use hookrelay_config::ConfigError;
use tokio::runtime::Builder;

const BLOCKING_THREAD_KEEP_ALIVE: Duration = Duration::from_millis(1500);

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Purge large freed blocks immediately; otherwise freed bodies stay resident for a second while
    // new ones are allocated. The threshold is in KiB, just above the page size that small events
    // use.
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, 576);
    let command = cli::Cli::parse();
    // Every file that hookrelay writes contains payloads or secrets.
    rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
    // Maintenance tasks rotate through idle blocking threads, so with the default keep-alive of 10
    // seconds the threads would never exit.
    let runtime = Builder::new_multi_thread()
        .enable_all()
        .thread_keep_alive(BLOCKING_THREAD_KEEP_ALIVE)
        .build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(command.run());
        // A hanging DNS lookup must not keep the process alive.
        runtime.shutdown_timeout(Duration::from_secs(1));
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The error may contain untrusted text from a file or a server.
            let text = cli::escape_control_characters(&format!("{error:#}"));
            // A `ConfigError` prints the prefix itself.
            let has_prefix = error.chain().take(1).any(|outermost| outermost.is::<ConfigError>());
            eprintln!("{}{text}", if has_prefix { "" } else { "error: " });
            ExitCode::FAILURE
        }
    }
}
