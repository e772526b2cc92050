//! Hands updates to their handlers, and tells the server what became of them.

use std::collections::BTreeMap;

use prost::{Message as _, Name};

use super::executor::run_until_stalled;
use super::ledger::{CommandKey, mismatch};
use super::scope::{self, Scope, UpdateWork};
use super::{Fault, Site, fault};
use crate::Error;
use crate::api::{self, Event, HistoryEvent, update};

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Live,
    Replayed,
}

/// Delivers the updates of a live task: those that a reset `admitted` to history, then the messages.
pub fn deliver_new<'a>(
    admitted: impl Iterator<Item = (&'a i64, &'a update::Request)>,
    messages: Vec<api::Message>,
) -> Result<(), Fault> {
    let mut requests: Vec<_> = admitted.map(|(&event_id, request)| (event_id, request.clone())).collect();
    for message in messages {
        let request =
            update::Request::decode(&*message.body.unwrap_or_default().value).map_err(Fault::new)?;
        if !requests.iter().any(|(_, known)| update_id(known) == update_id(&request)) {
            let event_id = match message.sequencing_id {
                Some(api::SequencingId::EventId(id)) => id,
                _ => 0,
            };
            requests.push((event_id, request));
        }
    }
    deliver_all(requests, Source::Live)
}

/// Delivers the updates that a past task accepted.
pub fn deliver_recorded<'a>(
    admitted: &BTreeMap<i64, update::Request>,
    recorded: impl Iterator<Item = &'a HistoryEvent>,
) -> Result<(), Fault> {
    let requests = recorded.filter_map(|event| {
        let Some(Event::WorkflowExecutionUpdateAcceptedEventAttributes(accepted)) = &event.attributes else {
            return None;
        };
        let admitted =
            || admitted.values().find(|request| update_id(request) == accepted.protocol_instance_id);
        let request = accepted.accepted_request.as_ref().or_else(admitted);
        Some((event.event_id, request.cloned().unwrap_or_default()))
    });
    deliver_all(requests, Source::Replayed)
}

fn deliver_all(
    requests: impl IntoIterator<Item = (i64, update::Request)>,
    source: Source,
) -> Result<(), Fault> {
    for (event_id, request) in requests {
        deliver(request, event_id, source)?;
    }
    // This comes in every task, with updates or without, because replay cannot see the refused ones.
    scope::with(|scope| scope.task.updates_delivered = true);
    run_until_stalled()
}

/// A replayed update was accepted once, so its validator has no say.
fn deliver(request: update::Request, event_id: i64, source: Source) -> Result<(), Fault> {
    if scope::with(|scope| scope.ledger.closed) {
        return Ok(());
    }
    let input = request.input.clone().unwrap_or_default();
    let converter = scope::converter();
    let handlers = scope::with(|scope| scope.handlers.updates.clone());
    let prepare = || {
        let (handler, site) = handlers
            .get(input.name.as_str())
            .ok_or_else(|| Error::unknown("update", &input.name, handlers.keys()))?;
        let arguments = converter.undo_codec_on_all(input.args)?;
        Ok((scope::read_only(|| handler(arguments, source == Source::Live))?, *site))
    };
    let (work, site) = match fault::catch(prepare).unwrap_or_else(|fault| Err(Error::new(fault.message))) {
        Ok(prepared) => prepared,
        Err(error) if source == Source::Replayed => {
            return Err(mismatch(
                event_id,
                CommandKey::new("update", input.name),
                format!("cannot take it: {error}"),
            ));
        }
        Err(error) => {
            reject(request, event_id, error);
            return Ok(());
        }
    };
    accept(request, event_id, work, site);
    run_until_stalled()
}

fn reject(request: update::Request, event_id: i64, error: Error) {
    let id = update_id(&request).to_owned();
    let rejection = update::Rejection {
        rejected_request_message_id: format!("{id}/request"),
        rejected_request_sequencing_event_id: event_id,
        rejected_request: Some(request),
        failure: Some(scope::converter().encode_error(error)),
    };
    scope::with(|scope| send(scope, &id, "reject", &rejection));
}

/// Records the acceptance, and spawns a task that does the `work` and records its outcome.
fn accept(request: update::Request, event_id: i64, work: UpdateWork, site: Site) {
    let id = update_id(&request).to_owned();
    let converter = scope::converter();
    let meta = request.meta.clone();
    let acceptance = update::Acceptance {
        accepted_request_message_id: format!("{id}/request"),
        accepted_request_sequencing_event_id: event_id,
        accepted_request: Some(request),
    };
    scope::with(|scope| {
        record(scope, &id, "accept", &acceptance, site);
        scope.updates_running += 1;
        scope.executor.spawn(site, async move {
            let value = Some(match work.await {
                Ok(result) => update::outcome::Value::Success(result.unwrap_or_default()),
                Err(error) => update::outcome::Value::Failure(converter.encode_error(error)),
            });
            let response = update::Response { meta, outcome: Some(update::Outcome { value }) };
            scope::with(|scope| {
                record(scope, &id, "complete", &response, site);
                scope.updates_running -= 1;
            });
        });
    });
}

fn update_id(request: &update::Request) -> &str {
    request.meta.as_ref().map_or("", |meta| &meta.update_id)
}

fn send<M: Name>(scope: &mut Scope, update_id: &str, verb: &str, body: &M) -> String {
    let id = format!("{update_id}/{verb}");
    let type_url = format!("type.googleapis.com/{}", M::full_name());
    scope.messages.push(api::Message {
        id: id.clone(),
        protocol_instance_id: update_id.into(),
        sequencing_id: None,
        body: Some(prost_wkt_types::Any { type_url, value: body.encode_to_vec() }),
    });
    id
}

/// Sends a message that becomes an event, at this place among the commands.
fn record<M: Name>(scope: &mut Scope, update_id: &str, verb: &str, body: &M, site: Site) {
    let message_id = send(scope, update_id, verb, body);
    scope.ledger.issue(api::ProtocolMessageCommandAttributes { message_id }, None, site);
}
