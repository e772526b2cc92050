//! How the active cluster hands out its entities.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use outlast_core::{EntityId, Error, Events, Kind, NamespaceKey, Result, RowId};
use prost::Message;

use super::Replicator;

/// Of events, in the first answer about an execution.
const FIRST_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 1 << 20;

outlast_proto::own_requests!(FetchEventsRequest, FetchMachinesRequest);

/// Asks for an execution's current entity, and for those that it names.
#[derive(Clone, PartialEq, Message)]
pub struct FetchMachinesRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(int64, tag = 2)]
    pub namespace_key: i64,
    #[prost(int64, tag = 3)]
    pub version: i64,
    #[prost(uint32, tag = 4)]
    pub kind: u32,
    #[prost(string, tag = 5)]
    pub name: String,
    /// By id, the last event that the caller has.
    #[prost(btree_map = "string, int64", tag = 6)]
    pub known: BTreeMap<String, i64>,
}

/// As of one moment. An entity that was asked for and is missing has been deleted.
#[derive(Clone, PartialEq, Message)]
pub struct FetchMachinesResponse(#[prost(message, repeated, tag = 1)] pub Vec<Fetched>);

#[derive(Clone, PartialEq, Message)]
pub struct Fetched {
    #[prost(int64, tag = 1)]
    pub row_id: i64,
    #[prost(bool, tag = 2)]
    pub is_current: bool,
    #[prost(bytes = "vec", tag = 3)]
    pub state: Vec<u8>,
    /// The first of those that the caller lacks.
    #[prost(message, required, tag = 4)]
    pub events: Batches,
}

#[derive(Clone, PartialEq, Message)]
pub struct FetchEventsRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
    #[prost(int64, tag = 2)]
    pub row_id: i64,
    #[prost(int64, tag = 3)]
    pub after: i64,
    #[prost(int64, tag = 4)]
    pub last: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Batches(#[prost(message, repeated, tag = 1)] Vec<Batch>);

#[derive(Clone, PartialEq, Message)]
struct Batch {
    #[prost(int64, tag = 1)]
    start: i64,
    #[prost(int64, tag = 2)]
    end: i64,
    #[prost(bytes = "bytes", tag = 3)]
    bytes: Bytes,
}

impl Batches {
    pub fn into_events(self) -> Vec<Events> {
        self.0.into_iter().map(|Batch { start, end, bytes }| Events { ids: start..end, bytes }).collect()
    }
}

impl Replicator {
    pub async fn fetch_machines(&self, request: FetchMachinesRequest) -> Result<FetchMachinesResponse> {
        let FetchMachinesRequest { namespace_key, version, kind, name, known, .. } = request;
        let namespace = NamespaceKey(namespace_key);
        let lock =
            self.entities.lock_raw_to_read(EntityId { namespace, kind: Kind(kind as u8), name }).await?;
        let stored = lock.load(known.keys()).await?;
        drop(lock);
        let own = self.replication(namespace)?;
        if !own.leads() || own.version != version {
            return Err(Error::Precondition("the namespace has failed over".into()));
        }
        let (mut entities, mut room) = (Vec::new(), FIRST_BYTES);
        for (id, entity) in stored {
            let (row_id, after) = (entity.record.row_id, known.get(&id).copied().unwrap_or(0));
            let last = if room == 0 { after } else { entity.projection.last_event_id };
            let events = self.batches(row_id, after + 1..last + 1, room).await?;
            room = room.saturating_sub(events.encoded_len());
            entities.push(Fetched {
                row_id: row_id.0,
                is_current: entity.is_current,
                state: entity.record.state,
                events,
            });
        }
        Ok(FetchMachinesResponse(entities))
    }

    pub async fn fetch_events(
        &self,
        FetchEventsRequest { row_id, after, last, .. }: FetchEventsRequest,
    ) -> Result<Batches> {
        self.batches(RowId(row_id), after.saturating_add(1)..last.saturating_add(1), PAGE_BYTES).await
    }

    /// They stay as small as they were stored.
    async fn batches(&self, row_id: RowId, ids: Range<i64>, bytes_max: usize) -> Result<Batches> {
        if ids.is_empty() {
            return Ok(Batches::default());
        }
        let stored = self.store.events(row_id, ids.clone(), bytes_max).await?;
        let parts = stored.iter().map(|batch| batch.slice(ids.clone()));
        let parts = parts
            .map(|part| part.map(|Events { ids, bytes }| Batch { start: ids.start, end: ids.end, bytes }));
        parts.collect::<Result<_>>().map(Batches)
    }
}
