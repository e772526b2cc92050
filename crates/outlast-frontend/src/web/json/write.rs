//! Writes a response.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use outlast_core::{Error, Result};
use prost_reflect::{DynamicMessage, Kind, ReflectMessage};
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::shape::Shape;
use super::{MESSAGE_TYPE, Members, PAYLOAD, PAYLOADS};

#[derive(Clone, Copy)]
pub struct Style {
    pub is_pretty: bool,
    pub has_shorthand: bool,
}

impl Style {
    fn write(self, json: &impl Serialize) -> serde_json::Result<Vec<u8>> {
        if self.is_pretty { serde_json::to_vec_pretty(json) } else { serde_json::to_vec(json) }
    }
}

pub fn write(message: &DynamicMessage, style: Style) -> Result<Vec<u8>> {
    let shape = Shape::one(Kind::Message(message.descriptor()));
    let written = if style.has_shorthand {
        serde_json::to_value(message).and_then(|json| style.write(&Short(shape, &json)))
    } else {
        style.write(message)
    };
    written.map_err(|error| Error::Precondition(format!("the answer has no form in JSON: {error}")))
}

/// Writes plain protobuf JSON with its payloads in shorthand, and its fields in their order.
struct Short<'a>(Shape, &'a Value);

impl Serialize for Short<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(shape, json) = self;
        let each = |json| Short(Shape::one(shape.kind.clone()), json);
        let all_short = || -> Option<Vec<_>> {
            json["payloads"].as_array().into_iter().flatten().map(shorthand).collect()
        };
        match (json, shape.message()) {
            _ if shape.is(PAYLOAD)
                && let Some(payload) = shorthand(json) =>
            {
                payload.serialize(out)
            }
            _ if shape.is(PAYLOADS)
                && let Some(payloads) = all_short() =>
            {
                payloads.serialize(out)
            }
            (Value::Object(members), Some(message)) => {
                out.collect_map(message.fields().filter_map(|field| {
                    let (name, json) = members.get_key_value(field.json_name())?;
                    Some((name, Short(Shape::of(&field), json)))
                }))
            }
            (Value::Object(members), None) if shape.is_many => {
                out.collect_map(members.iter().map(|(name, json)| (name, each(json))))
            }
            (Value::Array(values), None) if shape.is_many => out.collect_seq(values.iter().map(each)),
            _ => json.serialize(out),
        }
    }
}

/// Gives nothing for a payload that has only its long form.
fn shorthand(payload: &Value) -> Option<Box<RawValue>> {
    let decode = |json: &Value| BASE64.decode(json.as_str()?).ok();
    let metadata = &payload["metadata"];
    match (decode(&metadata["encoding"])?.as_slice(), metadata.as_object()?.len()) {
        (b"binary/null", _) => to_raw_value(payload).ok(),
        (b"json/plain", 1) => serde_json::from_slice(&decode(&payload["data"])?).ok(),
        (b"json/protobuf", 2) => {
            let mut members: Members = serde_json::from_slice(&decode(&payload["data"])?).ok()?;
            let name = String::from_utf8(decode(&metadata["messageType"])?).ok()?;
            members.insert(MESSAGE_TYPE.to_owned(), to_raw_value(&name).ok()?);
            to_raw_value(&members).ok()
        }
        _ => None,
    }
}
