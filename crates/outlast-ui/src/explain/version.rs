//! A task that waits for one version's workers, while only those of others poll its queue.

use std::time::Duration;

use outlast_proto::api::*;
use outlast_proto::own::SurveyedQueue;

use super::queue::Queue;
use super::{Cause, Finding, Run, Severity};
use crate::words::{duration_text, literal, quoted, version_label};
use crate::{Result, default};

const NAMED_MAX: usize = 5;

type Version = WorkerDeploymentVersion;
/// None stands for the unversioned workers.
type WorkerVersion<'a> = Option<&'a Version>;

/// Why a task waits for one version.
#[derive(Clone, Copy)]
enum Reason {
    Pinned,
    Current,
    /// With its percentage.
    Ramping(f32),
}

fn workers(worker_version: WorkerVersion) -> String {
    worker_version
        .map_or("unversioned workers".to_owned(), |it| format!("workers of {}", quoted(&version_label(it))))
}

fn idle_of(surveyed: &SurveyedQueue, worker_version: WorkerVersion) -> Option<Duration> {
    surveyed
        .poller_groups
        .iter()
        .find(|it| it.version.as_ref() == worker_version)
        .map(|it| Duration::from_millis(it.idle_ms))
}

impl Queue<'_> {
    /// A version is absent if it has not polled within `patience`, and is not known to be full.
    pub async fn absent_version(
        &self,
        surveyed: &SurveyedQueue,
        run: Option<&Run>,
        patience: Duration,
        running: u64,
    ) -> Result<Option<Finding>> {
        let awaited = self.awaited(surveyed, run).await?;
        let is_silent = |worker_version: WorkerVersion| {
            idle_of(surveyed, worker_version).is_none_or(|idle| idle > patience)
        };
        let Some((why, absent)) = awaited.into_iter().find(|(_, worker_version)| is_silent(*worker_version))
        else {
            return Ok(None);
        };
        let mut others = Vec::from_iter(surveyed.poller_groups.iter().map(|it| it.version.as_ref()));
        others.retain(|it| !is_silent(*it));
        // The one to suggest comes first.
        others.sort_by_key(|it| {
            std::cmp::Reverse((it.is_some(), *it == self.current(), it.map(version_label)))
        });
        let of_absent = absent.map_or(" AND DeploymentName IS NULL".to_owned(), |it| {
            format!(
                " AND DeploymentName = {} AND BuildId = {}",
                literal(&it.deployment_name),
                literal(&it.build_id)
            )
        });
        if others.is_empty() || (running > 0 && self.has_heartbeats(&of_absent).await?) {
            return Ok(None);
        }

        let queue = quoted(self.name);
        let work = self.work();
        let missing = workers(absent);
        let title = match (why, absent) {
            (Reason::Current, None) => format!("No version is current for {work} on the queue {queue}"),
            _ => format!("No {missing} take {work} from the queue {queue}"),
        };
        let reason = match (why, absent) {
            (Reason::Pinned, _) => "The work is pinned to that version.".to_owned(),
            (Reason::Current, Some(_)) => "That version is current.".to_owned(),
            (Reason::Current, None) => {
                "So the work goes to unversioned workers, and none is there.".to_owned()
            }
            (Reason::Ramping(share), _) => format!("A ramp sends them {share}% of the work."),
        };
        let present = Vec::from_iter(others.iter().take(NAMED_MAX).map(|it| workers(*it))).join(", and ");
        let silence = idle_of(surveyed, absent).map(|idle| {
            let caveat = if running > 0 { " They may be full rather than gone." } else { "" };
            format!("The {missing} have been silent for {}.{caveat}", duration_text(idle))
        });
        let finding = Finding::new(Cause::NoWorkerOfVersion, Severity::Problem, title)
            .detail(reason)
            .detail(format!("The queue is polled by {present}."))
            .detail(silence)
            .advise(format!("Start {missing}. The work waits for them, until any timeout."), None)
            .fact("version", absent.map(version_label));
        Ok(Some(match self.repair(why, absent, others[0], run) {
            Some((text, command)) => finding.advise(text, command),
            None => finding,
        }))
    }

    fn current(&self) -> WorkerVersion<'_> {
        self.described.versioning_info.as_ref()?.current_deployment_version.as_ref()
    }

    /// The versions for which the task may be waiting. Only the server knows which ids fall within a ramp.
    async fn awaited<'a>(
        &'a self,
        surveyed: &'a SurveyedQueue,
        run: Option<&'a Run>,
    ) -> Result<Vec<(Reason, WorkerVersion<'a>)>> {
        if let Some((VersioningBehavior::Pinned, Some(pin))) = run.map(Run::versioning)
            && (self.kind == TaskQueueType::Workflow
                || idle_of(surveyed, Some(pin)).is_some()
                || self.was_ever_polled_by(pin).await?)
        {
            return Ok(vec![(Reason::Pinned, Some(pin))]);
        }
        let route = self.described.versioning_info.as_ref();
        let (share, ramping) = route.map_or((0.0, None), |it| {
            (it.ramping_version_percentage, it.ramping_deployment_version.as_ref())
        });
        let mut awaited = Vec::new();
        if run.is_none() {
            awaited.extend(surveyed.pins.iter().map(|pin| (Reason::Pinned, Some(pin))));
        }
        if share < 100.0 {
            awaited.push((Reason::Current, self.current()));
        }
        if share > 0.0 {
            awaited.push((Reason::Ramping(share), ramping));
        }
        Ok(awaited)
    }

    /// An activity is pinned with its workflow only if the workflow's version has polled the activity's queue.
    async fn was_ever_polled_by(&self, version: &Version) -> Result<bool> {
        let request =
            DescribeWorkerDeploymentVersionRequest { deployment_version: Some(version.clone()), ..default() };
        match self.client.call(request).await {
            Ok(described) => {
                let mut queues = described.version_task_queues.iter();
                Ok(queues.any(|queue| queue.name == self.name && queue.r#type() == self.kind))
            }
            Err(refusal) if refusal.code() == tonic::Code::NotFound => Ok(false),
            Err(refusal) => Err(refusal),
        }
    }

    /// How to send the work to `other` instead.
    fn repair(
        &self,
        why: Reason,
        absent: WorkerVersion,
        other: WorkerVersion,
        run: Option<&Run>,
    ) -> Option<(&'static str, Option<String>)> {
        // For the unversioned workers, `of` names the deployment.
        let route = |verb: &str, worker_version: WorkerVersion, of: &Version| {
            let program = format!("temporal worker deployment {verb}");
            match worker_version {
                Some(it) => self.client.command(
                    &program,
                    &[("deployment-name", &*it.deployment_name), ("build-id", &*it.build_id)],
                ),
                None => self.client.command(
                    &format!("{program} --unversioned"),
                    &[("deployment-name", &*of.deployment_name)],
                ),
            }
        };
        Some(match why {
            Reason::Current => (
                "Or send it to workers that are there:",
                route("set-current-version", other, other.or(absent)?),
            ),
            Reason::Ramping(_) => (
                "Or end the ramp:",
                route("set-ramping-version --delete", absent, absent.or(self.current())?),
            ),
            Reason::Pinned => {
                let program = "temporal workflow update-options";
                let to = other?;
                let query = format!(
                    "CloseTime IS NULL AND OutlastPinnedVersion = {}",
                    literal(&version_label(absent?))
                );
                let mut flags = vec![
                    ("versioning-override-behavior", "pinned"),
                    ("versioning-override-deployment-name", to.deployment_name.as_str()),
                    ("versioning-override-build-id", to.build_id.as_str()),
                ];
                let command = match run {
                    Some(run) => run.command(program, &flags),
                    None => {
                        flags.push(("query", query.as_str()));
                        self.client.command(program, &flags)
                    }
                };
                ("Or pin it to a version that has workers, if that code can replay the history:", command)
            }
        })
    }
}
