//! A pass: brings every run up to date, and finds the relatives that must come with it.

use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use outlast_core::Time;
use outlast_proto::api::*;
use outlast_proto::import::{ImportRunRequest, Standing};
use prost::Message;
use tonic::Code;

use super::client::{Chunk, Unreachable};
use super::ledger::{Entry, Severity, State, subject};
use super::loss::Loss;
use super::progress::Progress;
use super::{Import, attributes, callbacks, compare, cut_over};

const RUNS_AT_ONCE: usize = 32;
/// Temporal bounds a page by its events alone, and each may have megabytes.
const PAGE_EVENTS: i32 = 100;

/// A `GetWorkflowExecutionHistoryResponse` whose events are as the source encoded them.
#[derive(Message)]
pub(super) struct Page {
    #[prost(message, optional, tag = 1)]
    history: Option<Encoded>,
    /// A server may be set to send this in place of the history.
    #[prost(message, repeated, tag = 2)]
    raw_history: Vec<DataBlob>,
    #[prost(bytes = "vec", tag = 3)]
    next_page_token: Vec<u8>,
}

#[derive(Message)]
struct Encoded(#[prost(bytes = "bytes", repeated, tag = 1)] Vec<Bytes>);

impl Page {
    pub(super) fn events(self) -> Result<Vec<Bytes>> {
        let mut events = self.history.unwrap_or_default().0;
        for blob in self.raw_history {
            events.extend(Encoded::decode(Bytes::from(blob.data))?.0);
        }
        Ok(events)
    }
}

impl Import {
    /// From the second pass on, whatever time alone does not explain is noted as moving.
    pub(super) async fn pass(&self, number: u32) -> Result<()> {
        self.list_runs(number).await?;
        let doing = format!("Pass {number}");
        let wanted = [State::Unseen, State::Open, State::Unsettled];
        let notes_movement = number > 1;
        self.each_run(doing, &wanted, async |entry| self.copy_run(entry, notes_movement).await).await
    }

    pub(super) async fn list_runs(&self, pass: u32) -> Result<()> {
        let progress = Progress::new(format!("Pass {pass}, listing"));
        let query = self.query.as_deref().unwrap_or("");
        let expected = self.from.count(query).await.unwrap_or(0) as u64;
        let mut listed = 0;
        let add = |runs: Vec<WorkflowExecutionInfo>| {
            listed += runs.len() as u64;
            progress.show(listed, expected.max(listed));
            for info in runs {
                if self.ledger.add_listed(&info, self.began_at)? {
                    self.lists_changed_at.set(Instant::now());
                }
            }
            Ok(())
        };
        self.from.list(query, add).await?;
        if pass == 1 {
            // What an earlier pass brought may have left the query's reach, or the source.
            let waiting = format!("TemporalPauseInfo = '{}'", self.tags.last().expect("there is a tag"));
            let add = |runs: Vec<WorkflowExecutionInfo>| {
                runs.iter().flat_map(|info| &info.execution).try_for_each(|run| self.ledger.add(run))
            };
            self.to.list(&waiting, add).await?;
        }
        Ok(())
    }

    /// Visits the runs in those states, and any that are added meanwhile.
    pub(super) async fn each_run(
        &self,
        doing: String,
        states: &[State],
        visit: impl AsyncFn(&mut Entry) -> Result<()>,
    ) -> Result<()> {
        let progress = Progress::new(doing);
        let mut last = 0;
        loop {
            let entries = self.ledger.after(last)?;
            let Some(end) = entries.last().map(|entry| entry.row) else { break };
            let entries = entries.into_iter().filter(|entry| states.contains(&entry.state));
            let visits = stream::iter(entries).map(async |mut entry: Entry| {
                match visit(&mut entry).await {
                    Err(error) if error.is::<Unreachable>() => return Err(error),
                    Err(error) => {
                        self.ledger.note(Severity::Fault, &subject(&entry.run), error)?;
                        entry.state = State::Missing;
                    }
                    Ok(()) => {}
                }
                self.ledger.update(&entry)
            });
            visits.buffer_unordered(RUNS_AT_ONCE).try_collect::<()>().await?;
            last = end;
            progress.show(last as u64, self.ledger.len()?);
        }
        Ok(())
    }

    /// Brings the target's copy of one run up to date, and sets the entry's state to how the run stands.
    async fn copy_run(&self, entry: &mut Entry, notes_movement: bool) -> Result<()> {
        let run = &entry.run;
        let subject = subject(&entry.run);
        let mut stored = self.to.import(self.to.request_for(run)).await?;
        // A selection's relatives are found in its histories.
        let seeks_relatives = self.query.is_some() && entry.state == State::Unseen;
        if stored.is_live || (stored.is_complete && !seeks_relatives) {
            entry.state = if stored.is_live { State::Live } else { State::Closed };
            return Ok(());
        }
        self.ledger.forget_notes(&subject)?;
        let discard = || self.to.import(ImportRunRequest { discards: true, ..self.to.request_for(run) });
        let Some((description, standing)) = self.describe(run).await? else {
            entry.state = if stored.is_complete { State::Closed } else { State::Missing };
            if !stored.is_complete && stored.last_event_id > 0 {
                discard().await?;
                self.ledger.note(
                    Severity::Note,
                    &subject,
                    "the source no longer has it, so its copy is deleted",
                )?;
            }
            return Ok(());
        };
        if stored.is_past && standing == Standing::Open {
            stored = discard().await?;
        }
        let info = description.workflow_execution_info.clone().unwrap_or_default();
        // Only history names the namespace of a parent or child.
        let may_wait_for_others = entry.state == State::Unseen
            && standing == Standing::Open
            && (!description.pending_children.is_empty()
                || (info.parent_execution.is_some() && info.parent_namespace_id != self.source_id));
        let mut chunk = Chunk::from(ImportRunRequest {
            standing: standing.into(),
            tags: self.tags.clone(),
            first_run_id: info.first_run_id,
            start_time: info.start_time,
            ..self.to.request_for(run)
        });
        let take = async |mut event: HistoryEvent| {
            self.add_relatives(run, &description, &event).await?;
            if event.event_id <= stored.last_event_id {
                return Ok(());
            }
            if notes_movement && cut_over::is_movement(entry.state, self.began_at, &event) {
                self.ledger.note(
                    Severity::Moving,
                    &subject,
                    format_args!("it has had a {:?}", event.event_type()),
                )?;
            }
            if callbacks::has_masked(&event) {
                ensure!(
                    standing != Standing::Open,
                    "the source hides its callback from a reader; give the source's key the role `worker` too"
                );
                self.ledger.note(Severity::Note, &subject, callbacks::MASKED_NOTE)?;
            }
            for problem in self.to.adopt_attributes(attributes::in_event(&mut event)).await? {
                self.require_accepted(Loss::SearchAttributes, &subject, &problem)?;
            }
            self.to.add_event(&mut chunk, event).await
        };
        if info.history_length > stored.last_event_id || seeks_relatives || may_wait_for_others {
            self.read_history(run, info.history_length, take).await?;
        }
        let request = ImportRunRequest { description: Some(description.clone()), ..chunk.request };
        let stored = self.to.import(request).await?;
        if stored.is_live {
            entry.state = State::Live;
            self.ledger.forget_notes(&subject)?;
            ensure!(
                !(stored.has_ended && standing == Standing::Open),
                "it was cut over before and has ended there, so it would run a second time; terminate it at the source"
            );
            return Ok(());
        }
        // History does not show the retry of a task, but signals wait behind one all the same.
        let is_busy = description
            .pending_workflow_task
            .is_some_and(|it| it.state() == PendingWorkflowTaskState::Started);
        let touched_at = cut_over::touched_at(&description);
        if notes_movement && entry.state != State::Unseen && touched_at > entry.touched_at {
            self.ledger.note(Severity::Moving, &subject, "a worker is at work on it")?;
        }
        self.note_what_stays(&subject, &description)?;
        if !stored.is_complete || self.is_rehearsal {
            let rebuilt = self.to.describe(run).await?.unwrap_or_default();
            for difference in compare::differences(&description, &rebuilt) {
                self.ledger.note(Severity::Fault, &subject, difference)?;
            }
            if !stored.is_complete {
                // Older servers do not describe an activity's task queue.
                self.add_queues(&rebuilt)?;
            }
        }
        entry.touched_at = Time::max(touched_at, entry.touched_at);
        entry.state = match (stored.is_complete, stored.is_unsettled || is_busy) {
            (true, _) => State::Closed,
            (_, true) => State::Unsettled,
            _ => State::Open,
        };
        Ok(())
    }

    pub(super) fn add_queues(&self, run: &DescribeWorkflowExecutionResponse) -> Result<()> {
        let activities =
            run.pending_activities.iter().filter_map(|it| it.activity_options.as_ref()?.task_queue.as_ref());
        let own = run.workflow_execution_info.iter().map(|info| &info.task_queue);
        let names = own.chain(activities.map(|queue| &queue.name));
        names.filter(|name| !name.is_empty()).try_for_each(|name| self.ledger.add_queue(name))
    }

    /// Gives nothing if the source does not have the run.
    async fn describe(
        &self,
        run: &WorkflowExecution,
    ) -> Result<Option<(DescribeWorkflowExecutionResponse, Standing)>> {
        let info =
            |it: &DescribeWorkflowExecutionResponse| it.workflow_execution_info.clone().unwrap_or_default();
        let latest = self.from.describe(&WorkflowExecution { run_id: String::new(), ..run.clone() }).await?;
        let latest_info = latest.as_ref().map(info).unwrap_or_default();
        let is_latest = latest_info.execution.as_ref() == Some(run);
        let Some(description) = (if is_latest { latest } else { self.from.describe(run).await? }) else {
            return Ok(None);
        };
        let own = info(&description);
        // A child's first run may have expired, while its chain goes on.
        for child in &description.pending_children {
            self.add_chain(&child.workflow_id, &child.run_id).await?;
        }
        // No event leads from a run that was reset to the latest run.
        if own.first_run_id == latest_info.first_run_id
            && let Some(latest) = &latest_info.execution
        {
            self.ledger.add(latest)?;
        }
        let standing = match own.status() {
            WorkflowExecutionStatus::Running | WorkflowExecutionStatus::Paused => Standing::Open,
            _ if is_latest => Standing::Latest,
            _ => Standing::Past,
        };
        Ok(Some((description, standing)))
    }

    /// Adds the latest run of a workflow id, if it belongs with that run.
    async fn add_chain(&self, workflow_id: &str, first_run_id: &str) -> Result<()> {
        if self.query.is_none() {
            return Ok(());
        }
        let latest = WorkflowExecution { workflow_id: workflow_id.to_owned(), run_id: String::new() };
        let info = self.from.describe(&latest).await?.and_then(|it| it.workflow_execution_info);
        let latest = info.filter(|info| info.first_run_id == first_run_id).and_then(|info| info.execution);
        match latest {
            Some(latest) => self.ledger.add(&latest),
            None => Ok(()),
        }
    }

    /// Reads up to the event `last`, so that the history and the description are of one moment.
    async fn read_history(
        &self,
        run: &WorkflowExecution,
        last: i64,
        mut take: impl AsyncFnMut(HistoryEvent) -> Result<()>,
    ) -> Result<()> {
        let mut request = GetWorkflowExecutionHistoryRequest {
            namespace: self.from.namespace(),
            execution: Some(run.clone()),
            maximum_page_size: PAGE_EVENTS,
            skip_archival: true,
            ..Default::default()
        };
        loop {
            let mut page: Page = self.from.call(&request).await?;
            request.next_page_token = std::mem::take(&mut page.next_page_token);
            for bytes in page.events()? {
                let event = HistoryEvent::decode(bytes.clone())?;
                let id = event.event_id;
                if event.encoded_len() < bytes.len() && outlast_frontend::has_unknown_fields(&bytes) {
                    let text = "its history has fields that this release of Outlast does not know";
                    self.require_accepted(Loss::UnknownFields, &subject(run), text)?;
                }
                take(event).await?;
                if id >= last {
                    return Ok(());
                }
            }
            ensure!(!request.next_page_token.is_empty(), "the source's history ends before event {last}");
        }
    }

    /// Adds the parent, child or next run that the event names. Lists lag behind, so even the import of a whole
    /// namespace needs this.
    async fn add_relatives(
        &self,
        run: &WorkflowExecution,
        description: &DescribeWorkflowExecutionResponse,
        event: &HistoryEvent,
    ) -> Result<()> {
        use EventKind::*;
        let next = |run_id: &String| Some(WorkflowExecution { run_id: run_id.clone(), ..run.clone() });
        let (namespace, relative) = match &event.attributes {
            Some(WorkflowExecutionStartedEventAttributes(it)) => {
                (&*it.parent_workflow_namespace, it.parent_workflow_execution.clone())
            }
            Some(ChildWorkflowExecutionStartedEventAttributes(it)) => {
                (&*it.namespace, it.workflow_execution.clone())
            }
            Some(WorkflowExecutionContinuedAsNewEventAttributes(it)) => ("", next(&it.new_execution_run_id)),
            Some(WorkflowExecutionCompletedEventAttributes(it)) => ("", next(&it.new_execution_run_id)),
            Some(WorkflowExecutionFailedEventAttributes(it)) => ("", next(&it.new_execution_run_id)),
            Some(WorkflowExecutionTimedOutEventAttributes(it)) => ("", next(&it.new_execution_run_id)),
            _ => return Ok(()),
        };
        let Some(relative) = relative.filter(|relative| !relative.run_id.is_empty()) else { return Ok(()) };
        if namespace.is_empty() || namespace == self.from.namespace() {
            return self.ledger.add(&relative);
        }
        let is_open =
            description.workflow_execution_info.as_ref().is_some_and(|info| info.close_time.is_none());
        let is_parent = event.event_id == 1;
        if is_open
            && (is_parent || description.pending_children.iter().any(|it| it.run_id == relative.run_id))
        {
            self.look_for_relative(namespace, relative.workflow_id).await?;
        }
        Ok(())
    }

    /// A message to a parent or child in another namespace waits only if the target has a copy of that workflow.
    async fn look_for_relative(&self, namespace: &str, workflow_id: String) -> Result<()> {
        let subject = format!("workflow {workflow_id:?} of the namespace {namespace:?}");
        let execution = Some(WorkflowExecution { workflow_id, run_id: String::new() });
        let request = DescribeWorkflowExecutionRequest { namespace: namespace.to_owned(), execution };
        if self.to.call_unless_refused::<_, ()>(&request, &[Code::NotFound]).await?.is_none() {
            let text = "it is a parent or child of these workflows, and the target lacks it; copy that namespace first";
            self.note_loss(Loss::OtherNamespaces, &subject, text)?;
        }
        Ok(())
    }
}
