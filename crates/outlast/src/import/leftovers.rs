//! Lists what an import cannot carry over.

use anyhow::Result;
use outlast_core::nexus::INSIDE;
use outlast_proto::api::*;
use outlast_proto::own::{QueueCapsRequest, QueueCapsResponse};
use prost::{Message, Name};
use tonic::Code;

use super::Import;
use super::ledger::Gravity;

impl Import {
    #[expect(deprecated, reason = "older servers assign workflows to build ids")]
    pub(super) fn note_what_stays(
        &self,
        subject: &str,
        run: &DescribeWorkflowExecutionResponse,
    ) -> Result<()> {
        let note = |text: String| self.ledger.note(Gravity::Note, subject, text);
        let info = run.workflow_execution_info.as_ref();
        let is_open = info.is_some_and(|info| info.close_time.is_none());
        for it in run
            .callbacks
            .iter()
            .filter(|it| !matches!(it.state(), CallbackState::Succeeded | CallbackState::Failed))
        {
            match it.callback.as_ref().and_then(|callback| callback.variant.as_ref()) {
                Some(callback::Variant::Nexus(to)) if is_open && to.url != INSIDE => {
                    note(format!("its callback to {} is made only if nexus_allowed_urls allows it", to.url))?
                }
                _ if is_open || it.state() != CallbackState::Standby => {
                    note("a caller on the source will not hear how it ends".to_owned())?
                }
                _ => {}
            }
        }
        if !is_open {
            return Ok(());
        }
        for activity in run.pending_activities.iter().filter(|it| it.last_started_time.is_some()) {
            let id = &activity.activity_id;
            note(format!(
                "the task token of the running activity {id:?} stays behind; it ends by id, or times out"
            ))?;
        }
        for PendingNexusOperationInfo { operation, endpoint, .. } in &run.pending_nexus_operations {
            note(format!(
                "the outcome of the Nexus operation {operation:?} on {endpoint:?} may go to the source"
            ))?;
        }
        if info.is_some_and(|info| !info.assigned_build_id.is_empty()) {
            note("its assignment to a build id stays behind".to_owned())?;
        }
        Ok(())
    }

    pub(super) async fn describe_queue(
        &self,
        name: &str,
        kind: TaskQueueType,
    ) -> Result<DescribeTaskQueueResponse> {
        let (namespace, task_queue) = (self.from.namespace(), Some(name.to_owned().into()));
        let request = DescribeTaskQueueRequest {
            namespace,
            task_queue,
            task_queue_type: kind.into(),
            ..Default::default()
        };
        self.from.call(&DescribeTaskQueueRequest { report_config: true, ..request }).await
    }

    /// An older server, or one that has a feature turned off, has nothing of it.
    async fn look<T: Message + Default>(&self, what: &str, request: &impl Name) -> Result<T> {
        let lacking = [Code::Unimplemented, Code::FailedPrecondition, Code::NotFound];
        self.from.ask(request, &lacking).await.map(Option::unwrap_or_default).or_else(|error| {
            self.ledger.note(
                Gravity::Note,
                what,
                format_args!("any stay behind unseen: {}", error.root_cause()),
            )?;
            Ok(T::default())
        })
    }

    pub(super) async fn list_leftovers(&self) -> Result<()> {
        let namespace = || self.from.namespace();
        let note = |subject: String, text: &str| self.ledger.note(Gravity::Note, &subject, text);
        // Lists every page. A page's entries are those in `$field`.
        macro_rules! all {
            ($what:literal, $request:expr, $response:ty, $field:ident) => {{
                let (mut request, mut entries) = ($request, Vec::new());
                loop {
                    let page: $response = self.look($what, &request).await?;
                    entries.extend(page.$field);
                    request.next_page_token = page.next_page_token;
                    if request.next_page_token.is_empty() {
                        break entries;
                    }
                }
            }};
        }

        let request = ListWorkerDeploymentsRequest { namespace: namespace(), ..Default::default() };
        for it in all!("worker deployments", request, ListWorkerDeploymentsResponse, worker_deployments) {
            note(
                format!("worker deployment {:?}", it.name),
                "its routing stays behind; set its current version again",
            )?;
        }
        let request = ListBatchOperationsRequest { namespace: namespace(), ..Default::default() };
        for it in all!("batches", request, ListBatchOperationsResponse, operation_info) {
            if it.state() == BatchOperationState::Running {
                note(format!("batch {:?}", it.job_id), "it is running, and stays behind")?;
            }
        }
        let request = ListWorkflowRulesRequest { namespace: namespace(), ..Default::default() };
        for it in all!("workflow rules", request, ListWorkflowRulesResponse, rules) {
            note(format!("workflow rule {:?}", it.spec.unwrap_or_default().id), "it stays behind")?;
        }
        for it in all!(
            "Nexus endpoints",
            ListNexusEndpointsRequest::default(),
            ListNexusEndpointsResponse,
            endpoints
        ) {
            let subject = format!("Nexus endpoint {:?}", it.spec.unwrap_or_default().name);
            note(subject, "it stays behind; create it again if these workflows call or serve it")?;
        }
        let request = CountActivityExecutionsRequest { namespace: namespace(), query: String::new() };
        if let count @ 1.. =
            self.look::<CountActivityExecutionsResponse>("standalone activities", &request).await?.count
        {
            note("standalone activities".to_owned(), &format!("all {count} stay behind"))?;
        }
        let queues = self.queues.borrow().clone();
        for queue in queues {
            let config =
                self.describe_queue(&queue, TaskQueueType::Activity).await?.config.unwrap_or_default();
            let request =
                QueueCapsRequest { namespace: namespace(), task_queue: queue.clone(), ..Default::default() };
            // Only Outlast has caps, and Temporal refuses the method in more ways than one.
            let caps: QueueCapsResponse = self.from.call(&request).await.unwrap_or_default();
            let has_caps = [caps.activities, caps.workflows]
                .iter()
                .any(|it| it.each_key.is_some() || !it.keys.is_empty());
            if has_caps || config != TaskQueueConfig::default() {
                note(format!("task queue {queue:?}"), "its limits stay behind; set them again")?;
            }
        }
        Ok(())
    }
}
