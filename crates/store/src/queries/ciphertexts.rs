//! Re-encrypts all stored ciphertext for a key rotation.

use crate::{
    CiphertextLocation, StoreError,
    ciphertext_location::{EncryptedColumn, ROTATED_COLUMNS},
    result_set::Row,
    sql::{Sql, Value, repeat_placeholder},
};

const BATCH_SIZE: usize = 100;

impl super::CiphertextsQueries<'_> {
    /// Replaces each value for which `reencrypt` returns `Some`, and returns the count. A value
    /// that is modified concurrently is not overwritten.
    pub async fn reencrypt_all(
        self,
        reencrypt: impl Fn(&CiphertextLocation, &[u8]) -> Option<Vec<u8>>,
    ) -> Result<u64, StoreError> {
        let mut updated_count = 0;
        for column in &ROTATED_COLUMNS {
            updated_count += self.reencrypt_column(column, &reencrypt).await?;
        }
        Ok(updated_count)
    }

    async fn reencrypt_column(
        self,
        column: &EncryptedColumn,
        reencrypt: impl Fn(&CiphertextLocation, &[u8]) -> Option<Vec<u8>>,
    ) -> Result<u64, StoreError> {
        let EncryptedColumn { table, name: column_name, key_columns, condition } = column;
        let (placeholders, key_list) =
            (repeat_placeholder("?", key_columns.len()), key_columns.join(", "));
        let select_sql = format!(
            "SELECT {column_name}, {key_list} FROM {table} WHERE {condition} AND {column_name} IS NOT NULL"
        );
        let update_sql = format!(
            "UPDATE {table} SET {column_name} = ? WHERE {column_name} = ? AND ({key_list}) = ({placeholders})"
        );
        let bind_key = |sql: Sql, key: &[Value<'static>]| key.iter().cloned().fold(sql, Sql::bind);
        let (mut updated_count, mut last_key) = (0, Vec::new());
        loop {
            let mut select = Sql::new(&select_sql);
            if !last_key.is_empty() {
                select = bind_key(
                    select.push(&format!(" AND ({key_list}) > ({placeholders})")),
                    &last_key,
                );
            }
            let select = select.push(&format!(" ORDER BY {key_list} LIMIT {BATCH_SIZE}"));
            let rows = self.store.query(select).await?;
            if rows.is_empty() {
                return Ok(updated_count);
            }
            let mut updates = Vec::new();
            for mut row in rows {
                let (key, location) = read_key(column, &mut row)?;
                let old_ciphertext: Vec<u8> = row.take(column_name)?;
                if let Some(new_ciphertext) = reencrypt(&location, &old_ciphertext) {
                    let update = Sql::new(&update_sql).bind(&new_ciphertext[..]);
                    updates.push(bind_key(update.bind(&old_ciphertext[..]), &key));
                }
                last_key = key;
            }
            updated_count += updates.len() as u64;
            if !updates.is_empty() {
                self.store.execute_transaction(&[], updates).await?;
            }
        }
    }
}

/// Returns the values of the key columns, and the location that they identify.
fn read_key(
    column: &EncryptedColumn,
    row: &mut Row,
) -> Result<(Vec<Value<'static>>, CiphertextLocation), StoreError> {
    let (mut values, mut texts) = (Vec::new(), Vec::new());
    for column_name in column.key_columns {
        let value = row.take_value(column_name)?;
        texts.push(match &value {
            Value::Int(Some(int)) => int.to_string(),
            Value::Text(Some(text)) => text.to_string(),
            _ => {
                return Err(StoreError::invalid_column(
                    column_name,
                    "is neither an integer nor text",
                ));
            }
        });
        values.push(value);
    }
    Ok((values, column.locate_row(texts)))
}
