//! `hookrelay key …`

use anyhow::{bail, ensure};
use hookrelay_engine::{rotate_key, select_store_key};
use hookrelay_store::Store;

use crate::{
    data_directory::{self, KEY_FILE},
    data_loss,
    installation::{Installation, PathOptions},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Re-encrypt every stored secret with a new key. If interrupted, run it again
    #[command(
        after_help = "Examples:\n  hookrelay key rotate\n  HOOKRELAY_KEY=NEW,OLD hookrelay key rotate"
    )]
    Rotate {
        #[command(flatten)]
        paths: PathOptions,
        /// A PostgreSQL URL [default: HOOKRELAY_DATABASE, or `database` in the config file]
        #[arg(long, value_name = "URL")]
        database: Option<String>,
    },
}

pub async fn run(Command::Rotate { paths, database }: Command) -> anyhow::Result<()> {
    let installation = Installation::load(&paths)?;
    let key_file = installation
        .get_variable("HOOKRELAY_KEY")
        .is_none()
        .then(|| installation.data_directory.join(KEY_FILE));
    let data_directory = installation.data_directory.display();
    ensure!(
        key_file.as_ref().is_none_or(|key_file| key_file.exists()),
        "there is no key file in {data_directory}; specify the data directory with --data"
    );
    let mut keys = data_directory::load_encryption_keys(&installation)?;
    if keys.len() == 1 && key_file.is_none() {
        bail!("set HOOKRELAY_KEY=NEW,OLD, with a new key from `openssl rand -hex 32`");
    }
    let database_url = installation.resolve_database_url(database.as_deref());
    data_loss::check_database_not_lost(database_url.as_ref(), &installation).await?;
    let store = match database_url {
        Some(url) => Store::open_postgres(&url).await?,
        None => Store::open_sqlite(&installation.data_directory)?,
    };
    data_loss::check_store_and_key_match(&store, &installation).await?;
    select_store_key(&store, &data_directory::build_keyring(&keys)?).await?;

    let encode_keys =
        |keys: &[[u8; 32]]| keys.iter().map(hex::encode).collect::<Vec<_>>().join("\n");
    if let Some(key_file) = key_file.as_ref().filter(|_| keys.len() == 1) {
        keys.insert(0, data_directory::generate_random_bytes()?);
        data_directory::write_atomically(key_file, &encode_keys(&keys))?;
    }
    let value_count = rotate_key(&store, &data_directory::build_keyring(&keys)?).await?;
    println!("Encrypted {value_count} values with the new key.");
    let Some(key_file) = key_file else {
        println!(
            "Remove the old key from HOOKRELAY_KEY. It is needed only to restore earlier backups."
        );
        return Ok(());
    };
    let (new_key, old_keys) = keys.split_at(1);
    let old_keys_file = key_file.with_extension("old");
    let previous_contents = std::fs::read_to_string(&old_keys_file).unwrap_or_default();
    data_directory::write_atomically(
        &old_keys_file,
        format!("{}\n{previous_contents}", encode_keys(old_keys)).trim_end(),
    )?;
    data_directory::write_atomically(&key_file, &encode_keys(new_key))?;
    println!(
        "Back up {}. {} is needed only to restore earlier backups.",
        key_file.display(),
        old_keys_file.display()
    );
    Ok(())
}
