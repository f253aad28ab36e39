use anyhow::{Context, Result};
use tokio_postgres::{Client, NoTls};
use url::Url;

use super::process;

/// A temporary PostgreSQL database for one run.
pub struct Database {
    pub url: Url,
    /// The id of the server's main process, if it runs on this machine.
    pub server_pid: Option<u32>,
    name: String,
    admin_client: Client,
}

impl Database {
    pub async fn create(server_url: &Url) -> Result<Self> {
        let result = tokio_postgres::connect(server_url.as_str(), NoTls).await;
        let (admin_client, connection) = result.context("cannot connect to PostgreSQL")?;
        tokio::task::spawn_local(connection);
        let name = format!("hookrelay_bench_{:016x}", fastrand::u64(..));
        admin_client.batch_execute(&format!("CREATE DATABASE {name}")).await?;

        let backend_pid: i32 =
            admin_client.query_one("SELECT pg_backend_pid()", &[]).await?.try_get(0)?;
        let program =
            std::fs::read_to_string(format!("/proc/{backend_pid}/comm")).unwrap_or_default();
        let server_pid = process::read_parent_pid(backend_pid.try_into()?)
            .filter(|_| program.trim() == "postgres");
        let mut url = server_url.clone();
        url.set_path(&name);
        Ok(Self { url, server_pid, name, admin_client })
    }

    pub async fn query_size_bytes(&self) -> Result<u64> {
        let row =
            self.admin_client.query_one("SELECT pg_database_size($1::name)", &[&self.name]).await?;
        Ok(row.try_get::<_, i64>(0)?.try_into()?)
    }

    pub async fn drop_database(self) -> Result<()> {
        Ok(self
            .admin_client
            .batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.name))
            .await?)
    }
}
