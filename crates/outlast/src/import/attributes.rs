//! Makes the search attributes of what is imported searchable at the target.

use std::collections::BTreeMap;

use anyhow::Result;
use outlast_core::search::{self, PREDEFINED, SYSTEM, Value};
use outlast_proto::api::IndexedValueType::{self as Type, *};
use outlast_proto::api::{
    AddSearchAttributesRequest, EventKind, HistoryEvent, ListSearchAttributesRequest,
    ListSearchAttributesResponse, Payload, SearchAttributes,
};

use super::client::NamespaceClient;
use super::progress::say;

/// The key in a payload's metadata that names its type.
const LABEL: &str = "type";
/// In the order in which they are tried on a value that has no label.
const TYPES: [Type; 7] = [Bool, Int, Double, Datetime, Keyword, KeywordList, Text];

/// The search attributes that a run takes on, or gives to a child.
pub fn in_event(event: &mut HistoryEvent) -> Option<&mut SearchAttributes> {
    match event.attributes.as_mut()? {
        EventKind::WorkflowExecutionStartedEventAttributes(it) => it.search_attributes.as_mut(),
        EventKind::UpsertWorkflowSearchAttributesEventAttributes(it) => it.search_attributes.as_mut(),
        EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(it) => it.search_attributes.as_mut(),
        _ => None,
    }
}

fn label(kind: Type) -> Vec<u8> {
    format!("{kind:?}").into_bytes()
}

fn type_of_value(name: &str, payload: &Payload) -> Option<Type> {
    let labelled = TYPES.into_iter().filter(|kind| payload.metadata.get(LABEL) == Some(&label(*kind)));
    labelled.chain(TYPES).find(|kind| Value::parse(name, *kind, payload).is_ok())
}

impl NamespaceClient {
    /// Creates the attributes that the namespace lacks, and labels bare values with their type, as lists need.
    /// Says which values lists cannot find.
    pub async fn adopt_attributes(&self, attributes: Option<&mut SearchAttributes>) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        for (name, payload) in
            BTreeMap::from_iter(attributes.into_iter().flat_map(|all| &mut all.indexed_fields))
        {
            let predefined = search::find(PREDEFINED, name);
            let is_reserved = name.starts_with("Temporal") || search::find(SYSTEM, name).is_some();
            if search::is_removal(payload) || (is_reserved && predefined.is_none()) {
                continue;
            }
            let kind = match predefined {
                Some(kind) => Some(kind),
                None => self.find_or_create_attribute(name, payload).await?,
            };
            match kind {
                Some(kind) if Value::parse(name, kind, payload).is_ok() => {
                    // A worker looks a value up by the label that it gave it, so an existing label stays.
                    payload.metadata.entry(LABEL.to_owned()).or_insert_with(|| label(kind));
                }
                Some(kind) => problems
                    .push(format!("its search attribute {name:?} is no {kind:?}, so lists cannot find it")),
                None => problems
                    .push(format!("its search attribute {name:?} has no type, so lists cannot find it")),
            }
        }
        Ok(problems)
    }

    async fn find_or_create_attribute(&self, name: &str, payload: &Payload) -> Result<Option<Type>> {
        // Runs are imported side by side, and only one of them is to create the attribute.
        let mut types = self.attribute_types.lock().await;
        if !types.contains_key(name) {
            let listed: ListSearchAttributesResponse =
                self.call(&ListSearchAttributesRequest { namespace: self.namespace() }).await?;
            types.extend(
                listed
                    .custom_attributes
                    .into_iter()
                    .map(|(name, kind)| (name, Type::try_from(kind).unwrap_or_default())),
            );
        }
        if !types.contains_key(name)
            && let Some(kind) = type_of_value(name, payload)
        {
            let search_attributes = [(name.to_owned(), kind.into())].into();
            self.call::<()>(&AddSearchAttributesRequest { namespace: self.namespace(), search_attributes })
                .await?;
            say(&format!("Created the search attribute {name:?}, of type {kind:?}."));
            types.insert(name.to_owned(), kind);
        }
        Ok(types.get(name).copied())
    }
}
