//! What lists and counts ask and answer, and how a page is picked from the matches.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use outlast_core::search::{Attributes, Direction, Field, Query, VisibilityRecord};
use outlast_core::{Kind, NamespaceKey};

use crate::plan::{OPEN, Plan, Position};
use crate::schema::Cursor;

#[derive(Clone, Debug)]
pub struct Search {
    pub namespace: NamespaceKey,
    pub kind: Kind,
    pub query: Query,
    /// Most rows in a page, or most groups in a count.
    pub limit: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Page {
    pub visibility_records: Vec<VisibilityRecord>,
    /// Set if more follow.
    pub next: Option<Cursor>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub total: u64,
    /// By encoded value. If there are more than the limit, counting has stopped early.
    pub groups: BTreeMap<Vec<u8>, u64>,
}

/// A page ends after about this much, well inside what clients accept.
pub const PAGE_BYTES: usize = 1 << 20;

/// The query's sort key, and then the usual order. The least comes first.
type Place = (Vec<u8>, Reverse<Position>);

/// Keeps the first matches after a cursor, and one more to tell whether a page follows.
pub struct Picker<'a> {
    search: &'a Search,
    after: Option<Place>,
    /// Set if the list is in order of name: the first that has not been read.
    pub unread_name: Option<Vec<u8>>,
    best: BTreeSet<Place>,
}

impl<'a> Picker<'a> {
    pub fn new(search: &'a Search, after: Option<Cursor>) -> Self {
        let is_by_name = matches!(
            search.query.order.first(),
            Some((field, Direction::Ascending)) if field.name == "WorkflowId"
        );
        let (after, name) =
            after.map(|cursor| ((cursor.sort_key, Reverse(cursor.position)), cursor.name)).unzip();
        Self {
            search,
            after,
            unread_name: is_by_name.then(|| name.unwrap_or_default()),
            best: BTreeSet::new(),
        }
    }

    fn leading_order(&self) -> Option<(&str, Direction)> {
        self.search.query.order.first().map(|(field, direction)| (field.name.as_str(), *direction))
    }

    /// A plan that leaves out as much of the earlier pages as it can.
    pub fn plan(&self) -> Plan<'a> {
        let mut plan = Plan::new(&self.search.query.filter);
        plan.may_stop_early =
            matches!(self.leading_order(), None | Some(("StartTime" | "CloseTime", Direction::Descending)));
        if let Some((_, Reverse(last))) = self.after {
            let started = &mut plan.started_us;
            match self.leading_order() {
                None => plan.before = Some(last),
                Some(("StartTime", Direction::Ascending)) => {
                    started.start = started.start.max(last.started_us)
                }
                Some(("StartTime", _)) => started.end = started.end.min(last.started_us.saturating_add(1)),
                Some(_) => {}
            }
        }
        plan
    }

    pub fn offer(&mut self, attributes: Attributes, row_id: i64) {
        let place = (self.search.query.sort_key(attributes), Reverse(Position::of(attributes, row_id)));
        if self.after.as_ref().is_none_or(|after| place > *after)
            && self.worst().is_none_or(|worst| place < *worst)
        {
            self.best.insert(place);
            if self.best.len() > self.search.limit + 1 {
                self.best.pop_last();
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.best.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.worst().is_some()
    }

    /// The last match that is kept, once there are enough.
    fn worst(&self) -> Option<&Place> {
        self.best.last().filter(|_| self.best.len() > self.search.limit)
    }

    /// Whether nothing from `position` on, in the usual order, could make the page.
    pub fn is_done_at(&self, position: Position) -> bool {
        self.worst().is_some_and(|(_, Reverse(worst))| match self.leading_order() {
            None => true,
            // Nothing starts after it closes.
            Some(("StartTime", Direction::Descending)) => position.closed_us < worst.started_us,
            Some(("CloseTime", Direction::Descending)) => {
                worst.closed_us != OPEN && position.closed_us < worst.closed_us
            }
            Some(_) => false,
        })
    }

    /// The visibility records that the page may hold, in order.
    pub fn row_ids(&self) -> Vec<i64> {
        self.best.iter().take(self.search.limit).map(|(_, Reverse(position))| position.row_id).collect()
    }

    /// `rest` is the name at which reading stopped, if it did before the end.
    /// `visibility_records` are those of the first of [`Self::row_ids`].
    pub fn into_page(self, rest: Option<Vec<u8>>, visibility_records: Vec<VisibilityRecord>) -> Page {
        let next_name = if visibility_records.len() < self.best.len() {
            let last_record = visibility_records.last().filter(|_| self.unread_name.is_some());
            Some(last_record.and_then(name_of).unwrap_or_default())
        } else {
            rest
        };
        let last = self.best.into_iter().take(visibility_records.len()).next_back();
        let (sort_key, Reverse(position)) = last.or(self.after).unwrap_or_default();
        Page { visibility_records, next: next_name.map(|name| Cursor { sort_key, position, name }) }
    }
}

fn name_of(record: &VisibilityRecord) -> Option<Vec<u8>> {
    let encoded = record.attributes().values(Field::system("WorkflowId")).next()?;
    // The first byte is the value's type.
    Some(encoded[1..].to_vec())
}
