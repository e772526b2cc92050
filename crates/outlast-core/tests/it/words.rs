//! The language of transcripts: words to requests, and events to lines.

use std::time::Duration;

use outlast_core::wire_span;
use outlast_proto::api::{self, *};

/// A verb, then words and `key=value` options.
pub struct Phrase<'a>(Vec<&'a str>);

impl<'a> Phrase<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text.split_whitespace().collect())
    }

    pub fn word(&self, index: usize) -> &'a str {
        self.0.get(index).copied().unwrap_or_default()
    }

    pub fn has(&self, flag: &str) -> bool {
        self.0.contains(&flag)
    }

    pub fn option(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn text(&self, key: &str) -> String {
        self.option(key).unwrap_or_default().to_owned()
    }

    fn span(&self, key: &str) -> Option<api::Duration> {
        wire_span(duration(self.option(key)?))
    }

    fn retry_policy(&self) -> Option<RetryPolicy> {
        Some(RetryPolicy {
            maximum_attempts: self.option("attempts")?.parse().unwrap(),
            ..Default::default()
        })
    }

    pub fn start(&self) -> StartWorkflowExecutionRequest {
        let name = |prefix, key| format!("WORKFLOW_ID_{prefix}_POLICY_{}", self.text(key).to_uppercase());
        let reuse = WorkflowIdReusePolicy::from_str_name(&name("REUSE", "reuse"));
        let conflict = WorkflowIdConflictPolicy::from_str_name(&name("CONFLICT", "conflict"));
        StartWorkflowExecutionRequest {
            workflow_id: "order".into(),
            workflow_type: Some("Order".into()),
            task_queue: Some("orders".to_owned().into()),
            request_id: self.text("request"),
            workflow_execution_timeout: self.span("execution-timeout"),
            workflow_run_timeout: self.span("run-timeout"),
            workflow_start_delay: self.span("delay"),
            workflow_id_reuse_policy: reuse.unwrap_or_default().into(),
            workflow_id_conflict_policy: conflict.unwrap_or_default().into(),
            cron_schedule: self.text("cron"),
            retry_policy: self.retry_policy(),
            request_eager_execution: self.has("eager"),
            ..Default::default()
        }
    }

    pub fn command(&self) -> Command {
        let id = self.word(1).to_owned();
        let kind: CommandKind = match self.word(0) {
            "activity" => ScheduleActivityTaskCommandAttributes {
                activity_id: id,
                activity_type: Some("Charge".into()),
                task_queue: Some("orders".to_owned().into()),
                schedule_to_start_timeout: self.span("to-start"),
                start_to_close_timeout: self.span("attempt"),
                schedule_to_close_timeout: self.span("total"),
                heartbeat_timeout: self.span("heartbeat"),
                retry_policy: self.retry_policy(),
                ..Default::default()
            }
            .into(),
            "cancel-activity" => {
                RequestCancelActivityTaskCommandAttributes { scheduled_event_id: id.parse().unwrap() }.into()
            }
            "timer" => StartTimerCommandAttributes {
                timer_id: id,
                start_to_fire_timeout: wire_span(duration(self.word(2))),
            }
            .into(),
            "cancel-timer" => CancelTimerCommandAttributes { timer_id: id }.into(),
            "marker" => RecordMarkerCommandAttributes { marker_name: id, ..Default::default() }.into(),
            "return" => CompleteWorkflowExecutionCommandAttributes::default().into(),
            "raise" => FailWorkflowExecutionCommandAttributes { failure: Some(failure()) }.into(),
            "give-up" => CancelWorkflowExecutionCommandAttributes::default().into(),
            "continue-as-new" => ContinueAsNewWorkflowExecutionCommandAttributes {
                retry_policy: self.retry_policy(),
                ..Default::default()
            }
            .into(),
            other => panic!("there is no workflow command {other:?}"),
        };
        Command { attributes: Some(kind), ..Default::default() }
    }
}

pub fn duration(text: &str) -> Duration {
    text.parse::<jiff::SignedDuration>().unwrap().try_into().unwrap()
}

pub fn failure() -> Failure {
    let failure_info = Some(FailureInfo::ApplicationFailureInfo(Default::default()));
    Failure { message: "declined".into(), failure_info, ..Default::default() }
}

/// An event's id and type, with what tells it from others of its type.
pub fn describe(event: &HistoryEvent) -> String {
    use EventKind::*;
    let attempt = |attempt: i32| if attempt > 1 { format!(" attempt={attempt}") } else { String::new() };
    let detail = match event.attributes.as_ref().unwrap() {
        WorkflowExecutionStartedEventAttributes(a) => attempt(a.attempt),
        WorkflowTaskScheduledEventAttributes(a) => attempt(a.attempt),
        ActivityTaskStartedEventAttributes(a) => attempt(a.attempt),
        WorkflowTaskFailedEventAttributes(a) => format!(" {:?}", a.cause()),
        WorkflowTaskTimedOutEventAttributes(a) => format!(" {:?}", a.timeout_type()),
        ActivityTaskFailedEventAttributes(a) => format!(" {:?}", a.retry_state()),
        WorkflowExecutionFailedEventAttributes(a) => format!(" {:?}", a.retry_state()),
        WorkflowExecutionTimedOutEventAttributes(a) => format!(" {:?}", a.retry_state()),
        WorkflowExecutionSignaledEventAttributes(a) => format!(" {}", a.signal_name),
        TimerFiredEventAttributes(a) => format!(" {}", a.timer_id),
        ActivityTaskTimedOutEventAttributes(a) => match &a.failure.as_ref().unwrap().failure_info {
            Some(FailureInfo::TimeoutFailureInfo(info)) => {
                format!(" {:?} {:?}", info.timeout_type(), a.retry_state())
            }
            other => panic!("a timeout has the failure {other:?}"),
        },
        _ => String::new(),
    };
    format!("{} {:?}{detail}", event.event_id, event.event_type())
}
