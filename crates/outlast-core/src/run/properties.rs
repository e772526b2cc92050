//! A run's memo and search attributes.

use std::collections::HashMap;

use outlast_proto::api::*;

use super::Run;
use super::commands::{BadCommand, CommandResult, Decision};
use crate::schema::run::Property;
use crate::state::{Row, Table};
use crate::{Context, EventId, require, search, validate};

impl Row for Property {
    type Key = String;

    fn key(&self) -> String {
        self.name.clone()
    }
}

impl Table<Property> {
    fn upsert<'a>(&mut self, fields: impl Iterator<Item = (&'a String, &'a Payload)>, drops_nulls: bool) {
        for (name, value) in fields {
            if drops_nulls && search::is_removal(value) {
                self.remove(name);
            } else {
                self.insert(Property { name: name.clone(), value: value.clone() });
            }
        }
    }

    pub fn fields(&self) -> HashMap<String, Payload> {
        self.iter().map(|property| (property.name.clone(), property.value.clone())).collect()
    }
}

impl Run {
    pub(super) fn upsert_memo(&mut self, memo: &Option<Memo>) {
        // Older servers kept the nulls of a start's memo, and their histories must give the same state.
        let drops_nulls = self.last_event_id() > EventId::FIRST;
        self.memo.upsert(memo.iter().flat_map(|memo| &memo.fields), drops_nulls);
    }

    pub(super) fn upsert_search_attributes(&mut self, attributes: &Option<SearchAttributes>) {
        let drops_nulls = true;
        self.search_attributes.upsert(attributes.iter().flat_map(|all| &all.indexed_fields), drops_nulls);
    }

    pub(super) fn sent_search_attributes(&self) -> SearchAttributes {
        self.all_search_attributes(self.search_attributes.fields())
    }

    pub(super) fn indexed_search_attributes(&self) -> SearchAttributes {
        let mut fields = self.search_attributes.fields();
        fields.extend(self.reported.relabelled.clone());
        self.all_search_attributes(fields)
    }

    /// Notes how the attributes that the step has changed are to be indexed.
    pub(super) fn relabel_search_attributes(&mut self, cx: &Context) {
        for (before, after) in self.search_attributes.changes() {
            let Some(Property { name, .. }) = after.or(before) else { continue };
            if let Some(payload) =
                after.and_then(|property| search::relabelled(&cx.namespace, name, &property.value))
            {
                self.reported.relabelled.insert(name.clone(), payload);
            } else if self.reported.relabelled.contains_key(name) {
                self.reported.relabelled.remove(name);
            }
        }
    }

    pub(super) fn change_memo(
        &mut self,
        decision: &mut Decision,
        command: ModifyWorkflowPropertiesCommandAttributes,
    ) -> CommandResult {
        let upserted_memo = command.upserted_memo.filter(|memo| !memo.fields.is_empty());
        require!(upserted_memo.is_some(), "upserted_memo is empty");
        let workflow_task_completed_event_id = decision.completed_id.0;
        self.write(decision.event(WorkflowPropertiesModifiedEventAttributes {
            upserted_memo,
            workflow_task_completed_event_id,
        }));
        validate::memo_size(&decision.cx.limits, self.memo.bytes()).map_err(BadCommand::too_large)
    }

    pub(super) fn change_search_attributes(
        &mut self,
        decision: &mut Decision,
        command: UpsertWorkflowSearchAttributesCommandAttributes,
    ) -> CommandResult {
        let mut search_attributes = command.search_attributes.filter(|all| !all.indexed_fields.is_empty());
        require!(search_attributes.is_some(), "search_attributes is empty");
        search::normalise(&decision.cx.namespace, &mut search_attributes)?;
        let workflow_task_completed_event_id = decision.completed_id.0;
        self.write(decision.event(UpsertWorkflowSearchAttributesEventAttributes {
            search_attributes,
            workflow_task_completed_event_id,
        }));
        let merged = self.search_attributes.iter().map(|property| (&property.name, &property.value));
        search::check_size(&decision.cx.limits, merged).map_err(BadCommand::too_large)
    }
}
