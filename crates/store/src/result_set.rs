//! Query results, decoded by column name.

use std::{any::type_name, borrow::Cow, sync::Arc};

use hookrelay_model::{
    AcknowledgementReason, ErrorKind, QueueId, Reason, Severity, ShardId, SinkId, SourceId, Status,
    Time,
};

use crate::{StoreError, sql::Value};

#[derive(Default)]
pub struct ResultSet {
    /// Shared by all rows.
    columns: Arc<[String]>,
    rows: Vec<Row>,
}

pub struct Row {
    columns: Arc<[String]>,
    /// `None` once taken.
    values: Vec<Option<Value<'static>>>,
}

impl ResultSet {
    pub fn new(columns: impl IntoIterator<Item = String>) -> Self {
        Self { columns: columns.into_iter().collect(), rows: Vec::new() }
    }

    /// Adds a row. `read_value` receives each column's index and name.
    pub fn push_row(
        &mut self,
        mut read_value: impl FnMut(usize, &str) -> Result<Value<'static>, StoreError>,
    ) -> Result<(), StoreError> {
        let mut values = Vec::with_capacity(self.columns.len());
        for (index, column) in self.columns.iter().enumerate() {
            values.push(Some(read_value(index, column)?));
        }
        self.rows.push(Row { columns: self.columns.clone(), values });
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn decode_rows<T, C: FromIterator<T>>(
        self,
        mut decode: impl FnMut(&mut Row) -> Result<T, StoreError>,
    ) -> Result<C, StoreError> {
        self.into_iter().map(|mut row| decode(&mut row)).collect()
    }

    /// Returns `column` of every row.
    pub fn take_column<T: FromValue>(&mut self, column: &str) -> Result<Vec<T>, StoreError> {
        self.rows.iter_mut().map(|row| row.take(column)).collect()
    }

    /// Returns `column` of the first row, or `None` if there are no rows.
    pub fn take_first<T: FromValue>(&mut self, column: &str) -> Result<Option<T>, StoreError> {
        self.rows.first_mut().map(|row| row.take(column)).transpose()
    }

    /// Returns `column` of a query that always has a row, such as an aggregate.
    pub fn take_scalar<T: FromValue>(&mut self, column: &str) -> Result<T, StoreError> {
        self.take_first(column)?.ok_or_else(|| StoreError::invalid_column(column, "has no row"))
    }
}

impl IntoIterator for ResultSet {
    type Item = Row;
    type IntoIter = std::vec::IntoIter<Row>;

    fn into_iter(self) -> Self::IntoIter {
        self.rows.into_iter()
    }
}

impl Row {
    /// Moves the value of `column` out of the row. Only an `Option` accepts NULL.
    pub fn take<T: FromValue>(&mut self, column: &str) -> Result<T, StoreError> {
        T::from_value(self.take_value(column)?)
            .map_err(|problem| StoreError::invalid_column(column, problem))
    }

    /// Like [`Self::take`], for a column of any type.
    pub fn take_value(&mut self, column: &str) -> Result<Value<'static>, StoreError> {
        let entry = self.columns.iter().zip(&mut self.values).find(|(name, _)| *name == column);
        let (_, value) = entry.ok_or_else(|| StoreError::invalid_column(column, "is missing"))?;
        value.take().ok_or_else(|| StoreError::invalid_column(column, "was already read"))
    }
}

pub trait FromValue: Sized {
    /// The error completes a sentence about the column.
    fn from_value(value: Value<'static>) -> Result<Self, String>;
}

/// Omits the value, which may be sensitive.
fn format_type_error(value: &Value<'_>, expected_type: &str) -> String {
    let actual_type = match value {
        Value::Int(Some(_)) => "an integer",
        Value::Text(Some(_)) => "text",
        Value::Blob(Some(_)) => "a blob",
        _ => "NULL",
    };
    format!("is {actual_type}, expected {expected_type}")
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value<'static>) -> Result<Self, String> {
        match value {
            Value::Int(None) | Value::Text(None) | Value::Blob(None) => Ok(None),
            value => T::from_value(value).map(Some),
        }
    }
}

macro_rules! decode_variants {
    ($($type:ty: $variant:ident, $description:literal, $convert:expr;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Value<'static>) -> Result<Self, String> {
                match value {
                    Value::$variant(Some(value)) => Ok($convert(value)),
                    value => Err(format_type_error(&value, $description)),
                }
            }
        }
    )*};
}

decode_variants! {
    i64: Int, "an integer", i64::from;
    Time: Int, "an integer", Time;
    QueueId: Int, "an integer", QueueId;
    ShardId: Int, "an integer", ShardId;
    SinkId: Int, "an integer", SinkId;
    SourceId: Int, "an integer", SourceId;
    String: Text, "text", Cow::into_owned;
    Vec<u8>: Blob, "a blob", Cow::into_owned;
}

/// Decodes each type from `$stored`, with a conversion that returns `None` for an invalid value.
macro_rules! decode_checked {
    ($stored:ty => $($type:ty),+: $convert:expr) => {$(
        impl FromValue for $type {
            fn from_value(value: Value<'static>) -> Result<Self, String> {
                let value = <$stored>::from_value(value)?;
                let convert: fn(&$stored) -> Option<Self> = $convert;
                convert(&value).ok_or_else(|| {
                    let name = type_name::<Self>().rsplit("::").next().unwrap_or_default();
                    format!("is {value:?}, which is not a valid {name}")
                })
            }
        }
    )+};
}

decode_checked!(i64 => u8, u16, u32, u64, usize: |int| (*int).try_into().ok());
decode_checked!(i64 => bool: |int| matches!(int, 0 | 1).then_some(*int == 1));
decode_checked!(i64 => Status: |int| Status::from_repr(*int));
decode_checked!(String => AcknowledgementReason, ErrorKind, Reason, Severity: |text| text.parse().ok());

#[cfg(test)]
mod tests {
    use super::*;

    fn build_result(value: impl Into<Value<'static>>) -> ResultSet {
        let values = [Value::from("first"), value.into()];
        let mut result = ResultSet::new(["other", "tested"].map(String::from));
        result.push_row(|index, _| Ok(values[index].clone())).unwrap();
        result
    }

    fn get_problem<T: FromValue>(mut result: ResultSet, name: &str) -> String {
        match result.take_scalar::<T>(name).map(drop) {
            Err(StoreError::InvalidColumn { column, problem }) if column == name => problem,
            other => panic!("unexpected result: {other:?}"),
        }
    }

    #[test]
    fn values_are_found_by_name() {
        let mut result = build_result(7i64);
        assert_eq!(result.take_scalar::<u8>("tested").unwrap(), 7);
        assert_eq!(result.take_scalar::<String>("other").unwrap(), "first");
        assert_eq!(get_problem::<Option<u8>>(result, "tested"), "was already read");
        let mut result = build_result(None::<i64>);
        assert_eq!(result.take_scalar::<Option<Reason>>("tested").unwrap(), None);
    }

    #[test]
    fn invalid_values_are_errors_that_name_the_column() {
        for (actual, expected) in [
            (get_problem::<Option<i64>>(build_result(1i64), "absent"), "is missing"),
            (get_problem::<i64>(ResultSet::default(), "tested"), "has no row"),
            (
                get_problem::<Option<i64>>(build_result("1"), "tested"),
                "is text, expected an integer",
            ),
            (get_problem::<String>(build_result(None::<i64>), "tested"), "is NULL, expected text"),
            (get_problem::<u32>(build_result(-1i64), "tested"), "is -1, which is not a valid u32"),
            (get_problem::<bool>(build_result(2i64), "tested"), "is 2, which is not a valid bool"),
            (
                get_problem::<Status>(build_result(9i64), "tested"),
                "is 9, which is not a valid Status",
            ),
            (
                get_problem::<Reason>(build_result("x"), "tested"),
                "is \"x\", which is not a valid Reason",
            ),
        ] {
            assert_eq!(actual, expected);
        }
    }
}
