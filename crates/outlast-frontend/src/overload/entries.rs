//! Two bytes of an empty command decode to a thousand, so a request's entries are counted before that.

use bytes::Bytes;
use outlast_core::{Result, require};
use outlast_proto::api::Command;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::MessageDescriptor;

use crate::descriptors::API;

/// A smaller request can do no harm.
const COUNTED_FROM_BYTES: usize = 4 << 10;
/// In all of a request's lists and maps. A whole history has fewer events.
const ENTRIES_MAX: usize = 65_536;
/// The decoder gives up sooner.
const DEPTH_MAX: usize = 110;

/// The most memory that the entries of the request's lists and maps take.
pub fn decoded_bytes(method: &str, request: &Bytes) -> Result<usize> {
    let mut entries = 0;
    if request.len() >= COUNTED_FROM_BYTES {
        let named = |service| API.get_message_by_name(&format!("temporal.api.{service}.v1.{method}Request"));
        if let Some(kind) = named("workflowservice").or_else(|| named("operatorservice")) {
            // What is malformed is left to the decoder, which stops at the same place and says why.
            count(&kind, request.clone(), 0, &mut entries);
        }
    }
    require!(entries <= ENTRIES_MAX, "the request's lists and maps have over {ENTRIES_MAX} entries in all");
    Ok(entries * size_of::<Command>())
}

/// Adds to `entries`. Gives nothing if it has met something malformed.
fn count(kind: &MessageDescriptor, mut bytes: Bytes, depth: usize, entries: &mut usize) -> Option<()> {
    if depth >= DEPTH_MAX {
        return None;
    }
    if kind.full_name() == "google.protobuf.Any" {
        // Updates come packed, and are decoded later and apart.
        let Packed { type_url, value } = Packed::decode(bytes).ok()?;
        if let Some(packed) = type_url.rsplit('/').next().and_then(|name| API.get_message_by_name(name)) {
            count(&packed, value, depth + 1, entries);
        }
        return Some(());
    }
    while !bytes.is_empty() && *entries <= ENTRIES_MAX {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        let Some(field) = kind.get_field(number).filter(|_| wire_type == WireType::LengthDelimited) else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
            continue;
        };
        let length = decode_varint(&mut bytes).ok().filter(|length| *length <= bytes.len() as u64)?;
        let value = bytes.split_to(length as usize);
        *entries += usize::from(field.is_list() || field.is_map());
        if let Some(inner) = field.kind().as_message() {
            count(inner, value, depth + 1, entries)?;
        }
    }
    Some(())
}

/// An `Any` that copies nothing.
#[derive(Message)]
struct Packed {
    #[prost(string, tag = 1)]
    type_url: String,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}
