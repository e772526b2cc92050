//! Searches: on connections of their own, judged on a thread of their own, and the slow ones one at a time.
//!
//! Each statement reads a bounded stretch of the index, so one that nobody waits for soon ends by itself.

use std::collections::{BTreeMap, HashSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::search::{Attributes, VisibilityRecord};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use super::comma_separated;
use super::ids::{self, CLIP_BYTES, POSITION_BYTES, within};
use super::pool::{Pool, Request, Session, failed};
use crate::plan::{self, MERGED_MAX, Plan, Position, Scan};
use crate::row::{Row, Value, row};
use crate::search::{Groups, Index};
use crate::{Result, Search};

pub const CONNECTIONS: usize = 3;
const QUICK: Duration = Duration::from_millis(500);
const IDLE_MAX: Duration = Duration::from_secs(30);
const JUDGED_AT_ONCE: usize = 512;
const COUNTED_AT_ONCE: usize = 100_000;
const LISTED_AT_ONCE: usize = 128;
/// A larger summary is fetched only when the page is sure to hold it.
const SUMMARY_BYTES_USUAL: usize = 8 << 10;

/// In SQL, the position at the end of an index entry's id, and the start time within that.
const POSITION: &str = "substring(id FROM length(id) - 23)";
const STARTED: &str = "substring(id FROM length(id) - 15 FOR 8)";

pub struct Searchers {
    pub pool: Arc<Pool>,
    /// Has one permit, which the slow search that is running holds.
    slow_search: Semaphore,
}

impl Searchers {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, slow_search: Semaphore::new(1) }
    }

    /// A search that turns out slow during another starts over once it has the permit. It may only have met
    /// a slow moment, so now and then it tries again without the permit.
    pub async fn run<T: Send + 'static>(
        &self,
        search: Search,
        work: impl Fn(&Reader) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let mut allowance = QUICK;
        let mut permit = None;
        loop {
            let mut session = self.pool.session().await?;
            session.ask(Request::Begin(IDLE_MAX)).await?;
            let mut answer = Box::pin(attempt(session, search.clone(), work.clone()));
            if let Ok(answer) = timeout(allowance, &mut answer).await {
                return answer;
            }
            if let Some(_permit) = permit.or_else(|| self.slow_search.try_acquire().ok()) {
                return answer.await;
            }
            drop(answer);
            permit = timeout(4 * allowance, self.slow_search.acquire()).await.ok().and_then(Result::ok);
            allowance *= 2;
        }
    }
}

async fn attempt<T: Send + 'static>(
    mut session: Session,
    search: Search,
    work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (questions, mut asked) = mpsc::channel(1);
    let judging = tokio::task::spawn_blocking(move || work(&Reader { search, questions }));
    while let Some((sql, answer)) = asked.recv().await {
        _ = answer.send(session.ask(Request::Read(sql)).await?);
    }
    session.end().await;
    judging.await.map_err(failed)?
}

pub struct Reader {
    search: Search,
    /// Closes when the search is given up.
    questions: mpsc::Sender<(String, oneshot::Sender<Vec<Row>>)>,
}

/// A range of ids in one table, and what else its rows must meet.
struct Stretch {
    table: &'static str,
    ids: Range<Vec<u8>>,
    condition: String,
    /// If not, the stretch may hold more than its scan does, since long values are clipped.
    is_exact: bool,
}

impl Stretch {
    fn select(&self, columns: &str, end: &str) -> String {
        format!("SELECT {columns} FROM {} WHERE {} {} {end}", self.table, within(&self.ids), self.condition)
    }
}

impl Reader {
    fn read(&self, sql: String) -> Result<Vec<Row>> {
        let (answer, answered) = oneshot::channel();
        _ = self.questions.blocking_send((sql, answer));
        answered.blocking_recv().map_err(failed)
    }

    /// Leaves out those that are plainly empty. With a plan, index entries outside its start times are left out.
    fn stretches(&self, scans: &[Scan], plan: Option<&Plan>) -> Vec<Stretch> {
        let stretches = scans.iter().map(|scan| self.stretch(scan, plan));
        stretches.filter(|stretch| stretch.ids.start < stretch.ids.end).collect()
    }

    fn stretch(&self, scan: &Scan, plan: Option<&Plan>) -> Stretch {
        let Search { namespace, kind, .. } = self.search;
        let (name, values, positions) = match scan {
            Scan::IndexEntries { name, values, positions } => (name, values, positions),
            Scan::Names(names) => {
                let id = |name: &[u8]| ids::pack(&row![namespace, kind, name].0);
                let condition = format!("AND substring(alias FROM 1 FOR 3) IN (x'', {})", Value::from("id:"));
                let ids = id(&names.start)..id(&names.end);
                return Stretch { table: "outlast_aliases", ids, condition, is_exact: true };
            }
        };
        let id = |value: &[u8]| ids::pack(&row![namespace, kind, ids::clip(name), value].0);
        let between = |what, [start, end]: [Vec<u8>; 2]| {
            format!("AND {what} >= {} AND {what} < {} ", Value::Bytes(start), Value::Bytes(end))
        };
        let mut condition = match plan.map(|plan| [plan.started_us.start, plan.started_us.end]) {
            None | Some([i64::MIN, i64::MAX]) => String::new(),
            Some(times) => between(STARTED, times.map(|time| ids::fixed(time).into())),
        };
        let ends = [positions.start, positions.end];
        if scan.is_ordered() {
            let [start, end] =
                ends.map(|at| ids::index_entry(namespace, kind, &(name, values.start.clone(), at)));
            return Stretch { table: "outlast_terms", ids: start..end, condition, is_exact: true };
        } else if plan.is_some() {
            condition += &between(POSITION, ends.map(ids::position));
        }
        // Long values that begin alike are in no order, so a long bound takes them all in.
        let Range { start, end } = values;
        let end = if end.len() > CLIP_BYTES { [&end[..CLIP_BYTES], &[2]].concat() } else { end.clone() };
        let is_exact = start.len().max(end.len()) <= CLIP_BYTES;
        let ids = id(&start[..start.len().min(CLIP_BYTES)])..id(&end);
        Stretch { table: "outlast_terms", ids, condition, is_exact }
    }

    /// Runs a statement on each part of a stretch, until `is_done`.
    fn in_parts(
        &self,
        mut part: Stretch,
        columns: &str,
        end: &str,
        mut is_done: impl FnMut(Vec<Row>) -> bool,
    ) -> Result<()> {
        let last = part.ids.end.clone();
        while part.ids.start < last {
            let rest = within(&(part.ids.start.clone()..last.clone()));
            let sql = format!(
                "SELECT id FROM {} WHERE {rest} ORDER BY id LIMIT 1 OFFSET {COUNTED_AT_ONCE}",
                part.table
            );
            part.ids.end = self.read(sql)?.first().map_or(&last[..], |row| row.bytes(0)).to_vec();
            if is_done(self.read(part.select(columns, end))?) {
                break;
            }
            part.ids.start = part.ids.end.clone();
        }
        Ok(())
    }

    fn by_row_id(&self, columns: &str, row_ids: &[i64]) -> Result<BTreeMap<i64, Row>> {
        if row_ids.is_empty() {
            return Ok(BTreeMap::new());
        }
        let sql = format!(
            "SELECT machine, {columns} FROM outlast_listings WHERE machine IN ({})",
            comma_separated(row_ids)
        );
        Ok(self.read(sql)?.into_iter().map(|row| (row.int(0), row)).collect())
    }

    /// Takes the last `limit` positions off the ends of ordered stretches.
    fn pop_positions(&self, stretches: &mut [Stretch], limit: usize) -> Result<Vec<Position>> {
        let all = union(stretches, "id", &format!("ORDER BY id DESC LIMIT {limit}"));
        let rows =
            self.read(format!("SELECT DISTINCT {POSITION} AS p FROM {all} ORDER BY p DESC LIMIT {limit}"))?;
        for Stretch { ids, .. } in stretches {
            let (value, last) = (&ids.end[..ids.end.len() - POSITION_BYTES], rows.last());
            ids.end =
                last.map_or(ids.end.clone(), |last| [value, last.bytes(0)].concat().min(ids.end.clone()));
        }
        Ok(rows.iter().map(|row| ids::position_of(row.bytes(0))).collect())
    }
}

fn union(stretches: &[Stretch], columns: &str, end: &str) -> String {
    let selects = stretches.iter().map(|stretch| format!("({})", stretch.select(columns, end)));
    format!("({}) united", Vec::from_iter(selects).join(" UNION ALL "))
}

impl Index for Reader {
    type Error = crate::StoreError;

    fn search(&self) -> &Search {
        &self.search
    }

    fn size(&self, scans: &[Scan], most: u64) -> Result<u64> {
        self.stretches(scans, None).chunks(MERGED_MAX).try_fold(0, |rows, stretches| {
            if rows == most {
                return Ok(most);
            }
            let limit = format!("LIMIT {}", most - rows);
            let sql =
                format!("SELECT count(*) FROM (SELECT 1 FROM {} {limit}) few", union(stretches, "1", &limit));
            Ok(rows + self.read(sql)?[0].int(0) as u64)
        })
    }

    fn name_after(&self, names: Range<Vec<u8>>, rows: i64) -> Result<Option<Vec<u8>>> {
        let sql = self
            .stretch(&Scan::Names(names), None)
            .select("id", &format!("ORDER BY id LIMIT 1 OFFSET {rows}"));
        Ok(self.read(sql)?.first().map(|row| ids::unpack(row.bytes(0)).bytes(2).to_vec()))
    }

    fn count_index_entries(&self, plan: &Plan, scans: &[Scan]) -> Result<Option<u64>> {
        let (stretches, mut total) = (self.stretches(scans, Some(plan)), 0);
        if !stretches.iter().all(|stretch| stretch.is_exact) {
            return Ok(None);
        }
        for stretch in stretches {
            self.in_parts(stretch, "count(*)", "", |rows| {
                total += rows[0].int(0) as u64;
                false
            })?;
        }
        Ok(Some(total))
    }

    fn count_values(&self, plan: &Plan, scan: &Scan) -> Result<Option<Groups>> {
        let (mut groups, limit) = (Groups::new(), self.search.limit);
        let columns = format!("substring(id FROM 1 FOR length(id) - {POSITION_BYTES}) AS v, count(*)");
        self.in_parts(
            self.stretch(scan, Some(plan)),
            &columns,
            &format!("GROUP BY v LIMIT {}", limit + 1),
            |rows| {
                for row in rows {
                    *groups.entry(ids::unpack(row.bytes(0)).bytes(3).to_vec()).or_default() +=
                        row.int(1) as u64;
                }
                groups.len() > limit
            },
        )?;
        Ok(groups.keys().all(|value| value.len() <= CLIP_BYTES).then_some(groups))
    }

    fn each(
        &self,
        plan: &Plan,
        scans: &[Scan],
        mut visit: impl FnMut(Attributes, i64, Option<Position>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut is_last_among = |found: Vec<(i64, Option<Position>)>| -> Result<bool> {
            let visibility_records =
                self.by_row_id("attributes", &Vec::from_iter(found.iter().map(|(row_id, _)| *row_id)))?;
            Ok(found.into_iter().any(|(row_id, position)| {
                let is_last = |row: &Row| visit(Attributes(row.bytes(1)), row_id, position).is_break();
                self.questions.is_closed() || visibility_records.get(&row_id).is_some_and(is_last)
            }))
        };
        let mut stretches = self.stretches(scans, Some(plan));
        if plan::can_merge(scans) && !stretches.is_empty() {
            // Most lists need no more than their page.
            let mut limit = (self.search.limit + 2).clamp(32, JUDGED_AT_ONCE);
            loop {
                let positions = self.pop_positions(&mut stretches, limit)?;
                if is_last_among(positions.iter().map(|at| (at.row_id, Some(*at))).collect())?
                    || positions.len() < limit
                {
                    return Ok(());
                }
                limit = JUDGED_AT_ONCE;
            }
        }
        let mut seen = HashSet::new();
        for mut stretch in stretches {
            let columns = if stretch.table == "outlast_terms" { "id, NULL" } else { "id, machine" };
            loop {
                let rows =
                    self.read(stretch.select(columns, &format!("ORDER BY id LIMIT {JUDGED_AT_ONCE}")))?;
                let row_ids = rows
                    .iter()
                    .map(|row| row.maybe_int(1).unwrap_or_else(|| ids::position_of(row.bytes(0)).row_id));
                if is_last_among(
                    row_ids.filter(|row_id| seen.insert(*row_id)).map(|row_id| (row_id, None)).collect(),
                )? {
                    return Ok(());
                }
                let Some(last) = rows.get(JUDGED_AT_ONCE - 1) else { break };
                stretch.ids.start = ids::just_after(last.bytes(0));
            }
        }
        Ok(())
    }

    fn visibility_records(&self, row_ids: &[i64]) -> impl Iterator<Item = Result<VisibilityRecord>> {
        let mut ahead = BTreeMap::new();
        row_ids.iter().enumerate().map(move |(index, row_id)| {
            if index % LISTED_AT_ONCE == 0 {
                let columns = format!(
                    "attributes, CASE WHEN length(summary) <= {SUMMARY_BYTES_USUAL} THEN summary END"
                );
                ahead =
                    self.by_row_id(&columns, &row_ids[index..row_ids.len().min(index + LISTED_AT_ONCE)])?;
            }
            let row = match ahead.remove(row_id).filter(|row| row.maybe_bytes(2).is_some()) {
                Some(row) => row,
                None => self
                    .by_row_id("attributes, summary", &[*row_id])?
                    .remove(row_id)
                    .expect("the visibility record was just judged"),
            };
            Ok(VisibilityRecord { attributes: row.bytes(1).to_vec(), summary: row.bytes(2).to_vec() })
        })
    }
}
