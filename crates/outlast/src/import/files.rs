//! Runs from history files, so that they can be examined away from production.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use outlast_proto::api::*;
use outlast_proto::import::{ImportRunRequest, Standing};
use uuid::Uuid;

use super::client::{Chunk, NamespaceClient};
use super::progress::say;
use super::{attributes, callbacks};

/// Ten times the largest history.
const FILE_BYTES_MAX: u64 = 512 << 20;

pub async fn import(
    to: &NamespaceClient,
    paths: &[PathBuf],
    workflow_id: Option<&str>,
    releases: bool,
) -> Result<()> {
    let mut runs = Vec::new();
    for path in paths {
        let run = import_file(to, path, workflow_id, releases)
            .await
            .with_context(|| format!("cannot import {path:?}"))?;
        say(&format!("Imported {path:?} as the workflow {:?}, run {}.", run.workflow_id, run.run_id));
        runs.push(run);
    }
    if releases {
        for run in &runs {
            to.import(ImportRunRequest { releases, ..to.request_for(run) }).await?;
        }
    }
    Ok(())
}

async fn import_file(
    to: &NamespaceClient,
    path: &Path,
    workflow_id: Option<&str>,
    releases: bool,
) -> Result<WorkflowExecution> {
    ensure!(path.metadata()?.len() <= FILE_BYTES_MAX, "it has more than {FILE_BYTES_MAX} bytes");
    let bytes = std::fs::read(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is neither UTF-8 nor UTF-16 with a byte order mark");
    let history = outlast_frontend::read_history(&text);
    let (mut events, unknown) =
        history.map_err(|error| anyhow::anyhow!(outlast_ui::visible(&error.to_string())))?;
    for name in unknown {
        say(&format!("Note: {path:?}: {name} is retired or newer than this release, and is left out"));
    }
    // Temporal's web UI can save the newest first.
    if events.first().map(|it| it.event_id) > events.last().map(|it| it.event_id) {
        events.reverse();
    }
    let run = identify(&events, path, workflow_id)?;
    let is_closed = events.last().is_some_and(HistoryEvent::is_final_wf_execution_event);
    if releases && events.iter().any(callbacks::has_masked) {
        ensure!(
            is_closed,
            "its callback was hidden from the reader who saved it; save it again with the role `write`"
        );
        say(&format!("Note: {path:?}: {}", callbacks::MASKED_NOTE));
    }
    to.register().await?;
    let discard = || to.import(ImportRunRequest { discards: true, ..to.request_for(&run) });
    ensure!(!discard().await?.is_live, "the run {} exists at the target, and stays as it is", run.run_id);
    let standing = if is_closed { Standing::Latest } else { Standing::Open }.into();
    let info = WorkflowExecutionInfo { history_length: events.len() as i64, ..Default::default() };
    let description =
        Some(DescribeWorkflowExecutionResponse { workflow_execution_info: Some(info), ..Default::default() });
    let mut chunk = Chunk::from(ImportRunRequest { standing, ..to.request_for(&run) });
    let send = async {
        for mut event in events {
            for problem in to.adopt_attributes(attributes::in_event(&mut event)).await? {
                say(&format!("Note: {path:?}: {problem}"));
            }
            to.add_event(&mut chunk, event).await?;
        }
        let stored = to.import(ImportRunRequest { description, ..chunk.request }).await?;
        ensure!(
            !stored.is_live,
            "it was cut over before, and would run a second time; give it another --workflow-id"
        );
        anyhow::Ok(())
    };
    if let Err(error) = send.await {
        // Half a history would mislead.
        discard().await?;
        return Err(error);
    }
    Ok(run)
}

fn identify(events: &[HistoryEvent], path: &Path, workflow_id: Option<&str>) -> Result<WorkflowExecution> {
    for (event, place) in events.iter().zip(1..) {
        ensure!(event.event_id == place, "event {} stands where event {place} should", event.event_id);
    }
    let Some(EventKind::WorkflowExecutionStartedEventAttributes(started)) =
        events.first().and_then(|it| it.attributes.as_ref())
    else {
        bail!("it does not begin with a WorkflowExecutionStarted event");
    };
    let file_name = path.file_stem().unwrap_or_default().to_string_lossy();
    let own_id = Some(&*started.workflow_id).filter(|id| !id.is_empty());
    let workflow_id = workflow_id.or(own_id).unwrap_or(&file_name).to_owned();
    let reset_as = events.iter().rev().find_map(|event| match &event.attributes {
        Some(EventKind::WorkflowTaskFailedEventAttributes(it)) if !it.new_run_id.is_empty() => {
            Some(&it.new_run_id)
        }
        _ => None,
    });
    // Histories for replay tests often have no real run id.
    let run_id = reset_as.unwrap_or(&started.original_execution_run_id).parse::<Uuid>();
    let run_id = run_id.unwrap_or_else(|_| Uuid::new_v5(&Uuid::NAMESPACE_OID, workflow_id.as_bytes()));
    Ok(WorkflowExecution { workflow_id, run_id: run_id.to_string() })
}
