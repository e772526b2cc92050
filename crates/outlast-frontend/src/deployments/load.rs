//! How much work a queue has for one version.

use std::sync::Arc;

use outlast_cluster::{Request, Routed};
use outlast_core::deployment::{Version, VersionId};
use outlast_core::{NamespaceKey, QueueId, Result, Shard};
use outlast_history::Node;
use outlast_proto::api::describe_worker_deployment_version_response::VersionTaskQueue;

use crate::queue_stats::{QueueStats, queue_stats};
use crate::schema::MeasureVersionQueue;

impl MeasureVersionQueue {
    fn queue(&self) -> QueueId {
        QueueId::new(NamespaceKey(self.namespace), self.kind(), self.name.clone())
    }
}

impl Routed for MeasureVersionQueue {
    fn shard(&self) -> Shard {
        self.queue().shard()
    }
}

impl Request for MeasureVersionQueue {
    const METHOD: &str = "MeasureVersionQueue";
    type Service = Node;
    type Reply = VersionTaskQueue;

    async fn serve(&self, node: &Arc<Node>) -> Result<VersionTaskQueue> {
        let queue = self.queue();
        let QueueStats { total, by_priority_level } =
            queue_stats(node, &queue, Some(VersionId(self.version_id))).await?;

        Ok(VersionTaskQueue {
            name: queue.name,
            r#type: self.kind,
            stats: Some(total),
            stats_by_priority_key: by_priority_level,
        })
    }
}

pub async fn measure(node: &Arc<Node>, queue: QueueId, version: &Version) -> Result<VersionTaskQueue> {
    let VersionId(version_id) = VersionId::of(Some(version));
    let request = MeasureVersionQueue {
        namespace: queue.namespace.0,
        kind: queue.kind.into(),
        name: queue.name,
        version_id,
    };
    node.cluster.ask(node, &request).await
}
