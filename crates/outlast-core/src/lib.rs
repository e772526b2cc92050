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
mod error;
mod events;
mod expiry;
mod limits;
mod machine;
pub mod namespace;
pub mod nexus;
mod outline;
pub mod queue;
pub mod replication;
mod retry;
pub mod run;
pub mod schedule;
pub mod search;
pub mod slot;
pub mod standalone;
mod state;
pub mod tally;
mod time;
mod tombstone;
pub mod validate;

pub use activity::shorten as shorten_failure;
pub use context::Context;
pub use error::{Error, Result};
pub use events::{Events, Excerpt};
pub use limits::Limits;
pub use machine::{Address, Alias, Change, Family, Found, Key, Kind, Machine, NamespaceKey, State, Work};
pub use outline::Outline;
pub use queue::{QueueId, Seat, Task, Ticket};
pub use slot::{Role, Slot, Slots};
pub use time::{Time, span, wire_span};
pub use tombstone::Tombstone;
