//! The least that a host does for the workflows of one namespace: it keeps a clock, and runs and saves steps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::namespace::{Namespace, NamespaceRegistry, Registration};
use outlast_core::run::{Attempt, Run};
use outlast_core::{
    Context, Entity, Execution, Found, NamespaceKey, OwnedRunId, Result, RunId, Selector, Time, wire_span,
};
use outlast_proto::api::{HistoryEvent, RegisterNamespaceRequest};

use super::lines;
use super::nexus::{self, Handler};
use super::store::StoredRun;
use super::updates::UpdateCallers;
use super::worker::Worker;

/// 2026-01-01, at midnight.
const START_TIME: Time = Time { micros: 1_767_225_600_000_000 };

/// What becomes of a run in memory after each step. A transcript must play the same either way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caching {
    Keep,
    /// The run is read back from its stored bytes, as after a restart.
    Reload,
}

pub struct Host {
    /// The workflow id of the command at hand.
    pub subject: String,
    pub output: Vec<String>,
    caching: Caching,
    now: Time,
    step_count: u128,
    registry: Arc<NamespaceRegistry>,
    namespace: NamespaceKey,
    workflows: BTreeMap<String, Workflow>,
}

/// What a command works with during one step.
pub struct Step<'a> {
    pub cx: &'a Context,
    pub execution: &'a mut Execution<Run>,
    pub clients: &'a mut Clients,
    pub output: &'a mut Vec<String>,
}

/// What those who deal with one workflow id remember, outside the server.
#[derive(Default)]
pub struct Clients {
    pub worker: Worker,
    pub update_callers: UpdateCallers,
    pub handler: Handler,
}

#[derive(Default)]
struct Workflow {
    execution: Execution<Run>,
    /// Oldest first.
    runs: Vec<StoredRun>,
    clients: Clients,
}

impl Host {
    /// It has one namespace and one Nexus endpoint.
    pub fn new(caching: Caching) -> Self {
        let mut host = Self {
            subject: String::new(),
            output: Vec::new(),
            caching,
            now: START_TIME,
            step_count: 0,
            registry: Arc::default(),
            namespace: NamespaceKey::ROOT,
            workflows: BTreeMap::new(),
        };
        let request = RegisterNamespaceRequest {
            namespace: "default".into(),
            workflow_execution_retention_period: wire_span(Duration::from_secs(24 * 3600)),
            ..Default::default()
        };
        let namespace = Registration::new(&host.context(), request).unwrap().namespace().clone();
        host.namespace = namespace.key();
        host.register(namespace);
        let cluster = nexus::cluster_with_endpoint(&host.context());
        host.register(cluster);
        host
    }

    /// Each has entropy of its own.
    pub fn context(&mut self) -> Context {
        self.step_count += 1;
        Context::new(self.now, self.step_count << 64, Arc::default(), self.registry.clone(), self.namespace)
    }

    pub fn register(&mut self, namespace: Namespace) {
        Arc::make_mut(&mut self.registry).insert(namespace);
    }

    pub fn clients(&self) -> &Clients {
        &self.workflows[&self.subject].clients
    }

    /// Of the subject, oldest first.
    pub fn run_ids(&self) -> Vec<OwnedRunId> {
        self.workflows[&self.subject].runs.iter().map(|run| run.run_id.clone()).collect()
    }

    /// Of one of the subject's runs.
    pub fn history(&self, run_id: RunId) -> &[HistoryEvent] {
        let runs = &self.workflows[&self.subject].runs;
        &runs.iter().find(|run| run.run_id.borrowed() == run_id).unwrap().history
    }

    /// Wakes an open run only when it has asked to be woken, and a closed run never.
    pub fn advance(&mut self, duration: Duration) {
        let until = self.now + duration;
        while let Some((due, workflow_id)) = self.next_deadline().filter(|(due, _)| *due <= until) {
            self.now = due;
            self.step_on(&workflow_id, Selector::Current, |step| {
                step.execution.run()?.wake(step.cx);
                Ok(())
            });
        }
        self.now = until;
    }

    fn next_deadline(&self) -> Option<(Time, String)> {
        let current_runs =
            self.workflows.values().filter_map(|workflow| workflow.execution.current.as_deref());
        current_runs
            .filter(|run| run.is_open())
            .filter_map(|run| Some((run.next_deadline()?, run.workflow_id().to_string())))
            .min()
    }

    /// A step on the subject.
    pub fn step<T>(&mut self, selector: Selector, input: impl FnOnce(&mut Step) -> Result<T>) -> Option<T> {
        self.step_on(&self.subject.clone(), selector, input)
    }

    /// If `input` fails, the step is undone, the error is printed, and nothing is returned.
    pub fn step_on<T>(
        &mut self,
        workflow_id: &str,
        selector: Selector,
        input: impl FnOnce(&mut Step) -> Result<T>,
    ) -> Option<T> {
        let cx = self.context();
        let mut output = Vec::new();
        let workflow = self.workflows.entry(workflow_id.to_owned()).or_default();
        workflow.find(&selector);
        let result = input(&mut Step {
            cx: &cx,
            execution: &mut workflow.execution,
            clients: &mut workflow.clients,
            output: &mut output,
        });
        match &result {
            Ok(_) => workflow.commit(&cx, &mut output),
            Err(error) => {
                output.push(lines::of_error(error));
                workflow.undo();
            }
        }
        if self.caching == Caching::Reload {
            workflow.execution.current = workflow.runs.last().map(|run| Box::new(run.load()));
        }
        let prefix = if workflow_id == self.subject { String::new() } else { format!("{workflow_id}: ") };
        self.output.extend(output.iter().map(|line| format!("{prefix}{line}")));
        result.ok()
    }
}

impl Workflow {
    /// Points the execution at the run that `selector` names.
    fn find(&mut self, selector: &Selector) {
        let execution = &mut self.execution;
        let is_named = |run: &Run| *selector == Selector::Current || run.answers_to(selector);
        if execution.current.as_deref().is_some_and(is_named) {
            execution.found = Found::Current;
        } else if let Some(past) = self.runs.iter().rfind(|run| run.aliases.contains(selector)) {
            execution.past = Some(Box::new(past.load()));
            execution.found = Found::Past;
        } else {
            execution.found = Found::Nothing;
        }
    }

    fn undo(&mut self) {
        self.execution.past = None;
        self.execution.next = None;
        if let Some(current) = &mut self.execution.current {
            current.undo();
        }
    }

    /// Prints the step's events, then what callers of updates hear, then the Nexus calls that it makes.
    fn commit(&mut self, cx: &Context, output: &mut Vec<String>) {
        Run::conclude(&mut self.execution, cx);
        // Saving forgets the updates that ended without an event.
        let update_lines = self.clients.update_callers.review(&self.execution);
        let attempts = self.begin_attempts(cx);
        self.save(output);
        output.extend(update_lines);
        for (run_id, attempt) in attempts {
            let source =
                stored(&mut self.runs, run_id.borrowed()).history[attempt.event_id.0 as usize - 1].clone();
            output.push(self.clients.handler.receive(cx, run_id, attempt, source));
        }
    }

    /// Gives each attempt with the id of its run.
    fn begin_attempts(&mut self, cx: &Context) -> Vec<(OwnedRunId, Attempt)> {
        let mut attempts = Vec::new();
        for run in self.execution.members().filter(|run| run.has_calls()) {
            for (attempt, ()) in run.begin_attempts(cx, |_| Some(())) {
                attempts.push((run.run_id().to_owned(), attempt));
            }
        }
        attempts
    }

    fn save(&mut self, output: &mut Vec<String>) {
        if let Some(mut past) = self.execution.past.take() {
            stored(&mut self.runs, past.run_id()).save(&mut past, output);
        }
        if let Some(current) = &mut self.execution.current {
            stored(&mut self.runs, current.run_id()).save(current, output);
        }
        let Some(mut next) = self.execution.next.take() else { return };
        if let Some(superseded) = &self.execution.current {
            stored(&mut self.runs, superseded.run_id()).aliases = superseded.aliases();
            output.push("a new run".into());
        }
        let mut stored_next = StoredRun::new(next.run_id());
        stored_next.save(&mut next, output);
        self.runs.push(stored_next);
        self.execution.current = Some(next);
    }
}

fn stored<'a>(runs: &'a mut [StoredRun], run_id: RunId) -> &'a mut StoredRun {
    runs.iter_mut().find(|run| run.run_id.borrowed() == run_id).unwrap()
}
