use tokio_postgres::{Client, NoTls};

pub fn uses_postgres() -> bool {
    std::env::var("HOOKRELAY_TEST_STORE").is_ok_and(|store| store == "postgres")
}

/// Creates an empty database in the PostgreSQL test cluster and returns its URL.
pub async fn create_test_database() -> String {
    let server_url = std::env::var("HOOKRELAY_TEST_POSTGRES")
        .expect("HOOKRELAY_TEST_POSTGRES is not set: run scripts/test");
    let client = connect_to_database(&server_url).await;
    let database_name = format!("test_{:x}", fastrand::u64(..));
    client.batch_execute(&format!("CREATE DATABASE {database_name}")).await.unwrap();
    format!("{}/{database_name}", server_url.rsplit_once('/').unwrap().0)
}

pub async fn connect_to_database(database_url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(database_url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}
