//! One worker deployment, `shop`, whose versions a transcript names by build id.

use outlast_core::deployment::{DeploymentRegistry, Promotion, Version, VersionId};
use outlast_core::namespace::Namespace;
use outlast_core::{Context, Result, Selector, Task};
use outlast_proto::api::versioning_override::{Override, PinnedOverride, PinnedOverrideBehavior};
use outlast_proto::api::*;

use super::host::Host;
use super::lines;
use super::phrase::Phrase;
use super::requests::QUEUE;

const DEPLOYMENT: &str = "shop";

/// `deploy BUILD [queue=NAME]`: workers of that version poll the queue, for workflows and activities.
pub fn deploy(host: &mut Host, phrase: &Phrase) {
    let version = version(phrase.word(1));
    let queue = phrase.option("queue").unwrap_or(QUEUE);
    edit_deployments(host, |cx, deployments| {
        deployments.enrol(cx, &version, TaskQueueType::Workflow, queue)?;
        deployments.enrol(cx, &version, TaskQueueType::Activity, queue)
    });
}

/// `ramp BUILD PERCENT`, or with no percentage, `current BUILD`
pub fn promote(host: &mut Host, build_id: &str, percentage: Option<f32>) {
    let promotion = Promotion {
        deployment: DEPLOYMENT.into(),
        version: Some(version(build_id)),
        percentage,
        conflict_token: Vec::new(),
        identity: "operator".into(),
        creates: false,
    };
    edit_deployments(host, |cx, deployments| deployments.promote(cx, promotion).map(drop));
}

fn edit_deployments(host: &mut Host, edit: impl FnOnce(&Context, &mut DeploymentRegistry) -> Result<()>) {
    let cx = host.context();
    let mut namespace = Namespace::clone(&cx.namespace);
    match namespace.edit_deployments(|deployments| edit(&cx, deployments)) {
        Ok(()) => host.register(namespace),
        Err(error) => host.output.push(lines::of_error(&error)),
    }
}

/// `override BUILD|auto-upgrade|none`
pub fn set_override(host: &mut Host, word: &str) {
    let options =
        WorkflowExecutionOptions { versioning_override: versioning_override(word), ..Default::default() };
    let request = UpdateWorkflowExecutionOptionsRequest {
        workflow_execution_options: Some(options),
        update_mask: Some(FieldMask { paths: vec!["versioning_override".into()] }),
        ..Default::default()
    };
    host.step(Selector::Current, |step| step.execution.run()?.set_options(step.cx, request));
}

pub fn versioning_override(word: &str) -> Option<VersioningOverride> {
    let kind = match word {
        "none" => return None,
        "auto-upgrade" => Override::AutoUpgrade(true),
        build_id => Override::Pinned(PinnedOverride {
            behavior: PinnedOverrideBehavior::Pinned.into(),
            version: Some(version(build_id)),
        }),
    };
    Some(VersioningOverride { r#override: Some(kind), ..Default::default() })
}

/// The version whose pollers matching would give the task to. It must be the one that the run has asked for.
pub fn serving(cx: &Context, task: &Task, wanted: VersionId) -> Option<Version> {
    let deployments = cx.namespace.deployments();
    let served = deployments.version_queues(&task.queue.whole());
    assert!(served.contains(&(task.queue.version_queue, wanted)), "{task:?} waits for the wrong version");
    let mut versions = deployments.deployment(DEPLOYMENT).ok()?.versions.iter().map(|release| &release.id);
    versions.find(|version| VersionId::of(Some(version)) == wanted).cloned()
}

pub fn worker_options(version: Version) -> WorkerDeploymentOptions {
    WorkerDeploymentOptions {
        deployment_name: version.deployment_name,
        build_id: version.build_id,
        worker_versioning_mode: WorkerVersioningMode::Versioned.into(),
    }
}

fn version(build_id: &str) -> Version {
    Version { deployment_name: DEPLOYMENT.into(), build_id: build_id.into() }
}
