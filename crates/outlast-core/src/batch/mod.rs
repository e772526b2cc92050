//! A batch: one action, done at a steady rate to every run that a query finds or a list names.
//!
//! It takes its targets a page at a time, and stores each page before it acts on any of it. After a
//! crash, only the round that was under way is done again. A page goes stale as it waits, so the query
//! is judged again in the step that acts on a run.

mod action;
mod reset;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

pub use action::Action;
use outlast_proto::api::*;
use prost::Message;
pub use reset::Reset;

use crate::namespace::Namespace;
use crate::run::Run;
use crate::schema::batch::Progress;
pub use crate::schema::batch::{Order, Page, Target};
use crate::search::{Filter, Query, VisibilityRecord};
use crate::state::{self, Part, Tracked};
use crate::{
    Change, Context, Entity, Error, Execution, Kind, OwnedRunId, Result, RowId, RunId, Time, require,
    validate,
};

const ROUNDS_PER_SECOND: f64 = 10.0;
/// So that a round's share of a commit is small, and a stop is prompt.
const ROUND_TARGETS_MAX: usize = 100;
const OPERATIONS_PER_SECOND_MIN: f64 = 1e-6;

#[derive(Default)]
pub struct Batch {
    row_id: RowId,
    order: Tracked<Order>,
    page: Tracked<Page>,
    progress: Tracked<Progress>,
}

impl Order {
    pub fn action(&self) -> Result<Action> {
        let (action, _, _) = Action::of(&self.request, &self.request_id)?;
        Ok(action)
    }

    fn query(&self, cx: &Context) -> Result<Query> {
        Query::parse(&self.request.visibility_query, Run::ATTRIBUTE_SCHEMA, &cx.namespace, &cx.limits)
    }

    /// Whether the run matches the query at this moment. With no query, any does.
    pub fn selects(&self, cx: &Context, run: &Run) -> Result<bool> {
        Ok(self.query(cx)?.filter.matches(run.visibility().attributes()))
    }

    /// To a batch, a run that no longer matches is as good as gone.
    pub fn require_selected(&self, cx: &Context, run: &Run) -> Result<()> {
        if self.selects(cx, run)? { Ok(()) } else { Err(Error::not_found("the run no longer matches")) }
    }

    /// The order without its targets, which may be many.
    fn in_brief(&self) -> Self {
        let operation = self.request.operation.clone();
        let reason = self.request.reason.clone();
        let visibility_query = self.request.visibility_query.clone();
        let request =
            StartBatchOperationRequest { operation, reason, visibility_query, ..Default::default() };
        Self { request, request_id: self.request_id.clone(), ..Self::default() }
    }
}

impl Target {
    pub fn run_id(&self) -> RunId<'_> {
        RunId(&self.run_id)
    }

    pub fn first_run_id(&self) -> RunId<'_> {
        RunId(&self.first_run_id)
    }

    /// Gives the run's start time too.
    pub fn listed(visibility: &VisibilityRecord) -> Result<(Self, Time)> {
        let run = visibility.run_info(&Namespace::default())?;
        let WorkflowExecution { workflow_id, run_id } = run.execution.unwrap_or_default();
        let started_at = run.start_time.unwrap_or_default().into();
        let target = Self {
            workflow_id,
            run_id,
            first_run_id: run.first_run_id,
            was_closed: run.close_time.is_some(),
        };
        Ok((target, started_at))
    }

    /// Whether the target stands for its run's successors too. Those of a run that was listed as closed had their
    /// own chance to be listed.
    pub fn follows_chain(&self) -> bool {
        !self.first_run_id.is_empty() && !self.was_closed
    }
}

pub struct BatchCommand {
    pub job_id: String,
    pub work: Work,
    began_at: Time,
    /// How many targets the batch had done by then.
    done: i64,
}

pub enum Work {
    List {
        query: Query,
        page_token: Vec<u8>,
        /// The runs of a chain that began later are to be left out.
        cutoff: Time,
    },
    /// The targets may be done in any order: only closed runs that are to be deleted share a workflow id with another.
    Round(Box<Order>, Vec<Target>),
}

pub enum Answer {
    Listed(Page),
    Done { completed: i64, failed: i64 },
}

impl Batch {
    #[expect(deprecated, reason = "clients of Temporal 1.31 name their targets in `executions`")]
    pub fn new(cx: &Context, mut request: StartBatchOperationRequest) -> Result<Self> {
        validate::name(&cx.limits, "job_id", &request.job_id)?;
        validate::name(&cx.limits, "reason", &request.reason)?;
        let rate = request.max_operations_per_second;
        require!(rate >= 0.0, "max_operations_per_second is negative or not a number");
        let request_id = cx.new_id();
        let (action, kind, identity) = Action::of(&request, &request_id)?;
        validate::length(&cx.limits, "identity", &identity)?;
        action.check(cx)?;

        for WorkflowExecution { workflow_id: business_id, run_id } in request.executions.drain(..) {
            let r#type = ExecutionType::Workflow.into();
            request.target_executions.push(outlast_proto::api::Execution { r#type, business_id, run_id });
        }
        let mut batch = Self::default();
        for named in &request.target_executions {
            require!(
                matches!(named.r#type(), ExecutionType::Workflow | ExecutionType::Unspecified),
                "target_executions has one that is not a workflow"
            );
            validate::name(&cx.limits, "workflow_id", &named.business_id)?;
            validate::run_id("run_id", &named.run_id)?;
            let workflow_id = named.business_id.clone();
            let run_id = named.run_id.clone();
            batch.page.targets.push(Target { workflow_id, run_id, ..Default::default() });
        }
        require!(
            request.visibility_query.trim().is_empty() != request.target_executions.is_empty(),
            "exactly one of visibility_query and executions must be set"
        );
        batch.page.next = request.target_executions.is_empty().then(Vec::new);
        batch.progress.expected = batch.page.targets.len() as i64;
        batch.progress.due_at = cx.now;
        *batch.order = Order { request, request_id, kind: kind.into(), identity, started_at: cx.now };
        Ok(batch)
    }

    pub(crate) fn visibility(&self) -> VisibilityRecord {
        let Order { request, started_at, .. } = &*self.order;
        VisibilityRecord::new(
            &request.job_id,
            *started_at,
            self.progress.closed_at,
            self.info().encode_to_vec(),
        )
    }

    pub fn row_id(&self) -> RowId {
        self.row_id
    }

    pub fn is_running(&self) -> bool {
        self.progress.closed_at.is_none()
    }

    /// The query that finds the batch's targets, unless they were named. No run comes up twice, whatever is done to it.
    pub fn query(&self, cx: &Context) -> Result<Option<Query>> {
        if !self.order.request.target_executions.is_empty() {
            return Ok(None);
        }
        let parse = |text: &str| Query::parse(text, Run::ATTRIBUTE_SCHEMA, &cx.namespace, &cx.limits);
        let asked = self.order.query(cx)?;
        require!(
            asked.order.is_empty() && asked.group.is_none(),
            "a batch's query has no ORDER BY or GROUP BY"
        );
        // In order of id, a run's successor takes its place, so a chain is met once however it moves on.
        let scope = parse(match self.order.action()? {
            Action::Delete | Action::Reset(_) => "ORDER BY WorkflowId, StartTime DESC",
            _ => "CloseTime IS NULL ORDER BY WorkflowId",
        })?;
        Ok(Some(Query { filter: Filter::All(vec![asked.filter, scope.filter]), ..scope }))
    }

    pub fn expect_targets(&mut self, count: i64) {
        self.progress.expected = count;
    }

    /// What is to be done now.
    pub fn command(&mut self, cx: &Context) -> Option<BatchCommand> {
        if !self.is_running() || !cx.namespace.is_in_service() {
            return None;
        }
        let rest = &self.page.targets[self.progress.taken as usize..];
        if rest.is_empty() && self.page.next.is_none() {
            self.close(cx, None);
            return None;
        }
        if self.progress.due_at > cx.now {
            return None;
        }
        let work = match (rest, &self.page.next) {
            ([], Some(token)) => match self.query(cx) {
                Ok(query) => {
                    Work::List { query: query?, page_token: token.clone(), cutoff: self.order.started_at }
                }
                Err(error) => {
                    self.close(cx, Some(error.to_string()));
                    return None;
                }
            },
            _ => Work::Round(self.order.in_brief().into(), self.next_round(cx, rest)),
        };
        Some(BatchCommand {
            job_id: self.order.request.job_id.clone(),
            work,
            began_at: cx.now,
            done: self.done(),
        })
    }

    fn done(&self) -> i64 {
        self.progress.completed + self.progress.failed
    }

    /// A node that has lost the batch, and got it back, may answer a command that another node has since done.
    fn is_stale(&self, command: &BatchCommand) -> bool {
        let is_of_another_page = match &command.work {
            Work::List { page_token, .. } => self.page.next.as_ref() != Some(page_token),
            Work::Round(..) => false,
        };
        command.done != self.done() || is_of_another_page
    }

    /// A round ends before a workflow id comes up again, since its targets are done in any order.
    fn next_round(&self, cx: &Context, rest: &[Target]) -> Vec<Target> {
        let count = ((self.rate(cx) / ROUNDS_PER_SECOND) as usize).clamp(1, ROUND_TARGETS_MAX);
        let is_delete = matches!(self.order.action(), Ok(Action::Delete));
        let mut workflow_ids = BTreeSet::new();
        let round = rest.iter().take(count).take_while(|target| {
            (is_delete && target.was_closed) || workflow_ids.insert(&target.workflow_id)
        });
        round.cloned().collect()
    }

    fn rate(&self, cx: &Context) -> f64 {
        let asked = f64::from(self.order.request.max_operations_per_second);
        let rate = if asked > 0.0 { asked } else { cx.limits.batch_operations_per_second as f64 };
        rate.min(cx.limits.batch_operations_per_second_max as f64).max(OPERATIONS_PER_SECOND_MIN)
    }

    /// A round that was under way when the batch was stopped still counts.
    pub fn acknowledge(&mut self, cx: &Context, command: BatchCommand, answer: Answer) {
        if self.is_stale(&command) {
            return;
        }
        match answer {
            Answer::Done { completed, failed } => {
                let count = completed + failed;
                let is_running = self.is_running();
                let pause = Duration::from_secs_f64(count as f64 / self.rate(cx));
                let progress = &mut *self.progress;
                progress.completed += completed;
                progress.failed += failed;
                if is_running {
                    progress.taken += count as u32;
                    progress.due_at = command.began_at + pause;
                }
            }
            Answer::Listed(_) if !self.is_running() => {}
            Answer::Listed(mut page) => {
                // A run that has been closed sorts just after the place where it was.
                let last = self.page.targets.last();
                page.targets.retain(|target| last.is_none_or(|last| last.run_id != target.run_id));
                *self.page = page;
                self.progress.taken = 0;
            }
        }
    }

    pub fn stop(&mut self, cx: &Context, reason: String) -> Result<()> {
        validate::name(&cx.limits, "reason", &reason)?;
        if !self.is_running() {
            return Err(Error::not_found("the batch has ended already"));
        }
        self.close(cx, Some(reason));
        Ok(())
    }

    fn close(&mut self, cx: &Context, stop_reason: Option<String>) {
        assert!(self.is_running(), "a batch was closed twice");
        *self.page = Page::default();
        let closed_at = Some(cx.now);
        let due_at = cx.now + cx.namespace.retention();
        *self.progress = Progress { taken: 0, closed_at, due_at, stop_reason, ..*self.progress };
    }

    pub fn expire(&mut self, cx: &Context) {
        if let Some(closed_at) = self.progress.closed_at.filter(|_| self.progress.due_at <= cx.now) {
            let progress = &mut *self.progress;
            progress.due_at =
                crate::expiry::review(cx, closed_at, progress.due_at, &mut progress.was_kept_again);
            progress.is_expired = progress.due_at <= cx.now;
        }
    }

    fn state(&self) -> BatchOperationState {
        match self.progress.stop_reason {
            Some(_) => BatchOperationState::Failed,
            None if self.is_running() => BatchOperationState::Running,
            None => BatchOperationState::Completed,
        }
    }

    fn info(&self) -> BatchOperationInfo {
        BatchOperationInfo {
            job_id: self.order.request.job_id.clone(),
            state: self.state().into(),
            start_time: self.order.started_at.wire(),
            close_time: self.progress.closed_at.and_then(Time::wire),
            operation_type: self.order.kind,
        }
    }

    pub fn describe(&self) -> DescribeBatchOperationResponse {
        let BatchOperationInfo { job_id, state, start_time, close_time, operation_type } = self.info();
        let request = &self.order.request;
        let Progress { expected, completed, failed, .. } = &*self.progress;
        let is_total_known = self.state() == BatchOperationState::Completed;
        DescribeBatchOperationResponse {
            operation_type,
            job_id,
            state,
            start_time,
            close_time,
            total_operation_count: (completed + failed).max(if is_total_known { 0 } else { *expected }),
            complete_operation_count: *completed,
            failure_operation_count: *failed,
            identity: self.order.identity.clone(),
            reason: match &self.progress.stop_reason {
                Some(why) => format!("{} (stopped: {why})", request.reason),
                None => request.reason.clone(),
            },
            query: request.visibility_query.clone(),
            executions: request.target_executions.clone(),
        }
    }

    fn parts(&mut self) -> [&mut dyn Part; 3] {
        [&mut self.order, &mut self.page, &mut self.progress]
    }
}

impl Execution<Batch> {
    pub fn batch(&mut self) -> Result<&mut Batch> {
        self.found().ok_or_else(|| Error::not_found("there is no batch with this job id"))
    }

    /// A job id is used once, for as long as its batch is kept.
    pub fn start_batch(&mut self, cx: &Context, batch: Batch, running: i64) -> Result<()> {
        let limit = cx.limits.batches;
        if self.current.is_some() {
            let message = format!("the job id {:?} has been used already", batch.order.request.job_id);
            return Err(Error::AlreadyStarted {
                message,
                run_id: OwnedRunId::default(),
                request_id: String::new(),
            });
        }
        if running >= limit as i64 {
            let message = format!("the namespace has reached its limit of {limit} running batches");
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        self.next = Some(Box::new(batch));
        Ok(())
    }
}

impl Entity for Batch {
    const KIND: Kind = Kind::BATCH;

    fn restore(bytes: &[u8]) -> Result<Self> {
        let mut batch = Self::default();
        state::load(&mut batch.parts(), bytes)?;
        Ok(batch)
    }

    fn place(&mut self, row_id: RowId) {
        self.row_id = row_id;
    }

    fn is_changed(&mut self) -> bool {
        state::is_changed(&self.parts())
    }

    fn save(&mut self, may_patch: bool) -> Option<Change> {
        if !self.is_changed() {
            self.undo();
            return None;
        }
        let is_patch = may_patch && !self.page.is_changed();
        let has_closed = self.progress.before().closed_at != self.progress.closed_at;
        let visibility = (self.order.is_changed() || has_closed).then(|| self.visibility());
        let state = state::save(&mut self.parts(), is_patch);
        Some(Change { visibility, ..state.into() })
    }

    fn undo(&mut self) {
        state::undo(&mut self.parts());
    }

    fn next_deadline(&self) -> Option<Time> {
        Some(self.progress.due_at)
    }

    fn has_ended(&self) -> bool {
        !self.is_running()
    }

    fn is_deleted(&self) -> bool {
        self.progress.is_expired
    }
}
