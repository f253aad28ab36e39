//! An empty store for each history.

#[path = "../../../../store/tests/contract/database.rs"]
mod database;

use hookrelay_model::Secret;
use hookrelay_store::Store;
use tempfile::TempDir;

use self::database::{connect_to_postgres, create_database};

pub enum Backend {
    Sqlite,
    Postgres { url: String },
}

impl Backend {
    #[tokio::main(flavor = "current_thread")]
    pub async fn create_postgres() -> Self {
        Self::Postgres { url: create_database("").await }
    }

    /// Returns the store, and the directory that a SQLite store is in.
    pub async fn create_store(&self) -> (Store, Option<TempDir>) {
        match self {
            Self::Sqlite => {
                let data_directory = TempDir::new().unwrap();
                (Store::open_sqlite(data_directory.path()).unwrap(), Some(data_directory))
            }
            Self::Postgres { url } => {
                let reset_sql = "DROP SCHEMA public CASCADE; CREATE SCHEMA public";
                connect_to_postgres(url).await.batch_execute(reset_sql).await.unwrap();
                (Store::open_postgres(&Secret::new(url)).await.unwrap(), None)
            }
        }
    }
}
