//! The runs that an import has to look at, and what it has to say of them. They are kept in a temporary file,
//! so that memory does not grow with their number.

use anyhow::Result;
use outlast_core::Time;
use outlast_proto::api::{Timestamp, WorkflowExecution, WorkflowExecutionInfo};
use rusqlite::{Connection, params};

use super::loss::Loss;
use super::progress::say;

const RUNS_AT_ONCE: i64 = 512;

pub struct Ledger(Connection);

/// How a run stood when it was last looked at.
#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
pub enum State {
    Unseen = 0,
    Open = 1,
    /// Open, with a workflow task running or a message under way.
    Unsettled = 2,
    Closed = 3,
    /// The run has been cut over already.
    Live = 4,
    /// The source does not have it, or it could not be carried over.
    Missing = 5,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// Something that stays behind, and does no harm or has been accepted.
    Note,
    /// Something that would be lost, and has not been accepted.
    Loss,
    /// A run or a schedule that is not on the target as it is on the source.
    Fault,
    /// Something that a client or worker did during a cut-over.
    Moving,
}

pub struct Entry {
    pub row: i64,
    pub run: WorkflowExecution,
    pub state: State,
    /// When a worker last did something that history does not show.
    pub touched_at: Time,
}

pub fn subject(run: &WorkflowExecution) -> String {
    format!("workflow {:?}, run {}", run.workflow_id, run.run_id)
}

impl Ledger {
    pub fn new() -> Result<Self> {
        let file = Connection::open("")?;
        // The transaction is never committed, so it costs no syncs.
        file.execute_batch(
            "BEGIN;
             CREATE TABLE runs (workflow_id, run_id, state DEFAULT 0, touched_us DEFAULT 0, listed DEFAULT 0,
                                UNIQUE (workflow_id, run_id));
             CREATE TABLE queues (name UNIQUE);
             CREATE TABLE notes (subject, severity, text, loss, UNIQUE (subject, text))",
        )?;
        Ok(Self(file))
    }

    /// A run that is in the ledger already stays as it is.
    pub fn add(&self, run: &WorkflowExecution) -> Result<()> {
        let mut insert =
            self.0.prepare_cached("INSERT OR IGNORE INTO runs (workflow_id, run_id) VALUES (?, ?)")?;
        Ok(insert.execute([&run.workflow_id, &run.run_id]).map(drop)?)
    }

    /// Adds a run that a list shows. Returns whether the list has only now caught up with a start or a close that
    /// came before `began_at`.
    pub fn add_listed(&self, info: &WorkflowExecutionInfo, began_at: Time) -> Result<bool> {
        let Some(run) = &info.execution else { return Ok(false) };
        self.add(run)?;
        let is_early = |time: &Timestamp| Time::from(*time) < began_at;
        // How many of the run's start and close the list knows of.
        let listed = [info.start_time, info.close_time].into_iter().flatten().filter(is_early).count() as i64;
        let mut update = self.0.prepare_cached(
            "UPDATE runs SET listed = ?1 WHERE workflow_id = ?2 AND run_id = ?3 AND listed < ?1",
        )?;
        Ok(update.execute(params![listed, run.workflow_id, run.run_id])? > 0)
    }

    /// A task queue of an open run, or of one of its activities.
    pub fn add_queue(&self, name: &str) -> Result<()> {
        Ok(self.0.prepare_cached("INSERT OR IGNORE INTO queues VALUES (?)")?.execute([name]).map(drop)?)
    }

    pub fn queues(&self) -> Result<Vec<String>> {
        self.texts("SELECT name FROM queues")
    }

    fn texts(&self, sql: &str) -> Result<Vec<String>> {
        Ok(self.0.prepare(sql)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    pub fn len(&self) -> Result<u64> {
        Ok(self.0.query_row("SELECT coalesce(max(rowid), 0) FROM runs", [], |row| row.get::<_, i64>(0))?
            as u64)
    }

    /// The next runs after `row`, in the order in which they were added.
    pub fn after(&self, row: i64) -> Result<Vec<Entry>> {
        let mut select =
            self.0.prepare_cached("SELECT rowid, * FROM runs WHERE rowid > ? ORDER BY rowid LIMIT ?")?;
        let entries = select.query_map([row, RUNS_AT_ONCE], |row| {
            let run = WorkflowExecution { workflow_id: row.get(1)?, run_id: row.get(2)? };
            let state = State::try_from(row.get::<_, i32>(3)?).unwrap_or_default();
            Ok(Entry { row: row.get(0)?, run, state, touched_at: Time { micros: row.get(4)? } })
        })?;
        Ok(entries.collect::<Result<_, _>>()?)
    }

    pub fn update(&self, entry: &Entry) -> Result<()> {
        let mut update =
            self.0.prepare_cached("UPDATE runs SET state = ?, touched_us = ? WHERE rowid = ?")?;
        Ok(update.execute([entry.state as i64, entry.touched_at.micros, entry.row]).map(drop)?)
    }

    pub fn count(&self, state: State) -> Result<i64> {
        Ok(self.0.query_row("SELECT count(*) FROM runs WHERE state = ?", [state as i32], |row| row.get(0))?)
    }

    pub fn summary(&self) -> Result<String> {
        let open = self.count(State::Open)? + self.count(State::Unsettled)?;
        let closed = self.count(State::Closed)?;
        Ok(match self.count(State::Live)? {
            0 => format!("{open} open and {closed} closed runs"),
            live => format!("{open} open and {closed} closed runs ({live} more were cut over before)"),
        })
    }

    pub fn note(&self, severity: Severity, subject: &str, text: impl std::fmt::Display) -> Result<()> {
        let mut insert = self.0.prepare_cached("INSERT OR IGNORE INTO notes VALUES (?, ?, ?, NULL)")?;
        Ok(insert.execute(params![subject, format!("{severity:?}"), format!("{text:#}")]).map(drop)?)
    }

    pub fn note_loss(&self, loss: Loss, subject: &str, text: &str) -> Result<()> {
        let mut insert = self.0.prepare_cached("INSERT OR IGNORE INTO notes VALUES (?, ?, ?, ?)")?;
        let severity = format!("{:?}", Severity::Loss);
        let text = format!("{text} [{loss}]");
        Ok(insert.execute(params![subject, severity, text, loss.to_string()]).map(drop)?)
    }

    /// The kinds of loss that have been noted, as `--accept-loss` names them.
    pub fn losses(&self) -> Result<Vec<String>> {
        self.texts("SELECT DISTINCT loss FROM notes WHERE loss IS NOT NULL ORDER BY loss")
    }

    /// For a subject that is about to be looked at again.
    pub fn forget_notes(&self, subject: &str) -> Result<()> {
        Ok(self.0.prepare_cached("DELETE FROM notes WHERE subject = ?")?.execute([subject]).map(drop)?)
    }

    pub fn count_notes(&self, severity: Severity) -> Result<i64> {
        let sql = "SELECT count(*) FROM notes WHERE severity = ?";
        Ok(self.0.query_row(sql, [format!("{severity:?}")], |row| row.get(0))?)
    }

    /// The most severe notes come last, where they are seen.
    pub fn print_notes(&self) -> Result<()> {
        let sql =
            "SELECT severity || ': ' || subject || ': ' || text FROM notes ORDER BY severity DESC, rowid";
        for line in self.0.prepare(sql)?.query_map([], |row| row.get::<_, String>(0))? {
            say(&line?);
        }
        Ok(())
    }
}
