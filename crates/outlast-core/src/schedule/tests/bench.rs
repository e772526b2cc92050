//! One schedule and the runs that it starts, with the host's part played by hand. The schedule is
//! restored from its stored form after every step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outlast_proto::api::{self, *};

use crate::namespace::{NamespaceRegistry, Registration};
use crate::run::Run;
use crate::schedule::Schedule;
use crate::search::VisibilityRecord;
use crate::{Context, Entity, Execution, Found, NamespaceKey, Result, Selector, State, Time, wire_span};

/// Seconds after the start of 2027.
pub fn at(seconds: i64) -> Time {
    Time { micros: (1_798_761_600 + seconds) * 1_000_000 }
}

pub fn seconds(count: u64) -> Option<api::Duration> {
    wire_span(Duration::from_secs(count))
}

/// Starts `job` every ten seconds.
pub fn plan(overlap: ScheduleOverlapPolicy) -> api::Schedule {
    let workflow = NewWorkflowExecutionInfo {
        workflow_id: "job".into(),
        workflow_type: Some("Job".into()),
        task_queue: Some("jobs".to_owned().into()),
        ..Default::default()
    };
    api::Schedule {
        spec: every("10s"),
        action: Some(ScheduleAction { action: Some(schedule_action::Action::StartWorkflow(workflow)) }),
        policies: Some(SchedulePolicies { overlap_policy: overlap.into(), ..Default::default() }),
        state: Some(ScheduleState::default()),
    }
}

pub fn every(period: &str) -> Option<ScheduleSpec> {
    Some(ScheduleSpec { cron_string: vec![format!("@every {period}")], ..Default::default() })
}

#[derive(Default)]
pub struct Bench {
    pub now: Time,
    pub registry: Arc<NamespaceRegistry>,
    pub stored: Vec<u8>,
    pub visibility: VisibilityRecord,
    /// By workflow id, oldest first.
    pub runs: BTreeMap<String, Vec<Run>>,
    steps: u128,
}

impl Bench {
    /// The schedule is created at second 0.
    pub fn new(schedule: api::Schedule) -> Self {
        let mut bench = Self::empty();
        bench.create(schedule).unwrap();
        bench
    }

    pub fn empty() -> Self {
        let mut bench = Self { now: at(0), ..Self::default() };
        let request = RegisterNamespaceRequest {
            namespace: "default".into(),
            workflow_execution_retention_period: seconds(86_400),
            ..Default::default()
        };
        let registration = Registration::new(&bench.cx(), request).unwrap();
        Arc::make_mut(&mut bench.registry).insert(registration.namespace().clone());
        bench
    }

    pub fn cx(&mut self) -> Context {
        self.steps += 1;
        let entropy = self.steps.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        let namespace = self.registry.iter().next().map_or(NamespaceKey::ROOT, |namespace| namespace.key());
        Context::new(self.now, entropy, Arc::default(), self.registry.clone(), namespace)
    }

    pub fn schedule(&self) -> Schedule {
        Schedule::restore(&self.stored).unwrap()
    }

    pub fn info(&self) -> ScheduleInfo {
        self.schedule().describe().info.unwrap()
    }

    pub fn state(&self) -> ScheduleState {
        self.schedule().describe().schedule.unwrap().state.unwrap()
    }

    pub fn step<T>(
        &mut self,
        input: impl FnOnce(&mut Execution<Schedule>, &Context) -> Result<T>,
    ) -> Result<T> {
        let current = (!self.stored.is_empty()).then(|| Box::new(self.schedule()));
        let mut execution = Execution { current, found: Found::Current, ..Execution::default() };
        let cx = self.cx();
        let output = input(&mut execution, &cx)?;
        Schedule::conclude(&mut execution, &cx);
        let may_patch = execution.next.is_none() && !self.steps.is_multiple_of(5);
        let mut change = execution.newest().and_then(|schedule| schedule.save(may_patch));
        if let Some(visibility) = change.as_mut().and_then(|change| change.visibility.take()) {
            self.visibility = visibility;
        }
        match change.map(|change| change.state) {
            _ if execution.newest().is_some_and(|schedule| schedule.is_deleted()) => self.stored.clear(),
            Some(State::Whole(bytes)) => self.stored = bytes,
            Some(State::Patch(bytes)) => self.stored.extend(bytes),
            None => {}
        }
        Ok(output)
    }

    pub fn step_runs<T>(
        &mut self,
        workflow_id: &str,
        selector: Selector,
        input: impl FnOnce(&mut Execution<Run>, &Context) -> T,
    ) -> T {
        let cx = self.cx();
        let mut runs = self.runs.remove(workflow_id).unwrap_or_default();
        let mut execution = Execution { current: runs.pop().map(Box::new), ..Execution::default() };
        if execution
            .current
            .as_ref()
            .is_some_and(|run| selector == Selector::Current || run.answers_to(&selector))
        {
            execution.found = Found::Current;
        } else if let Some(index) = runs.iter().position(|run| run.answers_to(&selector)) {
            execution.past = Some(Box::new(runs.remove(index)));
            execution.found = Found::Past;
        }
        let output = input(&mut execution, &cx);
        Run::conclude(&mut execution, &cx);
        runs.extend(
            [execution.past, execution.current, execution.next].into_iter().flatten().map(|run| *run),
        );
        self.runs.insert(workflow_id.to_owned(), runs);
        output
    }

    pub fn create(&mut self, schedule: api::Schedule) -> Result<()> {
        let request =
            CreateScheduleRequest { schedule_id: "s".into(), schedule: Some(schedule), ..Default::default() };
        self.step(|execution, cx| execution.create(cx, request))?;
        self.settle();
        Ok(())
    }

    pub fn update(&mut self, edit: impl FnOnce(&mut api::Schedule)) {
        let mut schedule = self.schedule().describe().schedule;
        if let Some(schedule) = &mut schedule {
            edit(schedule);
        }
        let request = UpdateScheduleRequest { schedule, ..Default::default() };
        self.step(|execution, cx| execution.schedule()?.update(cx, request)).unwrap();
        self.settle();
    }

    /// Leaves the commands undone.
    pub fn send(&mut self, request_id: &str, patch: SchedulePatch) -> Result<()> {
        let request =
            PatchScheduleRequest { request_id: request_id.into(), patch: Some(patch), ..Default::default() };
        self.step(|execution, cx| execution.schedule()?.patch(cx, request).map(drop))
    }

    pub fn patch(&mut self, patch: SchedulePatch) {
        self.send("", patch).unwrap();
        self.settle();
    }

    /// Wakes the schedule, if it has asked for that.
    pub fn wake(&mut self) {
        if self.schedule().next_deadline().is_some_and(|due| due <= self.now) {
            self.step(|_, _| Ok(())).unwrap();
        }
    }

    /// Runs the schedule's commands once. An answer that `is_lost` stands for a crash. Returns
    /// whether any was taken.
    pub fn run_commands(&mut self, mut is_lost: impl FnMut() -> bool) -> bool {
        let mut answers = Vec::new();
        for command in self.schedule().commands(&self.cx()) {
            let answer = match command.target() {
                Some((id, selector)) => self.step_runs(id, selector, |runs, cx| command.run(cx, runs)).ok(),
                None => Some(crate::schedule::Answer::Done),
            };
            answers.extend(answer.filter(|_| !is_lost()).map(|answer| (command, answer)));
        }
        let has_answers = !answers.is_empty();
        let acknowledge = |execution: &mut Execution<Schedule>, cx: &Context| {
            let schedule = execution.schedule()?;
            for (command, answer) in answers {
                schedule.acknowledge(cx, command, answer);
            }
            Ok(())
        };
        has_answers && self.step(acknowledge).is_ok()
    }

    /// As [`Self::run_commands`], for the messages in the runs' outboxes.
    pub fn deliver_reports(&mut self, mut is_lost: impl FnMut() -> bool) -> bool {
        let cx = self.cx();
        let mut runs = std::mem::take(&mut self.runs);
        let mut has_answers = false;
        for run in runs.values_mut().flatten() {
            for (mut message, source) in run.messages(&cx).collect::<Vec<_>>() {
                let closing = source.unwrap().cached.joined().decode().unwrap().pop().unwrap();
                message.source_event = closing;
                let ending = message.ending().unwrap();
                if self.step(|execution, _| execution.schedule()?.take_ending(ending)).is_ok() && !is_lost() {
                    run.acknowledge(&cx, message, crate::run::Answer::Done);
                    has_answers = true;
                }
            }
        }
        self.runs = runs;
        has_answers
    }

    pub fn settle(&mut self) {
        while self.run_commands(|| false) || self.deliver_reports(|| false) {}
    }

    /// Lets time pass with the server up.
    pub fn live_until(&mut self, second: i64) {
        while let Some(due) = self.schedule().next_deadline().filter(|due| *due <= at(second)) {
            self.now = due.max(self.now);
            self.wake();
            self.settle();
        }
        self.now = at(second);
    }

    /// Lets time pass with the server down.
    pub fn sleep_until(&mut self, second: i64) {
        self.now = at(second);
        self.wake();
        self.settle();
    }

    pub fn open_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().flatten().filter(|run| run.is_open())
    }

    /// The first open run answers its task with `command`. Its report is not yet delivered.
    pub fn command(&mut self, command: impl Into<CommandKind>) {
        let id = self.open_runs().next().expect("a run is open").workflow_id().to_string();
        let commands = vec![Command { attributes: Some(command.into()), ..Default::default() }];
        self.step_runs(&id, Selector::Current, |execution, cx| {
            let run = execution.run().unwrap();
            run.wake(cx);
            run.start_task(cx, "worker");
            let token = run.started_task(false).unwrap().token;
            let request = RespondWorkflowTaskCompletedRequest { commands, ..Default::default() };
            run.complete_task(cx, &token, request).unwrap().unwrap();
        });
    }

    pub fn end(&mut self, command: impl Into<CommandKind>) {
        self.command(command);
        self.settle();
    }

    /// Each run, as the nominal second in its id and its status.
    #[track_caller]
    pub fn check(&self, expected: &str) {
        let show = |run: &Run| {
            let is_cancelling =
                run.is_open() && !events(run, EventType::WorkflowExecutionCancelRequested).is_empty();
            let status = if is_cancelling { "Cancelling".to_owned() } else { format!("{:?}", run.status()) };
            nominal(run).map_or(status.clone(), |second| format!("{second} {status}"))
        };
        assert_eq!(self.runs.values().flatten().map(show).collect::<Vec<_>>().join(", "), expected);
    }

    pub fn nominal_seconds(&self) -> Vec<i64> {
        self.runs.values().flatten().filter_map(nominal).collect()
    }
}

fn nominal(run: &Run) -> Option<i64> {
    let time: jiff::Timestamp =
        run.workflow_id().0.strip_prefix("job-")?.split_inclusive('Z').next()?.parse().unwrap();
    Some((time.as_microsecond() - at(0).micros) / 1_000_000)
}

pub fn events(run: &Run, kind: EventType) -> Vec<HistoryEvent> {
    let mut events = run.history_slice(..).cached.joined().decode().unwrap();
    events.retain(|event| event.event_type() == kind);
    events
}
