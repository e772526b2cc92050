//! How the active cluster answers a standby's requests for entities and their events.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::join_all;
use outlast_cluster::{Request, Routed};
use outlast_core::{EntityId, Error, EventId, Events, Kind, NamespaceKey, Result, RowId, Shard};
use prost::Message;

use super::Replicator;
use crate::schema::{
    EventBatch, EventBatches, FetchEventsRequest, FetchExecutionsRequest, FetchExecutionsResponse,
    FetchMachinesRequest, FetchMachinesResponse, FetchOutcome, FetchedEntity,
};

/// How many executions of a batch are read before anything is known of their size.
const FIRST_READS: usize = 4;
const READS_AT_ONCE_MAX: usize = 32;

outlast_proto::own_requests!(FetchEventsRequest, FetchExecutionsRequest, FetchMachinesRequest);

impl FetchMachinesRequest {
    fn entity_id(&self) -> EntityId {
        let (namespace, kind) = (NamespaceKey(self.namespace_key), Kind(self.kind as u8));
        EntityId { namespace, kind, name: self.name.clone() }
    }
}

impl Routed for FetchMachinesRequest {
    fn shard(&self) -> Shard {
        self.entity_id().shard()
    }
}

impl Request for FetchMachinesRequest {
    const METHOD: &str = "FetchMachinesRequest";
    type Service = Replicator;
    type Reply = FetchMachinesResponse;

    async fn serve(&self, replicator: &Arc<Replicator>) -> Result<FetchMachinesResponse> {
        replicator.fetch_entities(self).await
    }
}

impl From<Result<FetchMachinesResponse>> for FetchOutcome {
    fn from(result: Result<FetchMachinesResponse>) -> Self {
        match result {
            Ok(fetched) => Self { fetched: Some(fetched), error: String::new() },
            Err(error) => Self { fetched: None, error: error.to_string() },
        }
    }
}

impl EventBatches {
    pub(super) fn into_events(self) -> Vec<Events> {
        let to_events =
            |EventBatch { start, end, bytes }| Events { ids: EventId(start)..EventId(end), bytes };
        self.batches.into_iter().map(to_events).collect()
    }
}

impl Replicator {
    /// Reads each execution on the node that has it, until the answer is full.
    pub async fn fetch_executions(
        self: &Arc<Self>,
        request: FetchExecutionsRequest,
    ) -> FetchExecutionsResponse {
        let bytes_max = self.site.batch_sizes.answer_bytes;
        let (mut outcomes, mut bytes) = (Vec::new(), 0);
        let mut reads_at_once = FIRST_READS;
        while outcomes.len() < request.executions.len() && bytes < bytes_max {
            let mut reads = Vec::new();
            for execution in request.executions[outcomes.len()..].iter().take(reads_at_once) {
                reads.push(self.node.cluster.ask(self, execution));
            }
            for outcome in join_all(reads).await.into_iter().map(FetchOutcome::from) {
                if bytes < bytes_max {
                    bytes += outcome.encoded_len();
                    outcomes.push(outcome);
                }
            }
            // What does not fit is read in vain, so the sizes so far say how much to read next.
            let average_bytes = (bytes / outcomes.len()).max(1);
            // The next ones may be much larger, and are all in memory at once.
            let most = READS_AT_ONCE_MAX.min(2 * reads_at_once);
            reads_at_once = (bytes_max.saturating_sub(bytes) / average_bytes).clamp(1, most);
        }
        FetchExecutionsResponse { outcomes }
    }

    /// Only the first events come with the entities. The standby asks for the rest in pages.
    pub async fn fetch_entities(&self, request: &FetchMachinesRequest) -> Result<FetchMachinesResponse> {
        let FetchMachinesRequest { version, known, queue_id, .. } = request;
        let entity_id = request.entity_id();
        let lock = self.entities.lock_raw_to_read(entity_id.clone()).await?;
        let stored = lock.load(known.keys()).await.map_err(|error| error.about(&entity_id))?;
        drop(lock);
        let own = self.replication(entity_id.namespace)?;
        if !own.leads() || own.version != *version {
            return Err(Error::Precondition("the namespace has failed over".into()));
        }
        if *queue_id != 0 && (own.is_restored || own.queue_id != *queue_id) {
            return Err(Error::Precondition("the active cluster has begun a new replication queue".into()));
        }
        let mut entities = Vec::new();
        let mut bytes_left = self.site.batch_sizes.answer_bytes;
        for (id, entity) in stored {
            let row_id = entity.record.row_id;
            let after = known.get(&id).copied().map_or(EventId::NONE, EventId);
            let last = if bytes_left == 0 { after } else { entity.projection.last_event_id };
            let events = self.read_batches(row_id, after + 1..last + 1, bytes_left).await;
            let events = events.map_err(|error| error.about(&entity_id))?;
            bytes_left = bytes_left.saturating_sub(events.encoded_len());
            entities.push(FetchedEntity {
                row_id: row_id.0,
                is_current: entity.is_current,
                state: entity.record.state,
                events,
            });
        }
        Ok(FetchMachinesResponse { entities, format: self.store.format().0 })
    }

    pub async fn fetch_events(&self, request: FetchEventsRequest) -> Result<EventBatches> {
        let FetchEventsRequest { row_id, after, last, .. } = request;
        let ids = EventId(after) + 1..EventId(last) + 1;
        self.read_batches(RowId(row_id), ids, self.site.batch_sizes.answer_bytes).await
    }

    /// The batches are not joined, so they stay as small as they were stored.
    async fn read_batches(
        &self,
        row_id: RowId,
        ids: Range<EventId>,
        bytes_max: usize,
    ) -> Result<EventBatches> {
        let mut batches = Vec::new();
        if !ids.is_empty() {
            for stored in self.store.events(row_id, ids.clone(), bytes_max).await? {
                let part = stored.slice(ids.clone())?;
                batches.push(EventBatch { start: part.ids.start.0, end: part.ids.end.0, bytes: part.bytes });
            }
        }
        Ok(EventBatches { batches })
    }
}
