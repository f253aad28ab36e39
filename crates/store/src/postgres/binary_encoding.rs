//! Encodes values and row arrays in PostgreSQL's binary format.

use std::error::Error;

use bytes::{BufMut, BytesMut};
use tokio_postgres::{
    Client,
    types::{IsNull, Kind, ToSql, Type, to_sql_checked},
};

use crate::{
    StoreError,
    result_set::ResultSet,
    rows::NamedRow,
    sql::{POSTGRES_REWRITES, Sql, Value},
};

type EncodeResult = Result<IsNull, Box<dyn Error + Sync + Send>>;
pub type Param<'a> = (&'a (dyn ToSql + Sync), Type);

impl Value<'_> {
    fn get_postgres_type(&self) -> Type {
        match self {
            Self::Int(_) => Type::INT8,
            Self::Text(_) => Type::TEXT,
            Self::Blob(_) => Type::BYTEA,
        }
    }

    fn with_bytes<T>(&self, write: impl FnOnce(&[u8]) -> T) -> Option<T> {
        match self {
            Self::Int(int) => int.map(|int| write(&int.to_be_bytes())),
            Self::Text(text) => text.as_ref().map(|text| write(text.as_bytes())),
            Self::Blob(blob) => blob.as_deref().map(write),
        }
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, _: &Type, buffer: &mut BytesMut) -> EncodeResult {
        Ok(self.with_bytes(|bytes| buffer.put_slice(bytes)).map_or(IsNull::Yes, |()| IsNull::No))
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl Sql {
    /// Returns the statement with each `?` replaced by `$1`, `$2`…, and its parameters.
    pub(super) fn to_postgres(&self) -> (String, Vec<Param<'_>>) {
        let text = POSTGRES_REWRITES
            .iter()
            .fold(self.text.clone(), |text, (from, to)| text.replace(from, to));
        let mut parts = text.split('?');
        let first_part = parts.next().unwrap_or_default().to_owned();
        let text = parts
            .zip(1..)
            .fold(first_part, |text, (part, index)| text + &format!("${index}{part}"));
        (text, self.values.iter().map(|value| (value as _, value.get_postgres_type())).collect())
    }
}

pub fn read_rows(rows: &[tokio_postgres::Row]) -> Result<ResultSet, StoreError> {
    let columns = rows.first().map(tokio_postgres::Row::columns).unwrap_or_default();
    let mut result_set = ResultSet::new(columns.iter().map(|column| column.name().into()));
    for row in rows {
        result_set.push_row(|index, column| {
            let column_type = columns[index].type_();
            read_value(row, index, column_type).map_err(|_| {
                StoreError::invalid_column(column, format!("has an unreadable {column_type} value"))
            })
        })?;
    }
    Ok(result_set)
}

fn read_value(
    row: &tokio_postgres::Row,
    index: usize,
    column_type: &Type,
) -> Result<Value<'static>, tokio_postgres::Error> {
    Ok(match *column_type {
        Type::INT8 => Value::Int(row.try_get(index)?),
        Type::INT4 => Value::Int(row.try_get::<_, Option<i32>>(index)?.map(i64::from)),
        Type::BOOL => Value::Int(row.try_get::<_, Option<bool>>(index)?.map(i64::from)),
        Type::BYTEA => Value::Blob(row.try_get::<_, Option<Vec<u8>>>(index)?.map(Into::into)),
        _ => Value::Text(row.try_get::<_, Option<String>>(index)?.map(Into::into)),
    })
}

/// An array of a composite type, which `unnest` expands into rows.
#[derive(Debug, Default)]
pub struct RowArray {
    row_count: i32,
    encoded_rows: Vec<u8>,
}

impl RowArray {
    pub fn push<'a>(&mut self, row: impl NamedRow<'a>) {
        let values = row.into_values();
        let row = values.as_ref();
        let (start, buffer) = (self.encoded_rows.len(), &mut self.encoded_rows);
        buffer.put_i32(0);
        buffer.put_i32(row.len() as i32);
        for value in row {
            buffer.put_u32(value.get_postgres_type().oid());
            let write_result = value.with_bytes(|bytes| {
                buffer.put_i32(bytes.len() as i32);
                buffer.put_slice(bytes);
            });
            // A length of -1 is NULL.
            write_result.unwrap_or_else(|| buffer.put_i32(-1));
        }
        let length = (self.encoded_rows.len() - start - 4) as i32;
        self.encoded_rows[start..start + 4].copy_from_slice(&length.to_be_bytes());
        self.row_count += 1;
    }

    pub fn size(&self) -> usize {
        self.encoded_rows.len()
    }
}

impl ToSql for RowArray {
    fn to_sql(&self, array_type: &Type, buffer: &mut BytesMut) -> EncodeResult {
        let Kind::Array(element_type) = array_type.kind() else {
            return Err("not an array type".into());
        };
        // Array header: dimension count, null flag, element OID, length, lower bound.
        [1, 0, element_type.oid() as i32, self.row_count, 1]
            .into_iter()
            .for_each(|int| buffer.put_i32(int));
        buffer.put_slice(&self.encoded_rows);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// Returns the array type of the composite type `name`, whose OID differs between databases. The
/// binary format has no attribute names, so this checks that they are the columns of `R`, in order.
pub async fn load_array_type<'a, R: NamedRow<'a>>(
    client: &Client,
    name: &str,
) -> Result<Type, StoreError> {
    let sql = "SELECT oid, typarray, ARRAY(
                   SELECT attname::text FROM pg_attribute
                   WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
               ) AS attributes
               FROM pg_type WHERE oid = $1::regtype";
    let row = client.query_typed_one(sql, &[(&name, Type::TEXT)]).await?;
    let attributes: Vec<&str> = row.try_get("attributes")?;
    for (index, column) in R::list_columns().into_iter().enumerate() {
        if attributes.get(index) != Some(&column) {
            let problem = format!("is not attribute {} of the type {name}", index + 1);
            return Err(StoreError::invalid_column(column, problem));
        }
    }
    let element_type = Type::new(name.into(), row.try_get("oid")?, Kind::Simple, String::new());
    Ok(Type::new(name.into(), row.try_get("typarray")?, Kind::Array(element_type), String::new()))
}
