//! `hookrelay db …`

use std::{
    fs::{self, File},
    path::PathBuf,
};

use anyhow::{Context, bail, ensure};
use hookrelay_model::Secret;
use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    data_directory::KEY_FILE,
    installation::{Installation, PathOptions},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a stopped SQLite installation to an empty PostgreSQL database
    #[command(
        after_help = "Example:\n  HOOKRELAY_DATABASE=postgres://relay:PASSWORD@db/relay hookrelay db copy"
    )]
    Copy {
        #[command(flatten)]
        paths: PathOptions,
        /// The destination PostgreSQL URL [default: HOOKRELAY_DATABASE, or `database` in the config
        /// file]
        #[arg(long, visible_alias = "to", value_name = "URL")]
        database: Option<String>,
    },
    /// Write a consistent copy of a SQLite installation, which may be running
    #[command(after_help = "Example:\n  hookrelay db backup /backups/hookrelay.db")]
    Backup {
        #[command(flatten)]
        paths: PathOptions,
        /// The file to write. It must not exist
        file: PathBuf,
    },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Copy { paths, database } => {
            let installation = Installation::load(&paths)?;
            let database_url = installation.resolve_database_url(database.as_deref());
            copy_to_postgres(
                &installation,
                &database_url.context("specify the PostgreSQL database with --database URL")?,
            )
            .await
        }
        Command::Backup { paths, file } => back_up_sqlite(&Installation::load(&paths)?, file),
    }
}

async fn copy_to_postgres(
    installation: &Installation,
    database_url: &Secret,
) -> anyhow::Result<()> {
    let style = ProgressStyle::with_template(
        "{msg:12} {wide_bar} {human_pos}/{human_len} rows, {eta} left",
    )?;
    let progress_bar = ProgressBar::no_length().with_style(style);
    let copy_result =
        hookrelay_store::copy_to_postgres(&installation.data_directory, database_url, |progress| {
            progress_bar.set_length(progress.total_row_count);
            progress_bar.set_position(progress.copied_row_count);
            progress_bar.set_message(progress.table);
        });
    let copy_result = copy_result.await;
    progress_bar.finish_and_clear();
    copy_result?.iter().for_each(|(table, row_count)| println!("{table:12} {row_count:>12}"));
    println!("Copied, and the counts agree. Set `database` to that URL and start the relay.");
    println!("Every node needs this installation's key: {}.", describe_key_location(installation));
    Ok(())
}

fn back_up_sqlite(installation: &Installation, file: PathBuf) -> anyhow::Result<()> {
    if installation.resolve_database_url(None).is_some() {
        bail!("this installation is on PostgreSQL; back it up with pg_dump, and keep its key");
    }
    ensure!(!file.exists(), "{} already exists; specify a new file", file.display());
    // Write to a temporary file, so that an interrupted backup cannot be mistaken for a complete
    // one.
    let temporary_path = file.with_added_extension(format!("{}.partial", std::process::id()));
    File::create_new(&temporary_path)
        .with_context(|| format!("cannot create {}", file.display()))?;
    hookrelay_store::backup_sqlite(&installation.data_directory, &temporary_path)
        .inspect_err(|_| drop(fs::remove_file(&temporary_path)))?;
    fs::rename(temporary_path, &file)?;
    File::open(file.with_file_name("."))?.sync_all()?;
    println!("Wrote {}.", file.display());
    println!(
        "A restore also needs the encryption key, which is not in the backup: {}.",
        describe_key_location(installation)
    );
    Ok(())
}

fn describe_key_location(installation: &Installation) -> String {
    match installation.get_variable("HOOKRELAY_KEY") {
        Some(_) => "the value of HOOKRELAY_KEY".into(),
        None => format!(
            "the file {}, or its contents as HOOKRELAY_KEY",
            installation.data_directory.join(KEY_FILE).display()
        ),
    }
}
