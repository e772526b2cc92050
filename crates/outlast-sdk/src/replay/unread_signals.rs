//! Carries the signals that a run has not read over continue-as-new, in a header of the next run.

use prost::Message;

use super::scope::Scope;
use crate::api::{self, ContinueAsNewInitiator, Event, History, HistoryEvent};
use crate::data::with_encoding;
use crate::{Error, Result};

const HEADER: &str = "outlast-unread-signals";
/// Signals that no run reads would otherwise pile up until the server refused the workflow.
const BYTES_MAX: usize = 512 << 10;

/// Takes the unread signals out of the run, in the order of their arrival.
pub fn take(scope: &mut Scope) -> Result<Option<api::Header>> {
    let mut events = Vec::new();
    let mut names = Vec::new();
    for (name, unread) in std::mem::take(&mut scope.signals).into_iter().filter(|(_, it)| !it.is_empty()) {
        for (event_id, input) in unread {
            let signal = api::WorkflowExecutionSignaledEventAttributes {
                signal_name: name.clone(),
                input,
                ..Default::default()
            };
            let attributes = Some(Event::WorkflowExecutionSignaledEventAttributes(signal));
            events.push(HistoryEvent { event_id, attributes, ..Default::default() });
        }
        names.push(name);
    }
    if events.is_empty() {
        return Ok(None);
    }
    events.sort_by_key(|event| event.event_id);
    let encoded = History { events }.encode_to_vec();
    if encoded.len() > BYTES_MAX && !scope.task.replaying {
        return Err(Error::new(format!(
            "cannot continue as new with over {} KiB of unread signals; read or discard {names:?} with `try_signal`",
            BYTES_MAX >> 10
        )));
    }
    Ok(Some(api::Header { fields: [(HEADER.into(), with_encoding("binary/protobuf", encoded))].into() }))
}

/// Queues the signals that the previous run left, ahead of all that this one will receive.
pub fn restore(scope: &mut Scope) -> Result<()> {
    // A retry or a cron run repeats the header of a run that has had them already.
    if matches!(scope.start.initiator(), ContinueAsNewInitiator::Retry | ContinueAsNewInitiator::CronSchedule)
    {
        return Ok(());
    }
    let Some(payload) = scope.start.header.as_mut().and_then(|header| header.fields.remove(HEADER)) else {
        return Ok(());
    };
    let events = History::decode(&*payload.data)?.events;
    // Negative ids keep the signals in order, and before every event of this run.
    let event_ids = -(events.len() as i64)..0;
    for (event_id, event) in event_ids.zip(events) {
        if let Some(Event::WorkflowExecutionSignaledEventAttributes(signal)) = event.attributes {
            scope.signals.entry(signal.signal_name).or_default().push_back((event_id, signal.input));
        }
    }
    Ok(())
}
