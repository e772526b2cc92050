//! Namespaces, limits, schedules and batches.

use std::time::Duration;

use futures_util::future::{join_all, join3};
use outlast_core::queue::WHOLE_QUEUE;
use outlast_core::wire_span;
use outlast_proto::api::update_task_queue_config_request::{ConcurrencyLimitUpdate, RateLimitUpdate};
use outlast_proto::api::*;
use outlast_proto::own::{Cap, QueueCapsRequest};
use tonic::Code::{AlreadyExists, FailedPrecondition, NotFound};

use super::api::{message, request, send, send_until_answered};
use super::{FAIRNESS_KEYS, QUEUE, clients, queue, span, standalones};
use crate::checks::commits::{CAPS, RETENTION};
use crate::checks::ledger;
use crate::dice::{self, pick, uses};

pub const SHORT_RETENTION: Duration = Duration::from_secs(6);
pub const SCHEDULED_ACTIONS: i64 = 3;
pub const ATTRIBUTE: &str = "Stage";
/// The namespace that is deleted, and the start of the ids in it.
pub const SCRATCH: &str = "scratch";

/// Comes before any fault.
pub async fn set_up() {
    let retention = if uses("runs expire", 0.3) { SHORT_RETENTION } else { Duration::from_secs(86_400) };
    RETENTION.set(retention);
    let config = Some(message!(NamespaceConfig { workflow_execution_retention_ttl: wire_span(retention) }));
    send_until_answered(&request!(UpdateNamespaceRequest { config }), &[]).await;
    let search_attributes = [(ATTRIBUTE.to_owned(), IndexedValueType::Int.into())].into();
    send_until_answered(&request!(AddSearchAttributesRequest { search_attributes }), &[]).await;
    super::operations::set_up().await;
    super::versions::set_up().await;
    set_limits().await;
}

async fn set_limits() {
    let cap = |feature, kind, scopes: &[&'static str]| {
        let cap = uses(feature, 0.7).then(|| fastrand::u32(1..3))?;
        CAPS.with_borrow_mut(|caps| caps.extend(scopes.iter().map(|scope| ((kind, *scope), cap as usize))));
        Some(Cap { running_max: Some(cap) })
    };
    let activities = cap("cap on a key's activities", TaskQueueType::Activity, &FAIRNESS_KEYS);
    let workflows = cap("cap on a key's workflows", TaskQueueType::Workflow, &FAIRNESS_KEYS);
    send_until_answered(
        &request!(QueueCapsRequest { task_queue: QUEUE.to_owned(), activities, workflows }),
        &[],
    )
    .await;

    let total = cap("cap on a queue's activities", TaskQueueType::Activity, &[WHOLE_QUEUE]);
    let limit = total.map(|cap| ConcurrencyLimit { concurrent_tasks: cap.running_max() as i32 });
    let rate = |feature| {
        let rate_limit = Some(RateLimit { requests_per_second: 2.0 });
        uses(feature, 0.3).then(|| message!(RateLimitUpdate { rate_limit }))
    };
    let config = request!(UpdateTaskQueueConfigRequest {
        task_queue: QUEUE.to_owned(),
        task_queue_type: TaskQueueType::Activity.into(),
        update_queue_concurrency_limit: Some(message!(ConcurrencyLimitUpdate { concurrency_limit: limit })),
        update_queue_rate_limit: rate("rate limit of a queue"),
        update_fairness_key_rate_limit_default: rate("rate limit of a key"),
    });
    send_until_answered(&config, &[]).await;
}

/// Goes on among the faults.
pub async fn work() {
    if uses("schedule", 0.25) {
        dice::wait(0..2000).await;
        create_schedule().await;
    }
    if uses("namespace is deleted", 0.3) {
        use_and_delete_namespace(|| ()).await;
    }
    if uses("batch", 0.5) {
        dice::wait(500..4000).await;
        start_batch().await;
    }
}

async fn create_schedule() {
    let workflow = message!(NewWorkflowExecutionInfo {
        workflow_id: "nightly".to_owned(),
        workflow_type: Some("0".into()),
        task_queue: queue(QUEUE),
    });
    let every_second = message!(IntervalSpec { interval: span(1000..1001) });
    let schedule = Some(Schedule {
        spec: Some(message!(ScheduleSpec { interval: vec![every_second] })),
        action: Some(ScheduleAction { action: Some(schedule_action::Action::StartWorkflow(workflow)) }),
        policies: Some(message!(SchedulePolicies { overlap_policy: fastrand::i32(1..=6) })),
        state: Some(message!(ScheduleState { limited_actions: true, remaining_actions: SCHEDULED_ACTIONS })),
    });
    let schedule_id = "nightly".to_owned();
    let request_id = dice::tag("schedule");
    send(&request!(CreateScheduleRequest { schedule_id, request_id, schedule }), &[]).await;
}

async fn start_batch() {
    use start_batch_operation_request::Operation;
    let job_id = dice::tag("batch");
    let operation = pick([
        Operation::SignalOperation(message!(BatchOperationSignal { signal: job_id.clone() })),
        Operation::CancellationOperation(Default::default()),
        Operation::TerminationOperation(Default::default()),
    ]);
    let batch = request!(StartBatchOperationRequest {
        job_id,
        reason: "a drill".to_owned(),
        visibility_query: "ExecutionStatus = 'Running'".to_owned(),
        max_operations_per_second: pick([0.0, 2.0]),
        operation: Some(operation),
    });
    send(&batch, &[AlreadyExists]).await;
}

/// No worker serves the namespace, so only its deletion can end its workflows and activities.
pub async fn use_and_delete_namespace(on_first_start: fn()) {
    let registration = message!(RegisterNamespaceRequest {
        namespace: SCRATCH.to_owned(),
        workflow_execution_retention_period: wire_span(RETENTION.get()),
    });
    send_until_answered(&registration, &[AlreadyExists]).await;
    on_first_start();
    let starts = (0..3).map(|_| async {
        let start = clients::start_request(dice::tag(SCRATCH));
        dice::wait(0..300).await;
        send(&StartWorkflowExecutionRequest { namespace: SCRATCH.to_owned(), ..start }, &[NotFound]).await;
    });
    let activity = async {
        if uses(standalones::FEATURE, 0.7) {
            let start = standalones::start_request(dice::tag(SCRATCH));
            dice::wait(0..600).await;
            send(&StartActivityExecutionRequest { namespace: SCRATCH.to_owned(), ..start }, &[NotFound])
                .await;
        }
    };
    let deletion = async {
        dice::wait(0..600).await;
        delete_namespace().await;
    };
    join3(join_all(starts), activity, deletion).await;
}

async fn delete_namespace() {
    send_until_answered(&message!(DeleteNamespaceRequest { namespace: SCRATCH.to_owned() }), &[NotFound])
        .await;
}

/// Undoes what late requests have left: pauses, and a namespace that was registered anew. It touches no
/// other run, since any step could hide a lost wake.
pub async fn tidy() {
    use unpause_activity_request::Activity;
    if dice::is_on("namespace is deleted") {
        delete_namespace().await;
    }
    for run in ledger::among_kept(|run| run.state.is_open().then(|| run.state.describe())) {
        let info = run.workflow_execution_info.unwrap_or_default();
        if run.pending_activities.iter().any(|activity| activity.paused) {
            let execution = info.execution.clone();
            let activity = Some(Activity::UnpauseAll(true));
            send_until_answered(&request!(UnpauseActivityRequest { execution, activity }), &[NotFound]).await;
        }
        if info.status() == WorkflowExecutionStatus::Paused {
            let WorkflowExecution { workflow_id, run_id } = info.execution.unwrap_or_default();
            let unpause = request!(UnpauseWorkflowExecutionRequest { workflow_id, run_id });
            send_until_answered(&unpause, &[NotFound, FailedPrecondition]).await;
        }
    }
}
