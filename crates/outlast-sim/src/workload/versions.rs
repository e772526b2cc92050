//! Worker deployments: two builds, an operator who moves work between them, and what a pin promises.
//!
//! Both builds have a worker once the faults stop, so no routing excuses a workflow that never ends.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures_util::future::{join, join_all};
use outlast_proto::api::versioning_override::{Override, PinnedOverride, PinnedOverrideBehavior};
use outlast_proto::api::*;
use prost::Name;
use tonic::Code::{FailedPrecondition, NotFound};

use super::api::{attempt, message, request, send, send_until_answered};
use super::{QUEUE, queue, workflow_id};
use crate::checks::ledger;
use crate::dice::{self, chance, pick, uses};
use crate::journal::{self, ensure};
use crate::world::executor::Process;

const DEPLOYMENT: &str = "shop";
const BUILDS: [&str; 2] = ["build-1", "build-2"];

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    /// Any other process, such as a client that starts eagerly, is of the first build.
    static OF_SECOND_BUILD: RefCell<Vec<Process>> = RefCell::default();
}

pub fn is_on() -> bool {
    IS_ON.get()
}

pub fn workers_min() -> usize {
    if IS_ON.get() { BUILDS.len() } else { 1 }
}

/// A worker that takes the place of another has its build.
pub fn assign(worker: Process, place: usize) {
    if place % 2 == 1 {
        OF_SECOND_BUILD.with_borrow_mut(|workers| workers.push(worker));
    }
}

fn build_of(process: Process) -> &'static str {
    BUILDS[usize::from(OF_SECOND_BUILD.with_borrow(|workers| workers.contains(&process)))]
}

fn options_of(build: &str) -> Option<WorkerDeploymentOptions> {
    IS_ON.get().then(|| WorkerDeploymentOptions {
        deployment_name: DEPLOYMENT.to_owned(),
        build_id: build.to_owned(),
        worker_versioning_mode: WorkerVersioningMode::Versioned.into(),
    })
}

pub fn options(process: Process) -> Option<WorkerDeploymentOptions> {
    options_of(build_of(process))
}

/// The versioning behavior may differ from one task to the next, so that runs are often pinned and let go.
pub fn behavior() -> i32 {
    use VersioningBehavior::{AutoUpgrade, Pinned, Unspecified};
    let behavior = if IS_ON.get() { pick([Pinned, Pinned, AutoUpgrade]) } else { Unspecified };
    behavior.into()
}

pub fn any_override(odds: f64) -> Option<VersioningOverride> {
    (IS_ON.get() && uses("versioning override", odds)).then(|| {
        let deployment_name = DEPLOYMENT.to_owned();
        let build_id = pick(BUILDS).to_owned();
        let version = Some(WorkerDeploymentVersion { deployment_name, build_id });
        let pin = PinnedOverride { behavior: PinnedOverrideBehavior::Pinned.into(), version };
        let kind = if chance(0.75) { Override::Pinned(pin) } else { Override::AutoUpgrade(true) };
        VersioningOverride { r#override: Some(kind), ..Default::default() }
    })
}

/// An activity is pinned only to a build that has polled its queue, so both do that before any fault.
/// They join the Nexus queue later, among the faults.
pub async fn set_up() {
    IS_ON.set(uses("worker deployments", 0.5));
    if !IS_ON.get() {
        return;
    }
    let polls = BUILDS.map(|build| {
        let task_queue = queue(QUEUE);
        let deployment_options = options_of(build);
        let workflows = request!(PollWorkflowTaskQueueRequest {
            task_queue: task_queue.clone(),
            deployment_options: deployment_options.clone(),
        });
        let activities = request!(PollActivityTaskQueueRequest { task_queue, deployment_options });
        join(poll_once(workflows), poll_once(activities))
    });
    join_all(polls).await;
    send_until_answered(&make_current(BUILDS[0]), &[]).await;
}

async fn poll_once(request: impl Name) {
    while attempt::<_, ()>(&request, Duration::from_secs(2)).await.is_none() {
        dice::wait(0..300).await;
    }
}

fn make_current(build: &str) -> SetWorkerDeploymentCurrentVersionRequest {
    request!(SetWorkerDeploymentCurrentVersionRequest {
        deployment_name: DEPLOYMENT.to_owned(),
        build_id: build.to_owned(),
        ignore_missing_task_queues: chance(0.5),
    })
}

/// Goes on among the faults.
pub async fn work() {
    let changes = if IS_ON.get() { fastrand::u8(2..8) } else { 0 };
    for _ in 0..changes {
        dice::wait(0..1200).await;
        match fastrand::u8(..4) {
            0 => send(&make_current(pick(BUILDS)), &[FailedPrecondition]).await,
            1 => {
                let (build, percentage) = pick([("", 0.0), (pick(BUILDS), 50.0), (pick(BUILDS), 100.0)]);
                let ramp = request!(SetWorkerDeploymentRampingVersionRequest {
                    deployment_name: DEPLOYMENT.to_owned(),
                    build_id: build.to_owned(),
                    percentage,
                });
                send(&ramp, &[FailedPrecondition]).await
            }
            _ => {
                let options = message!(WorkflowExecutionOptions { versioning_override: any_override(0.75) });
                let update = request!(UpdateWorkflowExecutionOptionsRequest {
                    workflow_execution: Some(message!(WorkflowExecution { workflow_id: workflow_id() })),
                    workflow_execution_options: Some(options),
                    update_mask: Some(FieldMask { paths: vec!["versioning_override".to_owned()] }),
                });
                send(&update, &[NotFound]).await
            }
        };
    }
}

/// Each event, with the build to which the run is pinned after it. History alone decides.
fn pins<'a>(events: impl Iterator<Item = &'a HistoryEvent>) -> Vec<(&'a EventKind, Option<&'a str>)> {
    let mut own: Option<&WorkerDeploymentVersion> = None;
    let mut forced: Option<&VersioningOverride> = None;
    let mut pins = Vec::new();
    for event in events.flat_map(|event| &event.attributes) {
        match event {
            EventKind::WorkflowExecutionStartedEventAttributes(a) => {
                own = a.inherited_pinned_version.as_ref();
                forced = a.versioning_override.as_ref();
            }
            EventKind::WorkflowTaskCompletedEventAttributes(a) => {
                own = a
                    .deployment_version
                    .as_ref()
                    .filter(|_| a.versioning_behavior() == VersioningBehavior::Pinned);
            }
            EventKind::WorkflowExecutionOptionsUpdatedEventAttributes(a) => {
                forced = a.versioning_override.as_ref().or(forced).filter(|_| !a.unset_versioning_override);
            }
            _ => {}
        }
        let pin = match forced.and_then(|it| it.r#override.as_ref()) {
            Some(Override::Pinned(pin)) => pin.version.as_ref(),
            Some(_) => None,
            None => own,
        };
        pins.push((event, pin.map(|version| version.build_id.as_str())));
    }
    pins
}

/// This process has been given a workflow task or a query, which follows the run's first `seen` events.
pub fn check_task(WorkflowExecution { workflow_id, run_id }: &WorkflowExecution, seen: usize) {
    let build = build_of(Process::current());
    ledger::read(workflow_id, |execution| {
        let Some(run) = execution.run(run_id).filter(|_| IS_ON.get()) else { return };
        let pin = pins(run.events.iter().take(seen)).pop().and_then(|(_, pin)| pin);
        journal::record_path("Features", "task of a pinned run", pin.is_some());
        ensure!(
            pin.is_none_or(|pin| pin == build),
            "{build} gets a task of {workflow_id}, pinned to {pin:?}"
        );
    });
}

/// History does not say when an attempt began, so it must be right for some moment since its scheduling.
pub fn check_activity(workflow_id: &str, run_id: &str, is_scheduling: impl Fn(&EventKind) -> bool) {
    let build = build_of(Process::current());
    // Lifted during a task, an override uncovers the earlier pin for a while. History's order hides that.
    let lifts_override = |event: &EventKind| match event {
        EventKind::WorkflowExecutionOptionsUpdatedEventAttributes(a) => a.unset_versioning_override,
        _ => false,
    };
    ledger::read(workflow_id, |execution| {
        let Some(run) = execution.run(run_id).filter(|_| IS_ON.get()) else { return };
        let pins = pins(run.events.iter().chain(run.state.buffered_events()));
        let mut since = pins.into_iter().skip_while(|&(event, _)| !is_scheduling(event));
        let fits = since.any(|(event, pin)| pin.is_none_or(|pin| pin == build) || lifts_override(event));
        ensure!(fits, "{build} gets an activity of {workflow_id}, which is pinned to the other");
    });
}
