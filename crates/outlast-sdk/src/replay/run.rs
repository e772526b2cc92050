//! Takes one run through its history, a workflow task at a time.
//!
//! In each task the code first sees every new event, and runs until it stalls. Then updates and the
//! results of local activities arrive one by one, each followed by another stall. Each of those leaves
//! an event behind the task, in order, so replay can read ahead and deliver them at the same points.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Once};

use prost::Message as _;
use tracing::Dispatch;

use super::executor::{self, FOREIGN_ADVICE, settle};
use super::ledger::{self, LOCAL_ACTIVITY, LocalRequest, OpId, OpKind, PATCH, SIDE_EFFECT, Step, mismatch};
use super::scope::{self, CURRENT, Scope, TaskFacts};
use super::threads::{self, PANIC_SITE};
use super::{Fault, Outcome, Site, Workflows};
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
#[derive(Default)]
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
        note_panic_sites();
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
            let mut requests: Vec<_> = run.admitted.split_off(&run.previous_task).into_iter().collect();
            run.admitted.extend(requests.clone());
            for message in messages {
                let request =
                    update::Request::decode(&*message.body.unwrap_or_default().value).map_err(Fault::new)?;
                if !requests.iter().any(|(_, known)| update_id(known) == update_id(&request)) {
                    let event_id = match message.sequencing_id {
                        Some(api::SequencingId::EventId(event_id)) => event_id,
                        _ => started.event_id - 1,
                    };
                    requests.push((event_id, request));
                }
            }
            requests.into_iter().try_for_each(|(event_id, request)| deliver_update(request, event_id, false))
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
        let result = catch_unwind(AssertUnwindSafe(|| action(self)));
        executor::leave();
        (self.scope, self.last_site) = (CURRENT.take(), threads::swap_site(None));
        result.unwrap_or_else(|panic| Err(fault_of(panic)))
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
                    None => super::events::apply(id, attributes)?,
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
        for event in recorded() {
            if let Some(Event::MarkerRecordedEventAttributes(marker)) = &event.attributes {
                match Step::marker(&marker.marker_name, &marker.details) {
                    step if step.is_patch() => drop(facts.patches.insert(step.name)),
                    Step { kind: SIDE_EFFECT, .. } => {
                        facts.side_effects.push_back(marker.details.get("value").cloned())
                    }
                    _ => {}
                }
            }
        }
        self.activate(started, facts)?;
        for event in recorded() {
            match &event.attributes {
                Some(Event::WorkflowExecutionUpdateAcceptedEventAttributes(accepted)) => {
                    let admitted =
                        || self.admitted.values().find(|it| update_id(it) == accepted.protocol_instance_id);
                    let request = accepted.accepted_request.as_ref().or_else(admitted).cloned();
                    deliver_update(request.unwrap_or_default(), event.event_id, true)?;
                }
                Some(Event::MarkerRecordedEventAttributes(marker))
                    if marker.marker_name == LOCAL_ACTIVITY =>
                {
                    let op = OpId(ledger::marker_text(&marker.details, "id").parse().unwrap_or_default());
                    let outcome = match marker.failure.clone() {
                        None => Ok(marker.details.get("value").cloned()),
                        failure => Err(scope::converter().decode_error(failure).map_err(Fault::new)?),
                    };
                    // If the code did not ask for it, matching says so when it reaches the marker.
                    if !deliver_local_result(op, outcome)? {
                        break;
                    }
                }
                _ => {}
            }
        }
        scope::with(|scope| scope.messages.clear());
        Ok(())
    }

    fn activate(&mut self, started: &HistoryEvent, mut facts: TaskFacts) -> Result<(), Fault> {
        if let Some(Event::WorkflowTaskStartedEventAttributes(attributes)) = &started.attributes {
            facts.history_bytes = attributes.history_size_bytes;
            facts.continue_as_new_suggested = attributes.suggest_continue_as_new;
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

/// Returns false if the code no longer waits for this result.
fn deliver_local_result(id: OpId, outcome: Outcome) -> Result<bool, Fault> {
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
    wanted.map_or(Ok(false), |()| settle().map(|()| true))
}

/// A replayed update was accepted once, so its validator has no say.
fn deliver_update(request: update::Request, event_id: i64, replayed: bool) -> Result<(), Fault> {
    if scope::with(|scope| scope.ledger.closed) {
        return Ok(());
    }
    let (id, input) = (update_id(&request).to_owned(), request.input.clone().unwrap_or_default());
    let (converter, handlers) =
        scope::with(|scope| (scope.converter.clone(), scope.handlers.updates.clone()));
    let prepare = || {
        let (handler, site) = handlers
            .get(input.name.as_str())
            .ok_or_else(|| Error::unknown("update", &input.name, handlers.keys()))?;
        let arguments = converter.open_all(input.args)?;
        Ok((scope::read_only(|| handler(arguments, !replayed))?, *site))
    };
    let prepared = catch_unwind(AssertUnwindSafe(prepare));
    let (work, site) = match prepared.unwrap_or_else(|panic| Err(Error::new(fault_of(panic).message))) {
        Ok(prepared) => prepared,
        Err(error) if replayed => {
            return Err(mismatch(
                event_id,
                Step::new("update", input.name),
                format!("cannot take it: {error}"),
            ));
        }
        Err(error) => {
            let rejection = update::Rejection {
                rejected_request_message_id: format!("{id}/request"),
                rejected_request_sequencing_event_id: event_id,
                rejected_request: Some(request),
                failure: Some(converter.encode_error(error)),
            };
            scope::with(|scope| scope.send(&id, "reject", &rejection));
            return Ok(());
        }
    };
    let meta = request.meta.clone();
    let acceptance = update::Acceptance {
        accepted_request_message_id: format!("{id}/request"),
        accepted_request_sequencing_event_id: event_id,
        accepted_request: Some(request),
    };
    scope::with(|scope| {
        scope.record(&id, "accept", &acceptance, site);
        scope.updates_running += 1;
        scope.executor.spawn(site, async move {
            let value = Some(match work.await {
                Ok(result) => update::outcome::Value::Success(result.unwrap_or_default()),
                Err(error) => update::outcome::Value::Failure(converter.encode_error(error)),
            });
            let response = update::Response { meta, outcome: Some(update::Outcome { value }) };
            scope::with(|scope| {
                scope.record(&id, "complete", &response, site);
                scope.updates_running -= 1;
            });
        });
    });
    settle()
}

fn update_id(request: &update::Request) -> &str {
    request.meta.as_ref().map_or("", |meta| &meta.update_id)
}

fn warn_of_loose_ends(scope: &Scope) {
    for (name, unread) in scope.signals.iter().filter(|(_, unread)| !unread.is_empty()) {
        tracing::warn!(name, count = unread.len(), "the workflow ended with unread signals");
    }
    if scope.updates_running > 0 {
        tracing::warn!(count = scope.updates_running, "the workflow ended before its updates finished");
    }
}

/// A panic's location is shown only to the hook. The hook that was there before still runs.
fn note_panic_sites() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let _ = PANIC_SITE.try_with(|site| site.set(panic.location().map(ToString::to_string)));
            previous(panic);
        }));
    });
}

pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("no message")
}

fn fault_of(panic: Box<dyn Any + Send>) -> Fault {
    let panic = match panic.downcast::<Fault>() {
        Ok(fault) => return *fault,
        Err(panic) => panic,
    };
    let (message, site) = (panic_message(&*panic), PANIC_SITE.take().unwrap_or_default());
    if message.contains("Tokio 1.x runtime") {
        Fault::non_deterministic(format!(
            "the workflow used a Tokio timer, task or socket at {site}. {FOREIGN_ADVICE}"
        ))
    } else {
        Fault::new(format!("the workflow panicked at {site}: {message}"))
    }
}
