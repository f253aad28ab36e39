//! Finds the GitHub repositories of local checkouts.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use hookrelay_api_types::HookTarget;

use crate::cli::output::escape_to_single_line;

/// Deep enough for `HOST/OWNER/REPO`.
const MAX_SEARCH_DEPTH: usize = 3;

/// Returns the `origin` remotes on `host` of the checkouts in and below `directory`.
pub fn find_origin_repositories(directory: &Path, host: &str) -> anyhow::Result<Vec<HookTarget>> {
    ensure!(directory.is_dir(), "checkouts: {} is not a directory", directory.display());
    let mut repositories = Vec::new();
    search_directory(directory, host, MAX_SEARCH_DEPTH, &mut repositories)?;
    ensure!(
        !repositories.is_empty(),
        "checkouts: none in {} has its origin on {host}",
        directory.display()
    );
    Ok(repositories)
}

fn search_directory(
    directory: &Path,
    host: &str,
    remaining_depth: usize,
    repositories: &mut Vec<HookTarget>,
) -> anyhow::Result<()> {
    if directory.join(".git").exists() {
        let mut git_command = Command::new("git");
        git_command
            .arg("-C")
            .arg(directory)
            .args(["remote", "get-url", "origin"])
            .stdin(Stdio::null());
        let output =
            git_command.output().context("cannot run `git`, which reads the checkouts' origins")?;
        let origin_url = String::from_utf8_lossy(&output.stdout);
        let is_on_host = HookTarget::split_remote(&origin_url)
            .is_some_and(|remote| remote.0.eq_ignore_ascii_case(host));
        match HookTarget::parse_repository(&origin_url).ok().filter(|_| is_on_host) {
            Some(repository) => repositories.push(repository),
            None => {
                let directory = escape_to_single_line(&directory.to_string_lossy());
                eprintln!("skipped {directory}: it has no origin on {host}");
            }
        }
        // Keep searching below the top-level directory, which may itself be a checkout (such as a
        // home directory).
        if remaining_depth < MAX_SEARCH_DEPTH {
            return Ok(());
        }
    }
    for entry in
        directory.read_dir().into_iter().flatten().flatten().filter(|_| remaining_depth > 0)
    {
        if entry.path().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
            search_directory(&entry.path(), host, remaining_depth - 1, repositories)?;
        }
    }
    Ok(())
}
