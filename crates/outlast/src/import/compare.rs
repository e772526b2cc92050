//! Where a rebuilt run differs from its source's description of it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use outlast_core::{Time, span};
use outlast_proto::api::*;
use uuid::Uuid;

/// A server reads its clock more than once in a step.
const SAME_MOMENT: Duration = Duration::from_secs(1);

enum Fact {
    Text(String),
    Moment(Time),
}

impl fmt::Display for Fact {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Text(text) => out.write_str(text),
            Self::Moment(time) => jiff::Timestamp::from(*time).fmt(out),
        }
    }
}

#[derive(Default)]
struct Facts {
    given: BTreeMap<String, Fact>,
    /// A source may leave these out.
    optional: BTreeMap<String, Fact>,
}

pub fn differences(
    source: &DescribeWorkflowExecutionResponse,
    rebuilt: &DescribeWorkflowExecutionResponse,
) -> Vec<String> {
    let source = facts(source);
    let mut rebuilt = facts(rebuilt);
    let mut found = Vec::new();
    for (name, at_source) in source.given.into_iter().chain(source.optional) {
        match (rebuilt.given.remove(&name).or_else(|| rebuilt.optional.remove(&name)), &at_source) {
            (Some(Fact::Text(in_copy)), Fact::Text(at_source)) if in_copy == *at_source => {}
            (Some(Fact::Moment(in_copy)), Fact::Moment(at_source))
                if (in_copy - *at_source).max(*at_source - in_copy) < SAME_MOMENT => {}
            (Some(in_copy), _) => {
                found.push(format!("{name} is {at_source} at the source, and {in_copy} when rebuilt"))
            }
            (None, _) => found.push(format!("{name} is missing when rebuilt")),
        }
    }
    found.extend(rebuilt.given.into_keys().map(|name| format!("{name} is there only when rebuilt")));
    found
}

fn text(value: impl fmt::Debug) -> Option<Fact> {
    Some(Fact::Text(format!("{value:?}")))
}

fn moment(time: Option<Timestamp>) -> Option<Fact> {
    time.map(Time::from).filter(|time| time.micros > 0).map(Fact::Moment)
}

/// Stands for payloads, which a report must not show.
fn digest<'a>(payloads: impl IntoIterator<Item = &'a Payload>) -> Option<Fact> {
    let data = Vec::from_iter(payloads.into_iter().flat_map(|payload| payload.data.iter().copied()));
    Some(Fact::Text(format!(
        "{} bytes with the hash {:.8}",
        data.len(),
        Uuid::new_v5(&Uuid::nil(), &data).to_string()
    )))
}

fn facts(run: &DescribeWorkflowExecutionResponse) -> Facts {
    let info = run.workflow_execution_info.clone().unwrap_or_default();
    let config = run.execution_config.clone().unwrap_or_default();
    let extended = run.workflow_extended_info.clone();
    let mut facts = Facts::default();
    let is_open = info.close_time.is_none();
    let mut add = |name: String, fact: Option<Fact>| facts.given.extend(fact.map(|fact| (name, fact)));
    for (name, fact) in [
        ("its status", text(info.status())),
        ("its type", text(info.r#type.unwrap_or_default().name)),
        ("its task queue", text(config.task_queue.unwrap_or_default().name)),
        ("its number of events", text(info.history_length)),
        ("its close time", moment(info.close_time)),
        ("its parent", info.parent_execution.and_then(|parent| text(parent.workflow_id))),
        ("its run timeout", text(span(config.workflow_run_timeout))),
        ("its execution timeout", text(span(config.workflow_execution_timeout))),
        ("its task timeout", text(span(config.default_workflow_task_timeout))),
    ] {
        add(name.to_owned(), fact);
    }
    for (name, value) in info.memo.unwrap_or_default().fields {
        add(format!("the memo {name:?}"), digest([&value]));
    }
    if is_open {
        for activity in &run.pending_activities {
            let name = format!("activity {:?}", activity.activity_id);
            let heartbeat = activity.heartbeat_details.iter().flat_map(|details| &details.payloads);
            add(format!("the attempt of {name}"), text((activity.attempt, activity.state())));
            add(format!("the heartbeat of {name}"), digest(heartbeat));
        }
        for child in &run.pending_children {
            add(
                format!("the child of event {}", child.initiated_id),
                text((&child.workflow_id, &child.run_id)),
            );
        }
        for pending in &run.pending_nexus_operations {
            add(
                format!("the Nexus operation of event {}", pending.scheduled_event_id),
                text(&pending.operation),
            );
        }
    }
    let optional = [
        ("its first run", Some(info.first_run_id).filter(|id| !id.is_empty()).and_then(text)),
        ("its first start time", extended.as_ref().and_then(|it| moment(it.original_start_time))),
        (
            "its run's deadline",
            extended.as_ref().and_then(|it| moment(it.run_expiration_time)).filter(|_| is_open),
        ),
        ("whether it is asked to cancel", extended.as_ref().and_then(|it| text(it.cancel_requested))),
    ];
    facts.optional.extend(optional.into_iter().filter_map(|(name, fact)| Some((name.to_owned(), fact?))));
    for (name, value) in info.search_attributes.unwrap_or_default().indexed_fields {
        // Each server maintains its own values of the attributes that are left out here.
        if !name.starts_with("Temporal") && !["BuildIds", "BinaryChecksums"].contains(&&*name) {
            facts
                .optional
                .extend(digest([&value]).map(|fact| (format!("the search attribute {name:?}"), fact)));
        }
    }
    facts
}
