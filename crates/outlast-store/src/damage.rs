//! Deletes an entity whose state cannot be read.
//!
//! An entity's state is what names its aliases, tasks and permits. Without it they are searched for, which takes
//! time in proportion to the namespace's backlog and open entities.

use std::collections::BTreeMap;

use outlast_core::queue::{WHOLE_QUEUE, scopes};
use outlast_core::search::{Attributes, Field, Value};
use outlast_core::{
    Change, ConcurrencyPermit, EntityId, Format, Kind, QueueId, RowId, Selector, State, Task,
};

use crate::entities::{ALIASED_ROW_ID, selector_of};
use crate::row::{Row, row};
use crate::{
    Disposition, Edit, EntityRef, Output, Record, Result, Select, Snapshot, Store, Table, index, plan, queues,
};

/// The kinds of entity that take concurrency permits.
const PERMIT_HOLDERS: [Kind; 2] = [Kind::RUN, Kind::ACTIVITY];
const PAGE_ROWS: usize = 512;

/// Gives the permits that a state holds, or nothing if it cannot be read.
pub type PermitsOf = fn(Kind, &[u8]) -> Option<Vec<ConcurrencyPermit>>;

/// What deletes a damaged entity, as one write.
pub struct Deletion {
    /// The entity's id within its execution, such as a run id. It is empty if it has none.
    pub id: String,
    pub was_current: bool,
    pub edit: Edit,
    /// They change nothing, but refuse the write if other damaged entities have gone meanwhile.
    pub guards: Vec<Edit>,
}

impl Store {
    /// Gives nothing unless the selector names an entity that cannot be read, or the current entity of an execution
    /// that is quarantined.
    pub async fn deletion_of_damaged(
        &self,
        entity_id: &EntityId,
        selector: &Selector,
        permits_of: PermitsOf,
    ) -> Result<Option<Deletion>> {
        let (entity_id, selector, format) = (entity_id.clone(), selector.clone(), self.format());
        let is_quarantined = self.require_unquarantined(&entity_id).is_err();
        self.on_snapshot(move |snapshot| {
            Salvage { snapshot, entity_id: &entity_id, is_quarantined, format, permits_of }
                .deletion(&selector)
        })
        .await
    }

    /// Whether the execution is quarantined, and the tables have no current entity of it.
    pub async fn is_only_in_quarantine(&self, entity_id: &EntityId) -> Result<bool> {
        Ok(self.require_unquarantined(entity_id).is_err()
            && self.load_from_tables(entity_id, &Selector::Current).await?.is_none())
    }
}

struct Salvage<'a> {
    snapshot: &'a Snapshot<'a>,
    entity_id: &'a EntityId,
    is_quarantined: bool,
    format: Format,
    permits_of: PermitsOf,
}

impl Salvage<'_> {
    fn deletion(&self, selector: &Selector) -> Result<Option<Deletion>> {
        let aliases = self.aliases()?;
        let Some(row_id) = self.find(&aliases, selector)? else { return Ok(None) };
        let Some((EntityRef { entity_id, version, .. }, permits)) = self.holders(vec![row_id])?.pop() else {
            return Ok(None);
        };
        let was_current = aliases.contains(&(Selector::Current, row_id));
        let is_damaged = permits.is_none() || (self.is_quarantined && was_current);
        if !is_damaged || entity_id != *self.entity_id {
            return Ok(None);
        }
        let own =
            aliases.into_iter().filter(|(selector, to)| *to == row_id && *selector != Selector::Current);
        let (released, guards) = self.permits_to_release(row_id)?;
        let change = Change { dequeued: self.tasks(row_id)?, released, ..State::Whole(Vec::new()).into() };
        let disposition = Disposition::Delete(own.map(|(selector, _)| selector).collect());
        let edit = Edit { change: Some(change), disposition, ..guard(row_id, version) };
        Ok(Some(Deletion { id: self.run_id(row_id)?, was_current, edit, guards }))
    }

    fn aliases(&self) -> Result<Vec<(Selector, RowId)>> {
        let EntityId { namespace, kind, name } = self.entity_id;
        let aliases = self.snapshot.rows(Select::under(Table::Aliases, row![*namespace, *kind, &**name]))?;
        Ok(aliases
            .iter()
            .filter_map(|alias| Some((selector_of(alias)?, alias.row_id(ALIASED_ROW_ID))))
            .collect())
    }

    fn find(&self, aliases: &[(Selector, RowId)], selector: &Selector) -> Result<Option<RowId>> {
        let target = |wanted: &Selector| aliases.iter().find(|(alias, _)| alias == wanted).map(|(_, to)| *to);
        Ok(match (selector, target(selector), target(&Selector::Current)) {
            (Selector::RowId(row_id), ..) => Some(*row_id),
            // The current entity has no alias for its id.
            (Selector::Id(id), None, Some(current)) if self.run_id(current)? == *id => Some(current),
            (_, found, _) => found,
        })
    }

    fn run_id(&self, row_id: RowId) -> Result<String> {
        let record = self.snapshot.rows(Select::of_row_ids(Table::VisibilityRecords, [row_id]))?.pop();
        Ok(match record.and_then(|record| Attributes(record.bytes(1)).get(Field::system("RunId"))) {
            Some(Value::Keyword(run_id)) => run_id,
            _ => String::new(),
        })
    }

    fn tasks(&self, owner: RowId) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        self.each_page(Table::Backlog, row![self.entity_id.namespace], |rows| {
            for row in rows.iter().filter(|row| queues::owner_of(row) == owner) {
                tasks.push(queues::task_ref(queues::queue_of(row)?, row)?.task);
            }
            Ok(())
        })?;
        Ok(tasks)
    }

    /// Permits are only counted, so the entity's are those that no readable entity holds. If other entities are
    /// damaged too, nothing shows whose they are, and the last to be deleted releases them all. Then it gives the
    /// guards instead, so that two which are deleted at once do not each leave that to the other.
    fn permits_to_release(&self, row_id: RowId) -> Result<(Vec<ConcurrencyPermit>, Vec<Edit>)> {
        let mut unheld = BTreeMap::<(QueueId, String), i64>::new();
        self.each_page(Table::Permits, row![self.entity_id.namespace], |counts| {
            for count in &counts {
                unheld.insert((queues::queue_of(count)?, count.text(3)), count.int(4));
            }
            Ok(())
        })?;
        if unheld.is_empty() {
            return Ok(Default::default());
        }
        let mut guards = Vec::new();
        for kind in PERMIT_HOLDERS {
            let (name, value) = plan::OPEN_ENTRY;
            self.each_page(
                Table::IndexEntries,
                row![self.entity_id.namespace, kind, name, value],
                |entries| {
                    let others = entries
                        .iter()
                        .map(|entry| entry.row_id(index::ROW_ID))
                        .filter(|other| *other != row_id);
                    for (EntityRef { row_id, version, .. }, permits) in self.holders(others.collect())? {
                        if permits.is_none() {
                            guards.push(guard(row_id, version));
                        }
                        for ConcurrencyPermit { queue, key } in permits.unwrap_or_default() {
                            for scope in scopes(&key) {
                                *unheld.entry((queue.clone(), scope.to_owned())).or_default() -= 1;
                            }
                        }
                    }
                    Ok(())
                },
            )?;
        }
        let unheld = permits_behind(unheld);
        Ok(if unheld.is_empty() || guards.is_empty() { (unheld, Vec::new()) } else { (Vec::new(), guards) })
    }

    /// Each entity that is there, with its permits if it can be read.
    fn holders(&self, row_ids: Vec<RowId>) -> Result<Vec<(EntityRef, Option<Vec<ConcurrencyPermit>>)>> {
        if row_ids.is_empty() {
            return Ok(Vec::new());
        }
        let numbers = Select::of_row_ids(Table::Patches, row_ids.clone()).output(Output::WithoutLastColumn);
        let patched = Vec::from_iter(self.snapshot.rows(numbers)?.iter().map(|patch| patch.row_id(0)));
        let holder = |row: Row| {
            self.snapshot.require_wanted()?;
            let entity = EntityRef::of(&row);
            // One at a time, since these are the large states.
            let patches = match patched.binary_search(&entity.row_id) {
                Ok(_) => self.snapshot.rows(Select::of_row_ids(Table::Patches, [entity.row_id]))?,
                Err(_) => Vec::new(),
            };
            let record = Record::from_rows(self.format, row, patches.into_iter());
            let permits =
                record.ok().and_then(|record| (self.permits_of)(entity.entity_id.kind, &record.state));
            Ok((entity, permits))
        };
        self.snapshot.rows(Select::of_row_ids(Table::Entities, row_ids))?.into_iter().map(holder).collect()
    }

    fn each_page(
        &self,
        table: Table,
        prefix: Row,
        mut visit: impl FnMut(Vec<Row>) -> Result<()>,
    ) -> Result<()> {
        let mut unread = prefix.range();
        loop {
            let rows = self.snapshot.rows(Select::range(table, unread.clone()).limit(PAGE_ROWS))?;
            let next = rows.get(PAGE_ROWS - 1).map(|last| last.first(table.key_columns()).end());
            visit(rows)?;
            let Some(next) = next else { return Ok(()) };
            unread.start = next;
        }
    }
}

/// Changes nothing, and refuses its write unless the entity has this version.
fn guard(row_id: RowId, version: i64) -> Edit {
    Edit { row_id, version, is_conditional: true, ..Edit::default() }
}

/// The permits that make up these counts. One with a fairness key is in the count of the whole queue too.
fn permits_behind(mut counts: BTreeMap<(QueueId, String), i64>) -> Vec<ConcurrencyPermit> {
    let mut permits = Vec::new();
    // From the end, so that a queue's own count comes after those of its keys.
    while let Some(((queue, key), count)) = counts.pop_last() {
        if count > 0 && key != WHOLE_QUEUE {
            *counts.entry((queue.clone(), WHOLE_QUEUE.to_owned())).or_default() -= count;
        }
        permits.extend(std::iter::repeat_n(ConcurrencyPermit { queue, key }, count.max(0) as usize));
    }
    permits
}
