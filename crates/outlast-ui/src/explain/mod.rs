//! What a run waits for, since when and what to do about it, and the same for a whole namespace.
//!
//! Knows nothing of HTML. The terminal, JSON and the pages all show the same findings.

mod command;
mod history;
mod namespace;
mod operations;
mod queue;
mod run;
mod terminal;
mod version;

use std::collections::BTreeMap;

pub use namespace::Summary;
use outlast_proto::api::Failure;
pub(crate) use queue::why_queued;
pub use run::Explanation;
pub(crate) use run::Run;
use serde::Serialize;
pub use terminal::json;

use crate::words::{Moment, headline};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    NoWorker,
    NoWorkerOfVersion,
    QueueLimited,
    QueueSaturated,
    Queued,
    ActivityFailing,
    ActivityPaused,
    ActivityRunning,
    NonDeterminism,
    WorkflowTaskFailing,
    WorkflowTaskTimingOut,
    WorkflowTaskRunning,
    LongHistory,
    Paused,
    Imported,
    Child,
    NexusOperation,
    NexusOperationFailing,
    Timer,
    StartDelay,
    Signal,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Severity {
    /// It needs somebody's attention.
    Problem,
    /// It may pass by itself, or be intended.
    Delay,
    Normal,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub cause: Cause,
    pub severity: Severity,
    pub title: String,
    pub since: Option<Moment>,
    pub details: Vec<String>,
    pub advice: Vec<Advice>,
    /// What the words say, for scripts and for links.
    #[serde(flatten)]
    pub facts: BTreeMap<&'static str, serde_json::Value>,
    #[serde(skip)]
    pub failure: Option<Box<Failure>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub child: Option<Box<Explanation>>,
}

#[derive(Serialize)]
pub(crate) struct Advice {
    pub text: String,
    pub command: Option<String>,
}

impl Finding {
    fn new(cause: Cause, severity: Severity, title: impl Into<String>) -> Self {
        Self {
            cause,
            severity,
            title: title.into(),
            since: None,
            details: Vec::new(),
            advice: Vec::new(),
            facts: BTreeMap::new(),
            failure: None,
            child: None,
        }
    }

    fn since(self, since: impl Into<Option<Moment>>) -> Self {
        Self { since: since.into(), ..self }
    }

    fn detail(mut self, sentence: impl Into<Option<String>>) -> Self {
        self.details.extend(sentence.into());
        self
    }

    fn advise(mut self, text: impl Into<String>, command: Option<String>) -> Self {
        self.advice.push(Advice { text: text.into(), command });
        self
    }

    fn fact(mut self, name: &'static str, value: impl Serialize) -> Self {
        self.facts.insert(name, serde_json::to_value(value).expect("a fact is plain data"));
        self
    }

    fn error(self, failure: Option<&Failure>) -> Self {
        Self { failure: failure.cloned().map(Box::new), ..self }.fact("error", failure.map(headline))
    }

    pub fn text(&self, fact: &str) -> Option<&str> {
        self.facts.get(fact)?.as_str()
    }

    pub fn number(&self, fact: &str) -> Option<i64> {
        self.facts.get(fact)?.as_i64()
    }

    /// The ids of a few of a group's workflows.
    pub fn examples(&self) -> Vec<&str> {
        let ids = self.facts.get("examples").and_then(|ids| ids.as_array());
        ids.into_iter().flatten().filter_map(|id| id.as_str()).collect()
    }
}
