//! Lists and counts, on the index of any store. Knows nothing of SQL.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};

use outlast_core::search::{Attributes, VisibilityRecord};

use crate::page::Picker;
use crate::plan::{self, Plan, Position, Scan};
use crate::{Cursor, Page, Search, Tally};

/// A list in order of name is read in stretches of this many entities.
const STRETCH_ROWS: i64 = 2000;
/// After this many stretches a page goes out short.
const STRETCHES_USUAL: usize = 10;
/// Some clients stop at an empty page, so one goes out only after this many.
const STRETCHES_MAX: usize = 250;

/// A count for each encoded value.
pub type Groups = BTreeMap<Vec<u8>, u64>;

/// The visibility records that one search can see, as of one moment.
pub trait Index {
    type Error;

    fn search(&self) -> &Search;

    /// Counts the scans' rows, up to `most`.
    fn size(&self, scans: &[Scan], most: u64) -> Result<u64, Self::Error>;

    /// The name that follows the first `rows` entities.
    fn name_after(&self, names: Range<Vec<u8>>, rows: i64) -> Result<Option<Vec<u8>>, Self::Error>;

    /// Counts the index entries within the plan's start times. Gives nothing if index entries alone cannot tell.
    fn count_index_entries(&self, plan: &Plan, scans: &[Scan]) -> Result<Option<u64>, Self::Error>;

    /// The same for each value. It may stop once it has more than the search's limit.
    fn count_values(&self, plan: &Plan, scan: &Scan) -> Result<Option<Groups>, Self::Error>;

    /// Visits each visibility record once. If the scans can merge, they come in order, with their positions.
    fn each(
        &self,
        plan: &Plan,
        scans: &[Scan],
        visit: impl FnMut(Attributes, i64, Option<Position>) -> ControlFlow<()>,
    ) -> Result<(), Self::Error>;

    fn visibility_records(
        &self,
        row_ids: &[i64],
    ) -> impl Iterator<Item = Result<VisibilityRecord, Self::Error>>;
}

pub fn list<I: Index>(index: &I, after: Option<Cursor>) -> Result<Page, I::Error> {
    let mut picker = Picker::new(index.search(), after);
    let plan = picker.plan();
    let size = &mut |scans: &[Scan], most| index.size(scans, most);
    let scans = plan.scans(size)?;
    let mut rest = None;
    match picker.unread_name.clone() {
        Some(from) if plan::are_long(&scans, size)? => {
            let names =
                if let [Scan::Names(names)] = &scans[..] { names.clone() } else { vec![]..vec![0xff] };
            rest = pick_by_name(index, &mut picker, &plan, from.max(names.start)..names.end)?;
        }
        _ => pick(index, &mut picker, &plan, &scans)?,
    }
    let row_ids = picker.row_ids();
    picker.into_page(rest, index.visibility_records(&row_ids))
}

fn pick<I: Index>(index: &I, picker: &mut Picker, plan: &Plan, scans: &[Scan]) -> Result<(), I::Error> {
    index.each(plan, scans, |attributes, row_id, position| {
        if position.is_some_and(|position| picker.is_done_at(position)) {
            return ControlFlow::Break(());
        } else if index.search().query.filter.matches(attributes) {
            picker.offer(attributes, row_id);
        }
        ControlFlow::Continue(())
    })
}

/// Reads names in stretches, so that all pages together read each about once. Gives the first name that is left.
fn pick_by_name<I: Index>(
    index: &I,
    picker: &mut Picker,
    plan: &Plan,
    names: Range<Vec<u8>>,
) -> Result<Option<Vec<u8>>, I::Error> {
    let stretches_max = |picker: &Picker| if picker.is_empty() { STRETCHES_MAX } else { STRETCHES_USUAL };
    let mut from = names.start;
    let mut stretches = 0;
    while !picker.is_full() && stretches < stretches_max(picker) {
        let end = index.name_after([&from[..], &[0]].concat()..names.end.clone(), STRETCH_ROWS)?;
        pick(index, picker, plan, &[Scan::Names(from..end.clone().unwrap_or_else(|| names.end.clone()))])?;
        let Some(end) = end else { return Ok(None) };
        from = end;
        stretches += 1;
    }
    Ok(Some(from))
}

pub fn count<I: Index>(index: &I) -> Result<Tally, I::Error> {
    let Search { query, limit, .. } = index.search();
    let plan = Plan::new(&query.filter);
    if let Some(tally) = count_by_index_alone(index, &plan)? {
        return Ok(tally);
    }
    let mut tally = Tally::default();
    let scans = plan.scans(&mut |scans, most| index.size(scans, most))?;
    index.each(&plan, &scans, |attributes, _, _| {
        if query.filter.matches(attributes) {
            tally.total += 1;
            for value in
                query.group.iter().flat_map(|field| attributes.values(field)).collect::<BTreeSet<_>>()
            {
                *tally.groups.entry(value.to_vec()).or_default() += 1;
            }
        }
        if tally.groups.len() > *limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(tally)
}

/// Gives nothing if the visibility records themselves must be read.
fn count_by_index_alone<I: Index>(index: &I, plan: &Plan) -> Result<Option<Tally>, I::Error> {
    let Some(scans) = plan.exact_scans() else { return Ok(None) };
    let group_scan = match &index.search().query.group {
        Some(field) => match plan.exact_scan_of(field) {
            Some(scan) => Some(scan),
            None => return Ok(None),
        },
        None => None,
    };
    let Some(total) = index.count_index_entries(plan, &scans)? else { return Ok(None) };
    let groups = match group_scan {
        Some(scan) => index.count_values(plan, &scan)?,
        None => Some(Groups::new()),
    };
    Ok(groups.map(|groups| Tally { total, groups }))
}
