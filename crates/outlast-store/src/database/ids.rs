//! Keys of several columns, packed into bytes that sort as the columns do.
//!
//! Any stretch of an index is then one range of one column, which every database reads the same way.

use crate::row::{Row, Value};

/// The longest name that fits in an index, even if all of it needs escaping.
pub const ID_BYTES_MAX: usize = 1200;

/// The first byte of a text. That of a number is its length in bytes, plus one. A negative number starts with
/// zero, and has all eight bytes.
const TEXT: u8 = 0x10;

pub fn pack<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<u8> {
    let mut id = Vec::with_capacity(96);
    for value in values {
        match value {
            Value::Null => unreachable!("no key has an empty column"),
            Value::Max => id.push(0xff),
            Value::Int(number) => {
                let skipped = number.leading_zeros() as usize / 8;
                id.push(if *number < 0 { 0 } else { 9 - skipped as u8 });
                id.extend(&number.to_be_bytes()[skipped..]);
            }
            Value::Bytes(bytes) => {
                id.push(TEXT);
                for byte in bytes {
                    id.push(*byte);
                    // Two zeros end the text, so a zero within it is escaped.
                    if *byte == 0 {
                        id.push(1);
                    }
                }
                id.extend([0, 0]);
            }
        }
    }
    id
}

pub fn unpack(id: &[u8]) -> Row {
    let (mut bytes, mut values) = (id.iter().copied(), Vec::new());
    while let Some(tag) = bytes.next() {
        values.push(match tag {
            TEXT => {
                let unescaped = || bytes.next().filter(|byte| *byte != 0 || bytes.next() == Some(1));
                Value::Bytes(std::iter::from_fn(unescaped).collect())
            }
            _ => {
                let digits = bytes.by_ref().take(if tag == 0 { 8 } else { usize::from(tag) - 1 });
                Value::Int(digits.fold(0, |number, byte| number << 8 | i64::from(byte)))
            }
        });
    }
    Row(values)
}

/// Eight bytes that sort as the number does.
pub fn fixed(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

pub fn from_fixed(bytes: [u8; 8]) -> i64 {
    i64::from_be_bytes(bytes) ^ i64::MIN
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::row;

    #[test]
    fn ids_sort_as_their_columns_and_give_them_back() {
        let texts: [&[u8]; 7] = [b"", b"\0", b"\0\0", b"\0\x01", b"\x01", b"a", b"a\xff"];
        let numbers = [i64::MIN, -256, -1, 0, 1, 255, 256, i64::MAX];
        let rows =
            Vec::from_iter(texts.iter().flat_map(|text| numbers.map(|number| row![*text, number, "end"])));
        let ids = Vec::from_iter(rows.iter().map(|row| pack(&row.0)));
        assert!(ids.is_sorted_by(|a, b| a < b));
        assert_eq!(Vec::from_iter(ids.iter().map(|id| unpack(id))), rows);
    }
}
