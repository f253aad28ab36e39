//! Temporary databases on the PostgreSQL server that `scripts/test` starts.

use tokio_postgres::{Client, NoTls};

pub async fn connect_to_postgres(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Creates an empty database and returns its URL. `options` is appended to `CREATE DATABASE`.
pub async fn create_database(options: &str) -> String {
    let url = std::env::var("HOOKRELAY_TEST_POSTGRES")
        .expect("HOOKRELAY_TEST_POSTGRES is not set; run the tests with scripts/test");
    let name = format!("test_{:x}", fastrand::u64(..));
    connect_to_postgres(&url)
        .await
        .batch_execute(&format!("CREATE DATABASE {name} {options}"))
        .await
        .unwrap();
    format!("{}/{name}", url.rsplit_once('/').unwrap().0)
}
