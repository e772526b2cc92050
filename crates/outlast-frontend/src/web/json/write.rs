//! Writes a response.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD as BASE64;
use outlast_core::{Error, Result};
use prost_reflect::{DynamicMessage, Kind, MapKey, ReflectMessage, Value};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use super::shape::Shape;
use super::{MESSAGE_TYPE, Members, PAYLOAD, PAYLOADS, WELL_KNOWN};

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
    let written =
        if style.has_shorthand { style.write(&ShortMessage(message)) } else { style.write(message) };
    written.map_err(|error| Error::Precondition(format!("the answer has no form in JSON: {error}")))
}

/// Writes protobuf's JSON, with payloads in shorthand.
struct ShortMessage<'a>(&'a DynamicMessage);

impl Serialize for ShortMessage<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(message) = self;
        let kind = message.descriptor();
        match kind.full_name() {
            PAYLOAD if let Some(payload) = shorthand(message) => payload.serialize(out),
            PAYLOADS if let Some(payloads) = all_in_shorthand(message) => payloads.serialize(out),
            _ if kind.package_name() == WELL_KNOWN => message.serialize(out),
            _ => {
                let mut members = out.serialize_map(None)?;
                for (field, value) in message.fields() {
                    members
                        .serialize_entry(field.json_name(), &ShortValue(&Shape::of(&field).kind, value))?;
                }
                members.end()
            }
        }
    }
}

/// A field's value. For a list or a map, the kind is that of its members.
struct ShortValue<'a>(&'a Kind, &'a Value);

impl Serialize for ShortValue<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let &Self(kind, value) = self;
        match value {
            Value::Message(message) => ShortMessage(message).serialize(out),
            Value::List(values) => out.collect_seq(values.iter().map(|value| Self(kind, value))),
            Value::Map(entries) => {
                let entries = entries.iter().map(|(key, value)| (key_text(key), Self(kind, value)));
                BTreeMap::from_iter(entries).serialize(out)
            }
            Value::EnumNumber(number) => match kind.as_enum().and_then(|kind| kind.get_value(*number)) {
                Some(known) => known.name().serialize(out),
                None => number.serialize(out),
            },
            Value::String(text) => text.serialize(out),
            Value::Bytes(bytes) => out.collect_str(&Base64Display::new(bytes, &BASE64)),
            Value::Bool(truth) => truth.serialize(out),
            Value::I32(number) => number.serialize(out),
            Value::U32(number) => number.serialize(out),
            // JavaScript would round these.
            Value::I64(number) => out.collect_str(number),
            Value::U64(number) => out.collect_str(number),
            Value::F32(number) if number.is_finite() => number.serialize(out),
            Value::F64(number) if number.is_finite() => number.serialize(out),
            Value::F32(number) => name_of_non_finite(f64::from(*number)).serialize(out),
            Value::F64(number) => name_of_non_finite(*number).serialize(out),
        }
    }
}

fn key_text(key: &MapKey) -> String {
    match key {
        MapKey::String(text) => text.clone(),
        MapKey::Bool(truth) => truth.to_string(),
        MapKey::I32(number) => number.to_string(),
        MapKey::I64(number) => number.to_string(),
        MapKey::U32(number) => number.to_string(),
        MapKey::U64(number) => number.to_string(),
    }
}

fn name_of_non_finite(number: f64) -> &'static str {
    match number {
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => "NaN",
    }
}

/// A field that is set.
fn field<'a>(message: &'a DynamicMessage, name: &str) -> Option<&'a Value> {
    message.fields().find(|(field, _)| field.name() == name).map(|(_, value)| value)
}

/// Gives nothing if any of the payloads has only its long form.
fn all_in_shorthand(payloads: &DynamicMessage) -> Option<Vec<Cow<'_, RawValue>>> {
    let payloads = field(payloads, "payloads").and_then(Value::as_list).unwrap_or_default();
    payloads.iter().map(|payload| shorthand(payload.as_message()?)).collect()
}

/// Gives nothing for a payload that has only its long form.
fn shorthand(payload: &DynamicMessage) -> Option<Cow<'_, RawValue>> {
    let metadata = field(payload, "metadata")?.as_map()?;
    let entry = |name: &str| metadata.get(&MapKey::String(name.to_owned()))?.as_bytes();
    let data = || field(payload, "data")?.as_bytes();
    match (&entry("encoding")?[..], metadata.len()) {
        (b"binary/null", _) => to_raw_value(payload).ok().map(Cow::Owned),
        (b"json/plain", 1) => serde_json::from_slice(data()?).ok().map(Cow::Borrowed),
        (b"json/protobuf", 2) => {
            let mut members: Members = serde_json::from_slice(data()?).ok()?;
            let name = str::from_utf8(entry("messageType")?).ok()?;
            members.insert(MESSAGE_TYPE.to_owned(), to_raw_value(name).ok()?);
            to_raw_value(&members).ok().map(Cow::Owned)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use outlast_proto::api::*;
    use prost::Name;

    use super::*;
    use crate::descriptors::API;

    /// No payload has a shorthand, so both styles must say the same.
    #[track_caller]
    fn check<M: Name>(message: M) {
        let kind = API.get_message_by_name(&M::full_name()).unwrap();
        let message = DynamicMessage::decode(kind, message.encode_to_vec().as_slice()).unwrap();
        let [short, long] = [true, false].map(|has_shorthand| {
            let written = write(&message, Style { is_pretty: false, has_shorthand }).unwrap();
            serde_json::from_slice::<serde_json::Value>(&written).unwrap()
        });
        assert_eq!(short, long);
    }

    #[test]
    fn all_but_payloads_is_written_as_protobuf_defines() {
        let binary = Payload {
            metadata: [("encoding".to_owned(), b"binary/plain".to_vec())].into(),
            data: vec![0, 255, 254],
            ..Default::default()
        };
        for (number, status) in [(0.1, 1), (f32::INFINITY, 99), (f32::NEG_INFINITY, 0), (f32::NAN, 2)] {
            check(WorkflowExecutionInfo {
                status,
                task_queue: "a \"queue\"".into(),
                history_length: i64::MAX,
                start_time: Some(Timestamp { seconds: 7, nanos: 500 }),
                memo: Some(Memo { fields: [("note".to_owned(), binary.clone())].into() }),
                priority: Some(Priority { priority_key: 2, fairness_weight: number, ..Default::default() }),
                ..Default::default()
            });
            check(RetryPolicy {
                backoff_coefficient: number.into(),
                non_retryable_error_types: vec!["a".into(), "b".into()],
                ..Default::default()
            });
        }
        check(DescribeTaskQueueResponse {
            stats_by_priority_key: [(3, TaskQueueStats::default())].into(),
            ..Default::default()
        });
        check(WorkflowTaskStartedEventAttributes {
            suggest_continue_as_new: true,
            suggest_continue_as_new_reasons: vec![1, 2],
            ..Default::default()
        });
    }
}
