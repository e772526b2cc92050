//! Search attributes: their names, types and values. Beside this file, visibility records and the query language.

mod literal;
mod parse;
mod query;
mod text;
mod tokens;
mod visibility;

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use outlast_proto::api::{IndexedValueType as Type, Payload, SearchAttributes};
use serde_json::Value as Json;

pub use parse::AttributeSchema;
pub use query::{Condition, Direction, Filter, Query, Test, every, only, starting_with};
pub use text::words;
pub use visibility::{Attributes, VisibilityRecord, decode_integer, encode_integer};

use crate::namespace::Namespace;
use crate::{Error, Limits, Result, Time, require};

/// Attributes that are fields of every run. A place here is a stored number: add at the end.
pub const SYSTEM: &[(&str, Type)] = &[
    ("CloseTime", Type::Datetime),
    ("ExecutionDuration", Type::Int),
    ("ExecutionStatus", Type::Keyword),
    ("ExecutionTime", Type::Datetime),
    ("HistoryLength", Type::Int),
    ("HistorySizeBytes", Type::Int),
    ("ParentRunId", Type::Keyword),
    ("ParentWorkflowId", Type::Keyword),
    ("RootRunId", Type::Keyword),
    ("RootWorkflowId", Type::Keyword),
    ("RunId", Type::Keyword),
    ("StartTime", Type::Datetime),
    ("StateTransitionCount", Type::Int),
    ("TaskQueue", Type::Keyword),
    ("WorkflowId", Type::Keyword),
    ("WorkflowType", Type::Keyword),
];

/// Attributes that exist in every namespace, and that the server or the SDKs set.
pub const PREDEFINED: &[(&str, Type)] = &[
    ("BatcherNamespace", Type::Keyword),
    ("BatcherUser", Type::Keyword),
    ("BinaryChecksums", Type::KeywordList),
    ("BuildIds", Type::KeywordList),
    (crate::deployment::PENDING_CHILD_ATTRIBUTE, Type::Keyword),
    (crate::deployment::PINNED_ATTRIBUTE, Type::Keyword),
    ("TemporalChangeVersion", Type::KeywordList),
    ("TemporalNamespaceDivision", Type::Keyword),
    ("TemporalPauseInfo", Type::KeywordList),
    ("TemporalReportedProblems", Type::KeywordList),
    ("TemporalSchedulePaused", Type::Bool),
    ("TemporalScheduledById", Type::Keyword),
    ("TemporalScheduledStartTime", Type::Datetime),
    ("TemporalUsedWorkerDeploymentVersions", Type::KeywordList),
    ("TemporalWorkerDeployment", Type::Keyword),
    ("TemporalWorkerDeploymentVersion", Type::Keyword),
    ("TemporalWorkflowVersioningBehavior", Type::Keyword),
];

pub fn find(attributes: &[(&str, Type)], name: &str) -> Option<Type> {
    attributes.iter().find(|(known, _)| *known == name).map(|(_, kind)| *kind)
}

/// An attribute, as visibility records and queries name it.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    pub kind: Type,
    /// What a system attribute is stored as: a byte that is no text by itself.
    code: Option<[u8; 1]>,
}

const FIRST_CODE: u8 = 0x80;

fn system_code(name: &str) -> Option<[u8; 1]> {
    SYSTEM.iter().position(|(known, _)| *known == name).map(|place| [FIRST_CODE + place as u8])
}

static SYSTEM_FIELDS: LazyLock<Vec<Field>> =
    LazyLock::new(|| SYSTEM.iter().map(|(name, kind)| Field::new(name, *kind)).collect());

impl Field {
    pub fn new(name: &str, kind: Type) -> Self {
        Self { name: name.to_owned(), kind, code: system_code(name) }
    }

    pub fn system(name: &'static str) -> &'static Self {
        SYSTEM_FIELDS.iter().find(|field| field.name == name).expect("the name is that of a system attribute")
    }

    pub fn stored_name(&self) -> &[u8] {
        self.code.as_ref().map_or(self.name.as_bytes(), |code| code)
    }

    /// The system attribute that is stored under this name, if one is.
    pub fn stored_as(stored_name: &[u8]) -> Option<&'static Self> {
        let [code] = stored_name else { return None };
        SYSTEM_FIELDS.get(usize::from(code.checked_sub(FIRST_CODE)?))
    }

    /// The attribute that gives this one's value where none is stored: most runs are their own root.
    pub fn fallback(&self) -> Option<&'static Self> {
        match self.name.as_str() {
            "RootWorkflowId" => Some(Self::system("WorkflowId")),
            "RootRunId" => Some(Self::system("RunId")),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Text(String),
    Keyword(String),
    Int(i64),
    Double(f64),
    Bool(bool),
    Datetime(Time),
    KeywordList(Vec<String>),
}

impl Value {
    /// Gives nothing for null and the empty list, which stand for no value.
    pub fn parse(name: &str, kind: Type, payload: &Payload) -> Result<Option<Value>> {
        if is_removal(payload) {
            return Ok(None);
        }
        let value = serde_json::from_slice(&payload.data).ok().and_then(|json| Self::from_json(kind, json));
        let wrong = || Error::Invalid(format!("invalid value for search attribute {name} of type {kind:?}"));
        value.map(Some).ok_or_else(wrong)
    }

    /// As the type that the payload is labelled with. Gives nothing if it holds no such value.
    pub fn labelled(name: &str, payload: &Payload) -> Option<Value> {
        Self::parse(name, labelled_type(payload)?, payload).ok()?
    }

    fn from_json(kind: Type, json: Json) -> Option<Value> {
        Some(match (kind, json) {
            (Type::KeywordList, Json::String(only)) => Self::KeywordList(vec![only]),
            (Type::KeywordList, list) => Self::KeywordList(serde_json::from_value(list).ok()?),
            (_, Json::Array(mut list)) if list.len() == 1 && !list[0].is_array() => {
                Self::from_json(kind, list.pop()?)?
            }
            (Type::Text, Json::String(text)) => Self::Text(text),
            (Type::Keyword, Json::String(text)) => Self::Keyword(text),
            (Type::Int, number) => Self::Int(number.as_i64()?),
            (Type::Double, number) => Self::Double(number.as_f64()?),
            (Type::Bool, Json::Bool(value)) => Self::Bool(value),
            (Type::Datetime, Json::String(text)) => Self::Datetime(literal::from_rfc3339(&text)?),
            _ => return None,
        })
    }

    pub fn kind(&self) -> Type {
        match self {
            Self::Text(_) => Type::Text,
            Self::Keyword(_) => Type::Keyword,
            Self::Int(_) => Type::Int,
            Self::Double(_) => Type::Double,
            Self::Bool(_) => Type::Bool,
            Self::Datetime(_) => Type::Datetime,
            Self::KeywordList(_) => Type::KeywordList,
        }
    }

    pub fn into_payload(self) -> Payload {
        let kind = self.kind();
        let json = match self {
            Self::Text(text) | Self::Keyword(text) => text.into(),
            Self::Int(number) => number.into(),
            Self::Double(number) => number.into(),
            Self::Bool(value) => value.into(),
            Self::Datetime(time) => literal::to_rfc3339(time).into(),
            Self::KeywordList(list) => list.into(),
        };
        let mut payload = json_payload(&json);
        label(&mut payload, kind);
        payload
    }
}

pub fn json_payload(json: &Json) -> Payload {
    let metadata = HashMap::from([("encoding".to_owned(), b"json/plain".to_vec())]);
    Payload { metadata, data: json.to_string().into_bytes(), ..Default::default() }
}

fn label(payload: &mut Payload, kind: Type) {
    payload.metadata.insert("type".to_owned(), format!("{kind:?}").into_bytes());
}

fn labelled_type(payload: &Payload) -> Option<Type> {
    Some(match payload.metadata.get("type")?.as_slice() {
        b"Text" => Type::Text,
        b"Keyword" => Type::Keyword,
        b"Int" => Type::Int,
        b"Double" => Type::Double,
        b"Bool" => Type::Bool,
        b"Datetime" => Type::Datetime,
        b"KeywordList" => Type::KeywordList,
        _ => return None,
    })
}

/// Whether upserting the payload deletes its key, as a null or an empty list does, in memos too.
pub fn is_removal(payload: &Payload) -> bool {
    match payload.metadata.get("encoding").map(Vec::as_slice) {
        Some(b"binary/null") => true,
        Some(b"json/plain") => matches!(payload.data.trim_ascii(), b"null" | b"[]"),
        _ => false,
    }
}

/// Checks names and values, and labels a value with its type unless the client has labelled it.
pub fn normalise(namespace: &Namespace, attributes: &mut Option<SearchAttributes>) -> Result<()> {
    let mut fields: Vec<_> = attributes.iter_mut().flat_map(|all| &mut all.indexed_fields).collect();
    fields.sort_by_key(|(name, _)| *name);
    for (name, payload) in fields {
        require!(find(SYSTEM, name).is_none(), "{name} attribute can't be set in SearchAttributes");
        let kind = namespace.search_attribute(name).ok_or_else(|| {
            Error::Invalid(format!(
                "Namespace {} has no mapping defined for search attribute {name}",
                namespace.name()
            ))
        })?;
        Value::parse(name, kind, payload)?;
        if !payload.metadata.contains_key("type") {
            label(payload, kind);
        }
    }
    Ok(())
}

/// A copy to be indexed, if the payload's label is not the attribute's registered type.
///
/// The SDKs look a value up by the label that they gave it, so histories and descriptions keep that one.
pub fn relabelled(namespace: &Namespace, name: &str, payload: &Payload) -> Option<Payload> {
    let kind = namespace.search_attribute(name).filter(|kind| labelled_type(payload) != Some(*kind))?;
    let mut copy = payload.clone();
    label(&mut copy, kind);
    Some(copy)
}

/// As [`relabelled`], for a whole set.
pub fn all_relabelled(
    namespace: &Namespace,
    attributes: &Option<SearchAttributes>,
) -> BTreeMap<String, Payload> {
    let fields = attributes.iter().flat_map(|all| &all.indexed_fields);
    fields.filter_map(|(name, payload)| Some((name.clone(), relabelled(namespace, name, payload)?))).collect()
}

/// At a start there is no key to delete, so a null is left out. Returns whether nothing is left.
pub fn drop_removals(fields: &mut HashMap<String, Payload>) -> bool {
    fields.retain(|_, payload| !is_removal(payload));
    fields.is_empty()
}

pub fn check_size<'a>(
    limits: &Limits,
    fields: impl IntoIterator<Item = (&'a String, &'a Payload)>,
) -> Result<()> {
    let mut sizes: Vec<_> = fields.into_iter().map(|(name, payload)| (name, payload.data.len())).collect();
    sizes.sort();
    let count = sizes.len();
    let limit = limits.search_attributes;
    require!(count <= limit, "number of search attributes {count} exceeds limit {limit}");
    for &(name, bytes) in &sizes {
        let limit = limits.search_attribute_bytes;
        require!(bytes <= limit, "search attribute {name} value size {bytes} exceeds size limit {limit}");
    }
    let total: usize = sizes.iter().map(|(name, bytes)| name.len() + bytes).sum();
    let limit = limits.search_attributes_bytes;
    require!(total <= limit, "total size of search attributes {total} exceeds size limit {limit}");
    Ok(())
}
