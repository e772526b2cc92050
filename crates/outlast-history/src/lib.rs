//! Hosts the state machines: caches them, commits their steps in groups, wakes them, and carries
//! their messages.
//!
//! Knows nothing of gRPC. Spawns no thread, and takes time and randomness from a [`World`].

pub mod host;
mod imports;
pub mod metrics;
mod namespaces;
mod schedules;
mod search;
mod standalones;
mod workflows;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use host::{Shared, TimeSkippingClock};
pub use imports::Imports;
pub use namespaces::Namespaces;
use outlast_cluster::Cluster;
use outlast_core::{Limits, Result, Time};
use outlast_store::Store;
pub use schedules::Schedules;
pub use search::{Counted, Listed};
pub use standalones::Standalones;
pub use workflows::{
    Archiver, Dispatch, HistoryReader, Outside, Peers, RelayRequest, RelayResponse, Workflows, check, place,
};

/// The source of all that is not deterministic.
#[async_trait]
pub trait World: Send + Sync {
    fn now(&self) -> Time;

    fn entropy(&self) -> u128;

    /// Only the clock of a test has one.
    fn skipping_clock(&self) -> Option<&Arc<TimeSkippingClock>> {
        None
    }

    /// Lets about this much of the time that `now` tells go by.
    async fn sleep(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    /// Every task of a node starts here, so that a simulated crash can end them all.
    fn spawn(&self, work: BoxFuture<'static, ()>) {
        tokio::spawn(work);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub limits: Limits,
    /// Roughly how much memory idle entities may keep.
    pub cache_bytes: usize,
    /// How many deadlines are read from the store at once.
    pub timers_per_page: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { limits: Limits::default(), cache_bytes: 32 << 20, timers_per_page: 2048 }
    }
}

/// Every service, on one store.
pub struct Engine {
    pub shared: Arc<Shared>,
    pub namespaces: Arc<Namespaces>,
    pub workflows: Arc<Workflows>,
    pub schedules: Arc<Schedules>,
    pub standalones: Arc<Standalones>,
    pub imports: Arc<Imports>,
}

impl Engine {
    /// Nothing wakes until [`Shared::start`], so that more services can join first.
    pub async fn open(
        store: Arc<dyn Store>,
        cluster: Arc<Cluster>,
        world: Arc<dyn World>,
        options: Options,
    ) -> Result<Self> {
        let shared = Shared::open(store, cluster, world, options).await?;
        let workflows = Workflows::new(&shared);
        let schedules = Schedules::new(&shared, &workflows);
        let standalones = Standalones::new(&shared, &workflows);
        let imports = Imports::new(&shared, &workflows);
        Ok(Self { namespaces: Namespaces::new(&shared), workflows, schedules, standalones, imports, shared })
    }
}
