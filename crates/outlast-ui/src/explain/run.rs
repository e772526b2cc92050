//! What one run waits for.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use outlast_proto::api::{EventKind::*, *};
use outlast_proto::own::{SurveyRequest, SurveyResponse};
use serde::Serialize;

use super::{Cause, Finding, Severity, why_queued};
use crate::run_summary::{Kind, RunSummary};
use crate::words::{
    Moment, as_words, counted, duration_text, from_wire, json_value, literal, number, quoted,
};
use crate::{Client, Result, default};

/// The most groups of alike activities, or of alike operations, that are explained.
pub(super) const GROUPS_MAX: usize = 5;
const CHILDREN_MAX: usize = 3;
/// Descendants that one explanation may read.
const FOLLOWED_MAX: usize = 10;

#[derive(Serialize)]
pub struct Explanation {
    pub(crate) namespace: String,
    pub(crate) workflow_id: String,
    pub(crate) run_id: String,
    pub(crate) workflow_type: String,
    pub(crate) status: String,
    pub(crate) start_time: Moment,
    pub(crate) now: Moment,
    /// The gravest comes first.
    pub(crate) findings: Vec<Finding>,
}

impl Explanation {
    /// With an empty `run_id`, explains the workflow's current run.
    pub async fn of(client: &Client, workflow_id: String, run_id: String) -> Result<Self> {
        Run::load(client, &WorkflowExecution { workflow_id, run_id }).await?.explain().await
    }
}

/// All that is known of a run at one moment.
pub(crate) struct Run {
    pub client: Client,
    pub execution: WorkflowExecution,
    pub info: WorkflowExecutionInfo,
    pub description: DescribeWorkflowExecutionResponse,
    pub run_summary: Arc<RunSummary>,
    pub survey: SurveyResponse,
}

impl Run {
    pub async fn load(client: &Client, execution: &WorkflowExecution) -> Result<Self> {
        let mut description = client.describe(execution).await?;
        let info = description.workflow_execution_info.take().unwrap_or_default();
        let execution = info.execution.clone().unwrap_or_default();
        let survey = client.call(SurveyRequest::default()).await?;
        let run_summary = RunSummary::read(client, &execution, info.history_length).await?;
        Ok(Self { client: client.clone(), execution, info, description, run_summary, survey })
    }

    pub fn now(&self) -> Moment {
        Moment::of(self.survey.now)
    }

    pub fn is_open(&self) -> bool {
        self.info.close_time.is_none()
    }

    pub fn type_name(&self) -> &str {
        self.info.r#type.as_ref().map_or("", |kind| &kind.name)
    }

    /// How the run is versioned: what its worker said, unless an override says otherwise.
    pub fn versioning(&self) -> (VersioningBehavior, Option<&WorkerDeploymentVersion>) {
        let Some(info) = &self.info.versioning_info else { return default() };
        match info.versioning_override.as_ref().and_then(|it| it.r#override.as_ref()) {
            Some(versioning_override::Override::Pinned(pin)) => {
                (VersioningBehavior::Pinned, pin.version.as_ref())
            }
            Some(_) => (VersioningBehavior::AutoUpgrade, info.deployment_version.as_ref()),
            None => (info.behavior(), info.deployment_version.as_ref()),
        }
    }

    pub(super) fn problems(&self) -> Vec<String> {
        self.keyword_list("TemporalReportedProblems")
    }

    fn keyword_list(&self, attribute: &str) -> Vec<String> {
        let fields = self.info.search_attributes.as_ref().map(|all| &all.indexed_fields);
        json_value(fields.and_then(|fields| fields.get(attribute))).unwrap_or_default()
    }

    pub(super) fn command(&self, program: &str, flags: &[(&str, &str)]) -> Option<String> {
        let run = [("workflow-id", &*self.execution.workflow_id), ("run-id", &*self.execution.run_id)];
        self.client.command(program, &[&run[..], flags].concat())
    }

    pub async fn explain(&self) -> Result<Explanation> {
        let mut budget = FOLLOWED_MAX;
        self.explain_within(&mut budget).await
    }

    /// `budget` is how many more descendants may be read.
    fn explain_within<'a>(&'a self, budget: &'a mut usize) -> BoxFuture<'a, Result<Explanation>> {
        Box::pin(async move {
            let mut findings = if self.is_open() { self.waits(budget).await? } else { vec![self.ending()] };
            findings.sort_by_key(|finding| finding.severity);
            Ok(Explanation {
                namespace: self.client.namespace.clone(),
                workflow_id: self.execution.workflow_id.clone(),
                run_id: self.execution.run_id.clone(),
                workflow_type: self.type_name().to_owned(),
                status: format!("{:?}", self.info.status()),
                start_time: Moment::of(self.info.start_time),
                now: self.now(),
                findings,
            })
        })
    }

    async fn waits(&self, budget: &mut usize) -> Result<Vec<Finding>> {
        if let Some(pause) = self.pause() {
            return Ok(vec![pause]);
        }
        let mut findings = Vec::from_iter(self.task_trouble());
        let is_troubled = !findings.is_empty();
        // Beside trouble with the task, only the lack of a worker is worth saying.
        if let Some(task) = self.workflow_task().await?
            && (!is_troubled || matches!(task.cause, Cause::NoWorker | Cause::NoWorkerOfVersion))
        {
            findings.push(task);
        }
        findings.extend(self.activities());
        findings.extend(self.queued_activities().await?);
        findings.extend(self.children(budget).await?);
        findings.extend(self.operations());
        findings.extend(self.timer());
        if findings.is_empty() {
            findings.push(self.idle_reason());
        }
        findings.extend(self.long_history());
        Ok(findings)
    }

    fn pause(&self) -> Option<Finding> {
        if self.keyword_list("TemporalPauseInfo").iter().any(|entry| entry == outlast_proto::import::WAITING)
        {
            let finding =
                Finding::new(Cause::Imported, Severity::Delay, "It is imported, and waits for the cut-over");
            return Some(finding.advise("To let it run, repeat `outlast import` with --cut-over.", None));
        }
        let pause = self.description.workflow_extended_info.as_ref()?.pause_info.as_ref()?;
        let finding = Finding::new(Cause::Paused, Severity::Delay, "The workflow is paused")
            .since(Moment::maybe(pause.paused_time))
            .detail(paused_by(&pause.identity, &pause.reason));
        Some(finding.advise("To let it go on:", self.command("temporal workflow unpause", &[])))
    }

    async fn workflow_task(&self) -> Result<Option<Finding>> {
        let Some(task) = self.description.pending_workflow_task else { return Ok(None) };
        if let Some(since) = Moment::maybe(task.started_time) {
            let title = "A worker is running the workflow's code";
            return Ok(Some(Finding::new(Cause::WorkflowTaskRunning, Severity::Normal, title).since(since)));
        }
        // A workflow waits under its key's cap only for its first task.
        let key = self.info.priority.as_ref().filter(|_| self.run_summary.reset_points().next().is_none());
        let key = key.map_or("", |priority| &priority.fairness_key);
        let queue = (&*self.info.task_queue, TaskQueueType::Workflow);
        why_queued(&self.client, &self.survey, queue, Some(self), key, Moment::of(task.scheduled_time))
            .await
            .map(Some)
    }

    /// The activities that are paused, failing or running. One finding stands for all of a type that are alike.
    fn activities(&self) -> Vec<Finding> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for activity in &self.description.pending_activities {
            let is_well = activity.last_failure.is_none() || activity.attempt == 1;
            let is_running = activity.last_started_time.is_some();
            if activity.paused || !is_well || is_running {
                // Paused ones sort first, and then failing ones.
                groups.entry((!activity.paused, is_well, type_of(activity))).or_default().push(activity);
            }
        }
        let findings = groups.into_iter().take(GROUPS_MAX).filter_map(|((_, is_well, name), alike)| {
            let activity = alike.iter().min_by_key(|it| (-it.attempt, Moment::of(it.last_started_time)))?;
            let finding = match &activity.pause_info {
                Some(pause) => self.paused_activity(activity, pause),
                None if is_well => self.running_activity(activity),
                None => self.failing_activity(activity),
            };
            let more = (alike.len() > 1)
                .then(|| format!("The same goes for {} more of this type.", number(alike.len() - 1)));
            Some(finding.detail(more).fact("activity_type", name).fact("activity_id", &activity.activity_id))
        });
        findings.collect()
    }

    fn paused_activity(
        &self,
        activity: &PendingActivityInfo,
        pause: &pending_activity_info::PauseInfo,
    ) -> Finding {
        use pending_activity_info::pause_info::PausedBy;
        let title = format!("The activity {} is paused", quoted(type_of(activity)));
        let by = pause.paused_by.as_ref().map(|by| match by {
            PausedBy::Manual(by) => paused_by(&by.identity, &by.reason),
            PausedBy::Rule(by) => paused_by(&by.identity, &by.reason),
        });
        let command = self.command("temporal activity unpause", &[("activity-id", &activity.activity_id)]);
        let finding = Finding::new(Cause::ActivityPaused, Severity::Delay, title);
        finding.since(Moment::maybe(pause.pause_time)).detail(by).advise("To let it go on:", command)
    }

    fn running_activity(&self, activity: &PendingActivityInfo) -> Finding {
        let title = format!("The activity {} is running", quoted(type_of(activity)));
        let timeout = from_wire(activity.activity_options.as_ref().and_then(|it| it.start_to_close_timeout));
        let since = Moment::of(activity.last_started_time);
        let worker = quoted(&activity.last_worker_identity);
        let heartbeat = Moment::maybe(activity.last_heartbeat_time);
        let is_canceled = activity.state() == PendingActivityState::CancelRequested;
        Finding::new(Cause::ActivityRunning, Severity::Normal, title)
            .since(since)
            .detail(format!(
                "The worker {worker} has {} left to finish it.",
                duration_text(since + timeout - self.now())
            ))
            .detail(
                heartbeat.map(|at| format!("Its last heartbeat was {} ago.", duration_text(self.now() - at))),
            )
            .detail(
                is_canceled
                    .then(|| "It has been asked to stop, and hears of that when it heartbeats.".to_owned()),
            )
    }

    fn failing_activity(&self, activity: &PendingActivityInfo) -> Finding {
        let attempt = activity.attempt;
        let now = self.now();
        let (severity, verb) =
            if attempt > 3 { (Severity::Problem, "keeps failing") } else { (Severity::Delay, "has failed") };
        let next = Moment::maybe(activity.next_attempt_schedule_time);
        let when = match (next, activity.last_started_time) {
            (Some(next), _) => format!("starts in {}", duration_text(next - now)),
            (None, Some(_)) => "is running".to_owned(),
            (None, None) => "waits for a worker".to_owned(),
        };
        let end = match (activity.maximum_attempts, Moment::maybe(activity.expiration_time)) {
            (0, None) => "It is retried without end.".to_owned(),
            (0, Some(end)) => format!("It is retried for another {}.", duration_text(end - now)),
            (most, _) => format!("It is given up after {}.", counted(most, "attempt")),
        };
        let scheduled = self.run_summary.pending(Kind::Activity).find(|span| span.id == activity.activity_id);
        let retry = self.command("temporal activity reset", &[("activity-id", &activity.activity_id)]);
        Finding::new(
            Cause::ActivityFailing,
            severity,
            format!("The activity {} {verb}", quoted(type_of(activity))),
        )
        .since(scheduled.map(|span| span.begun))
        .detail(format!("Attempt {} {when}. {end}", number(attempt)))
        .error(activity.last_failure.as_ref())
        .advise("Fix the cause. The next attempt then succeeds, or this retries at once:", retry)
        .fact("attempt", attempt)
        .fact("next_attempt_time", next)
    }

    /// One finding for each queue and fairness key.
    async fn queued_activities(&self) -> Result<Vec<Finding>> {
        let mut oldest = BTreeMap::new();
        for activity in &self.description.pending_activities {
            let queue = activity.activity_options.as_ref().and_then(|options| options.task_queue.as_ref());
            let key = activity.priority.as_ref().map_or("", |priority| &priority.fairness_key);
            if activity.state() == PendingActivityState::Scheduled
                && activity.next_attempt_schedule_time.is_none()
            {
                oldest.entry((queue.map_or("", |queue| &queue.name), key)).or_insert(activity);
            }
        }
        let mut findings = Vec::new();
        for ((queue, key), activity) in Vec::from_iter(oldest.into_iter().take(GROUPS_MAX)) {
            let queue = (queue, TaskQueueType::Activity);
            let since = Moment::of(activity.scheduled_time);
            let mut finding = why_queued(&self.client, &self.survey, queue, Some(self), key, since).await?;
            finding.details.insert(0, format!("The activity {} waits there.", quoted(type_of(activity))));
            if let Some(similar) = finding.text("similar_task_queue") {
                let flags = [("activity-id", &*activity.activity_id), ("task-queue", similar)];
                let command = self.command("temporal activity update-options", &flags);
                finding = finding
                    .advise("If the name is a slip, correct the code, and move this activity:", command);
            }
            findings.push(finding.fact("activity_type", type_of(activity)));
        }
        Ok(findings)
    }

    async fn children(&self, budget: &mut usize) -> Result<Vec<Finding>> {
        let mut children = Vec::from_iter(&self.description.pending_children);
        let count = children.len();
        if count > CHILDREN_MAX {
            let parent = literal(&self.execution.workflow_id);
            let query = format!("ParentWorkflowId = {parent} AND TemporalReportedProblems IS NOT NULL");
            let troubled = self.client.first_runs(&query, CHILDREN_MAX as i32).await?;
            let troubled =
                Vec::from_iter(troubled.into_iter().filter_map(|run| Some(run.execution?.workflow_id)));
            children.sort_by_key(|child| !troubled.contains(&child.workflow_id));
            children.truncate(CHILDREN_MAX);
        }
        let mut findings = Vec::new();
        for child in children {
            let span = self.run_summary.row(child.initiated_id).and_then(|row| self.run_summary.span_of(row));
            let namespace = span.map(|span| &span.namespace).filter(|name| !name.is_empty());
            let client = self.client.in_namespace(namespace.unwrap_or(&self.client.namespace));
            let title = format!("Waiting for the child {}", quoted(&child.workflow_id));
            let mut finding =
                Finding::new(Cause::Child, Severity::Normal, title).since(span.map(|span| span.begun));
            if !child.run_id.is_empty() && *budget > 0 {
                *budget -= 1;
                // It may have gone on to a later run than the one that its parent knows.
                let current = WorkflowExecution { workflow_id: child.workflow_id.clone(), ..default() };
                match Run::load(&client, &current).await {
                    Ok(run) => {
                        let explanation = run.explain_within(budget).await?;
                        finding.severity = explanation.findings[0].severity;
                        finding.child = Some(Box::new(explanation));
                    }
                    Err(refusal) => {
                        finding.details.push(format!("It cannot be read: {}.", refusal.message()))
                    }
                }
            }
            let more = (count > CHILDREN_MAX && findings.is_empty())
                .then(|| format!("It is one of {} children.", number(count)));
            findings.push(
                finding
                    .detail(more)
                    .fact("child_workflow_id", &child.workflow_id)
                    .fact("child_namespace", &client.namespace),
            );
        }
        Ok(findings)
    }

    fn timer(&self) -> Option<Finding> {
        let timer = self.run_summary.pending(Kind::Timer).min_by_key(|timer| timer.due)?;
        let due = timer.due?;
        let count = self.run_summary.pending(Kind::Timer).count();
        let title = format!("Waiting for a timer, which fires in {}", duration_text(due - self.now()));
        let finding = Finding::new(Cause::Timer, Severity::Normal, title)
            .since(timer.begun)
            .detail(format!(
                "The timer {} is due at {}. A signal or update may end the wait sooner.",
                quoted(&timer.name),
                due.in_utc()
            ))
            .detail((count > 1).then(|| format!("It is the first of {}.", counted(count, "timer"))));
        Some(finding.fact("timer_id", &timer.id).fact("fire_time", due))
    }

    fn idle_reason(&self) -> Finding {
        let first_task_at = Moment::of(self.info.execution_time);
        if first_task_at > self.now() && self.run_summary.reset_points().next().is_none() {
            let reason = match self.run_summary.started.initiator() {
                ContinueAsNewInitiator::Retry => {
                    "The run before it failed, and its retry policy calls for a wait."
                }
                _ if !self.run_summary.started.cron_schedule.is_empty() => {
                    "It waits for the next time in its cron schedule."
                }
                _ => "It was started with a delay.",
            };
            let title = format!("Waiting to begin, in {}", duration_text(first_task_at - self.now()));
            let finding = Finding::new(Cause::StartDelay, Severity::Normal, title).detail(reason.to_owned());
            return finding.since(Moment::of(self.info.start_time)).fact("fire_time", first_task_at);
        }
        let last = self.run_summary.spans.iter().rfind(|span| span.kind == Kind::Signal);
        let is_canceled =
            self.description.workflow_extended_info.as_ref().is_some_and(|it| it.cancel_requested);
        let is_polled =
            self.survey.queues.iter().any(|it| it.name == self.info.task_queue && it.idle_ms.is_some());
        Finding::new(Cause::Signal, Severity::Normal, "Waiting for a signal or an update")
            .since(self.run_summary.rows.last().map(|row| row.at))
            .detail("No activity, timer or child is pending, so only a message can move it.".to_owned())
            .detail(last.map(|it| {
                format!(
                    "The last signal was {}, {} ago.",
                    quoted(&it.name),
                    duration_text(self.now() - it.begun)
                )
            }))
            .detail(
                is_canceled
                    .then(|| "It has been asked to cancel, and its code has chosen to go on.".to_owned()),
            )
            .detail(
                (!is_polled)
                    .then(|| format!("No worker has polled {} lately.", quoted(&self.info.task_queue))),
            )
            .advise("To see where its code waits:", self.command("temporal workflow stack", &[]))
    }

    fn ending(&self) -> Finding {
        let (severity, failure, detail) = match &self.run_summary.ending {
            Some(WorkflowExecutionFailedEventAttributes(it)) => {
                (Severity::Problem, it.failure.as_ref(), None)
            }
            Some(WorkflowExecutionTimedOutEventAttributes(_)) => (Severity::Problem, None, None),
            Some(WorkflowExecutionTerminatedEventAttributes(it)) => {
                let reason = format!("By {}, for the reason {}.", quoted(&it.identity), quoted(&it.reason));
                (Severity::Normal, None, Some(reason))
            }
            _ => (Severity::Normal, None, None),
        };
        let status = as_words(&format!("{:?}", self.info.status()));
        let title = format!("{status} after {}", duration_text(from_wire(self.info.execution_duration)));
        let finding = Finding::new(Cause::Closed, severity, title).since(Moment::maybe(self.info.close_time));
        let next = self.next_run_id();
        let finding =
            finding.detail(detail).detail(next.map(|id| format!("The work goes on in the run {id}.")));
        finding.error(failure).fact("next_run_id", next)
    }

    pub fn next_run_id(&self) -> Option<&str> {
        let next = match self.run_summary.ending.as_ref()? {
            WorkflowExecutionContinuedAsNewEventAttributes(it) => &it.new_execution_run_id,
            WorkflowExecutionCompletedEventAttributes(it) => &it.new_execution_run_id,
            WorkflowExecutionFailedEventAttributes(it) => &it.new_execution_run_id,
            WorkflowExecutionTimedOutEventAttributes(it) => &it.new_execution_run_id,
            _ => "",
        };
        let reset = self.description.workflow_extended_info.as_ref().map_or("", |info| &info.reset_run_id);
        [reset, next].into_iter().find(|id| !id.is_empty())
    }
}

pub(super) fn type_of(activity: &PendingActivityInfo) -> &str {
    activity.activity_type.as_ref().map_or("", |kind| &kind.name)
}

fn paused_by(identity: &str, reason: &str) -> String {
    format!("It was paused by {}, for the reason {}.", quoted(identity), quoted(reason))
}
