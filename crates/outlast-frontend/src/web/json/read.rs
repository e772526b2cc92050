//! Reads a request, or a saved event.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use outlast_core::{Error, Result, require};
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor};
use serde::de::{DeserializeSeed, Error as _, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::shape::Shape;
use super::{MESSAGE_TYPE, Members, PAYLOAD, PAYLOADS};

const TIMESTAMP: &str = "google.protobuf.Timestamp";
/// Of the values outside payloads. Two bytes of shorthand grow to two thousand in memory.
const VALUES_MAX: usize = 20_000;
const PARAMETER_DEPTH_MAX: usize = 8;
/// Requests differ in where they have the run id, and callers mix the places up: Temporal's web UI does.
const RUN_ID_PATHS: [&str; 3] = ["execution.runId", "workflowExecution.runId", "runId"];

type ReadPayload = fn(&RawValue) -> serde_json::Result<Value>;
/// The names of fields and enum values that were passed over.
pub type Unknown = RefCell<BTreeSet<String>>;

/// What to do with a value for a field that has another already.
#[derive(Clone, Copy, PartialEq)]
pub enum OnConflict {
    Replace,
    Refuse,
}

/// A request, as it is gathered from a body, a query and a path.
pub struct Draft<'a> {
    message: MessageDescriptor,
    json: Value,
    read_payload: ReadPayload,
    unknown: Option<&'a Unknown>,
}

impl<'a> Draft<'a> {
    pub fn new(message: MessageDescriptor) -> Self {
        Self { message, json: json!({}), read_payload: longhand, unknown: None }
    }

    pub fn with_payloads(self, read_payload: ReadPayload) -> Self {
        Self { read_payload, ..self }
    }

    /// Unknown fields and enum values are then no error.
    pub fn skipping(self, unknown: &'a Unknown) -> Self {
        Self { unknown: Some(unknown), ..self }
    }

    pub fn read(&mut self, body: &[u8]) -> Result<()> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        if !body.trim_ascii().is_empty() {
            let mut json = serde_json::Deserializer::from_slice(body);
            let room = &Cell::new(VALUES_MAX);
            let shape = Shape::one(Kind::Message(self.message.clone()));
            let reader = Reader { shape, room, read_payload: self.read_payload, unknown: self.unknown };
            let value = reader.deserialize(&mut json).map_err(invalid)?;
            json.end().map_err(invalid)?;
            self.json = value;
        }
        Ok(())
    }

    /// The fields along a path with dots.
    fn fields_along(&self, path: &str) -> Option<Vec<FieldDescriptor>> {
        let mut shape = Shape::one(Kind::Message(self.message.clone()));
        let mut fields = Vec::new();
        for name in path.splitn(PARAMETER_DEPTH_MAX, '.') {
            let field = shape.field(name)?;
            shape = Shape::of(&field);
            fields.push(field);
        }
        Some(fields)
    }

    /// As [`Self::fields_along`], but any method's name for the run id will do.
    fn parameter(&self, path: &str) -> Option<Vec<FieldDescriptor>> {
        let names_run = || RUN_ID_PATHS.iter().any(|it| it.eq_ignore_ascii_case(&path.replace('_', "")));
        let run_id = || RUN_ID_PATHS.iter().filter(|_| names_run()).find_map(|it| self.fields_along(it));
        self.fields_along(path).or_else(run_id)
    }

    pub fn has_parameter(&self, path: &str) -> bool {
        self.parameter(path).is_some()
    }

    /// Sets the field at a path with dots.
    pub fn set(&mut self, path: &str, text: &str, on_conflict: OnConflict) -> Result<()> {
        let fields = self.parameter(path).ok_or_else(|| invalid(format!("unknown parameter {path:?}")))?;
        let shape = Shape::of(fields.last().expect("a path has a field"));
        require!(shape.message().is_none(), "{path} is an object; name one of its fields after a dot");
        let place = fields.iter().fold(&mut self.json, |json, field| &mut json[field.json_name()]);
        let value = match (&shape.kind, text) {
            (Kind::Bool, "true" | "True" | "1") => true.into(),
            (Kind::Bool, "false" | "False" | "0") => false.into(),
            (Kind::Enum(_), _) if let Ok(number) = text.parse::<i32>() => number.into(),
            _ => long_name(&shape.kind, text.into()),
        };
        match place {
            Value::Array(values) => values.push(value),
            _ if shape.is_many => *place = vec![value].into(),
            _ => {
                let agrees = || plain_text(&shape.kind, place) == plain_text(&shape.kind, &value);
                require!(
                    on_conflict == OnConflict::Replace || place.is_null() || agrees(),
                    "{path} is given twice"
                );
                *place = value;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<DynamicMessage> {
        DynamicMessage::deserialize(self.message.clone(), &self.json).map_err(|error| {
            // The error names no field, so they are tried one by one.
            let mut members = self.json.as_object().into_iter().flatten();
            let culprit = members.find(|(name, value)| {
                DynamicMessage::deserialize(self.message.clone(), json!({ *name: value })).is_err()
            });
            invalid(format!("{}: {error}", culprit.map_or("the request", |(name, _)| name)))
        })
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::Invalid(cause.to_string())
}

/// One spelling for a value, which a body may give as a number and a parameter only as text.
fn plain_text(kind: &Kind, value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match kind {
        Kind::Enum(kind) if let Some(found) = kind.get_value_by_name(&text) => found.number().to_string(),
        Kind::Float | Kind::Double if let Ok(number) = text.parse::<f64>() => number.to_string(),
        _ => text,
    }
}

/// `RejectDuplicate` stands for `WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE`.
fn long_name(kind: &Kind, value: Value) -> Value {
    let found = kind.as_enum().zip(value.as_str()).and_then(|(kind, short)| {
        let wanted = [kind.name(), short].concat().replace('_', "");
        kind.values().find(|it| it.name().replace('_', "").eq_ignore_ascii_case(&wanted))
    });
    found.map_or(value, |found| found.name().into())
}

/// Reads JSON into plain protobuf JSON.
struct Reader<'a> {
    shape: Shape,
    /// How many more values may be read.
    room: &'a Cell<usize>,
    read_payload: ReadPayload,
    unknown: Option<&'a Unknown>,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        let too_many =
            || D::Error::custom(format!("the request has over {VALUES_MAX} values outside payloads"));
        self.room.set(self.room.get().checked_sub(1).ok_or_else(too_many)?);
        if self.shape.is(PAYLOAD) {
            (self.read_payload)(<&RawValue>::deserialize(json)?).map_err(D::Error::custom)
        } else if self.shape.is_many || self.shape.message().is_some() {
            json.deserialize_any(self)
        } else {
            let text = <&RawValue>::deserialize(json)?.get();
            if text.starts_with(['[', '{']) {
                return Err(D::Error::custom("expected a string, a number or a boolean"));
            }
            let mut value = long_name(&self.shape.kind, text.parse().map_err(D::Error::custom)?);
            if let (Kind::Message(kind), Value::String(time)) = (&self.shape.kind, &mut value)
                && kind.full_name() == TIMESTAMP
            {
                // RFC 3339 allows a space for the T.
                *time = time.replacen(' ', "T", 1);
            }
            if let (Some(unknown), Kind::Enum(kind), Value::String(name)) =
                (self.unknown, &self.shape.kind, &value)
                && kind.get_value_by_name(name).is_none()
                // Anything else is damage, and no value of another release.
                && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
            {
                unknown.borrow_mut().insert(format!("{}.{name}", kind.name()));
                return Ok(0.into());
            }
            Ok(value)
        }
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(if self.shape.is_many || self.shape.is(PAYLOADS) {
            "a list or map"
        } else {
            "an object"
        })
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let payloads = self.shape.field("payloads").filter(|_| self.shape.is(PAYLOADS));
        let kind = match &payloads {
            Some(field) => field.kind(),
            None if self.shape.is_many => self.shape.kind.clone(),
            None => return Err(A::Error::invalid_type(serde::de::Unexpected::Seq, &self)),
        };
        let next = || list.next_element_seed(Reader { shape: Shape::one(kind.clone()), ..self }).transpose();
        let values = Value::Array(std::iter::from_fn(next).collect::<Result<_, _>>()?);
        Ok(if payloads.is_some() { Value::from_iter([("payloads", values)]) } else { values })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut members = Map::new();
        while let Some(name) = map.next_key::<String>()? {
            let (name, shape) = match self.shape.field(&name) {
                Some(field) => (field.json_name().to_owned(), Shape::of(&field)),
                None if self.shape.is_many => (name, Shape::one(self.shape.kind.clone())),
                None => {
                    let unknown =
                        self.unknown.ok_or_else(|| A::Error::custom(format!("unknown field {name:?}")))?;
                    if map.next_value::<&RawValue>()?.get() != "null" {
                        let message = self.shape.message().map_or("", MessageDescriptor::name);
                        unknown.borrow_mut().insert(format!("{message}.{name}"));
                    }
                    continue;
                }
            };
            if members.insert(name.clone(), map.next_value_seed(Reader { shape, ..self })?).is_some() {
                return Err(A::Error::custom(format!("{name:?} is given twice")));
            }
        }
        Ok(members.into())
    }
}

/// A payload in the long form.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Long {
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    data: Option<String>,
}

/// Reads a payload that must be in the long form.
pub fn long_only(payload: &RawValue) -> serde_json::Result<Value> {
    let Long { metadata, data } = serde_json::from_str(payload.get())?;
    Ok(json!({"metadata": metadata, "data": data}))
}

/// Reads a payload in either form, and gives the long one.
pub fn longhand(payload: &RawValue) -> serde_json::Result<Value> {
    let text = payload.get();
    let encode = |text: &str| BASE64.encode(text);
    if text == "null" {
        return Ok(json!({"metadata": {"encoding": encode("binary/null")}}));
    }
    if text.starts_with('{') {
        // A user's own object is unlikely to spell a name like json/plain in base64.
        let is_encoding = |text: &String| {
            BASE64.decode(text).is_ok_and(|it| !it.is_empty() && it.iter().all(u8::is_ascii_graphic))
        };
        if let Ok(Long { metadata, data }) = serde_json::from_str(text)
            && metadata.get("encoding").is_some_and(is_encoding)
        {
            return Ok(json!({"metadata": metadata, "data": data}));
        }
        if text.contains(MESSAGE_TYPE)
            && let mut members = serde_json::from_str::<Members>(text)?
            && let Some(name) = members.remove(MESSAGE_TYPE)
        {
            let name: String = serde_json::from_str(name.get())?;
            let metadata = json!({"encoding": encode("json/protobuf"), "messageType": encode(&name)});
            return Ok(json!({"metadata": metadata, "data": encode(&serde_json::to_string(&members)?)}));
        }
    }
    Ok(json!({"metadata": {"encoding": encode("json/plain")}, "data": encode(text)}))
}
