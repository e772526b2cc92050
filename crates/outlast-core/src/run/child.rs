//! Child workflows, from both sides.
//!
//! The parent picks the child's first run id. That id names the child's whole chain in every message,
//! so a repeated start, a reset on either side, or a later use of the workflow id confuses nobody.

use outlast_proto::api::*;

use super::activity::inherit_priority;
use super::commands::{BadCommand, CommandResult, Decision};
use super::concurrency_permit::key_of;
use super::history::event;
use super::outbox::{Answer, OutboxMessage, Refusal, resolve_namespace};
use super::task::SERVER_IDENTITY;
use super::{Run, start, versioning};
use crate::schema::run::{Child, MessageKind, OutboxEntry};
use crate::state::Row;
use crate::{Context, Error, EventId, Execution, OwnedRunId, Result, RunId, validate};

pub(super) const BY_CLOSE_POLICY: &str = "by parent close policy";

impl Row for Child {
    type Key = EventId;

    fn key(&self) -> EventId {
        EventId(self.initiated_event_id)
    }
}

/// The Initiated event of the child that an event ends.
pub(super) fn ended_child(kind: &EventKind) -> Option<EventId> {
    use EventKind::*;
    Some(EventId(match kind {
        StartChildWorkflowExecutionFailedEventAttributes(a) => a.initiated_event_id,
        ChildWorkflowExecutionCompletedEventAttributes(a) => a.initiated_event_id,
        ChildWorkflowExecutionFailedEventAttributes(a) => a.initiated_event_id,
        ChildWorkflowExecutionCanceledEventAttributes(a) => a.initiated_event_id,
        ChildWorkflowExecutionTimedOutEventAttributes(a) => a.initiated_event_id,
        ChildWorkflowExecutionTerminatedEventAttributes(a) => a.initiated_event_id,
        _ => return None,
    }))
}

impl Child {
    fn entry(&self, id: i64, kind: MessageKind) -> OutboxEntry {
        OutboxEntry::new(id, kind, &self.namespace, &self.namespace_id, self.first_run.clone())
    }

    /// What the parent close policy asks of the child, if anything.
    fn close_message_kind(&self) -> Option<MessageKind> {
        match self.close_policy() {
            ParentClosePolicy::Abandon => None,
            ParentClosePolicy::RequestCancel => Some(MessageKind::CancelChild),
            _ => Some(MessageKind::TerminateChild),
        }
    }

    /// The parent's event for the event that closed the child's last run.
    fn outcome(&self, last_run: WorkflowExecution, closing: EventKind) -> EventKind {
        macro_rules! outcome {
            ($attributes:ident { $($field:ident: $value:expr),* }) => {
                EventKind::from($attributes {
                    namespace: self.namespace.clone(),
                    namespace_id: self.namespace_id.clone(),
                    workflow_execution: Some(last_run),
                    workflow_type: Some(self.type_name.clone().into()),
                    initiated_event_id: self.initiated_event_id,
                    started_event_id: self.started_event_id,
                    $($field: $value),*
                })
            };
        }
        match closing {
            EventKind::WorkflowExecutionCompletedEventAttributes(a) => {
                outcome!(ChildWorkflowExecutionCompletedEventAttributes { result: a.result })
            }
            EventKind::WorkflowExecutionFailedEventAttributes(a) => {
                outcome!(ChildWorkflowExecutionFailedEventAttributes {
                    failure: a.failure,
                    retry_state: a.retry_state
                })
            }
            EventKind::WorkflowExecutionCanceledEventAttributes(a) => {
                outcome!(ChildWorkflowExecutionCanceledEventAttributes { details: a.details })
            }
            EventKind::WorkflowExecutionTimedOutEventAttributes(a) => {
                outcome!(ChildWorkflowExecutionTimedOutEventAttributes { retry_state: a.retry_state })
            }
            _ => outcome!(ChildWorkflowExecutionTerminatedEventAttributes {}),
        }
    }
}

/// The command and its event name these fields as the request does.
macro_rules! start_request {
    ($from:ident) => {
        StartWorkflowExecutionRequest {
            workflow_id: $from.workflow_id,
            workflow_type: $from.workflow_type,
            task_queue: $from.task_queue,
            input: $from.input,
            workflow_execution_timeout: $from.workflow_execution_timeout,
            workflow_run_timeout: $from.workflow_run_timeout,
            workflow_task_timeout: $from.workflow_task_timeout,
            workflow_id_reuse_policy: $from.workflow_id_reuse_policy,
            retry_policy: $from.retry_policy,
            cron_schedule: $from.cron_schedule,
            header: $from.header,
            memo: $from.memo,
            search_attributes: $from.search_attributes,
            priority: $from.priority,
            versioning_override: $from.versioning_override,
            ..Default::default()
        }
    };
}

/// The parent's side.
impl Run {
    #[expect(deprecated, reason = "a command may still name another namespace")]
    pub(super) fn start_child(
        &mut self,
        decision: &mut Decision,
        command: StartChildWorkflowExecutionCommandAttributes,
    ) -> CommandResult {
        let (namespace, namespace_id) = resolve_namespace(decision.cx, command.namespace)?;
        let close_policy = match validate::known("parent_close_policy", command.parent_close_policy)? {
            ParentClosePolicy::Unspecified => ParentClosePolicy::Terminate,
            policy => policy,
        };
        let mut request = start_request!(command);
        request.task_queue = request.task_queue.filter(|queue| !queue.name.is_empty());
        request.task_queue.get_or_insert_with(|| self.task_queue().to_owned().into());
        self.check_start_command(&decision.cx.in_namespace(&namespace), &mut request)?;
        start::check_sizes(decision.cx, &request).map_err(BadCommand::too_large)?;
        let cause = WorkflowTaskFailedCause::PendingChildWorkflowsLimitExceeded;
        BadCommand::check_pending(
            cause,
            "children",
            self.children.len(),
            decision.cx.limits.pending_children,
        )?;
        self.write(decision.event(StartChildWorkflowExecutionInitiatedEventAttributes {
            namespace,
            namespace_id,
            workflow_id: request.workflow_id,
            workflow_type: request.workflow_type,
            task_queue: request.task_queue,
            input: request.input,
            workflow_execution_timeout: request.workflow_execution_timeout,
            workflow_run_timeout: request.workflow_run_timeout,
            workflow_task_timeout: request.workflow_task_timeout,
            workflow_id_reuse_policy:
                command.workflow_id_reuse_policy.max(WorkflowIdReusePolicy::AllowDuplicate.into()),
            retry_policy: request.retry_policy,
            cron_schedule: request.cron_schedule,
            header: request.header,
            memo: request.memo,
            search_attributes: request.search_attributes,
            priority: request.priority,
            versioning_override: request.versioning_override,
            parent_close_policy: close_policy.into(),
            control: command.control,
            workflow_task_completed_event_id: decision.completed_id.0,
            ..Default::default()
        }));
        Ok(())
    }

    pub(super) fn on_child_initiated(
        &mut self,
        id: EventId,
        event: &StartChildWorkflowExecutionInitiatedEventAttributes,
    ) {
        let child = Child {
            initiated_event_id: id.0,
            namespace: event.namespace.clone(),
            namespace_id: event.namespace_id.clone(),
            first_run: WorkflowExecution {
                workflow_id: event.workflow_id.clone(),
                run_id: self.derived_id(id),
            },
            type_name: event.workflow_type.clone().unwrap_or_default().name,
            close_policy: event.parent_close_policy,
            ..Default::default()
        };
        self.outbox.insert(child.entry(id.0, MessageKind::StartChild));
        self.children.insert(child);
    }

    #[expect(deprecated, reason = "`control` is echoed to the worker that set it")]
    pub(super) fn child_start_answered(
        &mut self,
        cx: &Context,
        entry: OutboxEntry,
        initiated: StartChildWorkflowExecutionInitiatedEventAttributes,
        refusal: Option<Refusal>,
    ) {
        if !self.is_open() {
            // Nobody will record the start now, but the child must not wait for that for ever.
            self.outbox.insert(OutboxEntry { kind: MessageKind::ScheduleFirstTask.into(), ..entry });
            return;
        }
        let OutboxEntry { id: initiated_event_id, namespace, namespace_id, to, .. } = entry;
        let answer = match refusal {
            None => EventKind::from(ChildWorkflowExecutionStartedEventAttributes {
                namespace,
                namespace_id,
                initiated_event_id,
                workflow_execution: Some(to),
                workflow_type: initiated.workflow_type,
                header: initiated.header,
            }),
            Some(refusal) => EventKind::from(StartChildWorkflowExecutionFailedEventAttributes {
                namespace,
                namespace_id,
                initiated_event_id,
                workflow_id: to.workflow_id,
                workflow_type: initiated.workflow_type,
                cause: match refusal {
                    Refusal::NoNamespace => StartChildWorkflowExecutionFailedCause::NamespaceNotFound.into(),
                    _ => StartChildWorkflowExecutionFailedCause::WorkflowAlreadyExists.into(),
                },
                control: initiated.control,
                workflow_task_completed_event_id: initiated.workflow_task_completed_event_id,
            }),
        };
        self.receive(cx, event(cx, answer));
    }

    pub(super) fn on_child_started(
        &mut self,
        id: EventId,
        event: &ChildWorkflowExecutionStartedEventAttributes,
    ) {
        let first_task_message = self.children.edit(&EventId(event.initiated_event_id), |child| {
            child.is_started = true;
            child.started_event_id = id.0;
            child.first_run = event.workflow_execution.clone().unwrap_or_default();
            child.entry(child.initiated_event_id, MessageKind::ScheduleFirstTask)
        });
        if let Some(message) = first_task_message {
            self.outbox.insert(message);
        }
    }

    pub(super) fn on_child_ended(&mut self, initiated_event_id: EventId) {
        self.children.remove(&initiated_event_id);
        self.outbox.remove(&initiated_event_id.0);
    }

    pub(super) fn take_child_report(
        &mut self,
        cx: &Context,
        message: &OutboxMessage,
        closing: EventKind,
    ) -> Result<Answer> {
        let child = self.children.get(&EventId(message.parent_initiated_id)).filter(|_| self.is_open());
        if let Some(child) = child.filter(|child| child.first_run.run_id == message.from_first_run_id) {
            if !child.is_started {
                return Err(Error::Unavailable(
                    "the parent has yet to record the start of this child".into(),
                ));
            }
            self.receive(cx, event(cx, child.outcome(message.from.clone(), closing)));
        }
        Ok(Answer::Done)
    }

    /// After a reset, the parent may wait for a child that has since been deleted.
    pub(super) fn child_vanished(&mut self, cx: &Context, initiated_event_id: EventId) {
        if let Some(child) = self.children.get(&initiated_event_id).filter(|_| self.is_open()) {
            let closing = WorkflowExecutionTerminatedEventAttributes::default().into();
            self.receive(cx, event(cx, child.outcome(child.first_run.clone(), closing)));
        }
    }

    /// After a forced failover, resends what the run's children may have missed, and stops waiting for a message from
    /// its parent that may have been lost.
    pub(super) fn resync_relatives(&mut self, cx: &Context) {
        if !self.is_open() {
            if !self.children.is_empty() && self.outbox.is_empty() {
                self.send_close_messages();
            }
            return;
        }
        for child in self.children.iter().filter(|child| child.is_started) {
            self.outbox.insert(child.entry(child.initiated_event_id, MessageKind::ScheduleFirstTask));
        }
        if self.working.awaits_parent {
            self.working.awaits_parent = false;
            self.ensure_task(cx);
        }
    }

    /// A reset has just closed `replaced` and made this run. The children that this run lacks have lost
    /// their parent, and get the parent close policy.
    pub(super) fn close_children_left_by(&mut self, replaced: &mut Run) {
        let is_kept = |child: &Child| {
            self.children.get(&child.key()).is_some_and(|own| own.first_run == child.first_run)
        };
        let left = Vec::from_iter(replaced.children.iter().filter(|child| !is_kept(child)).cloned());
        for child in left {
            let Some(kind) = child.close_message_kind() else { continue };
            // Messages to one workflow id arrive in the order of their outbox.
            if child.is_started {
                // Ahead of the start with which this run is likely to use the child's id again.
                self.outbox.insert(child.entry(-child.initiated_event_id, kind));
            } else {
                // Behind the child's own start, which is still on its way.
                let id = replaced.next_message_id();
                replaced.outbox.insert(child.entry(id, kind));
            }
        }
    }

    /// The run has just closed: tell its children and its parent.
    pub(super) fn send_close_messages(&mut self) {
        // What the closing task itself asked for was never sent, and now is not.
        let first_unsent = self.first_new_event_id();
        for id in self.outbox.keys().into_iter().filter(|id| *id >= first_unsent.0) {
            self.outbox.remove(&id);
        }
        if !self.working.reset_run_id.is_empty() {
            // The run that the reset made takes over both duties, and resends what it still needs.
            return;
        }
        let sent = self.children.iter().filter(|child| child.key() < first_unsent);
        let kinds = sent.filter_map(|child| Some((child, child.close_message_kind()?)));
        for ((child, kind), id) in kinds.zip(self.next_event_id().0..) {
            self.outbox.insert(child.entry(id, kind));
        }
        if self.recorded.successor_run_id.is_empty() {
            self.send_report();
        }
    }
}

impl OutboxMessage {
    /// For a message from a parent to its child.
    fn child_first_run_id(&self) -> RunId<'_> {
        RunId(&self.entry.to.run_id)
    }
}

/// The child's side.
impl Run {
    fn send_report(&mut self) {
        let started = &self.origin.started;
        let Some(parent) = started.parent_workflow_execution.clone() else { return };
        let namespace = &started.parent_workflow_namespace;
        let namespace_id = &started.parent_workflow_namespace_id;
        let id = self.next_message_id();
        self.outbox.insert(OutboxEntry::new(
            id,
            MessageKind::ReportToParent,
            namespace,
            namespace_id,
            parent,
        ));
    }

    pub(super) fn root(&self) -> WorkflowExecution {
        self.origin.started.root_workflow_execution.clone().unwrap_or_else(|| self.execution())
    }
}

impl Execution<Run> {
    pub(super) fn start_as_child(
        &mut self,
        cx: &Context,
        message: &OutboxMessage,
        initiated: StartChildWorkflowExecutionInitiatedEventAttributes,
    ) -> Answer {
        if self.found().is_some() || self.found_tombstone.is_some() {
            return Answer::Done;
        }
        let mut request = start_request!(initiated);
        request.priority = inherit_priority(message.priority.as_ref(), request.priority);
        request.user_metadata = message.source_event.user_metadata.clone();
        start::resolve(cx, &mut request);
        let run_id = message.child_first_run_id();
        if self.make_room(cx, &request, run_id).is_err() {
            return Answer::Refused(Refusal::AlreadyExists);
        }
        let is_in_parents_namespace = message.from_namespace.id == cx.namespace.id();
        let run = self.next.insert(Box::new(Run::first(cx, run_id.to_owned(), request, |started| {
            started.parent_workflow_namespace = message.from_namespace.name.clone();
            started.parent_workflow_namespace_id = message.from_namespace.id.clone();
            started.parent_workflow_execution = Some(message.from.clone());
            started.parent_initiated_event_id = message.entry.id;
            started.root_workflow_execution = Some(message.root.clone());
            if is_in_parents_namespace && let Some(parent) = &message.versioning {
                versioning::inherit(cx, parent, &message.from_queue, Default::default(), started);
            }
        })));
        run.working.awaits_parent = true;
        run.working.restore_marker = message.restore_marker.clone();
        let key = key_of(&message.priority);
        run.working.shares_permit = !key.is_empty()
            && key == key_of(&run.recorded.priority)
            && is_in_parents_namespace
            && message.from_queue == run.normal_queue().name;
        Answer::Done
    }

    pub(super) fn schedule_first_task(&mut self, cx: &Context, message: &OutboxMessage) -> Answer {
        let is_current =
            self.current.as_deref().is_some_and(|run| run.first_run_id() == message.child_first_run_id());
        let Some(run) = (if is_current { self.current.as_deref_mut() } else { self.found() }) else {
            return Answer::Refused(Refusal::NoWorkflow);
        };
        let later =
            [&run.working.reset_run_id, &run.recorded.successor_run_id].into_iter().find(|id| !id.is_empty());
        if let Some(run_id) = later {
            return Answer::Forward(OwnedRunId(run_id.clone()));
        }
        if !run.is_open() {
            run.send_report();
        } else if run.working.awaits_parent {
            run.working.awaits_parent = false;
            run.ensure_task(cx);
        }
        Answer::Done
    }

    pub(super) fn apply_parent_close_policy(&mut self, cx: &Context, message: &OutboxMessage) -> Answer {
        match self.found().filter(|run| run.first_run_id() == message.child_first_run_id()) {
            Some(run) if message.entry.kind() == MessageKind::TerminateChild => {
                run.terminate_for(cx, BY_CLOSE_POLICY);
            }
            Some(run) => {
                let requested = WorkflowExecutionCancelRequestedEventAttributes {
                    external_workflow_execution: Some(message.from.clone()),
                    identity: SERVER_IDENTITY.to_owned(),
                    ..Default::default()
                };
                run.take_cancel_request(cx, event(cx, requested));
            }
            None => {}
        }
        Answer::Done
    }
}
