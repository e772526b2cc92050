//! `outlast import`: reads a namespace through Temporal's public API, or history files, and writes it to Outlast.
//!
//! All that a later pass must know is on the target, so the command can be stopped and repeated at any point.

mod attributes;
mod callbacks;
mod client;
mod compare;
mod cut_over;
mod files;
mod ledger;
mod leftovers;
mod loss;
mod namespace;
mod pacer;
mod progress;
mod runs;
mod schedules;
mod verify;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use client::NamespaceClient;
use ledger::{Ledger, Severity};
use loss::Loss;
use outlast_core::{Time, span};
use schedules::Staging;
use uuid::Uuid;

use crate::pages::InProcess;
use crate::remote::access_flags;
use crate::server::RealWorld;
use crate::{Embedded, Settings};

access_flags!(FromFlags, "from-", "IMPORT_FROM_");
access_flags!(ToFlags, "to-", "IMPORT_TO_");

#[derive(clap::Args)]
pub struct Command {
    /// History files in JSON, in place of a server
    #[arg(value_name = "FILE", required_unless_present = "from", conflicts_with_all = ["from", "query", "verify", "rps", "accept_loss"])]
    files: Vec<PathBuf>,
    /// The Temporal or Outlast server to read. It is never changed
    #[arg(long, value_name = "ADDRESS")]
    from: Option<String>,
    /// The Outlast server to write
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7233")]
    to: String,
    /// Its name on both servers
    #[arg(long, short, default_value = "default")]
    namespace: String,
    /// Only the workflows that this list query finds, with their parents and children, and no schedules
    #[arg(long, short)]
    query: Option<String>,
    /// Rebuild every run in a scratch store, and report where it differs from the source's description
    #[arg(long, conflicts_with = "cut_over")]
    rehearse: bool,
    /// The last pass, which lets it all run. First stop clients and workers, and pause schedules
    #[arg(long)]
    cut_over: bool,
    /// After a cut-over, check that all that the source lists has moved, and that no worker polls it
    #[arg(long, conflicts_with_all = ["rehearse", "cut_over"])]
    verify: bool,
    /// What may stay behind. Anything else that cannot be carried over stops a cut-over
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    accept_loss: Vec<Loss>,
    /// The most calls a second to the source [default: as many as it takes without refusing any]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rps: Option<u32>,
    /// For a file [default: the one in its history, or else the file's name]
    #[arg(long, short, conflicts_with = "from")]
    workflow_id: Option<String>,
    #[command(flatten, next_help_heading = "Reaching the source")]
    source: FromFlags,
    #[command(flatten, next_help_heading = "Reaching the target")]
    target: ToFlags,
}

/// One run of the command.
struct Import {
    from: NamespaceClient,
    to: NamespaceClient,
    query: Option<String>,
    is_rehearsal: bool,
    accepted: Vec<Loss>,
    /// The id of the source's namespace.
    source_id: String,
    /// The retention of the source's namespace.
    retention: Duration,
    /// Put on each staged run. The first tag names the source, and the last names this selection from it.
    tags: Vec<String>,
    began_at: Time,
    ledger: Ledger,
    /// When the source's lists last caught up with something that happened before `began_at`.
    lists_changed_at: Cell<Instant>,
}

impl Command {
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<()> {
        if !self.rehearse {
            let target = self.target.access().connect(&self.to).await?;
            return self.run_to(NamespaceClient::new(target, "the target", &self.namespace)).await;
        }
        // The folder is private, and the scratch server has no port.
        let folder = tempfile::tempdir()?;
        let mut settings = Settings::default();
        settings.store = folder.path().join("scratch.db").to_string_lossy().into_owned();
        let opened = Embedded::open_in(Arc::new(RealWorld), &settings).await;
        let (engine, frontend) = opened.map_err(|error| anyhow!("cannot make a scratch store: {error}"))?;
        let outcome = self
            .run_to(NamespaceClient::new(InProcess(frontend), "the scratch store", &self.namespace))
            .await;
        engine.close().await;
        outcome
    }

    async fn run_to(&self, to: NamespaceClient) -> Result<()> {
        let Some(address) = &self.from else {
            ensure!(self.workflow_id.is_none() || self.files.len() == 1, "--workflow-id goes with one file");
            return files::import(&to, &self.files, self.workflow_id.as_deref(), self.cut_over).await;
        };
        let from =
            NamespaceClient::new(self.source.access().connect(address).await?, "the source", &self.namespace);
        let from = from.limited_to(self.rps);
        let original = from.describe_namespace().await?.context("the source has no such namespace")?;
        let source_id = original.namespace_info.clone().unwrap_or_default().id;
        let query = self.query.clone().filter(|query| !query.trim().is_empty());
        let tag = |text: &str| format!("Import:{}", Uuid::new_v5(&Uuid::NAMESPACE_OID, text.as_bytes()));
        let mut tags = vec![tag(&source_id)];
        if let Some(query) = &query {
            tags.push(tag(&format!("{source_id}:{query}")));
        }
        let import = Import {
            from,
            to,
            query,
            is_rehearsal: self.rehearse,
            accepted: self.accept_loss.clone(),
            source_id,
            retention: span(original.config.as_ref().and_then(|it| it.workflow_execution_retention_ttl)),
            tags,
            began_at: jiff::Timestamp::now().into(),
            ledger: Ledger::new()?,
            lists_changed_at: Instant::now().into(),
        };
        let outcome = if self.verify {
            import.verify().await
        } else {
            import.prepare_namespace(original).await?;
            if self.cut_over { import.cut_over().await } else { import.copy().await }
        };
        import.ledger.print_notes()?;
        progress::say(&outcome?);
        let faults = import.ledger.count_notes(Severity::Fault)?;
        ensure!(faults == 0, "{faults} of the lines above are faults");
        Ok(())
    }
}

impl Import {
    /// Gives what to print.
    async fn copy(&self) -> Result<String> {
        self.pass(1).await?;
        let schedules = self.copy_schedules(Staging::Stage).await?;
        self.list_leftovers().await?;
        let summary = self.ledger.summary()?;
        Ok(if self.is_rehearsal {
            format!("Rehearsed {summary}, and {schedules} schedules. Nothing was kept.")
        } else {
            format!("Imported {summary}, and {schedules} schedules. Nothing new runs before --cut-over.")
        })
    }
}
