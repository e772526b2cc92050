//! Reads single fields of an encoded request, without decoding the rest of it.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

/// The field numbers that lead from a request to one of its fields of text or bytes.
pub type FieldPath = &'static [u32];

/// Every value of the field, with the decoder's own idea of where fields end. Gives nothing if the bytes are
/// not valid protobuf.
pub fn visit<'a>(mut bytes: &'a [u8], numbers: &[u32], take: &mut impl FnMut(&'a [u8])) -> Option<()> {
    let Some((wanted, rest)) = numbers.split_first() else {
        take(bytes);
        return Some(());
    };
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        if (number, wire_type) == (*wanted, WireType::LengthDelimited) {
            let length = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
            visit(bytes.split_off(..length)?, rest, take)?;
        } else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
        }
    }
    Some(())
}

/// The value that the decoder would give the field, which is its last. Malformed bytes are left for the decoder
/// to refuse.
pub fn bytes_at<'a>(request: &'a [u8], path: &[u32]) -> &'a [u8] {
    let mut last: &[u8] = &[];
    visit(request, path, &mut |value| last = value);
    last
}

/// As [`bytes_at`].
pub fn text_at<'a>(request: &'a [u8], path: &[u32]) -> &'a str {
    str::from_utf8(bytes_at(request, path)).unwrap_or_default()
}
