//! Where entities, their histories and their backlog are kept.
//!
//! Knows nothing of workflow rules: state and events are bytes here.

mod copy;
mod database;
mod leases;
mod loads;
mod location;
mod merged;
mod page;
mod plan;
mod row;
mod schema;
mod search;
mod sqlite;

use std::ops::Range;

use async_trait::async_trait;
pub use copy::{MissingLog, Progress, Verified, copy};
pub use database::{DatabaseUrl, ID_BYTES_MAX};
pub use leases::{LeaseStatus, Leases, NodeId};
pub use location::Location;
use outlast_core::queue::FairnessQueue;
use outlast_core::{
    Change, EntityId, EventId, Events, NamespaceKey, QueueId, RowId, Selector, Shards, TaskRef, Time,
};
pub use page::{Cursor, Page, Picker, Search, Tally};
pub use schema::ReplicationTask;
pub use sqlite::Sqlite;

/// The newest format that this binary understands. Every kind of store records its own.
const FORMAT: i32 = 2;
/// Takes the format's place while a copy is being made.
const UNFINISHED: i32 = -1;
/// SQLite puts a row id and an event id in one number, and any store can be copied to it.
const ROW_IDS_END: i64 = i64::MAX >> 24;
/// A state smaller than this is always written whole.
pub const PATCH_FROM_BYTES: usize = 2048;
/// A larger state is kept apart from its entity's row, which every step rewrites.
const INLINE_STATE_BYTES_MAX: usize = 3000;
/// The most history that one transaction erases.
const ERASED_BYTES_MAX: i64 = 4 << 20;
/// What erasing a row costs beyond its bytes.
const ROW_BYTES: i64 = 256;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    /// Nothing of the write landed. Reload before writing again.
    #[error("the store refused: {0}")]
    Refused(String),
    /// If it was a write, it may have landed.
    #[error("the store failed: {0}")]
    Failed(String),
}

impl From<StoreError> for outlast_core::Error {
    fn from(error: StoreError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another Outlast server is using it")]
    InUse,
    #[error("it is not an Outlast store; it was left as it is")]
    Foreign,
    #[error("it has format {0}, and this version of Outlast reads up to {FORMAT}; it was left as it is")]
    Newer(i32),
    #[error("a node of an older release is using it; stop every such node before starting this one")]
    OlderNode,
    #[error("it is a copy that has not finished; if the copy was interrupted, delete it and copy again")]
    Unfinished,
    #[error(
        "its -wal file is missing, which may hold its newest commits; put that file back beside it. \
         If it is lost, `outlast copy --without-wal` saves what is left. \
         A backup by `sqlite3` can show this too, and is whole: copy it in the same way"
    )]
    MissingLog,
    #[error(
        "the -wal file beside it is of another store, or of another time; both were left as they are. \
         If the store was restored from a backup, delete the -wal file"
    )]
    ForeignLog,
    #[error("it is damaged ({0}); it was left as it is")]
    Damaged(String),
    #[error("{0}")]
    Other(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Sqlite(rusqlite::Error),
}

impl From<StoreError> for OpenError {
    fn from(error: StoreError) -> Self {
        let (StoreError::Refused(cause) | StoreError::Failed(cause)) = error;
        Self::Other(cause)
    }
}

fn check_format(format: i32) -> Result<i32, OpenError> {
    match format {
        UNFINISHED => Err(OpenError::Unfinished),
        ..UNFINISHED => Err(OpenError::Foreign),
        0..=FORMAT => Ok(format),
        _ => Err(OpenError::Newer(format)),
    }
}

/// The text of the alias that leads a selector to an entity. It is stored, so it must not change.
fn alias_text(selector: &Selector) -> String {
    match selector {
        Selector::Current => String::new(),
        Selector::RowId(row_id) => format!("key:{}", row_id.0),
        Selector::Id(id) => format!("id:{id}"),
        Selector::Start(id) => format!("start:{id}"),
        Selector::Signal(id) => format!("signal:{id}"),
        Selector::Update(id) => format!("update:{id}"),
        Selector::Operation(event_id, request_id) => format!("operation:{event_id}:{request_id}"),
    }
}

/// A stored entity.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub row_id: RowId,
    pub version: i64,
    pub wake_at: Option<Time>,
    /// The last whole state, followed by every patch since.
    pub state: Vec<u8>,
    /// How much of `state` is patches.
    pub patch_bytes: usize,
}

/// What one step did to one execution. It lands whole or not at all.
#[derive(Clone, Debug)]
pub struct Write {
    /// If a write fails, so does every later write of the same stream in the group.
    pub stream: u64,
    pub entity_id: EntityId,
    pub edits: Vec<Edit>,
}

/// What a write does to one entity.
#[derive(Clone, Debug, Default)]
pub struct Edit {
    pub row_id: RowId,
    /// The version that must be there, and that rises by one. Zero creates the entity.
    pub version: i64,
    /// The stored state is whole and under [`PATCH_FROM_BYTES`], so no patches need clearing.
    pub was_small: bool,
    pub change: Option<Change>,
    /// `None` leaves the stored time as it is, and `Some(None)` clears it.
    pub wake_at: Option<Option<Time>>,
    pub disposition: Disposition,
    /// Joins the replication queue of its namespace.
    pub replication_task: Option<Box<ReplicationTask>>,
}

impl Edit {
    /// Whether the edit creates the current entity of its execution. An entity that is superseded as it is
    /// created is never current.
    pub fn claims_name(&self) -> bool {
        self.version == 0 && !matches!(self.disposition, Disposition::Supersede(_))
    }
}

impl ReplicationTask {
    fn read(bytes: &[u8]) -> Result<Self> {
        prost::Message::decode(bytes)
            .map_err(|error| StoreError::Failed(format!("the replication queue is damaged: {error}")))
    }
}

/// The entities that a node wakes.
#[derive(Clone)]
pub struct Watched {
    pub shards: Shards,
    /// The entities of these namespaces are left out.
    pub inactive_namespaces: Vec<NamespaceKey>,
}

impl From<Shards> for Watched {
    fn from(shards: Shards) -> Self {
        Self { shards, inactive_namespaces: Vec::new() }
    }
}

impl Watched {
    pub fn contains(&self, entity_id: &EntityId) -> bool {
        !self.inactive_namespaces.contains(&entity_id.namespace) && self.shards.contains(entity_id.shard())
    }
}

/// What becomes of an entity after an edit.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Disposition {
    #[default]
    Keep,
    /// The entity stops being current, and gets an alias for each of these selectors.
    Supersede(Vec<Selector>),
    /// The entity goes, with its visibility record and the aliases of these selectors. A large history is left
    /// for [`Store::reclaim`].
    Delete(Vec<Selector>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DueTimer {
    pub at: Time,
    pub row_id: RowId,
    pub entity_id: EntityId,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntityRef {
    pub entity_id: EntityId,
    pub row_id: RowId,
    pub version: i64,
}

/// Asks for the heads of a priority level's fairness queues.
#[derive(Clone, Debug, PartialEq)]
pub struct Heads {
    pub priority_level: i32,
    /// The first fairness queue to read.
    pub from: FairnessQueue,
    /// Leaves out the tasks of `from` up to the one with this ready time, owner and id.
    pub after: Option<(Time, RowId, i64)>,
    /// The most fairness queues to read.
    pub fairness_queues: usize,
    /// The most tasks to read of each, oldest first.
    pub depth: usize,
}

/// The size of one priority level of a backlog.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BacklogSize {
    pub priority_level: i32,
    pub count: u64,
    pub oldest: Time,
    pub recent_count: u64,
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Returns when the writes are durable, with a result for each. The caller sends one group at a time.
    /// Nothing of the group lands after this has returned, whatever the results.
    async fn commit(&self, group: Vec<Write>) -> Vec<Result<()>>;

    /// The current entity is found by [`Selector::Current`] and by its row id only.
    async fn load(&self, entity_id: &EntityId, selector: &Selector) -> Result<Option<Record>>;

    /// The batches that hold `ids`, in order. Stops after the one that passes `bytes_max`.
    async fn events(&self, row_id: RowId, ids: Range<EventId>, bytes_max: usize) -> Result<Vec<Events>>;

    /// The entities that are to wake before `before`, earliest first.
    async fn due_timers(&self, watched: Watched, before: Time, limit: usize) -> Result<Vec<DueTimer>>;

    /// In order of fairness queue, then of age. The cost must not grow with the length of a fairness queue.
    async fn backlog(&self, queue: &QueueId, heads: Heads) -> Result<Vec<TaskRef>>;

    /// For each priority level that has tasks, in order.
    async fn backlog_size(&self, queue: &QueueId, recent_from: Time) -> Result<Vec<BacklogSize>>;

    /// How many permits are taken in each of these [scopes](outlast_core::queue::scopes).
    async fn permits(&self, queue: &QueueId, scopes: Vec<String>) -> Result<Vec<u64>>;

    /// The queues that have a backlog, or permits taken.
    async fn queues(&self) -> Result<Vec<QueueId>>;

    /// The first entities of a namespace, of every kind, current or past.
    async fn entity_refs(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<EntityRef>>;

    /// The oldest entries of a namespace's replication queue. A copy of a store has none.
    async fn replication_tasks(&self, namespace: NamespaceKey, limit: usize) -> Result<Vec<ReplicationTask>>;

    /// Removes these very entries, if they are there. Commits do not land in order, so no range would do.
    async fn forget_replication_tasks(
        &self,
        namespace: NamespaceKey,
        entries: Vec<ReplicationTask>,
    ) -> Result<()>;

    /// Erases a little of the history of deleted entities, or gives back a little unused space. Returns
    /// whether to go on.
    async fn reclaim(&self) -> Result<bool>;

    /// Every entity after `after`, in order of row id.
    async fn scan(&self, after: RowId, limit: usize) -> Result<Vec<(EntityId, RowId)>>;

    /// At least 10,000 row ids that have nothing stored under them, and that no other node is given.
    async fn reserve_row_ids(&self) -> Result<Range<i64>>;

    /// Sees every commit that has returned, and delays none. Dropping the future ends the work.
    async fn list(&self, search: Search, after: Option<Cursor>) -> Result<Page>;

    /// With the same guarantees as [`Self::list`].
    async fn count(&self, search: Search) -> Result<Tally>;

    /// The kind of store, for people to read.
    fn name(&self) -> &'static str {
        "sqlite"
    }

    /// Whether a backup has been put in the place of the store's file. That stays so, across restarts, until
    /// [`Self::accept_restore`].
    fn is_restored(&self) -> bool {
        false
    }

    async fn accept_restore(&self) -> Result<()> {
        Ok(())
    }

    /// Only a store that many nodes can share has them.
    fn leases(&self) -> Option<&dyn Leases> {
        None
    }
}
