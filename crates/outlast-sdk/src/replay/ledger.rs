//! Keeps the commands that code has issued until history confirms them, and the operations that
//! they began until history ends them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::task::Waker;
use std::time::Duration;

use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Fault, Outcome, Site, threads};
use crate::api::{self, Command, CommandAttributes, Event, Payloads};
use crate::data::{parse, with_encoding};
use crate::{Error, Retry};

pub const LOCAL_ACTIVITY: &str = "local activity";
pub const SIDE_EFFECT: &str = "side effect";
pub const PATCH: &str = "patch";
pub const DEPRECATED_PATCH: &str = "deprecated patch";

/// What must agree between a command and its event. Inputs, timeouts and durations may change.
#[derive(Clone, Debug, PartialEq)]
pub struct CommandKey {
    pub kind: &'static str,
    pub name: String,
}

impl CommandKey {
    pub fn new(kind: &'static str, name: impl Into<String>) -> Self {
        Self { kind, name: name.into() }
    }

    pub fn of_command(command: &CommandAttributes) -> Self {
        use CommandAttributes::*;
        match command {
            ScheduleActivityTaskCommandAttributes(it) => Self::activity(&it.activity_type),
            StartTimerCommandAttributes(it) => Self::new("timer", &it.timer_id),
            CancelTimerCommandAttributes(it) => Self::new("the cancellation of timer", &it.timer_id),
            RequestCancelActivityTaskCommandAttributes(it) => Self::cancel_activity(it.scheduled_event_id),
            StartChildWorkflowExecutionCommandAttributes(it) => {
                Self::child(&it.workflow_type, &it.workflow_id)
            }
            SignalExternalWorkflowExecutionCommandAttributes(it) => {
                Self::signal(&it.signal_name, &it.execution)
            }
            RequestCancelExternalWorkflowExecutionCommandAttributes(it) => Self::cancel(&it.workflow_id),
            RecordMarkerCommandAttributes(it) => Self::marker(&it.marker_name, &it.details),
            UpsertWorkflowSearchAttributesCommandAttributes(_) => Self::new("a search attribute", ""),
            ModifyWorkflowPropertiesCommandAttributes(_) => Self::new("a memo", ""),
            ProtocolMessageCommandAttributes(it) => Self::new("update message", &it.message_id),
            CompleteWorkflowExecutionCommandAttributes(_) => Self::end("completed"),
            FailWorkflowExecutionCommandAttributes(_) => Self::end("failed"),
            CancelWorkflowExecutionCommandAttributes(_) => Self::end("cancelled"),
            ContinueAsNewWorkflowExecutionCommandAttributes(_) => Self::end("continued as new"),
            ScheduleNexusOperationCommandAttributes(_) | RequestCancelNexusOperationCommandAttributes(_) => {
                Self::new("a Nexus operation", "")
            }
        }
    }

    /// `None` for an event that no command makes.
    pub fn of_event(event: &Event) -> Option<Self> {
        use Event::*;
        Some(match event {
            ActivityTaskScheduledEventAttributes(it) => Self::activity(&it.activity_type),
            TimerStartedEventAttributes(it) => Self::new("timer", &it.timer_id),
            TimerCanceledEventAttributes(it) => Self::new("the cancellation of timer", &it.timer_id),
            ActivityTaskCancelRequestedEventAttributes(it) => Self::cancel_activity(it.scheduled_event_id),
            StartChildWorkflowExecutionInitiatedEventAttributes(it) => {
                Self::child(&it.workflow_type, &it.workflow_id)
            }
            SignalExternalWorkflowExecutionInitiatedEventAttributes(it) => {
                Self::signal(&it.signal_name, &it.workflow_execution)
            }
            RequestCancelExternalWorkflowExecutionInitiatedEventAttributes(it) => {
                Self::cancel(it.workflow_execution.as_ref().map_or("", |target| &target.workflow_id))
            }
            MarkerRecordedEventAttributes(it) => Self::marker(&it.marker_name, &it.details),
            UpsertWorkflowSearchAttributesEventAttributes(_) => Self::new("a search attribute", ""),
            WorkflowPropertiesModifiedEventAttributes(_) => Self::new("a memo", ""),
            WorkflowExecutionUpdateAcceptedEventAttributes(it) => {
                Self::new("update message", format!("{}/accept", it.protocol_instance_id))
            }
            WorkflowExecutionUpdateCompletedEventAttributes(it) => {
                let id = it.meta.as_ref().map_or("", |meta| &meta.update_id);
                Self::new("update message", format!("{id}/complete"))
            }
            WorkflowExecutionCompletedEventAttributes(_) => Self::end("completed"),
            WorkflowExecutionFailedEventAttributes(_) => Self::end("failed"),
            WorkflowExecutionCanceledEventAttributes(_) => Self::end("cancelled"),
            WorkflowExecutionContinuedAsNewEventAttributes(_) => Self::end("continued as new"),
            NexusOperationScheduledEventAttributes(_) | NexusOperationCancelRequestedEventAttributes(_) => {
                Self::new("a Nexus operation", "")
            }
            _ => return None,
        })
    }

    pub fn marker(kind: &str, details: &HashMap<String, Payloads>) -> Self {
        match [LOCAL_ACTIVITY, SIDE_EFFECT, PATCH, DEPRECATED_PATCH].into_iter().find(|&ours| ours == kind) {
            Some(kind) => Self::new(kind, marker_text(details, "name")),
            None => Self::new("marker", kind),
        }
    }

    pub fn is_patch(&self) -> bool {
        [PATCH, DEPRECATED_PATCH].contains(&self.kind)
    }

    fn activity(kind: &Option<api::ActivityType>) -> Self {
        Self::new("activity", kind.as_ref().map_or("", |kind| &kind.name))
    }

    fn cancel_activity(scheduled_event_id: i64) -> Self {
        Self::new("the cancellation of the activity at event", scheduled_event_id.to_string())
    }

    fn child(kind: &Option<api::WorkflowType>, id: &str) -> Self {
        Self::new("child workflow", format!("{} as {id}", kind.as_ref().map_or("", |kind| &kind.name)))
    }

    fn signal(name: &str, target: &Option<api::WorkflowExecution>) -> Self {
        Self::new("signal", format!("{name} to {}", target.as_ref().map_or("", |target| &target.workflow_id)))
    }

    fn cancel(workflow_id: &str) -> Self {
        Self::new("the cancellation of workflow", workflow_id)
    }

    fn end(how: &str) -> Self {
        Self::new("the end of the workflow as", how)
    }
}

impl fmt::Display for CommandKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.name.is_empty() { f.write_str(self.kind) } else { write!(f, "{} `{}`", self.kind, self.name) }
    }
}

/// Makes a marker. Its `texts` bypass the codec, so that matching it with its event needs no encryption key.
pub fn marker(
    kind: &str,
    texts: &[(&str, &str)],
    value: Option<Payloads>,
) -> api::RecordMarkerCommandAttributes {
    let mut details = HashMap::new();
    for &(key, text) in texts {
        let json = serde_json::Value::from(text).to_string();
        details.insert(key.to_owned(), Payloads { payloads: vec![with_encoding("json/plain", json.into())] });
    }
    if let Some(value) = value {
        details.insert("value".to_owned(), value);
    }
    api::RecordMarkerCommandAttributes { marker_name: kind.into(), details, ..Default::default() }
}

pub fn marker_text(details: &HashMap<String, Payloads>, key: &str) -> String {
    details.get(key).and_then(|text| parse(&text.payloads).ok()).unwrap_or_default()
}

/// `code` is what the code did instead, and where.
pub fn mismatch(event_id: i64, history: impl fmt::Display, code: impl fmt::Display) -> Fault {
    Fault::non_deterministic(format!(
        "the code does not match its history at event {event_id}: the history has {history}, but the code {code}. \
         If you changed the workflow, keep the old steps for runs that began before: \
         `if ctx.patched(\"my-change\") {{ new steps }} else {{ old steps }}`. \
         Otherwise, look for a clock, a random value or an unordered map in its code."
    ))
}

/// Numbers a run's operations in the order that its code began them. It is also their id on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpId(pub u64);

pub enum OpKind {
    Timer,
    Activity,
    /// Dropping the guard stops the worker's attempts.
    Local {
        name: &'static str,
        running: Option<DropGuard>,
    },
    Child {
        workflow_id: String,
        started: bool,
    },
    /// A signal or a cancellation for another workflow.
    Message,
    Task,
}

/// An operation: something that workflow code began and can await.
pub struct Op {
    pub kind: OpKind,
    pub site: Site,
    /// The event that its command became, once history shows it.
    event_id: Option<i64>,
    cancelling: bool,
    pub outcome: Option<Outcome>,
    pub waker: Option<Waker>,
}

impl Op {
    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// A local activity for the worker to run.
#[derive(Default)]
pub struct LocalRequest {
    pub op: OpId,
    pub name: &'static str,
    pub input: Option<Payloads>,
    pub start_to_close: Duration,
    pub schedule_to_close: Option<Duration>,
    pub retry: Retry,
    /// Fires when the code no longer waits for the result.
    pub unwanted: CancellationToken,
}

/// A command that history has yet to confirm.
struct Issued {
    key: CommandKey,
    site: Site,
    op: Option<OpId>,
    /// Taken when it is sent.
    command: Option<CommandAttributes>,
}

#[derive(Default)]
pub struct Ledger {
    issued: VecDeque<Issued>,
    pub ops: BTreeMap<OpId, Op>,
    op_of_event: BTreeMap<i64, OpId>,
    last_op: OpId,
    /// Children that were cancelled before they started, and so could not be told yet.
    cancel_on_start: BTreeMap<i64, (String, Site)>,
    /// Cancellations that fell due while events were read, to issue when the code next runs.
    due_cancellations: Vec<(String, Site)>,
    pub local_requests: Vec<LocalRequest>,
    pub closed: bool,
}

impl Ledger {
    pub fn next_op(&mut self) -> OpId {
        self.last_op.0 += 1;
        self.last_op
    }

    pub fn begin(&mut self, id: OpId, kind: OpKind, site: Site) {
        self.ops.insert(id, Op { kind, site, event_id: None, cancelling: false, outcome: None, waker: None });
    }

    pub fn issue(&mut self, command: impl Into<CommandAttributes>, op: Option<OpId>, site: Site) {
        if !self.closed {
            let command = command.into();
            threads::note_site(site);
            self.issued.push_back(Issued {
                key: CommandKey::of_command(&command),
                site,
                op,
                command: Some(command),
            });
        }
    }

    pub fn issue_due_cancellations(&mut self) {
        for (workflow_id, site) in std::mem::take(&mut self.due_cancellations) {
            self.cancel_child(workflow_id, site);
        }
    }

    pub fn take_commands(&mut self) -> Vec<Command> {
        let commands =
            self.issued.iter_mut().filter_map(|issued| issued.command.take()).map(api::command).collect();
        // Patches are matched by name rather than by place, so that their checks can move or go.
        self.issued.retain(|issued| !issued.key.is_patch());
        commands
    }

    /// Checks that the oldest unconfirmed command is the one that made this event.
    pub fn confirm(&mut self, event_id: i64, recorded: &CommandKey) -> Result<(), Fault> {
        match self.issued.pop_front() {
            Some(issued) if issued.key == *recorded => {
                if let Some(id) = issued.op {
                    self.op_of_event.insert(event_id, id);
                    self.ops.entry(id).and_modify(|op| op.event_id = Some(event_id));
                }
                Ok(())
            }
            Some(Issued { key, site, .. }) => {
                Err(mismatch(event_id, recorded, format!("asked for {key} at {site}")))
            }
            None => Err(mismatch(event_id, recorded, self.what_the_code_did())),
        }
    }

    /// Checks that history, up to this event, holds every command.
    pub fn expect_no_more(&self, event_id: i64) -> Result<(), Fault> {
        let Some(Issued { key, site, .. }) = self.issued.front() else { return Ok(()) };
        Err(mismatch(event_id, "no more steps in that task", format!("asked for {key} at {site}")))
    }

    /// What the code did, when it did not issue what history holds.
    pub fn what_the_code_did(&self) -> String {
        match (self.issued.front(), threads::last_site()) {
            (Some(Issued { key, site, .. }), _) => format!("asked for {key} at {site}"),
            (None, Some(site)) => format!("went no further than {site}"),
            (None, None) => "asked for nothing".into(),
        }
    }

    pub fn resolve(&mut self, id: OpId, outcome: Outcome) {
        if let Some(op) = self.ops.get_mut(&id) {
            op.outcome.get_or_insert(outcome);
            if let OpKind::Local { running, .. } = &mut op.kind {
                *running = None;
            }
            op.wake();
        }
    }

    /// Ends the operation whose command became the event `event_id`.
    pub fn resolve_event(&mut self, event_id: i64, outcome: Outcome) {
        self.cancel_on_start.remove(&event_id);
        if let Some(id) = self.op_of_event.remove(&event_id) {
            self.resolve(id, outcome);
        }
    }

    pub fn child_started(&mut self, initiated_event_id: i64) {
        self.due_cancellations.extend(self.cancel_on_start.remove(&initiated_event_id));
        if let Some(op) = self.op_of_event.get(&initiated_event_id).and_then(|id| self.ops.get_mut(id))
            && let OpKind::Child { started, .. } = &mut op.kind
        {
            *started = true;
            op.wake();
        }
    }

    /// Activities and children end when the server says so. Everything else ends now.
    pub fn cancel(&mut self, id: OpId) {
        let Some(op) = self.ops.get_mut(&id).filter(|op| op.outcome.is_none() && !op.cancelling) else {
            return;
        };
        op.cancelling = true;
        let site = op.site;
        match (&op.kind, op.event_id) {
            (OpKind::Task | OpKind::Message, _) => {}
            (OpKind::Local { .. }, _) => self.resolve(id, Err(Error::cancelled())),
            // Issued in this very task, so the server need never hear of it.
            (_, None) => {
                self.issued.retain(|issued| issued.op != Some(id));
                self.resolve(id, Err(Error::cancelled()));
            }
            (OpKind::Timer, Some(event_id)) => {
                self.op_of_event.remove(&event_id);
                self.issue(api::CancelTimerCommandAttributes { timer_id: id.0.to_string() }, None, site);
                self.resolve(id, Err(Error::cancelled()));
            }
            (OpKind::Activity, Some(scheduled_event_id)) => {
                let command = api::RequestCancelActivityTaskCommandAttributes { scheduled_event_id };
                self.issue(command, None, site);
            }
            (OpKind::Child { workflow_id, started: true }, _) => {
                let workflow_id = workflow_id.clone();
                self.cancel_child(workflow_id, site);
            }
            (OpKind::Child { workflow_id, started: false }, Some(event_id)) => {
                self.cancel_on_start.insert(event_id, (workflow_id.clone(), site));
            }
        }
    }

    pub fn awaits_local_activity(&self) -> bool {
        !self.closed && self.ops.values().any(|op| matches!(op.kind, OpKind::Local { running: Some(_), .. }))
    }

    fn cancel_child(&mut self, workflow_id: String, site: Site) {
        let command = api::RequestCancelExternalWorkflowExecutionCommandAttributes {
            workflow_id,
            child_workflow_only: true,
            ..Default::default()
        };
        self.issue(command, None, site);
    }
}
