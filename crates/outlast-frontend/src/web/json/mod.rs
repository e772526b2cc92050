//! Protobuf's JSON, with Temporal's shorthand: a payload may be written as the JSON that it holds.
//!
//! That JSON passes through as text, so no number in it is ever rounded.

mod read;
mod shape;
mod write;

use std::collections::BTreeMap;

pub use read::{Draft, OnConflict, Unknown, long_only, longhand};
use serde_json::value::RawValue;
pub use write::{Style, write};

const PAYLOAD: &str = "temporal.api.common.v1.Payload";
const PAYLOADS: &str = "temporal.api.common.v1.Payloads";
/// The package of protobuf's own types, which have forms of their own and hold no payloads.
const WELL_KNOWN: &str = "google.protobuf";
/// The member of a shorthand payload that names its protobuf message.
const MESSAGE_TYPE: &str = "_protoMessageType";

type Members = BTreeMap<String, Box<RawValue>>;
