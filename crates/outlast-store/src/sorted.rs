//! Picks the page of a list that is sorted by an indexed attribute.
//!
//! There are two ways to it. To *walk* is to read the attribute's index entries in the list's order, and stop at a full
//! page. That is quick if matches come often. To read all of the filter's scans is quick if they are short. No
//! statistics say which holds, and matches may all lie at one end. So the walk begins, and its pace gives a forecast:
//!
//! | Once the forecast passes the cost of | The list |
//! |---|---|
//! | The index entries of the filter's scans | Reads those, and walks on past every entry that is not among them |
//! | The visibility records of the filter's scans | Reads those, and ends the walk |

use std::collections::HashSet;
use std::ops::ControlFlow;

use outlast_core::search::{Direction, Field, every, only};

use crate::Result;
use crate::index::{Candidate, ENTRIES_AT_ONCE, Index, READ_AT_ONCE, ROW_ID, Reader, VALUE, position_of};
use crate::page::Picker;
use crate::plan::{Bound, Plan, Position, Scan, can_merge, overlap};
use crate::row::Row;

/// To read and judge a visibility record costs about as much as to read this many index entries.
const RECORD_COST: u64 = 5;
/// A forecast is at most this many times the walk so far, since a few rows say little of the rest.
const FORECAST_FACTOR_MAX: u64 = 8;
/// The candidates of longer scans are not held in memory.
const CANDIDATES_MAX: u64 = 200_000;

/// Which of the matches that could make the page have been offered.
#[derive(PartialEq)]
pub enum Offered {
    All,
    ThoseWithValues,
}

pub fn pick(
    index: &Index,
    picker: &mut Picker,
    plan: &Plan,
    field: &Field,
    direction: Direction,
) -> Result<Offered> {
    let mut walk = Walk::new(index, picker, plan, field, direction);
    if walk.advance(picker, None)?.is_break() {
        return Ok(Offered::ThoseWithValues);
    }
    let scans = plan.scans(&mut |scans, most| index.size(scans, most))?;
    let may_stop_early = plan.bound.is_some() && can_merge(&scans);
    // Counting has a cost too, so it goes only somewhat further than the forecast needs.
    let (mut rows, mut counted_up_to) = (0, 0);
    loop {
        let cost = RECORD_COST * walk.forecast();
        if rows == counted_up_to && cost > counted_up_to {
            // The length of scans that can stop early says nothing of their cost. Only trying them does.
            if may_stop_early && picker.read(index, plan, &scans, walk.forecast() / 2)? {
                return Ok(Offered::All);
            }
            counted_up_to = 2 * cost;
            rows = index.size(&scans, counted_up_to)?;
        }
        if rows < cost && rows <= CANDIDATES_MAX {
            return match field.name.as_str() {
                "StartTime" => pick_by_start_time(index, picker, plan, &scans, direction),
                _ => pick_among(index, picker, &index.candidates(plan, &scans)?, walk),
            };
        }
        if rows < walk.forecast() {
            return picker.read(index, plan, &scans, u64::MAX).map(|_| Offered::All);
        }
        if walk.advance(picker, None)?.is_break() {
            return Ok(Offered::ThoseWithValues);
        }
    }
}

fn pick_among(
    index: &Index,
    picker: &mut Picker,
    candidates: &[Candidate],
    mut walk: Walk,
) -> Result<Offered> {
    let row_ids = HashSet::from_iter(candidates.iter().map(|candidate| candidate.row_id));
    while walk.forecast() < RECORD_COST * candidates.len() as u64 {
        if walk.advance(picker, Some(&row_ids))?.is_break() {
            return Ok(Offered::ThoseWithValues);
        }
    }
    offer(index, picker, candidates, None)
}

/// A position holds a start time, so the candidates can be sorted as they are.
fn pick_by_start_time(
    index: &Index,
    picker: &mut Picker,
    plan: &Plan,
    scans: &[Scan],
    direction: Direction,
) -> Result<Offered> {
    // What closes first tends to have started first. So one page of that leaves few candidates that could beat it.
    let mut plan = plan.clone().merged(direction, None);
    picker.read(index, &plan, scans, index.search.limit as u64 + 2)?;
    if let Some(Position { started_us, .. }) = picker.worst_position() {
        let better = match direction {
            Direction::Ascending => i64::MIN..started_us.saturating_add(1),
            Direction::Descending => started_us..i64::MAX,
        };
        plan.started_us = overlap(plan.started_us, better);
    }
    let mut candidates = index.candidates(&plan, scans)?;
    // Those with no position come first, and so are all read.
    candidates.sort_unstable_by_key(|candidate| {
        let started_us = candidate.position?.started_us;
        Some(if direction == Direction::Ascending { started_us } else { !started_us })
    });
    offer(index, picker, &candidates, Some(Bound::StartTime))
}

fn offer(
    index: &Index,
    picker: &mut Picker,
    mut candidates: &[Candidate],
    bound: Option<Bound>,
) -> Result<Offered> {
    let mut stride = index.first_read_rows();
    while let Some(part @ [_, ..]) = candidates.split_off(..stride.min(candidates.len())) {
        if index.visit(part, |attributes, candidate| picker.take(attributes, candidate, bound))?.is_break() {
            break;
        }
        stride = READ_AT_ONCE.min(2 * stride);
    }
    Ok(Offered::All)
}

/// Reads an attribute's index entries in the order of the list: by value, and within a value by descending position.
struct Walk<'a> {
    index: &'a Index<'a>,
    direction: Direction,
    /// The unread entries of the value that the walk is in. They come before the rest.
    ties: Option<Reader>,
    /// Entries of that value which have been read already, and which follow those of `ties`.
    last_ties: Vec<Row>,
    rest: Reader,
    /// How many entries to read next.
    stride: usize,
    entries: u64,
    matches: u64,
}

impl<'a> Walk<'a> {
    /// Begins where the page before ended.
    fn new(index: &'a Index<'a>, picker: &Picker, plan: &Plan, field: &Field, direction: Direction) -> Self {
        let after = picker.after().and_then(|(value, position)| Some((value?, position)));
        let mut values = every(field.kind);
        if let Some((value, _)) = &after {
            let unread = match direction {
                Direction::Ascending => value.clone()..values.end.clone(),
                Direction::Descending => values.start.clone()..only(value.clone()).end,
            };
            values = overlap(values, unread);
        }
        let mut rest = index.reader(&plan.sorted_scan(field, values), direction);
        let mut ties = None;
        // A second attribute to sort by would put a value's entries in another order.
        if let Some((value, position)) = after
            && index.search.query.order.len() == 1
            && index.indexer.is_short(&value)
        {
            let last = index.indexer.key(
                index.search.namespace,
                index.search.kind,
                &(field.stored_name(), value, position),
            );
            let of_value = last.first(VALUE + 1);
            ties = Some(rest.within(of_value.clone()..last, Direction::Descending));
            rest.skip(of_value);
        }
        let stride = index.first_read_rows();
        Self { index, direction, ties, last_ties: Vec::new(), rest, stride, entries: 0, matches: 0 }
    }

    /// How many entries the whole walk is likely to read.
    fn forecast(&self) -> u64 {
        let at_this_pace = self.entries.saturating_mul(self.index.search.limit as u64) / (self.matches + 1);
        at_this_pace.clamp(self.entries, FORECAST_FACTOR_MAX * self.entries)
    }

    /// Offers the visibility records of some more entries: with `row_ids`, only those among them. Breaks once no further
    /// entry can make the page.
    fn advance(&mut self, picker: &mut Picker, row_ids: Option<&HashSet<i64>>) -> Result<ControlFlow<()>> {
        let mut entries = Vec::new();
        while entries.len() <= self.stride / 2 && !self.is_exhausted() {
            self.index.snapshot.require_wanted()?;
            entries.extend(self.read()?);
        }
        self.entries += entries.len() as u64;
        let stride_max = if row_ids.is_some() { ENTRIES_AT_ONCE } else { READ_AT_ONCE };
        self.stride = stride_max.min(2 * self.stride);

        let is_wanted = |entry: &&Row| row_ids.is_none_or(|row_ids| row_ids.contains(&entry.int(ROW_ID)));
        let wanted = Vec::from_iter(entries.iter().filter(is_wanted));
        for part in wanted.chunks(self.index.first_read_rows()) {
            let candidates = Vec::from_iter(part.iter().map(|entry| position_of(entry).into()));
            _ = self.index.visit(&candidates, |attributes, candidate| {
                self.matches += u64::from(picker.offer(attributes, candidate.row_id));
                ControlFlow::Continue(())
            })?;
            if self.ends_page(picker, part[part.len() - 1]) {
                return Ok(ControlFlow::Break(()));
            }
        }
        let is_done = self.is_exhausted() || entries.last().is_some_and(|last| self.ends_page(picker, last));
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    /// Whether no later entry can make the page. Long values that begin alike lie in no order, so they never tell.
    fn ends_page(&self, picker: &Picker, entry: &Row) -> bool {
        let value = entry.bytes(VALUE);
        self.index.indexer.is_short(value) && picker.is_done_at(Some(value), position_of(entry))
    }

    fn is_exhausted(&self) -> bool {
        self.ties.is_none() && self.rest.is_exhausted()
    }

    fn read(&mut self) -> Result<Vec<Row>> {
        if let Some(ties) = &mut self.ties {
            let mut entries = ties.read(self.index.snapshot, self.stride)?;
            if ties.is_exhausted() {
                self.ties = None;
                entries.append(&mut self.last_ties);
            }
            return Ok(entries);
        }
        let mut entries = self.rest.read(self.index.snapshot, self.stride)?;
        if self.direction == Direction::Descending {
            return Ok(entries);
        }
        // Values ascend and positions descend, so the last value's unread entries come before its read ones.
        let has_same_value = |a: &Row, b: &Row| a.bytes(VALUE) == b.bytes(VALUE);
        entries.chunk_by_mut(has_same_value).for_each(<[Row]>::reverse);
        if let Some(of_last) = entries.chunk_by(has_same_value).next_back()
            && !self.rest.is_exhausted()
        {
            let of_value = of_last[0].first(VALUE + 1);
            self.last_ties = entries.split_off(entries.len() - of_last.len());
            self.ties = Some(self.rest.within(of_value.clone().range(), Direction::Descending));
            self.rest.skip(of_value);
        }
        Ok(entries)
    }
}
