//! How the active cluster answers a standby's requests for entities and their events.

use std::ops::Range;

use outlast_core::{EntityId, Error, EventId, Events, Kind, NamespaceKey, Result, RowId};
use prost::Message;

use super::Replicator;
use crate::schema::{
    EventBatch, EventBatches, FetchEventsRequest, FetchMachinesRequest, FetchMachinesResponse, FetchedEntity,
};

/// How many bytes of events come with the entities themselves. The standby asks for the rest in pages.
const FIRST_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 1 << 20;

outlast_proto::own_requests!(FetchEventsRequest, FetchMachinesRequest);

impl EventBatches {
    pub(super) fn into_events(self) -> Vec<Events> {
        let to_events =
            |EventBatch { start, end, bytes }| Events { ids: EventId(start)..EventId(end), bytes };
        self.batches.into_iter().map(to_events).collect()
    }
}

impl Replicator {
    pub async fn fetch_entities(&self, request: FetchMachinesRequest) -> Result<FetchMachinesResponse> {
        let FetchMachinesRequest { namespace_key, version, kind, name, known, .. } = request;
        let namespace = NamespaceKey(namespace_key);
        let entity_id = EntityId { namespace, kind: Kind(kind as u8), name };
        let lock = self.entities.lock_raw_to_read(entity_id.clone()).await?;
        let stored = lock.load(known.keys()).await.map_err(|error| error.about(&entity_id))?;
        drop(lock);
        let own = self.replication(namespace)?;
        if !own.leads() || own.version != version {
            return Err(Error::Precondition("the namespace has failed over".into()));
        }
        let mut entities = Vec::new();
        let mut bytes_left = FIRST_BYTES;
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
        self.read_batches(RowId(row_id), EventId(after) + 1..EventId(last) + 1, PAGE_BYTES).await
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
