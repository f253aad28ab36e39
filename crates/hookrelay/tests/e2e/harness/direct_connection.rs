use super::{Installation, TIMEOUT, connect_to_database};

/// A connection to the server's database that bypasses the server.
pub enum DirectConnection {
    Sqlite(rusqlite::Connection),
    Postgres(tokio_postgres::Client),
}

impl DirectConnection {
    pub async fn open(installation: &Installation) -> Self {
        if let Some(url) = installation.env.get("HOOKRELAY_DATABASE") {
            return Self::Postgres(connect_to_database(url).await);
        }
        let data_directory =
            installation.env.get("HOOKRELAY_DATA").map_or("hookrelay-data", String::as_str);
        let connection =
            rusqlite::Connection::open(installation.path(data_directory).join("hookrelay.db"));
        Self::Sqlite(
            connection.inspect(|connection| connection.busy_timeout(TIMEOUT).unwrap()).unwrap(),
        )
    }

    /// Executes `sql` and returns the number of affected rows.
    pub async fn execute(&self, sql: &str) -> u64 {
        match self {
            Self::Sqlite(connection) => connection.execute(sql, []).unwrap() as u64,
            Self::Postgres(client) => client.execute(sql, &[]).await.unwrap(),
        }
    }

    pub async fn query_integer(&self, sql: &str) -> i64 {
        match self {
            Self::Sqlite(connection) => connection.query_row(sql, [], |row| row.get(0)).unwrap(),
            Self::Postgres(client) => client.query_one(sql, &[]).await.unwrap().get(0),
        }
    }
}
