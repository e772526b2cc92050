//! The version of its workers that a run is on, and so the version queues in which its tasks wait.
//!
//! Matching may pair a task with a poller by routing that has since changed. The run decides.

use outlast_proto::api::versioning_override::{Override, PinnedOverride, PinnedOverrideBehavior};
use outlast_proto::api::*;

use super::{Run, Working};
use crate::deployment::{
    self, Destination, PENDING_CHILD_ATTRIBUTE, PINNED_ATTRIBUTE, Version, VersionId, dotted, label,
};
use crate::schema::run::{MessageKind, OutboxEntry, Upgrade};
use crate::state::Row;
use crate::{Context, Error, EventId, QueueId, Result, require, validate};

type Versioning = WorkflowExecutionVersioningInfo;

fn pin_of(wanted: &Option<VersioningOverride>) -> Option<&PinnedOverride> {
    match wanted.as_ref()?.r#override.as_ref()? {
        Override::Pinned(pin) => Some(pin),
        _ => None,
    }
}

/// What the worker said, unless an override says otherwise.
fn effective(versioning: &Versioning) -> (VersioningBehavior, Option<&Version>) {
    match (&versioning.versioning_override, pin_of(&versioning.versioning_override)) {
        (_, Some(pin)) => (VersioningBehavior::Pinned, pin.version.as_ref()),
        (Some(_), None) => (VersioningBehavior::AutoUpgrade, versioning.deployment_version.as_ref()),
        (None, None) => (versioning.behavior(), versioning.deployment_version.as_ref()),
    }
}

/// Checks an override's shape, and spells it in today's fields.
#[expect(deprecated, reason = "clients still send the older fields")]
pub(super) fn normalise_override(wanted: &mut Option<VersioningOverride>) -> Result<()> {
    let Some(wanted) = wanted else { return Ok(()) };
    let pin = |version: Option<Version>| {
        Override::Pinned(PinnedOverride { behavior: PinnedOverrideBehavior::Pinned.into(), version })
    };
    let kind = match (wanted.r#override.take(), wanted.behavior()) {
        (Some(Override::Pinned(pinned)), _) => {
            require!(
                pinned.behavior() == PinnedOverrideBehavior::Pinned,
                "versioning_override.pinned.behavior is not set"
            );
            pin(deployment::named(pinned.version, "")?)
        }
        (None, VersioningBehavior::Pinned) => pin(deployment::named(None, &wanted.pinned_version)?),
        (Some(Override::AutoUpgrade(true)), _) | (None, VersioningBehavior::AutoUpgrade) => {
            Override::AutoUpgrade(true)
        }
        _ => return Err(Error::invalid("versioning_override must be pinned or auto_upgrade")),
    };
    *wanted = VersioningOverride { r#override: Some(kind), ..Default::default() };
    Ok(())
}

/// A run that is pinned to a version whose workers do not poll its queue would wait for ever.
pub(super) fn check_override(cx: &Context, wanted: &Option<VersioningOverride>, queue: &str) -> Result<()> {
    let Some(pin) = pin_of(wanted) else { return Ok(()) };
    let version = pin
        .version
        .as_ref()
        .ok_or_else(|| Error::invalid("versioning_override.pinned.version is not set"))?;
    if cx.namespace.deployments().has_queue(version, TaskQueueType::Workflow, queue) {
        return Ok(());
    }
    Err(Error::Precondition(format!(
        "Pinned version '{}' is not present in task queue '{queue}' of type 'Workflow'",
        label(version)
    )))
}

/// Whether the first task of a new chain is for the worker that offers to take it at once.
pub(super) fn is_for_starter(cx: &Context, request: &StartWorkflowExecutionRequest) -> Result<bool> {
    let queue = request.task_queue.as_ref().map_or("", |queue| &queue.name);
    let routed =
        cx.namespace.deployments().usual_destination(TaskQueueType::Workflow, queue, &request.workflow_id);
    let wanted = pin_of(&request.versioning_override).map_or(routed.version, |pin| pin.version.as_ref());
    Ok(deployment::of_worker(request.eager_worker_deployment_options.as_ref())?.as_ref() == wanted)
}

/// Gives a child or a continuation the version of the run that it comes from, if its queue has that version.
pub(super) fn inherit(
    cx: &Context,
    from: &Versioning,
    from_queue: &str,
    initial_behavior: ContinueAsNewVersioningBehavior,
    next: &mut WorkflowExecutionStartedEventAttributes,
) {
    let (behavior, Some(version)) = effective(from) else { return };
    let queue = next.task_queue.as_ref().map_or("", |queue| &queue.name);
    if queue != from_queue && !cx.namespace.deployments().has_queue(version, TaskQueueType::Workflow, queue) {
        return;
    }
    if next.versioning_override.is_none() && pin_of(&from.versioning_override).is_some() {
        next.versioning_override.clone_from(&from.versioning_override);
    }
    if behavior == VersioningBehavior::Pinned
        && initial_behavior == ContinueAsNewVersioningBehavior::Unspecified
    {
        next.inherited_pinned_version = Some(version.clone());
    } else {
        next.inherited_auto_upgrade_info = Some(InheritedAutoUpgradeInfo {
            source_deployment_version: Some(version.clone()),
            continue_as_new_initial_versioning_behavior: initial_behavior.into(),
            ..Default::default()
        });
    }
}

/// The version on which the running task may be about to pin its run.
fn pending_version(working: &Working) -> Option<&Version> {
    working.task.as_ref()?.pending_version.as_deref()
}

fn starts_child(entry: &OutboxEntry) -> bool {
    entry.kind() == MessageKind::StartChild
}

/// Where tasks go.
impl Run {
    fn pinned_version(&self) -> Option<&Version> {
        let (behavior, version) = effective(self.recorded.versioning.as_deref()?);
        version.filter(|_| behavior == VersioningBehavior::Pinned)
    }

    /// An activity is pinned with its workflow only if that version polls its queue.
    fn destination<'a>(&'a self, cx: &'a Context, kind: TaskQueueType, queue: &str) -> Destination<'a> {
        let deployments = cx.namespace.deployments();
        if let Some(version) = self.pinned_version()
            && (kind == TaskQueueType::Workflow || deployments.has_queue(version, kind, queue))
        {
            return Destination::pinned(version);
        }
        let initial_behavior = self
            .recorded
            .versioning
            .as_ref()
            .map(|versioning| versioning.continue_as_new_initial_versioning_behavior());
        let asks_for_ramping = self.previous_started_id() == EventId::NONE
            && initial_behavior == Some(ContinueAsNewVersioningBehavior::UseRampingVersion);
        deployments.destination(kind, queue, self.workflow_id().0, asks_for_ramping)
    }

    fn task_destination<'a>(&'a self, cx: &'a Context) -> Destination<'a> {
        self.destination(cx, TaskQueueType::Workflow, self.task_queue())
    }

    /// The version queue for a query, and whether the worker that has the run cached may answer it.
    pub fn query_version_queue(&self, cx: &Context) -> (QueueId, bool) {
        let to = self.task_destination(cx);
        (self.normal_queue().in_version_queue(to.version_queue), self.sticky_version_id() == to.version_id())
    }

    fn sticky_version_id(&self) -> VersionId {
        VersionId(self.working.sticky.as_ref().map_or(0, |sticky| sticky.version_id))
    }

    /// Whether the worker that has just completed a task may go straight on to the next. A worker that runs
    /// local activities is not interrupted, unless the run has been pinned to another.
    pub(super) fn stays_with(&self, cx: &Context, version_id: VersionId, is_forced: bool) -> bool {
        (is_forced && self.pinned_version().is_none()) || self.task_destination(cx).version_id() == version_id
    }

    /// Puts the tasks that the step has touched in their version queues.
    pub(super) fn reroute(&mut self, cx: &Context) {
        if !self.is_open() || (cx.namespace.deployments.is_none() && self.recorded.versioning.is_none()) {
            return;
        }
        let activities = if self.recorded.before().versioning == self.recorded.versioning {
            self.activities.changes().filter_map(|(_, after)| after.map(Row::key)).collect()
        } else {
            self.activities.keys()
        };
        self.reroute_tasks(cx, activities);
    }

    /// Puts these activities' tasks, and the workflow task, in their version queues.
    pub(super) fn reroute_tasks(&mut self, cx: &Context, activity_ids: Vec<EventId>) {
        for id in activity_ids {
            self.reroute_task(cx, id);
        }
        self.reroute_task(cx, EventId::NONE);
    }

    /// Puts one task in its version queue, and gives the version of the polls that may start it. Polls of a sticky
    /// queue have none. `id` is as [`crate::Task::scheduled_event_id`] gives it.
    pub fn reroute_task(&mut self, cx: &Context, id: EventId) -> VersionId {
        if let Some(activity) = self.activities.get(&id) {
            let queue = activity.options.task_queue.as_ref().map_or("", |queue| &queue.name);
            let to = self.destination(cx, TaskQueueType::Activity, queue);
            let version_queue = to.version_queue.0;
            let version_id = to.version_id();
            if activity.version_queue != version_queue {
                self.edit_activity(id, |activity| activity.version_queue = version_queue);
            }
            return version_id;
        }
        let to = self.task_destination(cx);
        let version_queue = to.version_queue.0;
        let version_id = to.version_id();
        let waiting = self.working.task.as_ref().filter(|task| task.started_id == 0);
        if waiting.is_some_and(|task| task.version_queue != version_queue) {
            self.task_mut().version_queue = version_queue;
        }
        if self.awaited_sticky_queue().is_some() {
            if self.sticky_version_id() == version_id {
                return VersionId::default();
            }
            self.skip_sticky_queue(cx);
        }
        version_id
    }

    /// A task is starting. Gives whether its worker should hear that new runs go to another version.
    pub(super) fn note_task_version(&mut self, cx: &Context) -> bool {
        let Some(pinned) = self.pinned_version() else {
            let own = self
                .recorded
                .versioning
                .as_ref()
                .and_then(|versioning| versioning.deployment_version.as_ref());
            let is_new = |to: &&Version| self.previous_started_id() == EventId::NONE || Some(*to) != own;
            let pending_version = self.task_destination(cx).version.filter(is_new).cloned().map(Box::new);
            self.task_mut().pending_version = pending_version;
            return false;
        };
        let deployments = cx.namespace.deployments();
        let target = deployments
            .usual_destination(TaskQueueType::Workflow, self.task_queue(), self.workflow_id().0)
            .version;
        let to = DeclinedTargetVersionUpgrade { deployment_version: target.cloned(), ..Default::default() };
        let is_declined =
            self.working.upgrade.as_ref().is_some_and(|upgrade| upgrade.is_declined && upgrade.to == to);
        let is_behind = target != Some(pinned) && self.versioning_override().is_none();
        self.working.upgrade = is_behind.then(|| Box::new(Upgrade { to, is_declined }));
        is_behind && !is_declined
    }
}

/// What history records, and what passes to other runs.
impl Run {
    pub(super) fn begin_versioning(&mut self, started: &WorkflowExecutionStartedEventAttributes) {
        let mut versioning =
            Versioning { versioning_override: started.versioning_override.clone(), ..Default::default() };
        if let Some(version) = &started.inherited_pinned_version {
            versioning.set_behavior(VersioningBehavior::Pinned);
            versioning.deployment_version = Some(version.clone());
            let declined = started.declined_target_version_upgrade.clone();
            self.working.upgrade = declined.map(|to| Box::new(Upgrade { to, is_declined: true }));
        } else if let Some(info) = &started.inherited_auto_upgrade_info {
            versioning.set_behavior(VersioningBehavior::AutoUpgrade);
            versioning.deployment_version.clone_from(&info.source_deployment_version);
            versioning.continue_as_new_initial_versioning_behavior =
                info.continue_as_new_initial_versioning_behavior;
        }
        self.recorded.versioning = (versioning != Versioning::default()).then(|| Box::new(versioning));
    }

    pub(super) fn adopt_version(&mut self, completed: &WorkflowTaskCompletedEventAttributes) {
        let is_versioned = completed.versioning_behavior() != VersioningBehavior::Unspecified;
        if is_versioned || self.recorded.versioning.is_some() {
            let versioning = self.recorded.versioning.get_or_insert_default();
            versioning.behavior = completed.versioning_behavior;
            versioning.deployment_version = completed.deployment_version.clone().filter(|_| is_versioned);
        }
    }

    pub(super) fn versioning_override(&self) -> Option<VersioningOverride> {
        self.recorded.versioning.as_ref()?.versioning_override.clone()
    }

    /// A pin that names no version keeps the run where it is.
    pub(super) fn resolve_override(
        &self,
        cx: &Context,
        wanted: &mut Option<VersioningOverride>,
    ) -> Result<()> {
        if let Some(VersioningOverride { r#override: Some(Override::Pinned(pin)), .. }) = wanted
            && pin.version.is_none()
        {
            let unpinned =
                || Error::Precondition("the workflow is not pinned, so the override needs a version".into());
            pin.version = Some(self.pinned_version().ok_or_else(unpinned)?.clone());
        }
        check_override(cx, wanted, self.task_queue())
    }

    pub(super) fn pass_on_versioning(
        &self,
        cx: &Context,
        initial_behavior: i32,
        next: &mut WorkflowExecutionStartedEventAttributes,
    ) -> Result<()> {
        let initial_behavior = validate::known("initial_versioning_behavior", initial_behavior)?;
        if let Some(from) = &self.recorded.versioning {
            inherit(cx, from, self.task_queue(), initial_behavior, next);
        }
        next.declined_target_version_upgrade =
            self.working.upgrade.as_ref().map(|upgrade| upgrade.to.clone());
        Ok(())
    }

    /// A pinned override lasts. Apart from that, a cron run starts afresh, and a retry as its first attempt did.
    pub(super) fn repeat_versioning(&self, next: &mut WorkflowExecutionStartedEventAttributes) {
        let is_retry = next.initiator() == ContinueAsNewInitiator::Retry;
        let pinned = self.pinned_version();
        let wanted = self.versioning_override();
        next.versioning_override = if pin_of(&wanted).is_some() { wanted } else { None };
        next.inherited_pinned_version =
            pinned.filter(|_| is_retry && next.inherited_pinned_version.is_some()).cloned();
        if !is_retry {
            next.inherited_auto_upgrade_info = None;
            next.declined_target_version_upgrade = None;
        }
    }
}

/// What lists and Describe show.
impl Run {
    pub(super) fn is_versioning_changed(&self) -> bool {
        self.recorded.before().versioning != self.recorded.versioning
            || pending_version(self.working.before()) != pending_version(&self.working)
            || (self.closed_version().is_some()
                && self.outbox.changes().any(|(before, _)| before.is_some_and(starts_child)))
    }

    /// The version that the run was pinned to, once it has closed.
    fn closed_version(&self) -> Option<&Version> {
        self.pinned_version().filter(|_| !self.is_open())
    }

    #[expect(deprecated, reason = "older clients read versions as strings")]
    pub(super) fn versioning_info(&self) -> Option<Versioning> {
        let own =
            self.recorded.versioning.as_ref().and_then(|versioning| versioning.deployment_version.as_ref());
        let version_transition = pending_version(&self.working).filter(|to| Some(*to) != own).map(|to| {
            DeploymentVersionTransition { version: dotted(Some(to)), deployment_version: Some(to.clone()) }
        });
        (self.recorded.versioning.is_some() || version_transition.is_some()).then(|| Versioning {
            version: own.map(|version| dotted(Some(version))).unwrap_or_default(),
            version_transition,
            ..self.recorded.versioning.as_deref().cloned().unwrap_or_default()
        })
    }

    pub(super) fn deployment_name(&self) -> &str {
        let version = self.recorded.versioning.as_deref().and_then(|versioning| effective(versioning).1);
        version.map_or(&self.reported.deployment, |version| &version.deployment_name)
    }

    /// The pinned version's entry in `BuildIds`.
    pub(super) fn pinned_build(&self) -> Option<String> {
        self.pinned_version().map(|version| format!("pinned:{}", label(version)))
    }

    pub(super) fn versioning_attributes(&self) -> [(&'static str, Option<String>); 5] {
        let (behavior, version) = self.recorded.versioning.as_deref().map(effective).unzip();
        let behavior = behavior.filter(|behavior| *behavior != VersioningBehavior::Unspecified);
        let for_children = self.closed_version().filter(|_| self.outbox.iter().any(starts_child));
        [
            (
                "TemporalWorkerDeployment",
                Some(self.deployment_name().to_owned()).filter(|name| !name.is_empty()),
            ),
            ("TemporalWorkerDeploymentVersion", version.flatten().map(label)),
            ("TemporalWorkflowVersioningBehavior", behavior.map(|behavior| format!("{behavior:?}"))),
            (PINNED_ATTRIBUTE, self.pinned_version().or(pending_version(&self.working)).map(label)),
            (PENDING_CHILD_ATTRIBUTE, for_children.map(label)),
        ]
    }
}
