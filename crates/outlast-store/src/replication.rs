//! The replication queues. A copy of a store has none.

use outlast_core::NamespaceKey;
use prost::Message;

use crate::error::failed;
use crate::row::{Row, row};
use crate::{Mutation, ReplicationTask, Result, Select, Store, Table};

impl ReplicationTask {
    fn key(&self, namespace: NamespaceKey) -> Row {
        row![namespace, self.at, self.row_id, self.version]
    }

    pub(crate) fn insertion(&self, namespace: NamespaceKey) -> Mutation {
        Mutation::Insert(Table::ReplicationTasks, self.key(namespace).join(row![self.encode_to_vec()]))
    }
}

impl Store {
    /// The oldest tasks of a namespace's replication queue.
    pub async fn replication_tasks(
        &self,
        namespace: NamespaceKey,
        limit: usize,
    ) -> Result<Vec<ReplicationTask>> {
        let task = |row: &Row| {
            ReplicationTask::decode(row.bytes(Table::ReplicationTasks.key_columns()))
                .map_err(|error| failed(format!("the replication queue is damaged: {error}")))
        };
        let oldest = Select::under(Table::ReplicationTasks, row![namespace]).limit(limit);
        self.backend.select(oldest).await?.iter().map(task).collect()
    }

    /// Removes these very tasks, if they are there. Commits do not land in order, so no range would do.
    pub async fn forget_replication_tasks(
        &self,
        namespace: NamespaceKey,
        tasks: Vec<ReplicationTask>,
    ) -> Result<()> {
        if tasks.is_empty() {
            return Ok(());
        }
        let deletions =
            tasks.iter().map(|task| Mutation::Delete(Table::ReplicationTasks, task.key(namespace)));
        self.backend.write(deletions.collect(), &[]).await?.must_land()
    }
}
