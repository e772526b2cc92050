//! Brings schedules over.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use outlast_proto::api::*;
use outlast_proto::import::{ImportScheduleRequest, ImportScheduleResponse};
use prost::Message;
use tonic::Code;

use super::Import;
use super::client::NamespaceClient;
use super::ledger::Severity;
use super::loss::Loss;
use super::runs::Page;

/// What a schedule passes to its next workflow: the last result, and any failure since.
type LastOutcome = (Option<Payloads>, Option<Failure>);

/// What becomes of a schedule's copy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Staging {
    /// The copy waits for the cut-over.
    Stage,
    /// The copy is cut over.
    Release,
}

impl NamespaceClient {
    pub async fn schedule_ids(&self) -> Result<BTreeSet<String>> {
        let mut request = ListSchedulesRequest { namespace: self.namespace(), ..Default::default() };
        let mut ids = BTreeSet::new();
        loop {
            let page: ListSchedulesResponse = self.call(&request).await?;
            ids.extend(page.schedules.into_iter().map(|entry| entry.schedule_id));
            request.next_page_token = page.next_page_token;
            if request.next_page_token.is_empty() {
                return Ok(ids);
            }
        }
    }

    pub async fn describe_schedule(&self, id: &str) -> Result<Option<DescribeScheduleResponse>> {
        let request = DescribeScheduleRequest { namespace: self.namespace(), schedule_id: id.to_owned() };
        self.call_unless_refused(&request, &[Code::NotFound]).await
    }

    /// The first event that passes the filter. Gives nothing if the run has been deleted.
    async fn first_event(
        &self,
        run: &WorkflowExecution,
        filter: HistoryEventFilterType,
    ) -> Result<Option<EventKind>> {
        let request = GetWorkflowExecutionHistoryRequest {
            namespace: self.namespace(),
            execution: Some(run.clone()),
            maximum_page_size: 1,
            history_event_filter_type: filter.into(),
            skip_archival: true,
            ..Default::default()
        };
        let page: Option<Page> = self.call_unless_refused(&request, &[Code::NotFound]).await?;
        let Some(bytes) = page.unwrap_or_default().events()?.into_iter().next() else { return Ok(None) };
        Ok(HistoryEvent::decode(bytes)?.attributes)
    }

    /// No description has the last outcome, but the histories of the schedule's latest workflow do, unless they have expired.
    async fn last_outcome(&self, first_run: &WorkflowExecution) -> Result<Option<LastOutcome>> {
        let latest = WorkflowExecution { run_id: String::new(), ..first_run.clone() };
        let info =
            self.describe(&latest).await?.and_then(|it| it.workflow_execution_info).unwrap_or_default();
        let close = match info.execution.filter(|_| info.close_time.is_some()) {
            Some(last_run) => self.first_event(&last_run, HistoryEventFilterType::CloseEvent).await?,
            None => None,
        };
        let failure = match close {
            Some(EventKind::WorkflowExecutionCompletedEventAttributes(it)) => {
                return Ok(Some((it.result, None)));
            }
            Some(EventKind::WorkflowExecutionFailedEventAttributes(it)) => it.failure,
            _ => None,
        };
        Ok(match self.first_event(first_run, HistoryEventFilterType::AllEvent).await? {
            Some(EventKind::WorkflowExecutionStartedEventAttributes(it)) => {
                Some((it.last_completion_result, failure.or(it.continued_failure)))
            }
            _ => None,
        })
    }
}

impl Import {
    pub(super) async fn each_schedule(
        &self,
        mut visit: impl AsyncFnMut(&str, DescribeScheduleResponse) -> Result<()>,
    ) -> Result<()> {
        for id in self.from.schedule_ids().await? {
            let outcome = match self.from.describe_schedule(&id).await {
                Ok(Some(schedule)) => visit(&id, schedule).await,
                other => other.map(drop),
            };
            self.note_failure(Severity::Fault, &format!("schedule {id:?}"), outcome)?;
        }
        Ok(())
    }

    /// Deletes the copies of schedules that the source no longer has.
    async fn prune_schedules(&self) -> Result<()> {
        let originals = self.from.schedule_ids().await?;
        for id in self.to.schedule_ids().await?.difference(&originals) {
            let request = ImportScheduleRequest {
                namespace: self.to.namespace(),
                schedule_id: id.clone(),
                ..Default::default()
            };
            if !self.to.call::<ImportScheduleResponse>(&request).await?.was_live {
                self.ledger.note(
                    Severity::Note,
                    &format!("schedule {id:?}"),
                    "the source no longer has it, so its copy is deleted",
                )?;
            }
        }
        Ok(())
    }

    /// Gives the number of schedules that were written.
    pub(super) async fn copy_schedules(&self, staging: Staging) -> Result<usize> {
        let mut count = 0;
        let copy = async |id: &str, description: DescribeScheduleResponse| {
            count += usize::from(self.copy_schedule(id, description, staging).await?);
            Ok(())
        };
        self.each_schedule(copy).await?;
        self.prune_schedules().await?;
        Ok(count)
    }

    /// Returns whether the schedule was written.
    async fn copy_schedule(
        &self,
        id: &str,
        mut description: DescribeScheduleResponse,
        staging: Staging,
    ) -> Result<bool> {
        let subject = format!("schedule {id:?}");
        if self.query.is_some() {
            self.ledger.note(Severity::Note, &subject, "it stays behind, as all do with --query")?;
            return Ok(false);
        }
        let info = description.info.clone().unwrap_or_default();
        let schedule = description.schedule.get_or_insert_default();
        let overlap = schedule.policies.as_ref().map(SchedulePolicies::overlap_policy);
        // The target refuses a schedule with a value that does not fit.
        if let Some(schedule_action::Action::StartWorkflow(workflow)) =
            schedule.action.as_mut().and_then(|it| it.action.as_mut())
        {
            self.to.adopt_attributes(workflow.search_attributes.as_mut()).await?;
        }
        self.to.adopt_attributes(description.search_attributes.as_mut()).await?;

        let outcome = match info.recent_actions.last().and_then(|it| it.start_workflow_result.as_ref()) {
            Some(run) if overlap != Some(ScheduleOverlapPolicy::AllowAll) => {
                self.from.last_outcome(run).await?
            }
            _ => Some(LastOutcome::default()),
        };
        let has_outcome = outcome.is_some();
        let (last_completion_result, continued_failure) = outcome.unwrap_or_default();
        let request = ImportScheduleRequest {
            namespace: self.to.namespace(),
            schedule_id: id.to_owned(),
            description: Some(description),
            releases: staging == Staging::Release,
            last_completion_result,
            continued_failure,
            only_asks: false,
        };
        if self.to.call::<ImportScheduleResponse>(&request).await?.was_live {
            // A schedule that was cut over before has kept the time of its creation.
            let own = self.to.describe_schedule(id).await?.and_then(|it| it.info).unwrap_or_default();
            ensure!(own.create_time == info.create_time, "its id is in use at the target");
            return Ok(false);
        }
        if info.buffer_size > 0 {
            let text = format!("{} actions that wait in its buffer stay behind", info.buffer_size);
            self.note_loss(Loss::ScheduleState, &subject, &text)?;
        }
        if !has_outcome {
            let text = "its last workflow has expired, so the next one will get no last result";
            self.note_loss(Loss::ScheduleState, &subject, text)?;
        }
        Ok(true)
    }
}
