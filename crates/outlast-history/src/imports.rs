//! Imports runs, and remembers for good which of them were cut over.
//!
//! The record is committed before the run is released. After a crash between the two, the run still waits for its
//! cut-over, which shows that the record does not count yet. The other order could let a workflow run twice.

use std::sync::Arc;

use outlast_core::cut_over::CutOverRecord;
use outlast_core::{Alias, NamespaceKey, Result, require, validate};
use outlast_proto::api::WorkflowExecution;
use outlast_proto::import::{ImportRunRequest, ImportRunResponse};

use crate::Workflows;
use crate::host::{Host, Service, Shared};

pub struct Imports {
    host: Host<Self>,
    workflows: Arc<Workflows>,
}

impl Service for Imports {
    type Machine = CutOverRecord;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }
}

impl Imports {
    pub(crate) fn new(shared: &Arc<Shared>, workflows: &Arc<Workflows>) -> Arc<Self> {
        Host::install(shared, |host| Self { host, workflows: workflows.clone() })
    }

    pub async fn import_run(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: ImportRunRequest,
    ) -> Result<ImportRunResponse> {
        let WorkflowExecution { workflow_id, run_id } = request.execution.clone();
        validate::name(&self.host.shared.limits, "workflow_id", &workflow_id)?;
        require!(!run_id.is_empty(), "run_id is not set");
        let (run, mut moving) = (Alias::Id(run_id), None);
        if request.releases {
            require!(request.events.is_empty() && request.description.is_none(), "a release must come alone");
            let look = self
                .workflows
                .on_family(namespace, &workflow_id, run.clone(), |turn| Ok(turn.family.chain_to_release()));
            moving = look.await?;
        }
        let record = self.step(namespace, &workflow_id, Alias::Current, |turn| {
            let moved = turn.family.moved_chains();
            if let Some(chain) = moving {
                turn.family.record(chain);
            }
            Ok(moved)
        });
        let moved = record.await?;
        let import = self.workflows.on_family(namespace, &workflow_id, run, |turn| {
            turn.is_import = true;
            turn.family.import(&turn.cx, request, &moved)
        });
        import.await
    }
}
