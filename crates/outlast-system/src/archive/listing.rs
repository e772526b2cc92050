//! The archived list of runs: an encoded `WorkflowExecutionInfo` for each, filed by when it closed.

use object_store::ObjectStoreExt;
use outlast_core::namespace::Namespace;
use outlast_core::{Result, Time};
use outlast_proto::api::*;
use prost::Message;

use super::{Archive, hash, unwritable};

impl Archive {
    pub(super) async fn put_listing(
        &self,
        uri: &str,
        namespace: &Namespace,
        info: &WorkflowExecutionInfo,
    ) -> Result<()> {
        let WorkflowExecution { workflow_id, run_id } = info.execution.clone().unwrap_or_default();
        let [day, minute, second] = time_parts(info.close_time.unwrap_or_default().into());
        let folder = self.place(uri, namespace, "visibility")?.join(&day).join(&minute);
        let place = folder.join(&format!("{second}_{run_id}_{}.pb", hash(&workflow_id)));
        place.store.put(&place.path, info.encode_to_vec().into()).await.map(drop).map_err(unwritable)
    }
}

/// In UTC. They sort as the times do.
fn time_parts(time: Time) -> [String; 3] {
    ["%F", "%H%M", "%S%.6f"].map(|format| jiff::Timestamp::from(time).strftime(format).to_string())
}
