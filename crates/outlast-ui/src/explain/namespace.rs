//! A namespace's problems, by cause.
//!
//! Every search here starts from an index of troubled runs, so healthy ones cost nothing.

use std::time::Duration;

use outlast_proto::api::*;
use outlast_proto::own::{SurveyRequest, SurveyResponse};
use serde::Serialize;

use super::history::{CONTINUE_AS_NEW, FIX_THE_CODE, LOOK_AT_WORKERS, NON_DETERMINISM, RESTORE_THE_CODE};
use super::run::type_of;
use super::{Cause, Finding, Severity, why_queued};
use crate::run_summary::is_fault;
use crate::words::{Moment, counted, literal, quoted};
use crate::{Client, Result, default};

const PROBLEMS: &str = "TemporalReportedProblems";
const PAUSED_ACTIVITY: &str = "property:activityType=";
/// The most groups for each cause. The largest are kept.
const GROUPS_MAX: usize = 10;
const EXAMPLES: i32 = 3;
/// A backlog that is younger is no problem.
const BACKLOG_AGE_MIN: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Summary {
    pub(crate) namespace: String,
    pub(crate) now: Moment,
    /// The gravest comes first.
    pub(crate) findings: Vec<Finding>,
    /// How many smaller groups are not among the findings.
    pub(crate) groups_left_out: usize,
    #[serde(skip)]
    pub(crate) survey: SurveyResponse,
}

/// The open runs that share a cause.
struct Group {
    query: String,
    count: i64,
    examples: Vec<WorkflowExecution>,
}

/// The query for the runs that report this problem.
fn reports(entry: &str) -> String {
    format!("{PROBLEMS} = {}", literal(entry))
}

impl Summary {
    pub async fn of(client: &Client) -> Result<Self> {
        let survey = client.call(SurveyRequest { counts_work: true, ..default() }).await?;
        let namespace = client.namespace.clone();
        let now = Moment::of(survey.now);
        let mut summary = Self { namespace, now, findings: Vec::new(), groups_left_out: 0, survey };
        let entries = client.count_by(&format!("{PROBLEMS} IS NOT NULL"), PROBLEMS).await?;
        summary.add_queues(client).await?;
        summary.add_workflow_types(client, &entries).await?;
        summary.add_failing_activities(client, entries).await?;
        summary.add_pauses(client).await?;
        summary.findings.sort_by_key(|finding| finding.severity);
        Ok(summary)
    }

    /// Keeps the first groups, which are the largest, and counts the rest as left out.
    fn largest<T>(&mut self, mut groups: Vec<T>) -> Vec<T> {
        self.groups_left_out += groups.len().saturating_sub(GROUPS_MAX);
        groups.truncate(GROUPS_MAX);
        groups
    }

    async fn add_queues(&mut self, client: &Client) -> Result<()> {
        let mut queues = self.survey.queues.clone();
        queues
            .retain(|queue| queue.oldest.is_some() && self.now - Moment::of(queue.oldest) >= BACKLOG_AGE_MIN);
        queues.sort_by_key(|queue| (queue.idle_ms.is_some(), std::cmp::Reverse(queue.backlog)));
        for queue in self.largest(queues) {
            let since = Moment::of(queue.oldest);
            let mut finding =
                why_queued(client, &self.survey, (&queue.name, queue.kind()), None, "", since).await?;
            if queue.kind() == TaskQueueType::Workflow {
                let query = format!("ExecutionStatus = \"Running\" AND TaskQueue = {}", literal(&queue.name));
                if finding.text("similar_task_queue").is_some() {
                    // A run gets a build with its first task, and may then be in the midst of real work.
                    let text = "If the name is a slip, start them on the right queue, and end those that \
                        never began:";
                    let flags = [
                        ("query", &*format!("{query} AND BuildIds IS NULL")),
                        ("reason", "wrong task queue"),
                    ];
                    finding = finding.advise(text, client.command("temporal workflow terminate", &flags));
                }
                finding = finding.fact("query", query);
            }
            if finding.severity != Severity::Normal {
                self.findings.push(finding);
            }
        }
        Ok(())
    }

    async fn add_workflow_types(&mut self, client: &Client, entries: &[(String, i64)]) -> Result<()> {
        let mismatch = literal(NON_DETERMINISM);
        for (cause, category, more) in [
            (Cause::NonDeterminism, "category=WorkflowTaskFailed", format!(" AND {PROBLEMS} = {mismatch}")),
            (
                Cause::WorkflowTaskFailing,
                "category=WorkflowTaskFailed",
                format!(" AND {PROBLEMS} != {mismatch}"),
            ),
            (Cause::WorkflowTaskTimingOut, "category=WorkflowTaskTimedOut", String::new()),
            (Cause::LongHistory, "category=LongHistory", String::new()),
        ] {
            if entries.iter().all(|(entry, _)| entry != category) {
                continue;
            }
            let filter = reports(category) + &more;
            for (name, count) in self.largest(client.count_by(&filter, "WorkflowType").await?) {
                let group =
                    Group::read(client, format!("{filter} AND WorkflowType = {}", literal(&name)), count)
                        .await?;
                let finding = group.of_workflow_type(client, cause, &name).await;
                self.findings.push(finding.fact("workflow_type", name));
            }
        }
        Ok(())
    }

    async fn add_failing_activities(&mut self, client: &Client, entries: Vec<(String, i64)>) -> Result<()> {
        for (name, count) in self.largest(with_prefix(entries, "activityType=")) {
            let group = Group::read(client, reports(&format!("activityType={name}")), count).await?;
            let mut failure = None;
            if let Some(example) = group.examples.first()
                && let Ok(description) = client.describe(example).await
            {
                let alike = description.pending_activities.into_iter().filter(|it| type_of(it) == name);
                failure = alike.max_by_key(|it| it.attempt).and_then(|it| it.last_failure);
            }
            let title =
                format!("The activity {} keeps failing in {}", quoted(&name), counted(count, "workflow"));
            let text = "Fix the cause. The next attempts then succeed, or this retries every pending \
                activity of these runs at once:";
            let retry = client.command("temporal activity reset --keep-paused", &[("query", &group.query)]);
            let finding = group.finding(Cause::ActivityFailing, Severity::Problem, title);
            self.findings
                .push(finding.error(failure.as_ref()).advise(text, retry).fact("activity_type", name));
        }
        Ok(())
    }

    async fn add_pauses(&mut self, client: &Client) -> Result<()> {
        let filter = format!("CloseTime IS NULL AND TemporalPauseInfo STARTS_WITH '{PAUSED_ACTIVITY}'");
        let entries = client.count_by(&filter, "TemporalPauseInfo").await?;
        for (name, count) in self.largest(with_prefix(entries, PAUSED_ACTIVITY)) {
            let entry = literal(&format!("{PAUSED_ACTIVITY}{name}"));
            let group =
                Group::read(client, format!("CloseTime IS NULL AND TemporalPauseInfo = {entry}"), count)
                    .await?;
            let title = format!("The activity {} is paused in {}", quoted(&name), counted(count, "workflow"));
            let unpause = client.command("temporal activity unpause", &[("query", &group.query)]);
            let finding =
                group.finding(Cause::ActivityPaused, Severity::Delay, title).fact("activity_type", name);
            self.findings.push(finding.advise("To let every paused activity of these runs go on:", unpause));
        }
        let query = "ExecutionStatus = \"Paused\"";
        if let count @ 1.. = client.count(query).await? {
            let group = Group::read(client, query.to_owned(), count).await?;
            let id = group.examples.first().map(|example| example.workflow_id.as_str());
            let unpause =
                id.and_then(|id| client.command("temporal workflow unpause", &[("workflow-id", id)]));
            let finding = group.finding(
                Cause::Paused,
                Severity::Delay,
                format!("Paused: {}", counted(count, "workflow")),
            );
            self.findings
                .push(finding.advise("No batch unpauses workflows. To let the first go on:", unpause));
        }
        Ok(())
    }
}

fn with_prefix(entries: Vec<(String, i64)>, prefix: &str) -> Vec<(String, i64)> {
    entries
        .iter()
        .filter_map(|(entry, count)| Some((entry.strip_prefix(prefix)?.to_owned(), *count)))
        .collect()
}

impl Group {
    async fn read(client: &Client, query: String, count: i64) -> Result<Self> {
        let runs = client.first_runs(&query, EXAMPLES).await?;
        Ok(Self { query, count, examples: runs.into_iter().filter_map(|run| run.execution).collect() })
    }

    fn finding(&self, cause: Cause, severity: Severity, title: String) -> Finding {
        let ids = Vec::from_iter(self.examples.iter().map(|example| &example.workflow_id));
        Finding::new(cause, severity, title)
            .fact("count", self.count)
            .fact("query", &self.query)
            .fact("examples", ids)
    }

    async fn of_workflow_type(&self, client: &Client, cause: Cause, name: &str) -> Finding {
        let runs = format!("{} of the type {}", counted(self.count, "workflow"), quoted(name));
        let problem = |title: &str| self.finding(cause, Severity::Problem, format!("{title} {runs}"));
        let batch = |program, reason| client.command(program, &[("query", &self.query), ("reason", reason)]);
        match cause {
            Cause::NonDeterminism => problem("Non-determinism in")
                .error(self.task_failure(client).await.as_ref())
                .advise(RESTORE_THE_CODE, None)
                .advise(
                    "Or start them over under the new code. All their activities run again; explaining one \
                        run gives a later reset point.",
                    batch("temporal workflow reset --type=FirstWorkflowTask", "non-determinism"),
                ),
            Cause::WorkflowTaskFailing => problem("The code fails in")
                .error(self.task_failure(client).await.as_ref())
                .advise(FIX_THE_CODE, None)
                .advise(
                    "If it is an activity's result that they cannot handle, go back one task. What that \
                        task began runs again:",
                    batch("temporal workflow reset --type=LastWorkflowTask", "failing workflow task"),
                ),
            Cause::WorkflowTaskTimingOut => {
                problem("Workflow tasks time out in").advise(LOOK_AT_WORKERS, None)
            }
            _ => problem("The history is past half of its limit in").advise(CONTINUE_AS_NEW, None).advise(
                "To let these clean up and end before that:",
                batch("temporal workflow cancel", "history near its limit"),
            ),
        }
    }

    /// From the end of the first example's history, unless that run has just gone.
    async fn task_failure(&self, client: &Client) -> Option<Failure> {
        let execution = Some(self.examples.first()?.clone());
        let request =
            GetWorkflowExecutionHistoryReverseRequest { execution, maximum_page_size: 50, ..default() };
        client.call(request).await.ok()?.history?.events.into_iter().find_map(|event| {
            match event.attributes? {
                EventKind::WorkflowTaskFailedEventAttributes(failed) if is_fault(&failed) => failed.failure,
                _ => None,
            }
        })
    }
}
