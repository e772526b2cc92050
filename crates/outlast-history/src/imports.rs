//! Imports runs, and remembers for good which of them were cut over.
//!
//! The record is committed before the run is released. After a crash between the two, the run still waits for its
//! cut-over, which shows that the record does not count yet. The other order could let a workflow run twice.

use std::sync::Arc;

use outlast_core::cut_over::CutOverRecord;
use outlast_core::{NamespaceKey, Result, Selector, WorkflowId, require, validate};
use outlast_proto::api::WorkflowExecution;
use outlast_proto::import::{ImportRunRequest, ImportRunResponse};

use crate::host::{Host, Service};
use crate::node::Node;
use crate::workflows::Workflows;

pub struct Imports {
    host: Host<Self>,
    workflows: Arc<Workflows>,
}

impl Service for Imports {
    type Entity = CutOverRecord;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }
}

impl Imports {
    pub(crate) fn new(node: &Arc<Node>, workflows: &Arc<Workflows>) -> Self {
        Self { host: Host::new(node), workflows: workflows.clone() }
    }

    pub async fn import_run(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: ImportRunRequest,
    ) -> Result<ImportRunResponse> {
        let WorkflowExecution { workflow_id, run_id } = request.execution.clone();
        validate::name(&self.node().limits, "workflow_id", &workflow_id)?;
        require!(!run_id.is_empty(), "run_id is not set");
        let run = Selector::Id(run_id);
        let mut released_chain = None;
        if request.releases {
            require!(request.events.is_empty() && request.description.is_none(), "a release must come alone");
            let look = self.workflows.on_execution(namespace, WorkflowId(&workflow_id), run.clone(), |tx| {
                Ok(tx.execution.chain_to_release())
            });
            released_chain = look.await?;
        }
        let record = self.step(namespace, &workflow_id, Selector::Current, |tx| {
            let moved = tx.execution.moved_chains();
            if let Some(chain) = released_chain {
                tx.execution.record(chain);
            }
            Ok(moved)
        });
        let moved = record.await?;
        let import = self.workflows.on_execution(namespace, WorkflowId(&workflow_id), run, |tx| {
            tx.begin_import();
            tx.execution.import(&tx.cx, request, &moved)
        });
        import.await
    }
}
