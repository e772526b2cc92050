//! Whatever a worker answers, a run does not panic, and its state follows from its history.

use std::time::Duration;

use outlast_core::run::{ActivityRef, ActivityReport, Rebuild, Run};
use outlast_core::{Context, Entity, Error, Execution, Found, NamespaceKey, Result, State, Time, wire_span};
use outlast_proto::api::*;
use outlast_proto::pack;
use prost::Message;

const TASKS_MAX: usize = 6;

/// The answers to a run's workflow tasks, in turn.
#[derive(Message)]
struct Script {
    #[prost(message, repeated, tag = 1)]
    answers: Vec<RespondWorkflowTaskCompletedRequest>,
}

macro_rules! command {
    ($kind:ident { $($field:ident: $value:expr),* }) => {{
        #[allow(clippy::needless_update)]
        let attributes = $kind { $($field: $value.into(),)* ..Default::default() };
        Command { attributes: Some(attributes.into()), ..Default::default() }
    }};
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (queue, span) = (TaskQueue::from("q".to_owned()), wire_span(Duration::from_secs(9)));
    let payload = outlast_core::search::Value::KeywordList(vec!["v".into()]).into_payload();
    let (input, other) = (Payloads { payloads: vec![payload.clone()] }, execution("other"));
    let retry = RetryPolicy { initial_interval: span, backoff_coefficient: 2.0, ..Default::default() };
    let priority = Priority { priority_key: 1, fairness_key: "k".into(), fairness_weight: 2.0 };
    let cause = Some(Box::new(Failure { message: "cause".into(), ..Default::default() }));
    let failure = Failure { cause, ..Default::default() };
    let activity = command!(ScheduleActivityTaskCommandAttributes {
        activity_id: "a",
        activity_type: ActivityType::from("A"),
        task_queue: queue.clone(),
        input: input.clone(),
        start_to_close_timeout: span,
        heartbeat_timeout: span,
        retry_policy: retry.clone(),
        priority: priority
    });
    let child = command!(StartChildWorkflowExecutionCommandAttributes {
        workflow_id: "other",
        workflow_type: WorkflowType::from("W"),
        workflow_run_timeout: span,
        parent_close_policy: 1,
        cron_schedule: "@daily"
    });
    let timer = command!(StartTimerCommandAttributes { timer_id: "t", start_to_fire_timeout: span });
    let indexed_fields = [("TemporalChangeVersion".into(), payload.clone())].into();
    let notes = vec![
        command!(RecordMarkerCommandAttributes { marker_name: "m", failure: failure.clone() }),
        command!(UpsertWorkflowSearchAttributesCommandAttributes {
            search_attributes: SearchAttributes { indexed_fields }
        }),
        command!(ModifyWorkflowPropertiesCommandAttributes {
            upserted_memo: Memo { fields: [("m".into(), payload)].into() }
        }),
        command!(SignalExternalWorkflowExecutionCommandAttributes { execution: other, signal_name: "s" }),
        command!(RequestCancelExternalWorkflowExecutionCommandAttributes { workflow_id: "other" }),
    ];
    let cancels = vec![
        command!(RequestCancelActivityTaskCommandAttributes { scheduled_event_id: 5 }),
        command!(CancelTimerCommandAttributes { timer_id: "t" }),
    ];
    let ends = [
        command!(CompleteWorkflowExecutionCommandAttributes { result: input }),
        command!(FailWorkflowExecutionCommandAttributes { failure: failure }),
        command!(CancelWorkflowExecutionCommandAttributes {}),
        command!(ContinueAsNewWorkflowExecutionCommandAttributes {
            retry_policy: retry,
            backoff_start_interval: span
        }),
    ];

    let answer = |commands| RespondWorkflowTaskCompletedRequest { commands, ..Default::default() };
    let message = |id: &str, body| ProtocolMessage {
        id: id.into(),
        protocol_instance_id: "u".into(),
        body: Some(body),
        sequencing_id: None,
    };
    let outcome = Some(update::Outcome { value: Some(update::outcome::Value::Success(Default::default())) });
    let updating = RespondWorkflowTaskCompletedRequest {
        messages: vec![
            message("1", pack(&update::Acceptance::default())),
            message("2", pack(&update::Response { meta: Some(update_meta()), outcome })),
        ],
        sticky_attributes: Some(StickyExecutionAttributes {
            worker_task_queue: Some(queue),
            schedule_to_start_timeout: span,
        }),
        force_create_new_workflow_task: true,
        return_new_workflow_task: true,
        ..answer(vec![command!(ProtocolMessageCommandAttributes { message_id: "1" })])
    };
    let rejecting = RespondWorkflowTaskCompletedRequest {
        messages: vec![message("1", pack(&update::Rejection::default()))],
        ..answer(notes.clone())
    };
    let openings = [
        vec![answer(vec![activity.clone(), timer.clone()]), answer(cancels)],
        vec![updating, answer(vec![activity])],
        vec![rejecting, answer(vec![child.clone()])],
        vec![answer(vec![child, timer]), answer(notes)],
    ];
    let script = |(opening, end)| Script { answers: [opening, vec![answer(vec![end])]].concat() };
    openings.into_iter().zip(ends).map(|parts| script(parts).encode_to_vec()).collect()
}

fn execution(workflow_id: &str) -> WorkflowExecution {
    WorkflowExecution { workflow_id: workflow_id.into(), run_id: String::new() }
}

fn update_meta() -> update::Meta {
    update::Meta { update_id: "u".into(), ..Default::default() }
}

pub fn run(input: &[u8]) -> bool {
    let Ok(Script { answers }) = Script::decode(input) else { return false };
    let mut host = Host { now: Time { micros: 1_767_225_600_000_000 }, ..Default::default() };
    let start = StartWorkflowExecutionRequest {
        workflow_id: "w".into(),
        workflow_type: Some("W".into()),
        task_queue: Some("q".to_owned().into()),
        ..Default::default()
    };
    host.step(|execution, cx| execution.start(cx, start)).expect("the start is valid");
    let input = Some(update::Input { name: "u".into(), ..Default::default() });
    let update = update::Request { meta: Some(update_meta()), input, ..Default::default() };
    host.step(|execution, cx| execution.run()?.admit_update(cx, update)).expect("the update is valid");

    let mut is_handled = !answers.is_empty();
    for (number, answer) in answers.into_iter().take(TASKS_MAX).enumerate() {
        let token = host.step(|execution, cx| Ok(take_task(execution.run()?, cx))).flatten();
        // An event that comes during a task is buffered.
        let signal = SignalWorkflowExecutionRequest { signal_name: "s".into(), ..Default::default() };
        if number == 1 {
            host.step(|execution, cx| execution.signal(cx, signal.clone()));
        }
        let done =
            token.and_then(|it| host.step(|execution, cx| execution.run()?.complete_task(cx, &it, answer)));
        is_handled &= done.is_some_and(|completion| completion.is_ok());
        host.step(|execution, cx| fail_an_activity(execution.run()?, cx));
        host.step(|execution, cx| execution.signal(cx, signal));
        host.wait(Duration::from_secs(1));
    }
    (0..3).for_each(|_| host.wait(Duration::from_secs(3600)));
    is_handled
}

fn take_task(run: &mut Run, cx: &Context) -> Option<outlast_proto::token::TaskToken> {
    if run.backlog().iter().any(|task| task.queue.kind == TaskQueueType::Workflow) {
        run.start_task(cx, "worker");
    }
    Some(run.started_task(false)?.token)
}

fn fail_an_activity(run: &mut Run, cx: &Context) -> Result<()> {
    let Some(task) = run.backlog().into_iter().find(|task| task.queue.kind == TaskQueueType::Activity) else {
        return Ok(());
    };
    let token = ActivityRef::Token(run.start_activity(cx, task.scheduled_event_id(), "worker").token);
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(Default::default()));
    let failure = Some(Failure { failure_info, ..Default::default() }.into());
    run.report_activity(cx, &token, ActivityReport::Failed { failure, last_heartbeat: None }, "").map(drop)
}

/// The least that a host does for a workflow id.
#[derive(Default)]
struct Host {
    now: Time,
    steps: u128,
    execution: Execution<Run>,
    stored: Vec<u8>,
    history: Vec<HistoryEvent>,
}

impl Host {
    fn wait(&mut self, duration: Duration) {
        self.now = self.now + duration;
        self.step(|execution, cx| execution.run().map(|run| run.wake(cx)));
    }

    /// Gives nothing if the step is refused.
    fn step<T>(&mut self, input: impl FnOnce(&mut Execution<Run>, &Context) -> Result<T>) -> Option<T> {
        self.steps += 1;
        let (limits, registry) = Default::default();
        let cx = Context::new(self.now, self.steps << 64, limits, registry, NamespaceKey::ROOT);
        self.execution.found = if self.execution.current.is_some() { Found::Current } else { Found::Nothing };
        let result = input(&mut self.execution, &cx);
        if let Err(error) = &result {
            assert!(!matches!(error, Error::Internal(_)), "{error}");
            self.execution.next = None;
            self.execution.members().for_each(Entity::undo);
            return None;
        }
        Run::conclude(&mut self.execution, &cx);
        self.save();
        if let Some(next) = self.execution.next.take() {
            (self.execution.current, self.stored, self.history) = (Some(next), Vec::new(), Vec::new());
            self.save();
        }
        result.ok()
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
        self.history.extend(change.events.iter().flat_map(|batch| batch.decode().unwrap()));
        let restored = Run::restore(&self.stored).unwrap();
        let mut rebuild = Rebuild::of(&restored);
        rebuild.replay(self.history.clone()).unwrap();
        assert_eq!(rebuild.differences(), [""; 0]);
    }
}
