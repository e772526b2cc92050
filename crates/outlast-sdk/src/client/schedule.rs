//! Schedules, which start a workflow again and again.

use std::time::{Duration, SystemTime};

use futures_util::stream::BoxStream;

use super::{Client, Start, paged, request_id, rpc};
use crate::Result;
use crate::api::{self, ScheduleOverlapPolicy};

/// When a schedule starts its workflow.
#[derive(Clone, Default)]
#[must_use]
pub struct When {
    spec: api::ScheduleSpec,
    policies: api::SchedulePolicies,
}

impl When {
    /// At the times that a cron expression gives, such as `0 3 * * MON-FRI`.
    pub fn cron(expression: impl Into<String>) -> Self {
        Self {
            spec: api::ScheduleSpec { cron_string: vec![expression.into()], ..Default::default() },
            ..Self::default()
        }
    }

    /// At each multiple of `interval` since 1970.
    pub fn every(interval: Duration) -> Self {
        let interval = vec![api::IntervalSpec { interval: api::duration(interval), phase: None }];
        Self { spec: api::ScheduleSpec { interval, ..Default::default() }, ..Self::default() }
    }

    /// Reads the cron expression in a zone such as `Europe/Paris`, rather than in UTC.
    pub fn time_zone(mut self, name: impl Into<String>) -> Self {
        self.spec.timezone_name = name.into();
        self
    }

    /// Delays each start by a random time up to this.
    pub fn jitter(mut self, jitter: Duration) -> Self {
        self.spec.jitter = api::duration(jitter);
        self
    }

    /// What to do if the last workflow is still running. By default the new one is skipped.
    pub fn overlap(mut self, policy: ScheduleOverlapPolicy) -> Self {
        self.policies.set_overlap_policy(policy);
        self
    }

    fn into_schedule<O>(self, start: Start<O>) -> Result<api::Schedule> {
        let action = Some(api::schedule_action::Action::StartWorkflow(start.into_scheduled()?));
        let action = Some(api::ScheduleAction { action });
        Ok(api::Schedule { spec: Some(self.spec), policies: Some(self.policies), action, state: None })
    }
}

/// A schedule, which may not exist yet.
#[derive(Clone)]
pub struct Schedule {
    client: Client,
    id: String,
}

/// What a schedule has done and will do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScheduleStatus {
    /// Whether it is paused.
    pub paused: bool,
    /// How many workflows it has started.
    pub starts: u64,
    /// The ids of the last few, oldest first.
    pub recent_workflow_ids: Vec<String>,
    /// The next few times.
    pub next_times: Vec<SystemTime>,
}

impl Client {
    /// The schedule with this id.
    pub fn schedule(&self, id: impl Into<String>) -> Schedule {
        Schedule { client: self.clone(), id: id.into() }
    }

    /// All the schedules of the namespace.
    pub fn schedules(&self) -> BoxStream<'static, Result<Schedule>> {
        let client = self.clone();
        paged(move |next_page_token| {
            let (client, namespace) = (client.clone(), client.namespace().into());
            async move {
                let request = api::ListSchedulesRequest { namespace, next_page_token, ..Default::default() };
                let page = rpc!(client, list_schedules, request).await?;
                let schedules = page.schedules.into_iter().map(|entry| client.schedule(entry.schedule_id));
                Ok((schedules.collect(), page.next_page_token))
            }
        })
    }
}

impl Schedule {
    /// The schedule's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Creates it, or fails with `AlreadyExists`. Each workflow's id is that of `start`, plus the time.
    pub async fn create<O>(&self, when: When, start: Start<O>) -> Result<()> {
        let request = api::CreateScheduleRequest {
            namespace: self.client.namespace().into(),
            schedule_id: self.id.clone(),
            schedule: Some(when.into_schedule(start)?),
            identity: self.client.identity().into(),
            request_id: request_id(),
            ..Default::default()
        };
        rpc!(self.client, create_schedule, request).await.map(drop)
    }

    /// Replaces its times and its workflow. A paused schedule stays paused.
    pub async fn update<O>(&self, when: When, start: Start<O>) -> Result<()> {
        let schedule = when.into_schedule(start)?;
        let stored = self.stored().await?;
        let request = api::UpdateScheduleRequest {
            namespace: self.client.namespace().into(),
            schedule_id: self.id.clone(),
            schedule: Some(api::Schedule { state: stored.schedule.and_then(|old| old.state), ..schedule }),
            conflict_token: stored.conflict_token,
            identity: self.client.identity().into(),
            request_id: request_id(),
            ..Default::default()
        };
        rpc!(self.client, update_schedule, request).await.map(drop)
    }

    /// What it has done and will do.
    pub async fn describe(&self) -> Result<ScheduleStatus> {
        let stored = self.stored().await?;
        let info = stored.info.unwrap_or_default();
        let recent = info.recent_actions.into_iter().filter_map(|action| action.start_workflow_result);
        Ok(ScheduleStatus {
            paused: stored.schedule.and_then(|schedule| schedule.state).is_some_and(|state| state.paused),
            starts: info.action_count.unsigned_abs(),
            recent_workflow_ids: recent.map(|execution| execution.workflow_id).collect(),
            next_times: info.future_action_times.into_iter().map(|time| api::time(Some(time))).collect(),
        })
    }

    /// Stops starting workflows.
    pub async fn pause(&self) -> Result<()> {
        self.patch(api::SchedulePatch { pause: "paused".into(), ..Default::default() }).await
    }

    /// Undoes [`pause`](Self::pause).
    pub async fn resume(&self) -> Result<()> {
        self.patch(api::SchedulePatch { unpause: "resumed".into(), ..Default::default() }).await
    }

    /// Starts the workflow now, even if the schedule is paused.
    pub async fn trigger(&self) -> Result<()> {
        self.patch(api::SchedulePatch { trigger_immediately: Some(Default::default()), ..Default::default() })
            .await
    }

    /// Deletes it. Workflows that it started run on.
    pub async fn delete(&self) -> Result<()> {
        let namespace = self.client.namespace().into();
        let identity = self.client.identity().into();
        let request = api::DeleteScheduleRequest { namespace, schedule_id: self.id.clone(), identity };
        rpc!(self.client, delete_schedule, request).await.map(drop)
    }

    async fn stored(&self) -> Result<api::DescribeScheduleResponse> {
        let namespace = self.client.namespace().into();
        let schedule_id = self.id.clone();
        rpc!(self.client, describe_schedule, api::DescribeScheduleRequest { namespace, schedule_id }).await
    }

    async fn patch(&self, patch: api::SchedulePatch) -> Result<()> {
        let request = api::PatchScheduleRequest {
            namespace: self.client.namespace().into(),
            schedule_id: self.id.clone(),
            patch: Some(patch),
            identity: self.client.identity().into(),
            request_id: request_id(),
        };
        rpc!(self.client, patch_schedule, request).await.map(drop)
    }
}
