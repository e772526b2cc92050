//! Lists what an import cannot carry over.

use anyhow::Result;
use outlast_core::access::mask_callback_url;
use outlast_core::nexus::INSIDE;
use outlast_frontend::security::NOT_IMPLEMENTED;
use outlast_proto::api::*;
use outlast_proto::own::{Caps, QueueCapsRequest, QueueCapsResponse};
use prost::{Message, Name};
use tonic::Code;

use super::Import;
use super::client::NamespaceClient;
use super::ledger::Severity;
use super::loss::Loss;

const OPEN: &str = "ExecutionStatus = 'Running'";

impl NamespaceClient {
    pub async fn describe_queue(&self, name: &str, kind: TaskQueueType) -> Result<DescribeTaskQueueResponse> {
        let request = DescribeTaskQueueRequest {
            namespace: self.namespace(),
            task_queue: Some(name.to_owned().into()),
            task_queue_type: kind.into(),
            report_config: true,
            ..Default::default()
        };
        self.call(&request).await
    }

    /// The names of the limits that a task queue has, whatever their values.
    async fn queue_limits(&self, name: &str) -> Result<Vec<&'static str>> {
        let config = self.describe_queue(name, TaskQueueType::Activity).await?.config.unwrap_or_default();
        let request = QueueCapsRequest {
            namespace: self.namespace(),
            task_queue: name.to_owned(),
            ..Default::default()
        };
        // Only Outlast has caps, and Temporal refuses the method in more ways than one.
        let QueueCapsResponse { activities, workflows } = self.call(&request).await.unwrap_or_default();
        let has_rate = |config: Option<RateLimitConfig>| config.is_some_and(|it| it.rate_limit.is_some());
        let has_caps = |caps: Caps| caps.each_key.is_some() || !caps.keys.is_empty();
        let limits = [
            ("rate limit", has_rate(config.queue_rate_limit)),
            ("rate limit for each fairness key", has_rate(config.fairness_keys_rate_limit_default)),
            ("fairness weights", !config.fairness_weight_overrides.is_empty()),
            (
                "concurrency limit",
                config.queue_concurrency_limit.is_some_and(|it| it.concurrency_limit.is_some()),
            ),
            ("caps on activities", has_caps(activities)),
            ("caps on workflows", has_caps(workflows)),
        ];
        Ok(limits.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name).collect())
    }
}

impl Import {
    #[expect(deprecated, reason = "older servers assign workflows to build ids")]
    pub(super) fn note_what_stays(
        &self,
        subject: &str,
        run: &DescribeWorkflowExecutionResponse,
    ) -> Result<()> {
        // The source goes on making a closed run's callbacks.
        let Some(info) = run.workflow_execution_info.as_ref().filter(|info| info.close_time.is_none()) else {
            return Ok(());
        };
        let lose = |loss, text: &str| self.note_loss(loss, subject, text);
        let is_pending = |pending: &&CallbackInfo| {
            !matches!(pending.state(), CallbackState::Succeeded | CallbackState::Failed)
        };
        for pending in run.callbacks.iter().filter(is_pending) {
            match pending.callback.as_ref().and_then(|callback| callback.variant.as_ref()) {
                Some(callback::Variant::Nexus(to)) if to.url != INSIDE => lose(
                    Loss::Nexus,
                    &format!(
                        "its callback to {} is made only if nexus_allowed_urls allows it",
                        mask_callback_url(&to.url)
                    ),
                )?,
                _ => lose(Loss::Nexus, "a caller on the source will not hear how it ends")?,
            }
        }
        let is_running = |it: &&PendingActivityInfo| {
            use PendingActivityState::{CancelRequested, PauseRequested, Started};
            it.last_started_time.is_some() && matches!(it.state(), Started | PauseRequested | CancelRequested)
        };
        for PendingActivityInfo { activity_id, .. } in run.pending_activities.iter().filter(is_running) {
            let text = format!(
                "the task token of the running activity {activity_id:?} stays behind; it ends by id, or times out"
            );
            lose(Loss::ActivityTokens, &text)?;
        }
        for PendingNexusOperationInfo { operation, endpoint, .. } in &run.pending_nexus_operations {
            lose(
                Loss::Nexus,
                &format!(
                    "the outcome of the Nexus operation {operation:?} on {endpoint:?} may go to the source"
                ),
            )?;
        }
        if !info.assigned_build_id.is_empty() {
            lose(Loss::BuildIds, "its assignment to a build id stays behind")?;
        }
        Ok(())
    }

    /// Asks the source about a feature. An older server, or one that has the feature turned off, gives an empty
    /// answer. Any other failure is noted, since what cannot be seen may be lost.
    async fn ask_if_supported<T: Message + Default>(
        &self,
        what: &str,
        loss: Option<Loss>,
        request: &impl Name,
    ) -> Result<T> {
        let lacking = [Code::Unimplemented, Code::FailedPrecondition, Code::NotFound];
        self.from.call_unless_refused(request, &lacking).await.map(Option::unwrap_or_default).or_else(
            |error| {
                let text = format!("any stay behind unseen: {}", error.root_cause());
                match loss {
                    // A secured Outlast denies the methods that it lacks.
                    _ if text.contains(NOT_IMPLEMENTED) => {}
                    Some(loss) => self.note_loss(loss, what, &text)?,
                    None => self.ledger.note(Severity::Note, what, text)?,
                }
                Ok(T::default())
            },
        )
    }

    pub(super) async fn count_open_activities(&self) -> Result<i64> {
        let request =
            CountActivityExecutionsRequest { namespace: self.from.namespace(), query: OPEN.to_owned() };
        let counted: CountActivityExecutionsResponse =
            self.ask_if_supported("standalone activities", Some(Loss::Standalone), &request).await?;
        Ok(counted.count)
    }

    async fn list_standalones(&self) -> Result<()> {
        let request =
            CountNexusOperationExecutionsRequest { namespace: self.from.namespace(), query: OPEN.to_owned() };
        let operations: CountNexusOperationExecutionsResponse =
            self.ask_if_supported("standalone Nexus operations", Some(Loss::Standalone), &request).await?;
        let counts = [
            ("standalone activities", self.count_open_activities().await?),
            ("standalone Nexus operations", operations.count),
        ];
        for (subject, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            self.note_loss(Loss::Standalone, subject, &format!("{count} are open, and stay behind"))?;
        }
        Ok(())
    }

    pub(super) async fn list_leftovers(&self) -> Result<()> {
        let namespace = || self.from.namespace();
        let note = |subject: String, text: &str| self.ledger.note(Severity::Note, &subject, text);
        // Lists every page. A page's entries are those in `$field`.
        macro_rules! list_all {
            ($what:literal, $loss:expr, $request:expr, $response:ty, $field:ident) => {{
                let mut request = $request;
                let mut entries = Vec::new();
                loop {
                    let page: $response = self.ask_if_supported($what, $loss, &request).await?;
                    entries.extend(page.$field);
                    request.next_page_token = page.next_page_token;
                    if request.next_page_token.is_empty() {
                        break entries;
                    }
                }
            }};
        }

        // Deployments and endpoints are no loss: work waits at the target until they are there.
        let request = ListWorkerDeploymentsRequest { namespace: namespace(), ..Default::default() };
        let deployments =
            list_all!("worker deployments", None, request, ListWorkerDeploymentsResponse, worker_deployments);
        for deployment in deployments {
            note(
                format!("worker deployment {:?}", deployment.name),
                "its routing stays behind; set its current version again",
            )?;
        }
        let request = ListNexusEndpointsRequest::default();
        for endpoint in list_all!("Nexus endpoints", None, request, ListNexusEndpointsResponse, endpoints) {
            let subject = format!("Nexus endpoint {:?}", endpoint.spec.unwrap_or_default().name);
            note(subject, "it stays behind; create it again if these workflows call or serve it")?;
        }

        let request = ListBatchOperationsRequest { namespace: namespace(), ..Default::default() };
        let batches =
            list_all!("batches", Some(Loss::Batches), request, ListBatchOperationsResponse, operation_info);
        for batch in batches {
            if batch.state() == BatchOperationState::Running {
                self.note_loss(
                    Loss::Batches,
                    &format!("batch {:?}", batch.job_id),
                    "it is running, and stays behind",
                )?;
            }
        }
        let request = ListWorkflowRulesRequest { namespace: namespace(), ..Default::default() };
        for rule in list_all!("workflow rules", Some(Loss::Rules), request, ListWorkflowRulesResponse, rules)
        {
            let subject = format!("workflow rule {:?}", rule.spec.unwrap_or_default().id);
            self.note_loss(Loss::Rules, &subject, "it stays behind")?;
        }
        // A source that gives up only a selection stays in service.
        if self.query.is_none() {
            self.list_standalones().await?;
        }
        for queue in self.ledger.queues()? {
            let own = self.to.queue_limits(&queue).await?;
            for limit in self.from.queue_limits(&queue).await?.into_iter().filter(|it| !own.contains(it)) {
                let text = format!("the target lacks its {limit}; set that there");
                self.note_loss(Loss::QueueLimits, &format!("task queue {queue:?}"), &text)?;
            }
        }
        Ok(())
    }
}
