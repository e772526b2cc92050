//! Takes one run through its history, a workflow task at a time.
//!
//! In each task the code first sees every new event, and runs until it stalls. Then updates and the
//! results of local activities arrive one by one, each followed by another stall. Each of those leaves
//! an event behind the task, in order, so replay can read ahead and deliver them at the same points.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use tracing::Dispatch;

use super::executor::{self, settle};
use super::ledger::{self, LOCAL_ACTIVITY, LocalRequest, OpId, OpKind, PATCH, SIDE_EFFECT, Step, mismatch};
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
    began: bool,
    /// Updates that a reset carried over. History holds their requests, and no message repeats them.
    admitted: BTreeMap<i64, update::Request>,
    /// The last task that the code ran in before the present one.
    previous_task: i64,
    /// The last event that could change the run, unlike those that schedule and complete tasks.
    last_news: i64,
    /// Riding on the present task, to be answered when it ends.
    queries: HashMap<String, api::WorkflowQuery>,
}

pub enum Progress {
    Finished(Completion),
    /// Holds those that the worker has yet to begin.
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
            began: false,
            admitted: BTreeMap::new(),
            previous_task: 0,
            last_news: 0,
            queries: HashMap::new(),
        }
    }

    /// Repeats the completed tasks among `events`, checking the code against them.
    pub fn replay(&mut self, events: &[HistoryEvent]) -> Result<(), Fault> {
        self.enter(true, |run| {
            let seen = events.partition_point(|event| event.event_id <= run.last_event_id);
            (seen..events.len()).try_for_each(|index| run.read(&events[index], &events[index + 1..]))?;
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
        self.enter(false, |run| {
            run.activate(started, TaskFacts::default())?;
            updates::deliver_new(run.admitted.range(run.previous_task..), messages)
        })?;
        Ok(self.progress())
    }

    pub fn finish_local_activity(&mut self, op: OpId, outcome: Outcome) -> Result<Progress, Fault> {
        self.enter(false, |_| deliver_local_result(op, outcome))?;
        Ok(self.progress())
    }

    /// Ends the task, even if local activities are running.
    pub fn finish_task(&mut self) -> Completion {
        let queries = std::mem::take(&mut self.queries);
        let query_results = queries.into_iter().map(|(id, query)| (id, self.query(&query))).collect();
        let scope = self.scope.as_mut().expect("the run was left");
        if scope.ledger.closed {
            self.span.in_scope(|| warn_of_loose_ends(scope));
        }
        Completion {
            commands: scope.ledger.take_commands(),
            messages: std::mem::take(&mut scope.messages),
            query_results,
            closed: scope.ledger.closed,
            unfinished: scope.ledger.awaits_local_activity(),
        }
    }

    fn progress(&mut self) -> Progress {
        let ledger = &mut self.scope.as_mut().expect("the run was left").ledger;
        ledger.local_requests.retain(|request| !request.unwanted.is_cancelled());
        if ledger.awaits_local_activity() {
            return Progress::AwaitsLocalActivities(std::mem::take(&mut ledger.local_requests));
        }
        Progress::Finished(self.finish_task())
    }

    pub fn query(&mut self, query: &api::WorkflowQuery) -> api::WorkflowQueryResult {
        let answer = self.enter(false, |_| {
            let handlers = scope::with(|scope| scope.handlers.queries.clone());
            Ok(match handlers.get(query.query_type.as_str()) {
                Some(handler) => scope::read_only(|| handler(query.query_args.clone())),
                None => Err(Error::unknown("query", &query.query_type, handlers.keys())),
            })
        });
        let mut result = api::WorkflowQueryResult::default();
        match answer.unwrap_or_else(|fault| Err(Error::new(fault.message))) {
            Ok(answer) => {
                (result.result_type, result.answer) = (api::QueryResultType::Answered.into(), answer)
            }
            Err(error) => {
                let failure = self.scope.as_ref().expect("the run was left").converter.encode_error(error);
                result.set_result_type(api::QueryResultType::Failed);
                (result.error_message, result.failure) = (failure.message.clone(), Some(failure));
            }
        }
        result
    }

    /// Forgets the last task, which the server discarded and whose event ids it will use again.
    /// Returns false if the task left a trace, in which case the run must be rebuilt.
    pub fn discard_task(&mut self, back_to_event_id: i64) -> bool {
        let scope = self.scope.as_mut().expect("the run was left");
        (self.last_event_id, scope.task.started_event_id) = (back_to_event_id, back_to_event_id);
        back_to_event_id == self.previous_task
            && self.last_news < back_to_event_id
            && !scope.executor.progressed
    }

    /// Makes the run the thread's current one, and turns a panic in its code into a fault.
    fn enter<T>(
        &mut self,
        silent: bool,
        action: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let _span = self.span.clone().entered();
        let _silence = silent.then(|| tracing::dispatcher::set_default(&SILENCE));
        CURRENT.set(self.scope.take());
        scope::with(|scope| scope.executor.enter());
        threads::swap_site(self.last_site);
        let result = fault::catch(|| action(self));
        executor::leave();
        (self.scope, self.last_site) = (CURRENT.take(), threads::swap_site(None));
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
                self.last_news = id;
                self.admitted.insert(id, admitted.request.clone().unwrap_or_default());
            }
            Some(attributes) => {
                self.last_news = id;
                match Step::of_event(attributes) {
                    Some(step) => scope::with(|scope| confirm(scope, id, &step))?,
                    None => events::apply(id, attributes)?,
                }
            }
            None if event.worker_may_ignore => {}
            None => return Err(Fault::new(format!("event {id} is of a kind that this SDK does not know"))),
        }
        Ok(())
    }

    fn replay_task(&mut self, started: &HistoryEvent, later: &[HistoryEvent]) -> Result<(), Fault> {
        let recorded =
            || later.iter().take_while(|event| event.event_type() != EventType::WorkflowTaskScheduled);
        let mut facts = TaskFacts { replaying: true, ..TaskFacts::default() };
        let markers = || {
            recorded().filter_map(|event| match &event.attributes {
                Some(Event::MarkerRecordedEventAttributes(it)) => {
                    Some((Step::marker(&it.marker_name, &it.details), it))
                }
                _ => None,
            })
        };
        for (step, marker) in markers() {
            if step.is_patch() {
                facts.patches.insert(step.name);
            } else if step.kind == SIDE_EFFECT {
                facts.side_effects.push_back(marker.details.get("value").cloned());
            }
        }
        self.activate(started, facts)?;
        updates::deliver_recorded(&self.admitted, recorded())?;
        for (_, marker) in markers().filter(|(step, _)| step.kind == LOCAL_ACTIVITY) {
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

    fn activate(&mut self, started: &HistoryEvent, mut facts: TaskFacts) -> Result<(), Fault> {
        if let Some(Event::WorkflowTaskStartedEventAttributes(attributes)) = &started.attributes {
            facts.history_bytes = attributes.history_size_bytes;
            facts.continue_as_new_suggested = attributes.suggest_continue_as_new;
            facts.upgrade_available = attributes.target_worker_deployment_version_changed;
        }
        (facts.started_event_id, facts.time) = (started.event_id, Some(api::time(started.event_time)));
        scope::with(|scope| {
            self.previous_task = std::mem::replace(&mut scope.task, facts).started_event_id;
            scope.executor.progressed = false;
            scope.ledger.issue_due();
        });
        if !std::mem::replace(&mut self.began, true) {
            self.spawn_main()?;
        }
        settle()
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
        let _ = self.enter(true, |_| {
            let owned = scope::with(|scope| {
                (scope.ledger.closed, scope.task.replaying) = (true, true);
                std::mem::take(&mut scope.handlers)
            });
            executor::drop_tasks();
            drop(owned);
            drop(scope::with(|scope| std::mem::take(&mut scope.states)));
            Ok(())
        });
    }
}

fn confirm(scope: &mut Scope, event_id: i64, recorded: &Step) -> Result<(), Fault> {
    if !recorded.is_patch() {
        scope.ledger.confirm(event_id, recorded)
    } else if recorded.kind == PATCH && scope.patches.get(&recorded.name) != Some(&true) {
        let code = format!("did not check it (see `deprecate_patch`) and {}", scope.ledger.idleness());
        Err(mismatch(event_id, recorded, code))
    } else {
        Ok(())
    }
}

/// Ignores a result that the code does not wait for. In replay, its marker then fails to match.
fn deliver_local_result(id: OpId, outcome: Outcome) -> Result<(), Fault> {
    let wanted = scope::with(|scope| {
        let op = scope.ledger.ops.get(&id).filter(|_| !scope.ledger.closed)?;
        let (OpKind::Local { name, running: Some(_) }, site) = (&op.kind, op.site) else { return None };
        let texts = [("name", *name), ("id", &id.0.to_string())];
        let mut marker = ledger::marker(LOCAL_ACTIVITY, &texts, outcome.as_ref().ok().cloned().flatten());
        marker.failure = outcome.as_ref().err().map(|error| scope.converter.encode_error(error.clone()));
        scope.ledger.issue(marker, None, site);
        // Only what the marker holds can be given again in replay.
        scope.ledger.resolve(id, outcome.map_err(|error| Error::from_failure(*error.failure)));
        Some(())
    });
    wanted.map_or(Ok(()), |()| settle())
}

fn warn_of_loose_ends(scope: &Scope) {
    for (name, unread) in scope.signals.iter().filter(|(_, unread)| !unread.is_empty()) {
        tracing::warn!(name, count = unread.len(), "the workflow ended with unread signals");
    }
    if scope.updates_running > 0 {
        tracing::warn!(count = scope.updates_running, "the workflow ended before its updates finished");
    }
}
