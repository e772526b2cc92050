//! Rows as every store can give them: numbers and bytes.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;

use outlast_core::queue::compare_keys;
use outlast_core::{EntityId, Kind, NamespaceKey, RowId, Time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Null,
    Int(i64),
    Bytes(Vec<u8>),
    /// Sorts after every other value. It ends a bound of a range, and is never stored.
    Max,
}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |value: &Self| match value {
            Self::Null => 0,
            Self::Int(_) => 1,
            Self::Bytes(_) => 2,
            Self::Max => 3,
        };
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(b),
            (Self::Bytes(a), Self::Bytes(b)) => compare_keys(a, b),
            _ => rank(self).cmp(&rank(other)),
        }
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A row, a key, or the first columns of a key. Rows sort column by column, and a beginning before the rest.
///
/// Columns have types, so reading one as another is our own fault, and panics.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row(pub Vec<Value>);

macro_rules! row {
    ($($value:expr),* $(,)?) => {
        $crate::row::Row(vec![$($crate::row::Value::from($value)),*])
    };
}
pub(crate) use row;

macro_rules! values_from {
    ($($kind:ty => $convert:expr,)*) => {$(
        impl From<$kind> for Value {
            fn from(value: $kind) -> Self {
                $convert(value)
            }
        }
    )*};
}

values_from! {
    i64 => Value::Int,
    RowId => |row_id: RowId| Value::Int(row_id.0),
    Time => |time: Time| Value::Int(time.micros),
    NamespaceKey => |namespace: NamespaceKey| Value::Int(namespace.0),
    Kind => |kind: Kind| Value::Int(kind.0.into()),
    Vec<u8> => Value::Bytes,
    &[u8] => |bytes: &[u8]| Value::Bytes(bytes.into()),
    &str => |text: &str| Value::Bytes(text.into()),
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}

/// As SQL. Bytes are in hexadecimal, so nothing in them can be taken for anything else.
impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Null => out.write_str("NULL"),
            Self::Int(number) => number.fmt(out),
            Self::Max => unreachable!("a bound is translated before it goes into a statement"),
            Self::Bytes(bytes) => {
                let mut digits = String::with_capacity(2 * bytes.len());
                for byte in bytes {
                    digits.push(b"0123456789abcdef"[usize::from(byte >> 4)].into());
                    digits.push(b"0123456789abcdef"[usize::from(byte & 15)].into());
                }
                write!(out, "x'{digits}'")
            }
        }
    }
}

impl Row {
    pub fn maybe_int(&self, column: usize) -> Option<i64> {
        if let Value::Int(number) = self.0[column] { Some(number) } else { None }
    }

    pub fn maybe_bytes(&self, column: usize) -> Option<&[u8]> {
        if let Value::Bytes(bytes) = &self.0[column] { Some(bytes) } else { None }
    }

    pub fn int(&self, column: usize) -> i64 {
        self.maybe_int(column).expect("the column holds a number")
    }

    pub fn bytes(&self, column: usize) -> &[u8] {
        self.maybe_bytes(column).expect("the column holds bytes")
    }

    pub fn row_id(&self, column: usize) -> RowId {
        RowId(self.int(column))
    }

    pub fn time(&self, column: usize) -> Time {
        Time { micros: self.int(column) }
    }

    pub fn text(&self, column: usize) -> String {
        String::from_utf8_lossy(self.bytes(column)).into_owned()
    }

    /// From this column and the next two.
    pub fn entity_id(&self, column: usize) -> EntityId {
        let (namespace, kind) = (NamespaceKey(self.int(column)), Kind(self.int(column + 1) as u8));
        EntityId { namespace, kind, name: self.text(column + 2) }
    }

    /// Leaves the column empty.
    pub fn take_bytes(&mut self, column: usize) -> Vec<u8> {
        match std::mem::replace(&mut self.0[column], Value::Null) {
            Value::Bytes(bytes) => bytes,
            _ => panic!("the column holds bytes"),
        }
    }

    pub fn first(&self, columns: usize) -> Self {
        Self(self.0[..columns].to_vec())
    }

    pub fn join(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }

    /// The bound that follows every key that begins with these columns.
    pub fn end(mut self) -> Self {
        self.0.push(Value::Max);
        self
    }

    /// The keys that begin with these columns.
    pub fn range(self) -> Range<Self> {
        self.clone()..self.end()
    }

    /// About how many bytes the row holds.
    pub fn weight(&self) -> usize {
        (0..self.0.len()).map(|column| 32 + self.maybe_bytes(column).map_or(0, <[u8]>::len)).sum()
    }
}
