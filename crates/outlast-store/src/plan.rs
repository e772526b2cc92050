//! How visibility records are indexed, and which parts of the index a filter needs.
//!
//! There is one index. An index entry is an attribute, a value, and the [`Position`] of a visibility record
//! that has that value. So the records with one value lie in the order of a list, and a page costs only its
//! own rows.
//!
//! Every entry costs a write, so a run has as few as will do: for its status, type, task queue and lifetime, for its
//! start time once it has closed, and for each custom value. Its run id mostly needs none.

use std::collections::BTreeSet;
use std::ops::Range;

use outlast_core::search::{
    self, Attributes, Condition, Direction, Field, Filter, Test, decode_integer, every, only,
};
use outlast_proto::api::IndexedValueType as Type;

use crate::Result;
pub use crate::schema::Position;

/// Counting a scan's rows stops here. Sorting fewer rows than this is quicker than reading a longer scan
/// that is in order.
const MANY: u64 = 20_000;
/// More scans than this are read one after another.
const MERGED_MAX: usize = 64;

/// Stands for the close time of what is open.
pub const OPEN: i64 = i64::MAX - 1;

/// Every visibility record has an index entry under this name, for the class of its lifetime. Within a class, start
/// times follow close times closely, so a range of either is a short stretch of the index.
const LIFETIME: &[u8] = b"";
/// Where each class starts: at zero, a quarter of a second, and then every factor of 8 up to a year.
const LIFETIMES_US: [i64; 11] =
    [0, 1 << 18, 1 << 21, 1 << 24, 1 << 27, 1 << 30, 1 << 33, 1 << 36, 1 << 39, 1 << 42, 1 << 45];
const LIFETIME_OPEN: u8 = u8::MAX;
/// The name and value of the index entry that everything open has.
pub const OPEN_ENTRY: (&[u8], &[u8]) = (LIFETIME, &[LIFETIME_OPEN]);

const ALWAYS: Range<i64> = i64::MIN..i64::MAX;

impl Position {
    /// Comes before any other in the usual order.
    pub const MAX: Self = Self { closed_us: i64::MAX, started_us: i64::MAX, row_id: i64::MAX };

    fn first(closed_us: i64, started_us: i64) -> Self {
        Self { closed_us, started_us, row_id: i64::MIN }
    }

    pub fn of(attributes: Attributes, row_id: i64) -> Self {
        let time = |name| attributes.values(Field::system(name)).next().and_then(decode_integer);
        Self {
            closed_us: time("CloseTime").unwrap_or(OPEN),
            started_us: time("StartTime").unwrap_or(0),
            row_id,
        }
    }
}

/// A stored name, a value, and a position.
pub type IndexEntry<'a> = (&'a [u8], Vec<u8>, Position);

pub fn index_entries(attributes: Attributes<'_>, row_id: i64) -> BTreeSet<IndexEntry<'_>> {
    let position = Position::of(attributes, row_id);
    let class = match position.closed_us {
        OPEN => LIFETIME_OPEN,
        closed => LIFETIMES_US[1..].partition_point(|least| *least <= closed - position.started_us) as u8,
    };
    let mut index_entries = BTreeSet::from([(LIFETIME, vec![class], position)]);
    for (name, value) in attributes.entries().filter(|(name, value)| has_entry(name, value, position)) {
        match value.split_first() {
            Some((&kind, text)) if kind == Type::Text as u8 => {
                // The empty word is there for IS NOT NULL to find.
                let words = search::words(&String::from_utf8_lossy(text)).into_iter().chain([String::new()]);
                index_entries.extend(words.map(|word| (name, word_value(&word), position)));
            }
            _ => {
                index_entries.insert((name, value.to_vec(), position));
            }
        }
    }
    index_entries
}

fn word_value(word: &str) -> Vec<u8> {
    search::starting_with(Type::Text, word).start
}

pub fn time_value(micros: i64) -> Vec<u8> {
    search::encode_integer(Type::Datetime, micros)
}

fn system_name(stored_name: &[u8]) -> Option<&'static str> {
    Field::stored_as(stored_name).map(|field| field.name.as_str())
}

fn has_entry(stored_name: &[u8], value: &[u8], position: Position) -> bool {
    match system_name(stored_name) {
        // What is open lies in order of start already, under its lifetime.
        Some("StartTime") => position.closed_us != OPEN,
        Some("RunId") => !start_times_of(value).is_some_and(|times| times.contains(&position.started_us)),
        _ => is_indexed(stored_name),
    }
}

/// Whether every value of the attribute has an index entry.
fn is_indexed(stored_name: &[u8]) -> bool {
    match system_name(stored_name) {
        Some("ExecutionStatus" | "WorkflowType" | "TaskQueue" | "ParentWorkflowId" | "RootWorkflowId") => {
            true
        }
        Some(_) => false,
        None => stored_name != b"BuildIds",
    }
}

/// Whether a store of format 1 lacks the index entries of this name.
pub fn is_new_in_format_2(stored_name: &[u8]) -> bool {
    matches!(system_name(stored_name), Some("StartTime" | "RunId" | "TaskQueue"))
}

/// Whether the attribute's index entries hold all its values, and so lie in their order.
pub fn is_sortable(field: &Field) -> bool {
    is_indexed(field.stored_name()) && field.kind != Type::Text && field.fallback().is_none()
}

/// The millisecond that an encoded run id begins with, if it is a version 7 UUID. Most runs start in it, and are found
/// by that. A child or an imported run may not.
fn start_times_of(run_id: &[u8]) -> Option<Range<i64>> {
    let (high, rest) = str::from_utf8(run_id.get(1..)?).ok()?.split_once('-')?;
    let (low, _) = rest.split_once("-7")?;
    let (high, low) = (u32::from_str_radix(high, 16).ok()?, u16::from_str_radix(low, 16).ok()?);
    let millis = i64::from(high) << 16 | i64::from(low);
    Some(millis * 1000..(millis + 1) * 1000)
}

#[derive(Clone, Debug)]
pub enum Scan {
    /// The entities with these names, which the store has an index of anyway.
    Names(Range<Vec<u8>>),
    IndexEntries {
        name: Vec<u8>,
        values: Range<Vec<u8>>,
        positions: Range<Position>,
    },
}

impl Scan {
    /// Whether the scan gives its visibility records in the order of a list.
    pub fn is_ordered(&self) -> bool {
        matches!(self, Self::IndexEntries { values, .. } if is_one(values))
    }
}

/// Whether the range holds a single value.
fn is_one(values: &Range<Vec<u8>>) -> bool {
    values.end.strip_suffix(&[0]) == Some(&values.start)
}

pub fn can_merge(scans: &[Scan]) -> bool {
    scans.len() <= MERGED_MAX && scans.iter().all(Scan::is_ordered)
}

/// What a position shows of the first sort key of every visibility record from there on, as merged scans give them.
#[derive(Clone, Copy)]
pub enum Bound {
    /// They have no value to sort by, so they come in the usual order.
    Valueless,
    /// Their values sort no earlier than the position's start time.
    StartTime,
    /// Their values sort no earlier than the position's close time.
    CloseTime,
}

/// A filter, with what it says of times drawn out.
#[derive(Clone)]
pub struct Plan<'a> {
    pub started_us: Range<i64>,
    pub closed_us: Range<i64>,
    /// Where the page before ended, if the list is in its usual order.
    pub before: Option<Position>,
    /// Which way positions are merged. The usual order descends.
    pub direction: Direction,
    /// Lets a full page end the reading, if the scans can merge.
    pub bound: Option<Bound>,
    /// The parts of the filter that are not about times. All must hold.
    rest: Vec<&'a Filter>,
}

/// Scans that hold every match between them, and about how many rows they have.
type Cover = (u64, Vec<Scan>);

impl<'a> Plan<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        let mut plan = Self {
            started_us: ALWAYS,
            closed_us: ALWAYS,
            before: None,
            direction: Direction::Descending,
            bound: None,
            rest: Vec::new(),
        };
        let parts = if let Filter::All(parts) = filter { parts } else { std::slice::from_ref(filter) };
        for part in parts {
            if plan.take_times(part).is_none() {
                plan.rest.push(part);
            }
        }
        plan
    }

    /// The plan for only the matches that are open.
    pub fn open(&self) -> Self {
        Self { closed_us: overlap(self.closed_us.clone(), OPEN..i64::MAX), ..self.clone() }
    }

    /// The plan for only the matches that have closed.
    pub fn closed(&self) -> Self {
        Self { closed_us: overlap(self.closed_us.clone(), i64::MIN..OPEN), ..self.clone() }
    }

    /// The plan for merging positions in this direction, in which they give this bound.
    pub fn merged(self, direction: Direction, bound: Option<Bound>) -> Self {
        Self { direction, bound, ..self }
    }

    /// Narrows the plan's times by a part of the filter. Gives nothing if the part is not a range of times.
    fn take_times(&mut self, part: &Filter) -> Option<()> {
        let Filter::Is(Condition { field, test, is_negated }) = part else { return None };
        let (window, open) = match field.name.as_str() {
            "StartTime" => (&mut self.started_us, i64::MAX),
            "CloseTime" => (&mut self.closed_us, OPEN),
            _ => return None,
        };
        let least = |bound: &Vec<u8>| match decode_integer(bound) {
            // A byte beyond the eight is how a bound says "just after".
            Some(micros) => micros + i64::from(bound.len() > 9),
            None if *bound == every(Type::Datetime).start => i64::MIN,
            None => open,
        };
        let allowed = match (test, is_negated) {
            (Test::Present, false) => i64::MIN..open,
            (Test::Present, true) => open..i64::MAX,
            (Test::Within(ranges), false) if ranges.len() == 1 => {
                least(&ranges[0].start)..least(&ranges[0].end)
            }
            _ => return None,
        };
        *window = overlap(window.clone(), allowed);
        Some(())
    }

    /// The shortest scans that hold every match. `size` counts their rows, up to a limit.
    pub fn scans(&self, size: &mut impl FnMut(&[Scan], u64) -> Result<u64>) -> Result<Vec<Scan>> {
        // Only start times can make the lifetimes shorter than scans that merge.
        let beats_lifetimes = |scans: &[Scan]| can_merge(scans) && self.started_us == ALWAYS;
        if let [Filter::Is(condition)] = self.rest[..]
            && let Some(scans) = self.condition(condition).filter(|scans| beats_lifetimes(scans))
        {
            return Ok(scans);
        }
        let Some((rows, scans)) = self.cheapest(self.rest.iter().copied(), size)? else {
            return Ok(self.everything());
        };
        if beats_lifetimes(&scans) {
            return Ok(scans);
        }
        // All lifetimes together may be fewer rows, if times are given, or let a page end sooner.
        let (rows_of_all, all) = measure(self.everything(), size, rows)?;
        let is_needlessly_long = rows == MANY && self.bound.is_some() && !can_merge(&scans);
        Ok(if rows_of_all < rows || is_needlessly_long { all } else { scans })
    }

    /// Scans that hold each match once and, but for start times, nothing else. Their index entries can be counted.
    pub fn exact_scans(&self) -> Option<Vec<Scan>> {
        match self.rest[..] {
            [] => Some(self.everything()),
            [Filter::Is(condition @ Condition { field, test, .. })] if field.fallback().is_none() => {
                let scans = self.condition(condition)?;
                let is_exact = match (test, field.kind) {
                    (Test::Like(_) | Test::Phrases(_), _) => false,
                    (_, Type::KeywordList | Type::Text) => scans.len() == 1 && can_merge(&scans),
                    _ => is_indexed(field.stored_name()),
                };
                is_exact.then_some(scans)
            }
            _ => None,
        }
    }

    /// The same for counting by the values of `field`.
    pub fn exact_scan_of(&self, field: &Field) -> Option<Scan> {
        let is_exact = self.rest.is_empty() && is_indexed(field.stored_name()) && field.fallback().is_none();
        is_exact.then(|| self.of_values(field, every(field.kind)))
    }

    /// The index entries of `field` that hold every match whose value to sort by is among `values`.
    pub fn sorted_scan(&self, field: &Field, mut values: Range<Vec<u8>>) -> Scan {
        if field.name == "StartTime" {
            values = overlap(values, time_value(self.started_us.start)..time_value(self.started_us.end));
        }
        // A list may pass a condition by one member, and sort by another.
        for part in self.rest.iter().filter(|_| field.kind != Type::KeywordList) {
            if let Filter::Is(Condition { field: tested, test: Test::Within(ranges), is_negated: false }) =
                part
                && tested.name == field.name
                && let Some((first, last)) = ranges.first().zip(ranges.last())
            {
                values = overlap(values, first.start.clone()..last.end.clone());
            }
        }
        self.of_values(field, values)
    }

    fn cheapest<'f>(
        &self,
        parts: impl Iterator<Item = &'f Filter>,
        size: &mut impl FnMut(&[Scan], u64) -> Result<u64>,
    ) -> Result<Option<Cover>> {
        let covers: Vec<_> = parts.map(|part| self.cover(part, size)).collect::<Result<_>>()?;
        Ok(covers.into_iter().flatten().min_by_key(cost))
    }

    fn cover(
        &self,
        filter: &Filter,
        size: &mut impl FnMut(&[Scan], u64) -> Result<u64>,
    ) -> Result<Option<Cover>> {
        match filter {
            Filter::Is(condition) => {
                self.condition(condition).map(|scans| measure(scans, size, MANY)).transpose()
            }
            Filter::All(parts) => self.cheapest(parts.iter(), size),
            Filter::Any(parts) => {
                let (mut rows, mut scans) = (0, Vec::new());
                for part in parts {
                    let Some(cover) = self.cover(part, size)? else { return Ok(None) };
                    rows += cover.0;
                    scans.extend(cover.1);
                }
                Ok(Some((rows.min(MANY), scans)))
            }
        }
    }

    fn condition(&self, Condition { field, test, is_negated }: &Condition) -> Option<Vec<Scan>> {
        let (is_name, has_index_entries) = (field.name == "WorkflowId", is_indexed(field.stored_name()));
        let ranges = match (test, field.kind) {
            _ if *is_negated => return None,
            (Test::Within(ids), _) if field.name == "RunId" && ids.iter().all(is_one) => {
                return Some(ids.iter().flat_map(|id| self.of_run_id(field, id)).collect());
            }
            _ if !(is_name || has_index_entries) => return None,
            (Test::Present | Test::Like(_), Type::Text) => vec![only(word_value(""))],
            (Test::Present, kind) => vec![every(kind)],
            (Test::Within(ranges), _) => ranges.clone(),
            (Test::Like(pattern), kind) => vec![search::starting_with(kind, &pattern.prefix())],
            (Test::Phrases(phrases), _) => {
                let longest = phrases.iter().filter_map(|words| words.iter().max_by_key(|word| word.len()));
                longest.map(|word| only(word_value(word))).collect()
            }
        };
        let name = |bound: &[u8]| bound.strip_prefix(&[Type::Keyword as u8]).unwrap_or(&[0xff]).to_vec();
        let mut scans = Vec::new();
        for values in ranges {
            // A run that is its own root has no index entry for that.
            if is_name || field.fallback().is_some() {
                scans.push(Scan::Names(name(&values.start)..name(&values.end)));
            }
            scans.extend(has_index_entries.then(|| self.of_values(field, values)));
        }
        Some(scans)
    }

    fn of_run_id(&self, field: &Field, id: &Range<Vec<u8>>) -> Vec<Scan> {
        let mut scans = vec![self.of_values(field, id.clone())];
        if let Some(times) = start_times_of(&id.start) {
            let values = time_value(times.start)..time_value(times.end);
            scans.push(self.of_values(Field::system("StartTime"), values));
            scans.extend(self.of_open(times));
        }
        scans
    }

    fn of_values(&self, field: &Field, values: Range<Vec<u8>>) -> Scan {
        let positions = if self.closed_us == (OPEN..i64::MAX) {
            open_positions(self.started_us.clone())
        } else {
            self.closing(self.started_us.start..i64::MAX)
        };
        self.of_index_entries(field.stored_name(), values, positions)
    }

    /// What is open, and started within these times.
    fn of_open(&self, started_us: Range<i64>) -> Option<Scan> {
        let scan = || self.of_index_entries(LIFETIME, only(vec![LIFETIME_OPEN]), open_positions(started_us));
        self.closed_us.contains(&OPEN).then(scan)
    }

    fn everything(&self) -> Vec<Scan> {
        let Range { start, end } = self.started_us;
        let longest = LIFETIMES_US[1..].iter().map(|longest| end.saturating_add(*longest)).chain([OPEN]);
        let closed = (0..).zip(LIFETIMES_US).zip(longest).map(|((class, least), end)| {
            let positions = self.closing(start.saturating_add(least)..end.min(OPEN));
            self.of_index_entries(LIFETIME, only(vec![class]), positions)
        });
        closed.chain(self.of_open(start..end)).collect()
    }

    /// The positions with a close time that both the filter and `times` allow.
    fn closing(&self, times: Range<i64>) -> Range<Position> {
        let Range { start, end } = overlap(times, self.closed_us.clone());
        Position::first(start, i64::MIN)..Position::first(end, i64::MIN)
    }

    fn of_index_entries(
        &self,
        name: &[u8],
        values: Range<Vec<u8>>,
        Range { start, end }: Range<Position>,
    ) -> Scan {
        Scan::IndexEntries {
            name: name.to_vec(),
            values,
            positions: start..self.before.map_or(end, |before| before.min(end)),
        }
    }
}

fn open_positions(started_us: Range<i64>) -> Range<Position> {
    Position::first(OPEN, started_us.start)..Position::first(OPEN, started_us.end)
}

pub fn overlap<T: Ord>(a: Range<T>, b: Range<T>) -> Range<T> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Whether the scans have too many rows to read for each page.
pub fn are_long(scans: &[Scan], size: &mut impl FnMut(&[Scan], u64) -> Result<u64>) -> Result<bool> {
    Ok(size(scans, MANY)? >= MANY)
}

fn measure(scans: Vec<Scan>, size: &mut impl FnMut(&[Scan], u64) -> Result<u64>, most: u64) -> Result<Cover> {
    Ok((size(&scans, most)?, scans))
}

/// The least is best. Of two long covers, the one that can stop at a full page wins, and then
/// the one that is not by status.
fn cost((rows, scans): &Cover) -> (u64, bool, bool) {
    let status = Field::system("ExecutionStatus").stored_name();
    (
        *rows,
        !can_merge(scans),
        matches!(scans.first(), Some(Scan::IndexEntries { name, .. }) if name == status),
    )
}
