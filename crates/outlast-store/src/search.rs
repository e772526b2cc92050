//! Lists and counts: follows a plan through the index, and has the core judge each visibility record.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use outlast_core::search::Direction;

use crate::index::{Groups, Index, Indexer};
use crate::page::Picker;
use crate::plan::{self, Bound, Plan, Position, Scan};
use crate::sorted::{self, Offered};
use crate::{Cursor, Page, Result, Search, Store, Tally};

/// A list in order of name is read in stretches of this many entities.
const STRETCH_ROWS: usize = 2000;
/// After this many stretches a page goes out short.
const STRETCHES_USUAL: usize = 10;
/// Some clients stop at an empty page, so one goes out only after this many.
const STRETCHES_MAX: usize = 250;

impl Store {
    /// Sees every commit that has returned, and delays none. Dropping the future ends the work.
    pub async fn list(&self, search: Search, after: Option<Cursor>) -> Result<Page> {
        let indexer = Indexer::of(&*self.backend);
        self.on_snapshot(move |snapshot| list(&Index { snapshot, search: &search, indexer }, after.clone()))
            .await
    }

    /// With the same guarantees as [`Self::list`].
    pub async fn count(&self, search: Search) -> Result<Tally> {
        let indexer = Indexer::of(&*self.backend);
        self.on_snapshot(move |snapshot| count(&Index { snapshot, search: &search, indexer })).await
    }
}

fn list(index: &Index, after: Option<Cursor>) -> Result<Page> {
    let mut picker = Picker::new(index.search, after);
    let mut rest = None;
    if let Some(from) = picker.unread_name.clone() {
        rest = pick_by_name(index, &mut picker, from)?;
    } else {
        pick(index, &mut picker)?;
    }
    let visibility_records = index.visibility_records(&picker.row_ids())?;
    Ok(picker.into_page(rest, visibility_records))
}

/// Offers the picker every match that could make the page, and as few others as the list's order allows.
fn pick(index: &Index, picker: &mut Picker) -> Result<()> {
    let (plan, valueless) = (picker.plan(), picker.valueless_plan());
    let Some(&(ref field, direction)) = index.search.query.order.first() else {
        return pick_by_plan(index, picker, &valueless);
    };
    let has_values_left = !matches!(picker.after(), Some((None, _)));
    let valueless = match field.name.as_str() {
        "StartTime" => {
            pick_by_plan(index, picker, &plan.open().merged(direction, Some(Bound::StartTime)))?;
            // Nothing starts after it closes.
            let bound = (direction == Direction::Descending).then_some(Bound::CloseTime);
            let closed = plan.closed().merged(Direction::Descending, bound);
            return sorted::pick(index, picker, &closed, field, direction).map(drop);
        }
        "CloseTime" => {
            if has_values_left {
                pick_by_plan(index, picker, &plan.closed().merged(direction, Some(Bound::CloseTime)))?;
            }
            valueless.open()
        }
        _ if plan::is_sortable(field) => {
            if has_values_left && sorted::pick(index, picker, &plan, field, direction)? == Offered::All {
                return Ok(());
            }
            valueless
        }
        _ => return pick_by_plan(index, picker, &plan),
    };
    // Missing values go last.
    if picker.is_done_at(None, Position::MAX) { Ok(()) } else { pick_by_plan(index, picker, &valueless) }
}

fn pick_by_plan(index: &Index, picker: &mut Picker, plan: &Plan) -> Result<()> {
    let scans = plan.scans(&mut |scans, most| index.size(scans, most))?;
    picker.read(index, plan, &scans, u64::MAX).map(drop)
}

/// Reads names in stretches, so that all pages together read each about once. Gives the first name that is left.
fn pick_by_name(index: &Index, picker: &mut Picker, from: Vec<u8>) -> Result<Option<Vec<u8>>> {
    let plan = picker.plan();
    let size = &mut |scans: &[Scan], most| index.size(scans, most);
    let scans = plan.scans(size)?;
    if !plan::are_long(&scans, size)? {
        picker.read(index, &plan, &scans, u64::MAX)?;
        return Ok(None);
    }
    let names = if let [Scan::Names(names)] = &scans[..] { names.clone() } else { vec![]..vec![0xff] };
    let stretches_max = |picker: &Picker| if picker.is_empty() { STRETCHES_MAX } else { STRETCHES_USUAL };
    let mut from = from.max(names.start);
    let mut stretches = 0;
    while !picker.is_full() && stretches < stretches_max(picker) {
        let end = index.name_after([&from[..], &[0]].concat()..names.end.clone(), STRETCH_ROWS)?;
        let stretch = Scan::Names(from..end.clone().unwrap_or_else(|| names.end.clone()));
        picker.read(index, &plan, &[stretch], u64::MAX)?;
        let Some(end) = end else { return Ok(None) };
        from = end;
        stretches += 1;
    }
    Ok(Some(from))
}

fn count(index: &Index) -> Result<Tally> {
    let Search { query, limit, .. } = index.search;
    let plan = Plan::new(&query.filter);
    if let Some(tally) = count_by_index_alone(index, &plan)? {
        return Ok(tally);
    }
    let mut tally = Tally::default();
    let scans = plan.scans(&mut |scans, most| index.size(scans, most))?;
    index.each(&plan, &scans, |attributes, _| {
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
fn count_by_index_alone(index: &Index, plan: &Plan) -> Result<Option<Tally>> {
    let Some(scans) = plan.exact_scans() else { return Ok(None) };
    let group_scan = match &index.search.query.group {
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
