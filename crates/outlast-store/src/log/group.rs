//! One row of a log, and the form in which it is stored.

use std::ops::Range;

use outlast_core::{
    Change, ConcurrencyPermit, EntityId, EventId, Events, Format, Kind, NamespaceKey, QueueId, RowId, State,
    Task,
};
use prost::Message;
use ring::digest::{SHA256, digest};

use crate::entities::{alias_of, parse_alias};
use crate::error::failed;
use crate::row::{Row, row};
use crate::schema::{
    LoggedChange, LoggedDisposition, LoggedEdit, LoggedEvents, LoggedGroup, LoggedPermit, LoggedQueue,
    LoggedTask, LoggedWrite,
};
use crate::{Backend, Disposition, Edit, Result, Select, Table, Write, checksum};

pub struct Group {
    pub log_id: i64,
    /// Numbers rise within a log, with gaps.
    pub number: i64,
    pub writes: Vec<Write>,
}

/// The id of the log in which an execution's writes are quarantined. It is stored, so it must not change.
pub fn quarantine_id(EntityId { namespace, kind, name }: &EntityId) -> i64 {
    let hash = digest(&SHA256, &[&namespace.0.to_be_bytes()[..], &[kind.0], name.as_bytes()].concat());
    i64::from_be_bytes(*hash.as_ref().first_chunk().expect("the hash has 32 bytes")) | i64::MIN
}

pub fn is_quarantine(log_id: i64) -> bool {
    log_id < 0
}

/// The keys of a log's groups, up to the number `last`.
pub fn keys_up_to(log_id: i64, last: i64) -> Range<Row> {
    row![log_id]..row![log_id, last].end()
}

pub fn quarantine_keys() -> Range<Row> {
    Row::default()..row![0]
}

impl Group {
    /// The groups with these keys, in order.
    pub async fn read(backend: &dyn Backend, keys: Range<Row>) -> Result<Vec<Self>> {
        backend
            .select_for_commit(Select::range(Table::Log, keys))
            .await?
            .into_iter()
            .map(Self::from_row)
            .collect()
    }

    pub fn to_row(&self, format: Format) -> Row {
        let writes = self.writes.iter().map(LoggedWrite::of).collect();
        let logged = LoggedGroup { format: format.0, writes };
        // A group's states are much alike, and each byte is written, read back or erased several times.
        let compressed = lz4_flex::block::compress_prepend_size(&logged.encode_to_vec());
        checksum::complete(Table::Log, row![self.log_id, self.number], &compressed)
    }

    /// A damaged group fails as the store does, since nothing shows whose writes it had.
    fn from_row(mut row: Row) -> Result<Self> {
        let (log_id, number) = (row.int(0), row.int(1));
        let damaged = || failed(format!("group {number} of log {log_id} is damaged"));
        let compressed =
            checksum::take_verified(Format::NEWEST, Table::Log, &mut row).map_err(|_| damaged())?;
        let bytes = lz4_flex::block::decompress_size_prepended(&compressed).map_err(|_| damaged())?;
        let logged = LoggedGroup::decode(&bytes[..]).map_err(|_| damaged())?;
        if Format(logged.format) > Format::NEWEST {
            return Err(failed(format!("log {log_id} has format {}, which is too new", logged.format)));
        }
        let writes = logged.writes.into_iter().map(LoggedWrite::into_write).collect::<Option<_>>();
        Ok(Self { log_id, number, writes: writes.ok_or_else(damaged)? })
    }
}

impl LoggedWrite {
    fn of(Write { entity_id: EntityId { namespace, kind, name }, edits, .. }: &Write) -> Self {
        let edits = edits.iter().map(LoggedEdit::of).collect();
        Self { namespace: namespace.0, kind: kind.0.into(), name: name.clone(), edits }
    }

    fn into_write(self) -> Option<Write> {
        let (namespace, kind) = (NamespaceKey(self.namespace), Kind(self.kind.try_into().ok()?));
        let edits = self.edits.into_iter().map(LoggedEdit::into_edit).collect::<Option<_>>()?;
        Some(Write { stream: 0, entity_id: EntityId { namespace, kind, name: self.name }, edits })
    }
}

impl LoggedEdit {
    fn of(edit: &Edit) -> Self {
        let (disposition, selectors) = match &edit.disposition {
            Disposition::Keep => (LoggedDisposition::Keep, &[][..]),
            Disposition::Supersede(selectors) => (LoggedDisposition::Supersede, &selectors[..]),
            Disposition::Delete(selectors) => (LoggedDisposition::Delete, &selectors[..]),
        };
        Self {
            row_id: edit.row_id.0,
            version: edit.version,
            was_small: edit.was_small,
            change: edit.change.as_ref().map(LoggedChange::of),
            moves_wake_at: edit.wake_at.is_some(),
            wake_at: edit.wake_at.flatten(),
            disposition: disposition.into(),
            aliases: selectors.iter().map(alias_of).collect(),
            replication_task: edit.replication_task.as_deref().cloned(),
        }
    }

    fn into_edit(self) -> Option<Edit> {
        let selectors = self.aliases.iter().map(|alias| parse_alias(alias)).collect::<Option<_>>()?;
        let disposition = match self.disposition.try_into().ok()? {
            LoggedDisposition::Keep => Disposition::Keep,
            LoggedDisposition::Supersede => Disposition::Supersede(selectors),
            LoggedDisposition::Delete => Disposition::Delete(selectors),
        };
        let change = match self.change {
            Some(change) => Some(change.into_change()?),
            None => None,
        };
        Some(Edit {
            row_id: RowId(self.row_id),
            version: self.version,
            was_small: self.was_small,
            change,
            wake_at: self.moves_wake_at.then_some(self.wake_at),
            disposition,
            replication_task: self.replication_task.map(Box::new),
            is_conditional: false,
        })
    }
}

impl LoggedChange {
    fn of(Change { state, events, dequeued, enqueued, released, acquired, visibility }: &Change) -> Self {
        let (State::Whole(bytes) | State::Patch(bytes)) = state;
        let batch = |Events { ids, bytes }: &Events| LoggedEvents {
            first_id: ids.start.0,
            end_id: ids.end.0,
            events: bytes.clone(),
        };
        Self {
            state: bytes.clone(),
            is_patch: matches!(state, State::Patch(_)),
            events: events.iter().map(batch).collect(),
            dequeued: dequeued.iter().map(LoggedTask::of).collect(),
            enqueued: enqueued.iter().map(LoggedTask::of).collect(),
            released: released.iter().map(LoggedPermit::of).collect(),
            acquired: acquired.iter().map(LoggedPermit::of).collect(),
            visibility: visibility.clone(),
        }
    }

    fn into_change(self) -> Option<Change> {
        let batch = |LoggedEvents { first_id, end_id, events }| Events {
            ids: EventId(first_id)..EventId(end_id),
            bytes: events,
        };
        let tasks = |tasks: Vec<_>| tasks.into_iter().map(LoggedTask::into_task).collect::<Option<_>>();
        let permits =
            |permits: Vec<_>| permits.into_iter().map(LoggedPermit::into_permit).collect::<Option<_>>();
        Some(Change {
            state: if self.is_patch { State::Patch(self.state) } else { State::Whole(self.state) },
            events: self.events.into_iter().map(batch).collect(),
            dequeued: tasks(self.dequeued)?,
            enqueued: tasks(self.enqueued)?,
            released: permits(self.released)?,
            acquired: permits(self.acquired)?,
            visibility: self.visibility,
        })
    }
}

impl LoggedTask {
    fn of(&Task { ref queue, ref priority, ready_at, id, takes_permit }: &Task) -> Self {
        Self { queue: LoggedQueue::of(queue), priority: priority.encode_to_vec(), ready_at, id, takes_permit }
    }

    fn into_task(self) -> Option<Task> {
        let Self { queue, priority, ready_at, id, takes_permit } = self;
        let priority = Message::decode(&priority[..]).ok()?;
        Some(Task { queue: queue.into_queue()?, priority, ready_at, id, takes_permit })
    }
}

impl LoggedPermit {
    fn of(ConcurrencyPermit { queue, key }: &ConcurrencyPermit) -> Self {
        Self { queue: LoggedQueue::of(queue), key: key.clone() }
    }

    fn into_permit(self) -> Option<ConcurrencyPermit> {
        Some(ConcurrencyPermit { queue: self.queue.into_queue()?, key: self.key })
    }
}

impl LoggedQueue {
    fn of(queue: &QueueId) -> Self {
        Self {
            namespace: queue.namespace.0,
            kind: queue.kind.into(),
            stored_name: queue.stored_name().into(),
        }
    }

    fn into_queue(self) -> Option<QueueId> {
        Some(QueueId::from_stored(NamespaceKey(self.namespace), self.kind.try_into().ok()?, self.stored_name))
    }
}
