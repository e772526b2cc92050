//! How the active side hands out its machines.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use outlast_core::{Address, Error, Events, Key, Kind, NamespaceKey, Result};
use prost::Message;

use super::Replicator;

/// Of events, in the first answer about a family.
const FIRST_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 1 << 20;

outlast_proto::own_requests!(FetchEventsRequest, FetchMachinesRequest);

/// Asks for a family's current machine, and for those that it names.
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

/// As of one moment. A machine that was asked for and is missing has been deleted.
#[derive(Clone, PartialEq, Message)]
pub struct FetchMachinesResponse(#[prost(message, repeated, tag = 1)] pub Vec<Fetched>);

#[derive(Clone, PartialEq, Message)]
pub struct Fetched {
    #[prost(int64, tag = 1)]
    pub key: i64,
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
    pub key: i64,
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
        let family = self.shared.seize_to_read(Address { namespace, kind: Kind(kind as u8), name }).await?;
        let stored = family.load(known.keys()).await?;
        drop(family);
        let own = self.replication(namespace)?;
        if !own.leads() || own.version != version {
            return Err(Error::Precondition("the namespace has failed over".into()));
        }
        let (mut machines, mut room) = (Vec::new(), FIRST_BYTES);
        for (id, machine) in stored {
            let (key, after) = (machine.record.key, known.get(&id).copied().unwrap_or(0));
            let last = if room == 0 { after } else { machine.outline.last_event_id };
            let events = self.batches(key, after + 1..last + 1, room).await?;
            room = room.saturating_sub(events.encoded_len());
            machines.push(Fetched {
                key: key.0,
                is_current: machine.is_current,
                state: machine.record.state,
                events,
            });
        }
        Ok(FetchMachinesResponse(machines))
    }

    pub async fn fetch_events(
        &self,
        FetchEventsRequest { key, after, last, .. }: FetchEventsRequest,
    ) -> Result<Batches> {
        self.batches(Key(key), after.saturating_add(1)..last.saturating_add(1), PAGE_BYTES).await
    }

    /// They stay as small as they were stored.
    async fn batches(&self, key: Key, ids: Range<i64>, bytes_max: usize) -> Result<Batches> {
        if ids.is_empty() {
            return Ok(Batches::default());
        }
        let stored = self.shared.store.events(key, ids.clone(), bytes_max).await?;
        let parts = stored.iter().map(|batch| batch.slice(ids.clone()));
        let parts = parts
            .map(|part| part.map(|Events { ids, bytes }| Batch { start: ids.start, end: ids.end, bytes }));
        parts.collect::<Result<_>>().map(Batches)
    }
}
