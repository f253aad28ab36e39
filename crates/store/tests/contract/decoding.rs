//! Invalid stored values are errors, and SQL names its columns.

use std::path::Path;

use hookrelay_store::{HistoryFilter, StoreError};

use crate::support::*;

test_all_backends!(invalid_value_is_an_error_that_names_its_column);

async fn invalid_value_is_an_error_that_names_its_column(store: TestStore) {
    store.commit_events([build_test_event(1)]).await;
    let mut cases =
        vec![("events", "severity", "'unknown'", "'info'"), ("queue", "attempts", "-1", "0")];
    // Only SQLite stores a value that does not have the column's type.
    if store.postgres_url.is_none() {
        cases.extend([("events", "size", "'text'", "0"), ("queue", "generation", "0.5", "0")]);
    }
    let filter = HistoryFilter::default();
    for (table, column, invalid_value, valid_value) in cases {
        store.execute_sql(&format!("UPDATE {table} SET {column} = {invalid_value}")).await;
        std::assert_matches!(
            store.history().list_deliveries(&filter, FULL_PAGE).await,
            Err(StoreError::InvalidColumn { column: actual, .. }) if actual == column
        );
        store.execute_sql(&format!("UPDATE {table} SET {column} = {valid_value}")).await;
    }
    assert_eq!(store.history().list_deliveries(&filter, FULL_PAGE).await.unwrap().len(), 1);
}

/// Returns each `SELECT *` and each insert without a column list in the files under `path`.
fn find_positional_sql(path: &Path) -> Vec<String> {
    if path.is_dir() {
        let entries = path.read_dir().unwrap();
        return entries.flat_map(|entry| find_positional_sql(&entry.unwrap().path())).collect();
    }
    let is_source =
        path.extension().is_some_and(|extension| extension == "rs" || extension == "sql");
    if !is_source || path.ends_with("0001_initial.sql") {
        return Vec::new();
    }
    let source = std::fs::read_to_string(path).unwrap();
    let words: Vec<_> = source.split_whitespace().collect();
    let is_positional = |words: &&[&str]| match words {
        [select, column, ..] if select.ends_with("SELECT") => {
            column.split('.').next_back().is_some_and(|name| name.starts_with('*'))
        }
        ["INTO", _, "VALUES" | "SELECT"] => true,
        _ => false,
    };
    words.windows(3).filter(is_positional).map(|words| format!("{path:?}: {words:?}")).collect()
}

#[test]
fn sql_names_its_columns() {
    let matches = find_positional_sql(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(matches.is_empty(), "{matches:#?}");
}
