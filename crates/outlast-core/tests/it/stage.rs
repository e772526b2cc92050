//! One workflow id, with the least that a host does for it. Every step ends as `outlast check` would.

use std::collections::BTreeMap;

use outlast_core::run::{ActivityRef, ActivityReport, Rebuild, Run, signal_selector};
use outlast_core::search::VisibilityRecord;
use outlast_core::{Context, Entity, Error, Execution, Found, NamespaceKey, Result, Selector, State, Time};
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;

use crate::words::{Phrase, describe, duration, failure};

/// 2026-01-01, at midnight.
const DAWN: Time = Time { micros: 1_767_225_600_000_000 };

#[derive(Default)]
pub struct Stage {
    restarts: bool,
    now: Time,
    steps: u128,
    execution: Execution<Run>,
    stored: Vec<u8>,
    visibility: Option<VisibilityRecord>,
    history: Vec<HistoryEvent>,
    task: TaskToken,
    activities: BTreeMap<String, TaskToken>,
    output: Vec<String>,
}

impl Stage {
    pub fn new(restarts: bool) -> Self {
        Self { restarts, now: DAWN, ..Self::default() }
    }

    pub fn run(&mut self, line: &str) -> Vec<String> {
        let phrase = Phrase::new(line);
        if phrase.word(0) == "advance" {
            self.advance(self.now + duration(phrase.word(1)));
        } else {
            let selector = match phrase.word(0) {
                "start" => Selector::Start(phrase.text("request")),
                "signal" => signal_selector("", &phrase.text("request")),
                _ => Selector::Current,
            };
            self.step(selector, |stage, cx| stage.handle_command(cx, line));
        }
        if self.output.is_empty() { vec!["no events".into()] } else { std::mem::take(&mut self.output) }
    }

    /// Wakes the run only when it has asked to be woken.
    fn advance(&mut self, until: Time) {
        while let Some(run) = self.execution.current.as_ref().filter(|run| run.is_open())
            && let Some(due) = run.next_deadline().filter(|due| *due <= until)
        {
            self.now = due;
            self.step(Selector::Current, |stage, cx| stage.execution.run().map(|run| run.wake(cx)));
        }
        self.now = until;
    }

    fn handle_command(&mut self, cx: &Context, line: &str) -> Result<()> {
        let (line, commands) = line.split_once(':').unwrap_or((line, ""));
        let phrase = Phrase::new(line);
        match phrase.word(0) {
            "start" => {
                self.execution.start(cx, phrase.start())?;
                self.output.extend(self.execution.next.is_none().then(|| "the same run".into()));
                Ok(())
            }
            "signal" => {
                let (signal_name, request_id) = (phrase.word(1).into(), phrase.text("request"));
                self.execution.signal(
                    cx,
                    SignalWorkflowExecutionRequest { signal_name, request_id, ..Default::default() },
                )
            }
            "cancel" => self.execution.run()?.request_cancel(cx, Default::default()),
            "terminate" => self.execution.run()?.terminate(cx, Default::default()),
            "poll" => self.poll(cx, &phrase),
            "complete" => self.complete(cx, &phrase, commands),
            "fail" => self.execution.run()?.fail_task(cx, &self.task, Default::default()),
            "poll-activity" => self.poll_activity(cx),
            "activity" => self.report(cx, &phrase),
            other => panic!("there is no command {other:?}"),
        }
    }

    fn poll(&mut self, cx: &Context, phrase: &Phrase) -> Result<()> {
        let (run, queue) = (self.execution.run()?, if phrase.has("sticky") { "sticky" } else { "orders" });
        let mut queues = run.backlog().into_iter().map(|task| task.queue);
        if !queues.any(|found| found.kind == TaskQueueType::Workflow && found.name == queue) {
            return Err(Error::not_found("no task"));
        }
        let is_partial = run.start_task(cx, "worker");
        let started = run.started_task(is_partial).unwrap();
        self.output.push(format!(
            "attempt {}, from event {}",
            started.response.attempt, started.history.stored.start
        ));
        self.task = started.token;
        Ok(())
    }

    fn complete(&mut self, cx: &Context, phrase: &Phrase, commands: &str) -> Result<()> {
        let sticky = StickyExecutionAttributes {
            worker_task_queue: Some("sticky".to_owned().into()),
            schedule_to_start_timeout: None,
        };
        let request = RespondWorkflowTaskCompletedRequest {
            commands: commands.split_terminator(',').map(|text| Phrase::new(text).command()).collect(),
            sticky_attributes: phrase.has("sticky").then_some(sticky),
            force_create_new_workflow_task: phrase.has("heartbeat"),
            ..Default::default()
        };
        let refusal = self.execution.run()?.complete_task(cx, &self.task, request)?.err();
        self.output.extend(refusal.map(|error| format!("error: {error}")));
        Ok(())
    }

    fn poll_activity(&mut self, cx: &Context) -> Result<()> {
        let run = self.execution.run()?;
        let task = run.backlog().into_iter().find(|task| task.queue.kind == TaskQueueType::Activity);
        let started = run.start_activity(cx, task.ok_or_else(|| Error::not_found("no task"))?.id, "worker");
        let PollActivityTaskQueueResponse { activity_id, attempt, heartbeat_details, .. } = started.response;
        let details = heartbeat_details
            .map(|details| format!(", resumes at {}", details.payloads[0].data.escape_ascii()));
        self.output.push(format!("{activity_id}, attempt {attempt}{}", details.unwrap_or_default()));
        self.activities.insert(format!("{activity_id}#{attempt}"), started.token);
        Ok(())
    }

    /// `charge#2` is the token of that attempt, and `charge` the activity's id.
    fn report(&mut self, cx: &Context, phrase: &Phrase) -> Result<()> {
        let token = self.activities.get(phrase.word(1)).cloned();
        let reference = token.map_or_else(|| ActivityRef::Id(phrase.word(1).into()), ActivityRef::Token);
        let report = match phrase.word(2) {
            "completes" => ActivityReport::Completed(None),
            "fails" => ActivityReport::Failed { failure: Some(failure().into()), last_heartbeat: None },
            "gives-up" => ActivityReport::Canceled(None),
            "heartbeats" => {
                let payloads = vec![Payload { data: phrase.word(3).into(), ..Default::default() }];
                ActivityReport::Heartbeat(Some(Payloads { payloads }))
            }
            other => panic!("an activity cannot report {other:?}"),
        };
        let response = self.execution.run()?.report_activity(cx, &reference, report, "worker")?;
        self.output.extend(response.cancel_requested.then(|| "cancel requested".into()));
        Ok(())
    }

    fn step(&mut self, selector: Selector, input: impl FnOnce(&mut Self, &Context) -> Result<()>) {
        self.steps += 1;
        let cx =
            Context::new(self.now, self.steps << 64, Default::default(), Default::default(), NamespaceKey(0));
        let is_found = self
            .execution
            .current
            .as_ref()
            .is_some_and(|run| selector == Selector::Current || run.answers_to(&selector));
        self.execution.found = if is_found { Found::Current } else { Found::Nothing };
        if let Err(error) = input(self, &cx) {
            // What follows a full stop holds run ids.
            self.output.push(format!("error: {}", error.to_string().split(". ").next().unwrap()));
            self.execution.next = None;
            return self.execution.members().for_each(Entity::undo);
        }
        Run::conclude(&mut self.execution, &cx);
        self.save();
        if let Some(next) = self.execution.next.take() {
            self.output.extend(self.execution.current.replace(next).map(|_| "a new run".into()));
            (self.stored, self.history) = Default::default();
            self.save();
        }
    }

    fn save(&mut self) {
        let may_patch = !self.stored.is_empty();
        let Some(change) = self.execution.current.as_mut().and_then(|run| run.save(may_patch)) else {
            return;
        };
        match change.state {
            State::Whole(bytes) => self.stored = bytes,
            State::Patch(bytes) => self.stored.extend(bytes),
        }
        for event in change.events.iter().flat_map(|batch| batch.decode().unwrap()) {
            self.output.push(describe(&event));
            self.history.push(event);
        }
        let restored = Run::restore(&self.stored).unwrap();
        // A step that leaves out the visibility record must not have changed it.
        self.visibility = change.visibility.or(self.visibility.take());
        assert_eq!(self.visibility, Some(VisibilityRecord::of_run(&restored.info())));
        let mut rebuild = Rebuild::of(&restored);
        rebuild.replay(self.history.clone()).unwrap();
        assert_eq!(rebuild.differences(), [""; 0]);
        if self.restarts {
            self.execution.current = Some(restored);
        }
    }
}
