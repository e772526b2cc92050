//! A run's history in brief: what it began, how each thing ended, and where to find each event.
//!
//! Keeps few payloads, and reads an event only once however often a long run is looked at.

use std::collections::VecDeque;
use std::sync::Arc;

use outlast_proto::api::{self, EventKind::*, *};
use parking_lot::Mutex;
use prost::Message;

use crate::words::{Moment, clipped, from_wire, headline, json_value};
use crate::{Client, Result};

const CACHED_MAX: usize = 8;
const NOTE_CHARACTERS_MAX: usize = 200;

#[derive(Clone, Default)]
pub struct RunSummary {
    /// One for each event.
    pub rows: Vec<Row>,
    pub spans: Vec<Span>,
    pub started: api::WorkflowExecutionStartedEventAttributes,
    pub ending: Option<EventKind>,
    /// When workflow tasks first went wrong, since one last completed.
    pub troubled_since: Option<Moment>,
    /// The last failure of a workflow task, since one last completed.
    pub task_failure: Option<api::WorkflowTaskFailedEventAttributes>,
    pub is_new_run_suggested: bool,
    /// The span that called for the workflow task under way.
    task_cause: Option<usize>,
    /// Each page's first event id, and its token.
    pages: Vec<(i64, Vec<u8>)>,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub id: i64,
    pub at: Moment,
    pub kind: EventType,
    span: Option<usize>,
}

/// The events of one activity, timer, child, Nexus operation or message.
#[derive(Clone, Default)]
pub struct Span {
    pub kind: Kind,
    pub name: String,
    /// The id that the workflow gave it.
    pub id: String,
    /// Set only for a child.
    pub namespace: String,
    pub event_ids: Vec<i64>,
    pub state: State,
    pub begun: Moment,
    /// The start of an activity's last attempt, a child's first run, or an operation that goes on after its call.
    pub started: Option<Moment>,
    pub ended: Option<Moment>,
    pub due: Option<Moment>,
    pub attempt: i32,
    pub error: String,
    /// What the span added to history, with the workflow tasks that it called for.
    pub events: i64,
    pub bytes: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Activity,
    LocalActivity,
    Timer,
    Child,
    NexusOperation,
    Signal,
    Update,
    Marker,
    #[default]
    Event,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Pending,
    Completed,
    Failed,
    TimedOut,
    Canceled,
}

/// The summaries of the long runs that were last read, the latest first.
#[derive(Default)]
pub struct SummaryCache(Mutex<VecDeque<(CacheKey, Arc<RunSummary>)>>);

/// A namespace and a run.
type CacheKey = (String, WorkflowExecution);

impl SummaryCache {
    fn get(&self, key: &CacheKey) -> Option<Arc<RunSummary>> {
        self.0.lock().iter().find(|(cached, _)| cached == key).map(|(_, summary)| summary.clone())
    }

    fn put(&self, key: CacheKey, summary: Arc<RunSummary>) {
        let mut entries = self.0.lock();
        entries.retain(|(cached, _)| *cached != key);
        entries.push_front((key, summary));
        entries.truncate(CACHED_MAX);
    }
}

impl RunSummary {
    /// The server must just have described the run to this caller, since the cache checks no roles.
    pub async fn read(client: &Client, run: &WorkflowExecution, length: i64) -> Result<Arc<Self>> {
        let key = (client.namespace.clone(), run.clone());
        let mut summary = client.summaries.get(&key).unwrap_or_default();
        let mut token = summary.token_for(i64::MAX);
        while summary.next_id() <= length {
            let (events, next_token) = client.history(run, token.clone()).await?;
            let summary = Arc::make_mut(&mut summary);
            let is_new_page = summary.pages.last().is_none_or(|(_, last)| *last != token);
            if is_new_page && let Some(first) = events.first() {
                summary.pages.push((first.event_id, token));
            }
            // Events beyond the length may be of a workflow task that will never be stored.
            let wanted = summary.next_id()..=length;
            for event in events.into_iter().filter(|event| wanted.contains(&event.event_id)) {
                summary.add(event);
            }
            token = next_token;
            if token.is_empty() {
                break;
            }
        }
        if summary.pages.len() > 1 {
            client.summaries.put(key, summary.clone());
        }
        Ok(summary)
    }

    /// Reads only the pages that hold `ids`.
    pub async fn events(
        &self,
        client: &Client,
        run: &WorkflowExecution,
        ids: &[i64],
    ) -> Result<Vec<HistoryEvent>> {
        let mut found: Vec<HistoryEvent> = Vec::new();
        for id in ids {
            if found.iter().all(|event| event.event_id != *id) {
                let (events, _) = client.history(run, self.token_for(*id)).await?;
                found.extend(events.into_iter().filter(|event| ids.contains(&event.event_id)));
            }
        }
        Ok(found)
    }

    fn token_for(&self, id: i64) -> Vec<u8> {
        self.pages.iter().rfind(|(first, _)| *first <= id).map(|(_, token)| token.clone()).unwrap_or_default()
    }

    fn next_id(&self) -> i64 {
        self.rows.len() as i64 + 1
    }

    pub fn row(&self, id: i64) -> Option<&Row> {
        self.rows.get(usize::try_from(id).ok()?.checked_sub(1)?)
    }

    pub fn span_of(&self, row: &Row) -> Option<&Span> {
        self.spans.get(row.span?)
    }

    pub fn pending(&self, kind: Kind) -> impl Iterator<Item = &Span> {
        self.spans.iter().filter(move |span| span.kind == kind && span.state == State::Pending)
    }

    pub fn reset_points(&self) -> impl DoubleEndedIterator<Item = &Row> {
        self.rows.iter().filter(|row| row.kind == EventType::WorkflowTaskCompleted)
    }

    fn add(&mut self, event: HistoryEvent) {
        let id = event.event_id;
        let at = Moment::of(event.event_time);
        let kind = event.event_type();
        let first_id = match &event.attributes {
            Some(WorkflowExecutionUpdateCompletedEventAttributes(it)) => Some(it.accepted_event_id),
            _ => event.get_initial_command_event_id(),
        };
        let mut span = first_id.and_then(|id| self.row(id)?.span);
        if let Some(begun) = Span::begun_by(&event, at) {
            span = Some(self.spans.len());
            self.spans.push(begun);
        }
        if let Some(span) = span {
            self.spans[span].follow(&event, at);
            self.task_cause = Some(span);
        }
        if let Some(task_cause) = self.task_cause {
            self.spans[task_cause].events += 1;
            self.spans[task_cause].bytes += event.encoded_len() as i64;
        }
        self.rows.push(Row { id, at, kind, span });
        let is_ending = event.is_final_wf_execution_event();
        match event.attributes {
            ending if is_ending => self.ending = ending,
            Some(WorkflowExecutionStartedEventAttributes(it)) => self.started = it,
            Some(WorkflowTaskStartedEventAttributes(it)) => {
                self.is_new_run_suggested = it.suggest_continue_as_new
            }
            Some(WorkflowTaskCompletedEventAttributes(_)) => {
                self.troubled_since = None;
                self.task_failure = None;
            }
            Some(WorkflowTaskTimedOutEventAttributes(it)) if it.started_event_id != 0 => {
                self.troubled_since.get_or_insert(at);
            }
            Some(WorkflowTaskFailedEventAttributes(it)) if is_fault(&it) => {
                self.troubled_since.get_or_insert(at);
                self.task_failure = Some(it);
            }
            _ => {}
        }
    }
}

/// Whether something went wrong. The other failures are the server's way to start a task afresh.
pub fn is_fault(failed: &api::WorkflowTaskFailedEventAttributes) -> bool {
    use WorkflowTaskFailedCause::*;
    !matches!(failed.cause(), ResetWorkflow | UnhandledCommand | ForceCloseCommand | ResetStickyTaskQueue)
}

impl Span {
    fn begun_by(event: &HistoryEvent, at: Moment) -> Option<Self> {
        let summary = || json_value::<String>(event.user_metadata.as_ref()?.summary.as_ref());
        let pending = |kind, name: &str, id: &str| {
            let name = clipped(name, NOTE_CHARACTERS_MAX);
            Self { kind, name, id: id.to_owned(), begun: at, ..Self::default() }
        };
        let instant =
            |kind, name: &str| Self { state: State::Completed, ended: Some(at), ..pending(kind, name, "") };
        Some(match event.attributes.as_ref()? {
            ActivityTaskScheduledEventAttributes(it) => {
                pending(Kind::Activity, &it.activity_type.as_ref()?.name, &it.activity_id)
            }
            TimerStartedEventAttributes(it) => {
                let length = from_wire(it.start_to_fire_timeout);
                let name = summary().unwrap_or_else(|| crate::words::duration_text(length));
                Self { due: Some(at + length), ..pending(Kind::Timer, &name, &it.timer_id) }
            }
            StartChildWorkflowExecutionInitiatedEventAttributes(it) => {
                let span = pending(Kind::Child, &it.workflow_type.as_ref()?.name, &it.workflow_id);
                Self { namespace: it.namespace.clone(), ..span }
            }
            NexusOperationScheduledEventAttributes(it) => {
                pending(Kind::NexusOperation, &format!("{}/{}/{}", it.endpoint, it.service, it.operation), "")
            }
            WorkflowExecutionUpdateAcceptedEventAttributes(it) => {
                let input = it.accepted_request.as_ref().and_then(|request| request.input.as_ref());
                let id = &it.protocol_instance_id;
                pending(Kind::Update, input.map_or(id, |input| &input.name), id)
            }
            SignalExternalWorkflowExecutionInitiatedEventAttributes(it) => {
                pending(Kind::Event, &format!("Send signal {}", it.signal_name), "")
            }
            RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(it) => {
                pending(Kind::Event, &format!("Cancel {}", it.workflow_execution.as_ref()?.workflow_id), "")
            }
            WorkflowExecutionSignaledEventAttributes(it) => instant(Kind::Signal, &it.signal_name),
            MarkerRecordedEventAttributes(it) => match local_activity_type(it) {
                Some(name) => instant(Kind::LocalActivity, &name),
                None => instant(Kind::Marker, &it.marker_name),
            },
            WorkflowTaskFailedEventAttributes(it) if is_fault(it) => instant(Kind::Event, "Workflow task"),
            WorkflowTaskFailedEventAttributes(it) if !it.new_run_id.is_empty() => {
                instant(Kind::Event, "Reset")
            }
            WorkflowExecutionCancelRequestedEventAttributes(_) => instant(Kind::Event, "Cancel requested"),
            WorkflowExecutionPausedEventAttributes(_) => instant(Kind::Event, "Paused"),
            WorkflowExecutionUnpausedEventAttributes(_) => instant(Kind::Event, "Unpaused"),
            UpsertWorkflowSearchAttributesEventAttributes(_) => instant(Kind::Event, "Search attributes set"),
            WorkflowPropertiesModifiedEventAttributes(_) => instant(Kind::Event, "Memo set"),
            _ => return None,
        })
    }

    fn follow(&mut self, event: &HistoryEvent, at: Moment) {
        self.event_ids.push(event.event_id);
        let Some(attributes) = &event.attributes else { return };
        let (state, failure) = match attributes {
            ActivityTaskStartedEventAttributes(it) => {
                self.started = Some(at);
                self.attempt = it.attempt;
                return;
            }
            ChildWorkflowExecutionStartedEventAttributes(_) | NexusOperationStartedEventAttributes(_) => {
                self.started = Some(at);
                return;
            }
            WorkflowExecutionUpdateCompletedEventAttributes(it) => {
                match it.outcome.as_ref().and_then(|outcome| outcome.value.as_ref()) {
                    Some(update::outcome::Value::Failure(failure)) => (State::Failed, Some(failure)),
                    _ => (State::Completed, None),
                }
            }
            ActivityTaskCompletedEventAttributes(_)
            | TimerFiredEventAttributes(_)
            | NexusOperationCompletedEventAttributes(_)
            | ChildWorkflowExecutionCompletedEventAttributes(_)
            | ExternalWorkflowExecutionSignaledEventAttributes(_)
            | ExternalWorkflowExecutionCancelRequestedEventAttributes(_) => (State::Completed, None),
            ActivityTaskFailedEventAttributes(it) => (State::Failed, it.failure.as_ref()),
            ChildWorkflowExecutionFailedEventAttributes(it) => (State::Failed, it.failure.as_ref()),
            NexusOperationFailedEventAttributes(it) => (State::Failed, it.failure.as_ref()),
            WorkflowTaskFailedEventAttributes(it) if is_fault(it) => (State::Failed, it.failure.as_ref()),
            MarkerRecordedEventAttributes(it) if it.failure.is_some() => (State::Failed, it.failure.as_ref()),
            StartChildWorkflowExecutionFailedEventAttributes(_)
            | ChildWorkflowExecutionTerminatedEventAttributes(_)
            | SignalExternalWorkflowExecutionFailedEventAttributes(_)
            | RequestCancelExternalWorkflowExecutionFailedEventAttributes(_) => (State::Failed, None),
            ActivityTaskTimedOutEventAttributes(it) => (State::TimedOut, it.failure.as_ref()),
            NexusOperationTimedOutEventAttributes(it) => (State::TimedOut, it.failure.as_ref()),
            ChildWorkflowExecutionTimedOutEventAttributes(_) => (State::TimedOut, None),
            ActivityTaskCanceledEventAttributes(_)
            | TimerCanceledEventAttributes(_)
            | NexusOperationCanceledEventAttributes(_)
            | ChildWorkflowExecutionCanceledEventAttributes(_) => (State::Canceled, None),
            _ => return,
        };
        self.state = state;
        self.ended = Some(at);
        self.error =
            failure.map(|failure| clipped(&headline(failure), NOTE_CHARACTERS_MAX)).unwrap_or_default();
    }
}

/// Each kind of SDK records the type in its own way: Core's and Go's in `data`, and Java's in `type`.
fn local_activity_type(marker: &api::MarkerRecordedEventAttributes) -> Option<String> {
    if !matches!(&*marker.marker_name, "core_local_activity" | "LocalActivity") {
        return None;
    }
    let detail = |name: &str| json_value::<serde_json::Value>(marker.details.get(name)?.payloads.first());
    let found = detail("type").or_else(|| detail("data"))?;
    let places = [&found, &found["activity_type"], &found["ActivityType"]];
    places.into_iter().find_map(|name| name.as_str().map(str::to_owned))
}
