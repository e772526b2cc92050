//! What lists know of an entity.
//!
//! Values are encoded so that their bytes sort as they do, after a byte for their type. Stores and
//! filters then compare only bytes, and mean the same on every database.

use std::collections::BTreeMap;

use outlast_proto::api::{IndexedValueType as Type, Payload, SearchAttributes};
use prost::encoding::{decode_varint, encode_varint};

use super::{FIRST_CODE, Field, SYSTEM, Value, system_code};
use crate::Time;
use crate::namespace::Namespace;
pub use crate::schema::search::VisibilityRecord;

impl VisibilityRecord {
    /// `name` must be the entity's own. Open entities list first, and then the latest to close.
    pub fn new(name: &str, started_at: Time, closed_at: Option<Time>, summary: Vec<u8>) -> Self {
        let mut visibility = Self { attributes: Vec::with_capacity(320), summary };
        visibility.add("StartTime", Value::Datetime(started_at));
        if let Some(at) = closed_at {
            visibility.add("CloseTime", Value::Datetime(at.max(started_at)));
        }
        visibility.add("WorkflowId", Value::Keyword(name.to_owned()));
        visibility
    }

    /// Each name may be added once.
    pub fn add(&mut self, name: &str, value: Value) {
        let (code, kind, out) = (system_code(name), value.kind(), &mut self.attributes);
        let stored_name = code.as_ref().map_or(name.as_bytes(), |code| code);
        value.for_each_body(|body| {
            encode_varint(stored_name.len() as u64, out);
            out.extend_from_slice(stored_name);
            encode_varint(1 + body.len() as u64, out);
            out.push(kind as u8);
            out.extend_from_slice(body);
        });
    }

    /// For attributes as a client sent them, with the copies that [`super::all_relabelled`] made.
    pub fn add_sent_search_attributes(
        &mut self,
        sent: &SearchAttributes,
        relabelled: &BTreeMap<String, Payload>,
    ) {
        let mut attributes = sent.clone();
        attributes.indexed_fields.extend(relabelled.clone());
        self.add_search_attributes(&attributes);
    }

    /// Each attribute is indexed as the type that it is labelled with.
    pub fn add_search_attributes(&mut self, attributes: &SearchAttributes) {
        let mut fields: Vec<_> = attributes.indexed_fields.iter().collect();
        fields.sort_by_key(|(name, _)| *name);
        for (name, payload) in fields {
            if let Some(value) = Value::labelled(name, payload) {
                self.add(name, value);
            }
        }
    }

    pub fn attributes(&self) -> Attributes<'_> {
        Attributes(&self.attributes)
    }

    /// The record's search attributes that the namespace still has.
    pub fn search_attributes(&self, namespace: &Namespace) -> SearchAttributes {
        let entries: Vec<_> =
            self.attributes().entries().filter(|(name, _)| Field::stored_as(name).is_none()).collect();
        let fields = entries.chunk_by(|a, b| a.0 == b.0).filter_map(|entries| {
            let name = str::from_utf8(entries[0].0).ok()?;
            let value = Value::decode(entries.iter().map(|(_, value)| *value))?;
            (namespace.search_attribute(name)? == value.kind())
                .then(|| (name.to_owned(), value.into_payload()))
        });
        SearchAttributes { indexed_fields: fields.collect() }
    }
}

/// A visibility record's attributes, read where they lie.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Stored names, and encoded values.
    pub fn entries(mut self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut part = move || {
            let length = decode_varint(&mut self.0).ok()?;
            self.0.split_off(..length as usize)
        };
        std::iter::from_fn(move || Some((part()?, part()?)))
    }

    /// A value from when the name had another type does not count.
    pub fn values(self, field: &Field) -> impl Iterator<Item = &'a [u8]> {
        let named = move |field: &Field| {
            let name = field.stored_name();
            self.entries().any(|(stored_name, _)| stored_name == name)
        };
        let source = field.fallback().filter(|_| !named(field)).unwrap_or(field);
        let name = source.stored_name();
        let kind = field.kind as u8;
        self.entries()
            .filter(move |(stored_name, value)| *stored_name == name && value.first() == Some(&kind))
            .map(|(_, value)| value)
    }

    pub fn get(self, field: &Field) -> Option<Value> {
        Value::decode(self.values(field))
    }

    /// As `get`, for many system attributes at the cost of one.
    pub fn system(self) -> impl Fn(&'static str) -> Option<Value> {
        let mut by_code = [None; SYSTEM.len()];
        for (name, value) in self.entries().filter(|(name, _)| Field::stored_as(name).is_some()) {
            by_code[usize::from(name[0] - FIRST_CODE)] = Some(value);
        }
        move |name| {
            let field = Field::system(name);
            let stored = |field: &Field| by_code[usize::from(field.stored_name()[0] - FIRST_CODE)];
            Value::decode(stored(field).or_else(|| stored(field.fallback()?)).into_iter())
        }
    }
}

/// Flipping this bit makes negative numbers sort before positive ones.
const SIGN: u64 = 1 << 63;

/// The encoded Int or Datetime.
pub fn encode_integer(kind: Type, number: i64) -> Vec<u8> {
    encode(kind, &integer_body(number))
}

fn integer_body(number: i64) -> [u8; 8] {
    (number as u64 ^ SIGN).to_be_bytes()
}

pub(super) fn encode(kind: Type, body: &[u8]) -> Vec<u8> {
    [&[kind as u8], body].concat()
}

/// The number in an encoded Int or Datetime.
pub fn decode_integer(value: &[u8]) -> Option<i64> {
    Some((u64::from_be_bytes(*value.get(1..)?.first_chunk()?) ^ SIGN) as i64)
}

impl Value {
    /// One value, but for a list: one for each member.
    pub(super) fn encode(self) -> Vec<Vec<u8>> {
        let mut encoded = Vec::new();
        self.for_each_body(|body| encoded.push(encode(self.kind(), body)));
        encoded
    }

    /// Gives `take` what follows the type's byte in each encoded value.
    fn for_each_body(&self, mut take: impl FnMut(&[u8])) {
        match self {
            Self::Text(text) | Self::Keyword(text) => take(text.as_bytes()),
            Self::Int(number) | Self::Datetime(Time { micros: number }) => take(&integer_body(*number)),
            Self::Bool(value) => take(&[(*value).into()]),
            Self::Double(number) => {
                // Adding zero makes one value of the two zeros.
                let bits = (number + 0.0).to_bits();
                take(&(if bits & SIGN == 0 { bits | SIGN } else { !bits }).to_be_bytes())
            }
            Self::KeywordList(list) => list.iter().for_each(|text| take(text.as_bytes())),
        }
    }

    pub fn decode<'a>(mut values: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let first = values.next()?;
        let text = |value: &[u8]| String::from_utf8(value.get(1..)?.to_vec()).ok();
        Some(match Type::try_from(i32::from(*first.first()?)).ok()? {
            Type::Text => Self::Text(text(first)?),
            Type::Keyword => Self::Keyword(text(first)?),
            Type::KeywordList => {
                Self::KeywordList([first].into_iter().chain(values).filter_map(text).collect())
            }
            Type::Int => Self::Int(decode_integer(first)?),
            Type::Datetime => Self::Datetime(Time { micros: decode_integer(first)? }),
            Type::Bool => Self::Bool(*first.get(1)? != 0),
            Type::Double => {
                let bits = u64::from_be_bytes(*first[1..].first_chunk()?);
                Self::Double(f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN }))
            }
            Type::Unspecified => return None,
        })
    }
}
