//! SQL statements and values, using the three column types that both databases share.

use std::{borrow::Cow, fmt::Write};

use hookrelay_model::Time;

/// Nulls are typed, because PostgreSQL requires it.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    Int(Option<i64>),
    Text(Option<Cow<'a, str>>),
    Blob(Option<Cow<'a, [u8]>>),
}

impl Value<'_> {
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Int(int) => Value::Int(int),
            Self::Text(text) => Value::Text(text.map(|text| text.into_owned().into())),
            Self::Blob(blob) => Value::Blob(blob.map(|blob| blob.into_owned().into())),
        }
    }
}

impl<'a> From<Option<&'a str>> for Value<'a> {
    /// Replaces NUL, which PostgreSQL text cannot contain, so that both backends return the same
    /// value.
    fn from(text: Option<&'a str>) -> Self {
        let replace_nul = |text: &'a str| match text.contains('\0') {
            true => text.replace('\0', "\u{fffd}").into(),
            false => text.into(),
        };
        Self::Text(text.map(replace_nul))
    }
}

impl<'a> From<Option<&'a [u8]>> for Value<'a> {
    fn from(blob: Option<&'a [u8]>) -> Self {
        Self::Blob(blob.map(Cow::Borrowed))
    }
}

impl From<Option<i64>> for Value<'_> {
    fn from(int: Option<i64>) -> Self {
        Self::Int(int)
    }
}

macro_rules! value_from {
    ($($type:ty => |$value:ident| $converted:expr;)*) => {$(
        impl<'a> From<$type> for Value<'a> {
            fn from($value: $type) -> Self {
                Some($converted).into()
            }
        }
    )*};
}

value_from! {
    &'a str => |text| text;
    &'a [u8] => |blob| blob;
    i64 => |int| int;
    u32 => |int| i64::from(int);
    usize => |int| int as i64;
    bool => |flag| i64::from(flag);
    Time => |time| time.0;
}

/// A statement with `?` for each of its values.
#[derive(Clone, Debug, Default)]
pub struct Sql {
    pub text: String,
    pub values: Vec<Value<'static>>,
}

impl Sql {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), values: Vec::new() }
    }

    pub fn bind<'a>(mut self, value: impl Into<Value<'a>>) -> Self {
        self.values.push(value.into().into_owned());
        self
    }

    pub fn push(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    pub fn append(mut self, other: Self) -> Self {
        self.values.extend(other.values);
        self.push(&other.text)
    }

    pub fn union(parts: impl IntoIterator<Item = Self>) -> Self {
        let combined =
            parts.into_iter().reduce(|combined, part| combined.push(" UNION ALL ").append(part));
        combined.unwrap_or_default()
    }

    /// Appends `AND condition` and binds `value` to its `?`, if `value` is `Some`.
    pub fn and<'a>(self, condition: &str, value: Option<impl Into<Value<'a>>>) -> Self {
        match value {
            Some(value) => self.push(" AND ").push(condition).bind(value),
            None => self,
        }
    }
}

/// Returns `count` copies of `placeholder`, separated by commas.
pub fn repeat_placeholder(placeholder: &str, count: usize) -> String {
    vec![placeholder; count].join(", ")
}

/// Formats `ints` as a list for `IN`. An empty list is invalid, so it becomes `(-1)`. The first
/// item is repeated, because planners treat a list of one item as an equality.
pub fn format_int_list(ints: impl IntoIterator<Item = i64>) -> String {
    // Looking up -1 in every list would make each query read the table's first page.
    let mut ints = ints.into_iter().peekable();
    let mut list = format!("({}", ints.peek().unwrap_or(&-1));
    for int in ints {
        let _ = write!(list, ",{int}");
    }
    list + ")"
}

/// Markers that SQLite treats as comments, and their PostgreSQL replacements, which force the join
/// order. Otherwise PostgreSQL sequentially scans a table whose statistics say it is empty, as the
/// queue's often do.
pub const POSTGRES_REWRITES: [(&str, &str); 5] = [
    ("IN (/*array*/", "= ANY (ARRAY("),
    ("/*end array*/)", "))"),
    ("/*lateral ", "LATERAL (SELECT "),
    (" from*/", " FROM "),
    ("/*end lateral*/", " WHERE id BETWEEN e.id AND e.id + 256 * e.delivery_count OFFSET 0)"),
];

/// Returns `IN (subquery)`, and forces `subquery` to run first.
pub fn build_in_subquery_sql(subquery: &str) -> String {
    format!("IN (/*array*/{subquery}/*end array*/)")
}

/// Returns the `FROM …` and `AND …` clauses that join `events e` to its deliveries `d` in `table`.
/// The query may use only `columns` of `d`.
pub fn build_delivery_join_sql(table: &str, columns: &str) -> (String, &'static str) {
    (
        format!(" FROM events e CROSS JOIN /*lateral {columns} from*/{table}/*end lateral*/ d"),
        " AND d.id BETWEEN e.id AND e.id + 256 * e.delivery_count AND d.event_id - e.id = 0",
    )
}
