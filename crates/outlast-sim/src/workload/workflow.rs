//! Random workflows. A workflow's type is a number: how many more generations it may have.
//!
//! A workflow decides from its history so far, and ends once it waits for nothing. So a workflow that never
//! ends was owed something by the server.

use std::collections::{BTreeMap, BTreeSet};

use outlast_proto::api::update::outcome;
use outlast_proto::api::*;
use outlast_proto::pack;

use super::api::message;
use super::operator::ATTRIBUTE;
use super::{
    QUEUE, failure, memo, payload, payloads, priority, queue, retry_policy, span, span_for, workflow_id,
};
use crate::checks::ledger;
use crate::dice::{self, chance, pick, tag, uses};

pub const ACTIVITY_TYPE: &str = "charge";
/// After this many tasks, a workflow begins nothing new.
const BUSY_TASKS: usize = 3;

pub struct Decision<'a> {
    depth: u8,
    awaited: BTreeMap<i64, &'a HistoryEvent>,
    /// Later events are new to this task.
    previous_started_id: i64,
    /// Whether one of the commands will have an outcome.
    has_begun: bool,
    pub commands: Vec<Command>,
    pub messages: Vec<ProtocolMessage>,
}

type MakeCommand = fn(&mut Decision) -> Option<CommandKind>;

/// Each kind of command, with its name in the report and its weight.
const STEPS: &[(&str, usize, MakeCommand)] = &[
    ("activity", 8, |it| it.begin(activity())),
    ("timer", 4, |it| it.begin(timer())),
    ("child", 4, |it| it.child()),
    ("Nexus operation", 3, |it| it.begin(super::operations::operation(it.next_generation()?))),
    ("cancel a Nexus operation", 1, |it| it.cancel_operation()),
    ("signal another workflow", 3, |it| it.signal()),
    ("cancel another workflow", 2, |it| it.cancel_workflow()),
    ("cancel a timer or activity", 3, |it| it.cancel_own()),
    ("marker", 1, |_| Some(message!(RecordMarkerCommandAttributes { marker_name: tag("marker") }).into())),
    ("memo", 1, |_| Some(ModifyWorkflowPropertiesCommandAttributes { upserted_memo: memo() }.into())),
    ("search attribute", 1, |_| {
        let indexed_fields = [(ATTRIBUTE.to_owned(), payload(&fastrand::u8(..).to_string()))].into();
        let search_attributes = Some(SearchAttributes { indexed_fields });
        Some(UpsertWorkflowSearchAttributesCommandAttributes { search_attributes }.into())
    }),
];

pub fn decide<'a>(task: &PollWorkflowTaskQueueResponse, history: &'a [HistoryEvent]) -> Decision<'a> {
    let depth =
        task.workflow_type.as_ref().and_then(|kind| kind.name.parse().ok()).expect("types are numbers");
    let mut decision = Decision {
        depth,
        awaited: ledger::awaited(history),
        previous_started_id: task.previous_started_event_id,
        has_begun: false,
        commands: Vec::new(),
        messages: Vec::new(),
    };
    let count = |kind| history.iter().filter(|event| event.event_type() == kind).count();
    let is_busy = count(EventType::WorkflowTaskCompleted) < BUSY_TASKS;
    decision.handle_updates(task, history);
    let new_commands = if is_busy { pick([0, 0, 1, 1, 2, 4]) } else { 0 };
    for _ in 0..new_commands {
        if let Some(command) = dice::choose("Commands", STEPS).and_then(|make| make(&mut decision)) {
            decision.push(command);
        }
    }
    let is_idle = decision.awaited.is_empty() && !decision.has_begun;
    if count(EventType::WorkflowExecutionCancelRequested) > 0 && chance(0.7) {
        decision.push(CancelWorkflowExecutionCommandAttributes::default().into());
    } else if is_idle && is_busy && chance(0.6) {
        decision.push(timer());
    } else if is_idle || uses("close with work pending", 0.1) {
        decision.close();
    }
    decision
}

fn timer() -> CommandKind {
    let start_to_fire_timeout = span(1..pick([20, 1000, 2000, 2000, 7000]));
    StartTimerCommandAttributes { timer_id: tag("timer"), start_to_fire_timeout }.into()
}

fn activity() -> CommandKind {
    CommandKind::from(message!(ScheduleActivityTaskCommandAttributes {
        activity_id: tag("activity"),
        activity_type: Some(ACTIVITY_TYPE.to_owned().into()),
        task_queue: queue(QUEUE),
        input: payloads("1"),
        start_to_close_timeout: span(1500..4000),
        schedule_to_start_timeout: span_for("schedule-to-start timeout", 0.15, 1..1000),
        schedule_to_close_timeout: span_for("schedule-to-close timeout", 0.15, 500..5000),
        heartbeat_timeout: span_for("heartbeat timeout", 0.3, 600..1500),
        retry_policy: retry_policy(pick([0, 1, 3])),
        request_eager_execution: uses("eager activity", 0.4),
        priority: priority(),
    }))
}

impl Decision<'_> {
    pub fn push(&mut self, command: CommandKind) {
        self.commands.push(message!(Command { attributes: Some(command) }));
    }

    fn begin(&mut self, command: CommandKind) -> Option<CommandKind> {
        self.has_begun = true;
        Some(command)
    }

    /// The type of a child or a next run, if the workflow may have one.
    fn next_generation(&self) -> Option<WorkflowType> {
        Some(self.depth.checked_sub(1)?.to_string().into())
    }

    /// The child takes its parent's fairness key, and so its permit. Ids that clients use too make some fail to start.
    fn child(&mut self) -> Option<CommandKind> {
        self.begin(CommandKind::from(message!(StartChildWorkflowExecutionCommandAttributes {
            workflow_type: Some(self.next_generation()?),
            workflow_id: if uses("child among the clients' ids", 0.3) { workflow_id() } else { tag("child") },
            parent_close_policy: fastrand::i32(1..=3),
            workflow_task_timeout: span(1000..4000),
            workflow_run_timeout: span_for("run timeout", 0.2, 100..3000),
        })))
    }

    /// The workflow id to signal or cancel. Half the time that is a child's, if there is a child.
    fn target(&self) -> String {
        let children = self.awaited.values().filter_map(|event| match event.attributes.as_ref()? {
            EventKind::StartChildWorkflowExecutionInitiatedEventAttributes(child) => Some(&child.workflow_id),
            _ => None,
        });
        dice::any(children).filter(|_| chance(0.5)).cloned().unwrap_or_else(workflow_id)
    }

    fn signal(&mut self) -> Option<CommandKind> {
        let execution = Some(message!(WorkflowExecution { workflow_id: self.target() }));
        let signal_name = tag("signal");
        self.begin(
            message!(SignalExternalWorkflowExecutionCommandAttributes { execution, signal_name }).into(),
        )
    }

    fn cancel_workflow(&mut self) -> Option<CommandKind> {
        let workflow_id = self.target();
        self.begin(message!(RequestCancelExternalWorkflowExecutionCommandAttributes { workflow_id }).into())
    }

    fn cancel_own(&mut self) -> Option<CommandKind> {
        let event = *dice::any(self.awaited.values())?;
        match event.attributes.as_ref()? {
            EventKind::TimerStartedEventAttributes(timer) => {
                self.awaited.remove(&event.event_id);
                Some(CancelTimerCommandAttributes { timer_id: timer.timer_id.clone() }.into())
            }
            EventKind::ActivityTaskScheduledEventAttributes(_) => {
                self.awaited.remove(&event.event_id);
                self.begin(
                    RequestCancelActivityTaskCommandAttributes { scheduled_event_id: event.event_id }.into(),
                )
            }
            _ => None,
        }
    }

    /// Cancels only an operation that is new to this task, since none may be cancelled twice.
    fn cancel_operation(&mut self) -> Option<CommandKind> {
        let mut new = self.awaited.range(self.previous_started_id..);
        let (&scheduled_event_id, _) =
            new.find(|(_, it)| it.event_type() == EventType::NexusOperationScheduled)?;
        self.awaited.remove(&scheduled_event_id);
        self.begin(RequestCancelNexusOperationCommandAttributes { scheduled_event_id }.into())
    }

    fn close(&mut self) {
        let command = match self.next_generation() {
            workflow_type @ Some(_) if uses("continue as new", 0.4) => {
                message!(ContinueAsNewWorkflowExecutionCommandAttributes { workflow_type }).into()
            }
            _ if chance(0.25) => {
                FailWorkflowExecutionCommandAttributes { failure: failure("declined") }.into()
            }
            _ => CompleteWorkflowExecutionCommandAttributes { result: payloads("1") }.into(),
        };
        self.push(command);
    }

    fn handle_updates(&mut self, task: &PollWorkflowTaskQueueResponse, history: &[HistoryEvent]) {
        let mut unjudged =
            BTreeSet::from_iter(task.messages.iter().map(|it| it.protocol_instance_id.clone()));
        let mut open = BTreeSet::new();
        for event in history {
            let id = |meta: Option<&update::Meta>| meta.map(|it| it.update_id.clone()).unwrap_or_default();
            match &event.attributes {
                Some(EventKind::WorkflowExecutionUpdateAdmittedEventAttributes(a))
                    if event.event_id > task.previous_started_event_id =>
                {
                    unjudged.insert(id(a.request.as_ref().and_then(|it| it.meta.as_ref())))
                }
                Some(EventKind::WorkflowExecutionUpdateAcceptedEventAttributes(a)) => {
                    open.insert(a.protocol_instance_id.clone())
                }
                Some(EventKind::WorkflowExecutionUpdateCompletedEventAttributes(a)) => {
                    open.remove(&id(a.meta.as_ref()))
                }
                _ => false,
            };
        }
        for id in unjudged {
            if id.starts_with("bad") {
                self.add_message(&id, pack(&message!(update::Rejection { failure: failure("refused") })));
            } else {
                self.add_message_with_command(&id, pack(&update::Acceptance::default()));
                open.insert(id);
            }
        }
        for id in open.into_iter().filter(|_| chance(0.7)) {
            let value = payloads(&tag("outcome")).map(outcome::Value::Success);
            let meta = Some(message!(update::Meta { update_id: id.clone() }));
            self.add_message_with_command(
                &id,
                pack(&update::Response { meta, outcome: Some(update::Outcome { value }) }),
            );
        }
    }

    fn add_message(&mut self, update_id: &str, body: Any) -> String {
        let id = tag("message");
        let protocol_instance_id = update_id.to_owned();
        self.messages.push(message!(ProtocolMessage {
            id: id.clone(),
            protocol_instance_id,
            body: Some(body)
        }));
        id
    }

    fn add_message_with_command(&mut self, update_id: &str, body: Any) {
        let message_id = self.add_message(update_id, body);
        self.push(ProtocolMessageCommandAttributes { message_id }.into());
    }
}

/// A command that the server must refuse, with all that came with it.
pub fn bad_command() -> Command {
    let attributes = pick([
        Some(CancelTimerCommandAttributes { timer_id: "unknown".to_owned() }.into()),
        Some(RequestCancelActivityTaskCommandAttributes { scheduled_event_id: 1 }.into()),
        Some(ScheduleActivityTaskCommandAttributes::default().into()),
        Some(StartChildWorkflowExecutionCommandAttributes::default().into()),
        Some(ProtocolMessageCommandAttributes::default().into()),
        None,
    ]);
    message!(Command { attributes })
}
