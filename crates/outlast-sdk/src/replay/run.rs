//! Takes one run through its history, a workflow task at a time.
//!
//! In each task the code first sees every new event, and runs until it stalls. Then updates and the
//! results of local activities arrive one by one, each followed by another stall. Each of those leaves
//! an event behind the task, in order, so replay can read ahead and deliver them at the same points.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use tracing::Dispatch;

use super::executor::{self, run_until_stalled};
use super::ledger::{
    self, CommandKey, LOCAL_ACTIVITY, LocalRequest, Op, OpId, OpKind, PATCH, SIDE_EFFECT, mismatch,
};
use super::scope::{self, CURRENT, Scope, TaskFacts};
use super::{Fault, Outcome, Site, Workflows, events, fault, threads, updates};
use crate::api::{self, Event, EventType, HistoryEvent, update};
use crate::data::Converter;
use crate::{Error, Result};

/// Registered like a real subscriber, or `tracing` would cache "never" for lines first met in replay.
static SILENCE: LazyLock<Dispatch> =
    LazyLock::new(|| Dispatch::new(tracing::subscriber::NoSubscriber::new()));

pub struct Run {
    /// Lent to the thread while the run is entered.
    scope: Option<Box<Scope>>,
    workflows: Arc<Workflows>,
    span: tracing::Span,
    last_site: Option<Site>,
    last_event_id: i64,
    has_begun: bool,
    /// Updates that a reset carried over. History holds their requests, and no message repeats them.
    admitted: BTreeMap<i64, update::Request>,
    /// The start of the last task that the code ran in before the present one.
    previous_started_event_id: i64,
    /// The last event that could change the run, unlike those that schedule and complete tasks.
    last_change_event_id: i64,
    /// The queries that came with the present task, to be answered when it ends.
    queries: HashMap<String, api::WorkflowQuery>,
}

/// What becomes of the lines that workflow code logs.
#[derive(PartialEq)]
enum Logs {
    Shown,
    Silenced,
}

/// How far a workflow task has got.
pub enum Progress {
    Finished(Completion),
    /// Holds the local activities that the worker has yet to begin.
    AwaitsLocalActivities(Vec<LocalRequest>),
}

/// The answer to a workflow task.
pub struct Completion {
    pub commands: Vec<api::Command>,
    pub messages: Vec<api::Message>,
    pub query_results: HashMap<String, api::WorkflowQueryResult>,
    pub closed: bool,
    /// Local activities are still running, so another task must follow at once.
    pub unfinished: bool,
}

impl Run {
    pub fn new(workflows: Arc<Workflows>, converter: Converter, workflow_id: String) -> Self {
        let span = tracing::info_span!("workflow", id = workflow_id);
        let mut scope = Box::new(Scope { converter, ..Scope::default() });
        scope.info.workflow_id = workflow_id;
        Self {
            scope: Some(scope),
            workflows,
            span,
            last_site: None,
            last_event_id: 0,
            has_begun: false,
            admitted: BTreeMap::new(),
            previous_started_event_id: 0,
            last_change_event_id: 0,
            queries: HashMap::new(),
        }
    }

    /// Repeats the completed tasks among `events`, checking the code against them.
    pub fn replay(&mut self, events: &[HistoryEvent]) -> Result<(), Fault> {
        self.enter(Logs::Silenced, |run| {
            let seen = events.partition_point(|event| event.event_id <= run.last_event_id);
            for index in seen..events.len() {
                run.read(&events[index], &events[index + 1..])?;
            }
            scope::with(|scope| scope.ledger.expect_no_more(run.last_event_id))
        })
    }

    /// Replays `events`, then runs the code in the task that the last of them starts.
    pub fn start_task(
        &mut self,
        events: &[HistoryEvent],
        messages: Vec<api::Message>,
        queries: HashMap<String, api::WorkflowQuery>,
    ) -> Result<Progress, Fault> {
        self.queries = queries;
        self.replay(events)?;
        let Some(started) =
            events.last().filter(|event| event.event_type() == EventType::WorkflowTaskStarted)
        else {
            return Err(Fault::new("the task's history does not end with its start"));
        };
        self.enter(Logs::Shown, |run| {
            run.activate(started, TaskFacts::default())?;
            updates::deliver_new(run.admitted.range(run.previous_started_event_id..), messages)
        })?;
        Ok(self.progress())
    }

    pub fn finish_local_activity(&mut self, op: OpId, outcome: Outcome) -> Result<Progress, Fault> {
        self.enter(Logs::Shown, |_| deliver_local_result(op, outcome))?;
        Ok(self.progress())
    }

    /// Ends the task, even if local activities are running.
    pub fn finish_task(&mut self) -> Completion {
        let queries = std::mem::take(&mut self.queries);
        let query_results = queries.into_iter().map(|(id, query)| (id, self.query(&query))).collect();
        let span = self.span.clone();
        let scope = self.scope();
        if scope.ledger.closed {
            span.in_scope(|| warn_of_unhandled_messages(scope));
        }
        Completion {
            commands: scope.ledger.take_commands(),
            messages: std::mem::take(&mut scope.messages),
            query_results,
            closed: scope.ledger.closed,
            unfinished: scope.ledger.awaits_local_activity(),
        }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scope.as_mut().expect("the run is not entered")
    }

    fn progress(&mut self) -> Progress {
        let ledger = &mut self.scope().ledger;
        ledger.local_requests.retain(|request| !request.unwanted.is_cancelled());
        if ledger.awaits_local_activity() {
            return Progress::AwaitsLocalActivities(std::mem::take(&mut ledger.local_requests));
        }
        Progress::Finished(self.finish_task())
    }

    pub fn query(&mut self, query: &api::WorkflowQuery) -> api::WorkflowQueryResult {
        let answer = self.enter(Logs::Shown, |_| {
            let handlers = scope::with(|scope| scope.handlers.queries.clone());
            Ok(match handlers.get(query.query_type.as_str()) {
                Some(handler) => scope::read_only(|| handler(query.query_args.clone())),
                None => Err(Error::unknown("query", &query.query_type, handlers.keys())),
            })
        });
        match answer.unwrap_or_else(|fault| Err(Error::new(fault.message))) {
            Ok(answer) => api::WorkflowQueryResult {
                result_type: api::QueryResultType::Answered.into(),
                answer,
                ..Default::default()
            },
            Err(error) => api::failed_query(self.scope().converter.encode_error(error)),
        }
    }

    /// Forgets the last task, which the server discarded and whose event ids it will use again.
    /// Returns false if the task left a trace, in which case the run must be rebuilt.
    pub fn discard_task(&mut self, back_to_event_id: i64) -> bool {
        self.last_event_id = back_to_event_id;
        self.scope().task.started_event_id = back_to_event_id;
        back_to_event_id == self.previous_started_event_id
            && self.last_change_event_id < back_to_event_id
            && !self.scope().executor.progressed
    }

    /// Makes the run the thread's current one, and turns a panic in its code into a fault.
    fn enter<T>(
        &mut self,
        logs: Logs,
        action: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let _span = self.span.clone().entered();
        let _silence = (logs == Logs::Silenced).then(|| tracing::dispatcher::set_default(&SILENCE));
        CURRENT.set(self.scope.take());
        scope::with(|scope| scope.executor.enter());
        threads::swap_site(self.last_site);
        let result = fault::catch(|| action(self));
        executor::leave();
        self.scope = CURRENT.take();
        self.last_site = threads::swap_site(None);
        result?
    }

    fn read(&mut self, event: &HistoryEvent, later: &[HistoryEvent]) -> Result<(), Fault> {
        let id = event.event_id;
        if id != self.last_event_id + 1 {
            return Err(Fault::new(format!("the history jumps from event {} to {id}", self.last_event_id)));
        }
        self.last_event_id = id;
        match &event.attributes {
            Some(Event::WorkflowTaskStartedEventAttributes(_)) => {
                scope::with(|scope| scope.ledger.expect_no_more(id))?;
                // A task that failed or timed out had no effect. Its events carry over to the next.
                if later.first().is_some_and(|next| next.event_type() == EventType::WorkflowTaskCompleted) {
                    self.replay_task(event, &later[1..])?;
                }
            }
            Some(Event::WorkflowTaskScheduledEventAttributes(_)) => {
                scope::with(|scope| scope.ledger.expect_no_more(id))?;
            }
            Some(Event::WorkflowTaskCompletedEventAttributes(_)) => {}
            Some(Event::WorkflowExecutionUpdateAdmittedEventAttributes(admitted)) => {
                self.last_change_event_id = id;
                self.admitted.insert(id, admitted.request.clone().unwrap_or_default());
            }
            Some(attributes) => {
                self.last_change_event_id = id;
                match CommandKey::of_event(attributes) {
                    Some(key) => scope::with(|scope| confirm(scope, id, &key))?,
                    None => events::apply(id, attributes)?,
                }
            }
            None if event.worker_may_ignore => {}
            None => return Err(Fault::new(format!("event {id} is of a kind that this SDK does not know"))),
        }
        Ok(())
    }

    fn replay_task(&mut self, started: &HistoryEvent, later: &[HistoryEvent]) -> Result<(), Fault> {
        let next_task = later.iter().position(|event| event.event_type() == EventType::WorkflowTaskScheduled);
        let recorded = &later[..next_task.unwrap_or(later.len())];
        let mut facts = TaskFacts { replaying: true, ..TaskFacts::default() };
        for (key, marker) in markers(recorded) {
            if key.is_patch() {
                facts.patches.insert(key.name);
            } else if key.kind == SIDE_EFFECT {
                facts.side_effects.push_back(marker.details.get("value").cloned());
            }
        }
        self.activate(started, facts)?;
        updates::deliver_recorded(&self.admitted, recorded.iter())?;
        for (_, marker) in markers(recorded).filter(|(key, _)| key.kind == LOCAL_ACTIVITY) {
            let op = OpId(ledger::marker_text(&marker.details, "id").parse().unwrap_or_default());
            let outcome = match marker.failure.clone() {
                None => Ok(marker.details.get("value").cloned()),
                failure => Err(scope::converter().decode_error(failure).map_err(Fault::new)?),
            };
            deliver_local_result(op, outcome)?;
        }
        scope::with(|scope| scope.messages.clear());
        Ok(())
    }

    /// Runs the code in the task that `started` began, until it stalls.
    fn activate(&mut self, started: &HistoryEvent, mut facts: TaskFacts) -> Result<(), Fault> {
        if let Some(Event::WorkflowTaskStartedEventAttributes(attributes)) = &started.attributes {
            facts.history_bytes = attributes.history_size_bytes;
            facts.continue_as_new_suggested = attributes.suggest_continue_as_new;
            facts.upgrade_available = attributes.target_worker_deployment_version_changed;
        }
        facts.started_event_id = started.event_id;
        facts.time = Some(api::time(started.event_time));
        scope::with(|scope| {
            self.previous_started_event_id = scope.task.started_event_id;
            scope.task = facts;
            scope.executor.progressed = false;
            scope.ledger.issue_due_cancellations();
        });
        if !self.has_begun {
            self.has_begun = true;
            self.spawn_main()?;
        }
        run_until_stalled()
    }

    fn spawn_main(&self) -> Result<(), Fault> {
        let (name, input) = scope::with(|scope| (scope.info.name.clone(), scope.start.input.take()));
        let Some((main, site)) = self.workflows.0.get(name.as_str()).cloned() else {
            return Err(Fault::new(Error::unknown("workflow", &name, self.workflows.0.keys())));
        };
        let task = async move {
            let outcome = main(input).await;
            let site = threads::last_site().unwrap_or(site);
            scope::with(|scope| match outcome {
                Ok(result) => scope.close(api::CompleteWorkflowExecutionCommandAttributes { result }, site),
                Err(error) if scope.cancelled && error.is_cancelled() => {
                    scope.close(api::CancelWorkflowExecutionCommandAttributes::default(), site);
                }
                Err(error) => {
                    let failure = Some(scope.converter.encode_error(error));
                    scope.close(api::FailWorkflowExecutionCommandAttributes { failure }, site);
                }
            });
        };
        scope::with(|scope| scope.executor.spawn(site, task));
        Ok(())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Eviction is no part of the workflow's life: nothing that destructors do here may be seen.
        let _ = self.enter(Logs::Silenced, |_| {
            // The handlers are taken out and then dropped, since their destructors may use the scope.
            let handlers = scope::with(|scope| {
                scope.ledger.closed = true;
                scope.task.replaying = true;
                std::mem::take(&mut scope.handlers)
            });
            executor::drop_tasks();
            drop(handlers);
            drop(scope::with(|scope| std::mem::take(&mut scope.states)));
            Ok(())
        });
    }
}

fn markers(
    events: &[HistoryEvent],
) -> impl Iterator<Item = (CommandKey, &api::MarkerRecordedEventAttributes)> {
    events.iter().filter_map(|event| match &event.attributes {
        Some(Event::MarkerRecordedEventAttributes(marker)) => {
            Some((CommandKey::marker(&marker.marker_name, &marker.details), marker))
        }
        _ => None,
    })
}

/// Checks that the code issued the command which made an event. A patch need only have been checked.
fn confirm(scope: &mut Scope, event_id: i64, recorded: &CommandKey) -> Result<(), Fault> {
    if !recorded.is_patch() {
        return scope.ledger.confirm(event_id, recorded);
    }
    let took_new_path = scope.patches.get(&recorded.name) == Some(&true);
    if recorded.kind == PATCH && !took_new_path {
        let code =
            format!("did not check it (see `deprecate_patch`) and {}", scope.ledger.what_the_code_did());
        return Err(mismatch(event_id, recorded, code));
    }
    Ok(())
}

/// Ignores a result that the code does not wait for. In replay, its marker then fails to match.
fn deliver_local_result(id: OpId, outcome: Outcome) -> Result<(), Fault> {
    let is_awaited = scope::with(|scope| record_local_result(scope, id, outcome));
    if is_awaited { run_until_stalled() } else { Ok(()) }
}

/// Issues the result's marker and ends the operation. Returns false if the code does not wait for it.
fn record_local_result(scope: &mut Scope, id: OpId, outcome: Outcome) -> bool {
    if scope.ledger.closed {
        return false;
    }
    let Some(&Op { kind: OpKind::Local { name, running: Some(_) }, site, .. }) = scope.ledger.ops.get(&id)
    else {
        return false;
    };
    let (value, failure) = match &outcome {
        Ok(value) => (value.clone(), None),
        Err(error) => (None, Some(scope.converter.encode_error(error.clone()))),
    };
    let mut marker = ledger::marker(LOCAL_ACTIVITY, &[("name", name), ("id", &id.0.to_string())], value);
    marker.failure = failure;
    scope.ledger.issue(marker, None, site);
    // Only what the marker holds can be given again in replay, so an error loses its gRPC code.
    scope.ledger.resolve(id, outcome.map_err(|error| Error::from_failure(*error.failure)));
    true
}

fn warn_of_unhandled_messages(scope: &Scope) {
    for (name, unread) in scope.signals.iter().filter(|(_, unread)| !unread.is_empty()) {
        tracing::warn!(name, count = unread.len(), "the workflow ended with unread signals");
    }
    if scope.updates_running > 0 {
        tracing::warn!(count = scope.updates_running, "the workflow ended before its updates finished");
    }
}
