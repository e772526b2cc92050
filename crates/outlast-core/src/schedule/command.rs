//! What a schedule asks of workflows, and what it hears back. A command is run at least once, and
//! takes effect at most once.

use bytes::Bytes;
use outlast_proto::api::*;
use prost::Message;

use super::edit::NOTES_BYTES_MAX;
use super::{Action, CallKind, Definition, Running, Schedule};
use crate::run::{Ending, Run};
pub use crate::schema::schedule::ScheduleCommand;
use crate::schema::schedule::{Call, Start, schedule_command::Job};
use crate::search::Value;
use crate::{Context, Error, Execution, OwnedRunId, Result, RunId, Selector, Time};

const IDENTITY: &str = "temporal-scheduler";
const RECENT_ACTIONS: usize = 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Started {
        run_id: OwnedRunId,
        at: Time,
        /// As for [`Self::Gone`]. A failover can bring back a schedule from before it started the workflow.
        is_gone: bool,
    },
    IdIsTaken,
    /// The workflow has ended, and no report of that will come.
    Gone,
    /// The start would be refused again, for this reason.
    Refused(String),
}

impl Definition {
    pub(super) fn workflow_id(&self, action: &Action) -> String {
        let original = &self.workflow.workflow_id;
        let second = jiff::Timestamp::from(whole_second(action.nominal));
        if self.policies.keep_original_workflow_id {
            original.clone()
        } else if action.shares_second {
            format!("{original}-{second}-{}", action.id)
        } else {
            format!("{original}-{second}")
        }
    }

    fn request_id(&self, action_id: u64) -> String {
        format!("{}-{action_id}", self.seed)
    }

    /// All of a start that is the same for every action.
    pub(super) fn template(&self) -> StartWorkflowExecutionRequest {
        let workflow = self.workflow.clone();
        let mut search_attributes = workflow.search_attributes.unwrap_or_default();
        let by = Value::Keyword(self.id.clone()).into_payload();
        search_attributes.indexed_fields.insert("TemporalScheduledById".to_owned(), by);
        StartWorkflowExecutionRequest {
            workflow_type: workflow.workflow_type,
            task_queue: workflow.task_queue,
            input: workflow.input,
            workflow_execution_timeout: workflow.workflow_execution_timeout,
            workflow_run_timeout: workflow.workflow_run_timeout,
            workflow_task_timeout: workflow.workflow_task_timeout,
            retry_policy: workflow.retry_policy,
            memo: workflow.memo,
            search_attributes: Some(search_attributes),
            header: workflow.header,
            user_metadata: workflow.user_metadata,
            versioning_override: workflow.versioning_override,
            priority: workflow.priority,
            identity: IDENTITY.to_owned(),
            workflow_id_reuse_policy: if self.policies.keep_original_workflow_id {
                WorkflowIdReusePolicy::AllowDuplicate.into()
            } else {
                WorkflowIdReusePolicy::RejectDuplicate.into()
            },
            ..Default::default()
        }
    }
}

/// Rounds down to the second.
pub(super) fn whole_second(time: Time) -> Time {
    Time { micros: time.micros - time.micros.rem_euclid(1_000_000) }
}

impl Action {
    pub(super) fn request(
        &self,
        mut template: StartWorkflowExecutionRequest,
    ) -> StartWorkflowExecutionRequest {
        let at = Value::Datetime(whole_second(self.nominal)).into_payload();
        let attributes = &mut template.search_attributes.get_or_insert_default().indexed_fields;
        attributes.insert("TemporalScheduledStartTime".to_owned(), at);
        if self.is_manual {
            template.set_workflow_id_reuse_policy(WorkflowIdReusePolicy::AllowDuplicate);
        }
        StartWorkflowExecutionRequest { workflow_id: self.workflow_id.clone(), ..template }
    }
}

impl ScheduleCommand {
    /// Whether the command is one of any number of starts that are due at once, and so must be paced.
    pub fn is_bulk(&self) -> bool {
        matches!(&self.job, Some(Job::Start(start)) if start.action.is_bulk)
    }

    /// The workflow id and selector of the step in which to [`Self::run`] the command. With none, it needs no such
    /// step.
    pub fn target(&self) -> Option<(&str, Selector)> {
        match self.job.as_ref()? {
            Job::Start(Start { action, request_id, .. }) => {
                Some((&action.workflow_id, Selector::Start(request_id.clone())))
            }
            Job::Call(call) => Some((&call.execution.workflow_id, Selector::Current)),
        }
    }

    /// An error means that the command should come again.
    pub fn run(&self, cx: &Context, runs: &mut Execution<Run>) -> Result<Answer> {
        match &self.job {
            Some(Job::Start(Start { action, request_id, template })) => {
                let mut request = action.request(Message::decode(&**template).map_err(Error::damaged)?);
                request.request_id.clone_from(request_id);
                match runs.start_scheduled(cx, &self.schedule_id, request) {
                    Ok((run_id, at)) => {
                        let will_report = |run: &mut Run| {
                            run.first_run_id() == run_id.borrowed()
                                && (run.is_open() || run.has_pending_messages())
                        };
                        let is_gone = runs.next.is_none() && !runs.members().any(will_report);
                        Ok(Answer::Started { run_id, at, is_gone })
                    }
                    Err(Error::AlreadyStarted { .. }) => Ok(Answer::IdIsTaken),
                    Err(error @ (Error::Exhausted(..) | Error::Unavailable(_))) => Err(error),
                    Err(error) => Ok(Answer::Refused(error.to_string())),
                }
            }
            Some(Job::Call(call)) => {
                let has_report = runs.current.as_deref().is_some_and(Run::has_pending_messages);
                let run = runs.open_run_of(RunId(&call.execution.run_id));
                if run.is_none() && call.is_unconfirmed && !has_report {
                    return Ok(Answer::Gone);
                }
                let run = run.ok_or_else(|| {
                    Error::Unavailable("the report of the workflow's end is on the way".into())
                })?;
                let identity = IDENTITY.to_owned();
                let reason = "by schedule overlap policy".to_owned();
                match call.kind() {
                    CallKind::None | CallKind::Check => {}
                    CallKind::Cancel => run.request_cancel(
                        cx,
                        RequestCancelWorkflowExecutionRequest { identity, reason, ..Default::default() },
                    )?,
                    CallKind::Terminate => run.terminate(
                        cx,
                        TerminateWorkflowExecutionRequest { identity, reason, ..Default::default() },
                    )?,
                }
                Ok(Answer::Done)
            }
            None => Ok(Answer::Done),
        }
    }
}

impl Schedule {
    pub fn has_commands(&self) -> bool {
        let has_call =
            self.progress.running.as_ref().is_some_and(|running| running.pending_call() != CallKind::None);
        !self.is_deleted && (has_call || self.progress.has_more || !self.starts.is_empty())
    }

    pub fn commands(&self, cx: &Context) -> Vec<ScheduleCommand> {
        let command =
            |action_id, job| ScheduleCommand { schedule_id: self.definition.id.clone(), action_id, job };
        let encode = |request: StartWorkflowExecutionRequest| Bytes::from(request.encode_to_vec());
        let mut commands = Vec::new();
        // Only the workflow that the schedule tracks inherits anything, so the others share one template.
        let mut plain = None;
        for action in self.starts.iter() {
            let template = if self.is_running(action.id) {
                encode(StartWorkflowExecutionRequest {
                    last_completion_result: self.last_completion.result.clone(),
                    continued_failure: self.last_completion.failure.clone(),
                    ..self.definition.template()
                })
            } else {
                plain.get_or_insert_with(|| encode(self.definition.template())).clone()
            };
            let request_id = self.definition.request_id(action.id);
            commands.push(command(
                action.id,
                Some(Job::Start(Start { action: action.clone(), request_id, template })),
            ));
        }
        if let Some(running) =
            self.progress.running.as_ref().filter(|running| running.pending_call() != CallKind::None)
            && let Some(execution) = running.execution.clone()
        {
            let Running { pending_call: kind, is_unconfirmed, .. } = *running;
            let job = Some(Job::Call(Call { execution, kind, asked_at: cx.now, is_unconfirmed }));
            commands.push(command(running.action_id, job));
        }
        if self.progress.has_more {
            commands.push(command(0, None));
        }
        commands
    }

    fn is_running(&self, action_id: u64) -> bool {
        self.progress.running.as_ref().is_some_and(|running| running.action_id == action_id)
    }

    pub fn acknowledge(&mut self, cx: &Context, command: ScheduleCommand, answer: Answer) {
        match command.job {
            Some(Job::Start(Start { action, .. })) if self.starts.get(&action.id).is_some() => {
                self.record(cx, action, answer)
            }
            Some(Job::Call(_)) if self.is_running(command.action_id) && answer == Answer::Gone => {
                self.progress.running = None
            }
            Some(Job::Call(call)) if self.is_running(command.action_id) => {
                let Some(running) = &mut self.progress.running else { return };
                running.open_at = call.asked_at;
                if running.pending_call() <= call.kind() {
                    running.set_pending_call(CallKind::None);
                }
            }
            _ => {}
        }
    }

    #[expect(deprecated, reason = "no other field can say why nothing starts")]
    fn record(&mut self, cx: &Context, action: Action, answer: Answer) {
        self.starts.remove(&action.id);
        let running = self.progress.running.take_if(|running| running.action_id == action.id);
        match answer {
            Answer::Started { run_id, at, is_gone } => {
                let execution =
                    Some(WorkflowExecution { workflow_id: action.workflow_id, run_id: run_id.into() });
                if let Some(running) = running.filter(|_| !is_gone) {
                    self.progress.running = Some(Running { execution: execution.clone(), ..running });
                }
                let info = &mut *self.info;
                info.action_count += 1;
                info.invalid_schedule_error.clear();
                info.recent_actions.push(ScheduleActionResult {
                    schedule_time: action.actual.wire(),
                    actual_time: at.wire(),
                    start_workflow_result: execution,
                    start_workflow_status: WorkflowExecutionStatus::Running.into(),
                });
                info.recent_actions.drain(..info.recent_actions.len().saturating_sub(RECENT_ACTIONS));
            }
            Answer::Refused(cause) => {
                let text = format!("the schedule could not start {:?}: {cause}", action.workflow_id);
                cx.warn(text.clone());
                self.pause_on_failure(format!("paused because {text}"));
                self.info.invalid_schedule_error = text;
            }
            Answer::IdIsTaken | Answer::Gone | Answer::Done => self.info.overlap_skipped += 1,
        }
    }

    /// An error means that the report should come again.
    pub fn take_ending(&mut self, ending: Ending) -> Result<()> {
        let Some(action_id) = self.action_of(&ending) else { return Ok(()) };
        // A run is kept until its report is taken. So it is there to recognise a repeat of its start.
        if self.starts.get(&action_id).is_some() {
            return Err(Error::Unavailable("the start has yet to be recorded".into()));
        }
        for recent in &mut self.info.recent_actions {
            if recent.start_workflow_result.as_ref().is_some_and(|run| run.run_id == ending.first_run_id.0) {
                recent.set_start_workflow_status(ending.status);
            }
        }
        let Some(running) = self.progress.running.take_if(|running| running.action_id == action_id) else {
            return Ok(());
        };
        if ending.status == WorkflowExecutionStatus::Completed {
            self.last_completion.result = ending.result;
            self.last_completion.failure = None;
        } else if let Some(failure) = ending.failure {
            let id = running.execution.unwrap_or_default().workflow_id;
            self.pause_on_failure(match ending.status {
                WorkflowExecutionStatus::TimedOut => format!("paused due to workflow timeout: {id}"),
                _ => format!("paused due to workflow failure: {id}: {}", failure.message),
            });
            self.last_completion.failure = Some(failure);
        }
        Ok(())
    }

    /// Gives nothing if an earlier schedule with this id started the workflow.
    fn action_of(&self, ending: &Ending) -> Option<u64> {
        let suffix = ending.request_id.strip_prefix(&self.definition.seed);
        if let Some(action_id) = suffix.and_then(|suffix| suffix.strip_prefix('-')?.parse().ok()) {
            return Some(action_id);
        }
        // An imported run does not know its action.
        let running = self.progress.running.as_ref()?;
        (running.execution.as_ref()?.run_id == ending.first_run_id.0).then_some(running.action_id)
    }

    fn pause_on_failure(&mut self, mut notes: String) {
        if self.definition.policies.pause_on_failure && !self.state.paused {
            // An update sends the notes back, so they must pass its check.
            notes.truncate(notes.floor_char_boundary(NOTES_BYTES_MAX));
            self.set_paused(true, notes);
        }
    }
}
