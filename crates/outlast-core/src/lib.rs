//! The rules of Outlast, as pure state machines.
//!
//! Knows nothing of async, SQL or clocks: time and randomness arrive in a [`Context`], and what
//! should happen next leaves as data.

pub mod access;
mod activity;
pub mod batch;
pub mod calendar;
mod context;
pub mod cut_over;
pub mod deployment;
mod entity;
mod error;
mod events;
mod expiry;
mod failure;
mod format;
mod ids;
mod limits;
pub mod metric_event;
pub mod namespace;
pub mod nexus;
mod packed;
mod projection;
pub mod queue;
pub mod replication;
mod retry;
pub mod run;
pub mod schedule;
mod schema;
pub mod search;
pub mod shard;
pub mod standalone;
mod state;
mod time;
mod tombstone;
pub mod validate;

pub use context::Context;
pub use entity::{
    Change, Entity, EntityId, Execution, Found, Kind, NamespaceKey, RowId, Selector, State, Work,
};
pub use error::{Error, Result};
pub use events::{EventPage, Events, HistorySlice};
pub use failure::shorten as shorten_failure;
pub use format::Format;
pub use ids::{EventId, OwnedRunId, RunId, WorkflowId};
pub use limits::Limits;
pub use projection::Projection;
pub use queue::{ConcurrencyPermit, QueueId, Task, TaskRef};
pub use shard::{Role, Shard, Shards};
pub use state::decoded_bytes;
pub use time::{Time, span, wire_span};
pub use tombstone::Tombstone;
