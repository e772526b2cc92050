//! Reset, which reads the base run, the runs that it continued as, and the runs of earlier resets.

use std::collections::BTreeSet;

use outlast_core::run::{Relation, Reset, ResetPlan};
use outlast_core::{OwnedRunId, RunId, Selector};
use outlast_proto::api::*;

use super::host::Host;
use super::phrase::Phrase;

/// `reset EVENT [run=NUMBER] [request=ID] [without=signal|update|nexus]`
///
/// The runs of a workflow id are numbered from 1, in the order in which they were made.
pub fn reset(host: &mut Host, phrase: &Phrase) {
    let request = request(host, phrase);
    if is_repeat(host, &request.request_id) {
        host.output.push("the same run".into());
        return;
    }
    let run_ids = host.run_ids();
    let number = phrase.option("run").map_or(run_ids.len(), |number| number.parse().unwrap());
    let base_id = run_ids[number - 1].borrowed();
    let begun = host.step(Selector::run(base_id), |step| {
        ResetPlan::new(step.cx, request)?.begin(step.cx, step.execution.run()?)
    });
    let Some(mut reset) = begun else { return };
    read_all(host, &mut reset, base_id);
    host.step(Selector::run(base_id), |step| step.execution.reset(step.cx, reset));
}

fn request(host: &mut Host, phrase: &Phrase) -> ResetWorkflowExecutionRequest {
    let excluded =
        phrase.enum_value("without", "RESET_REAPPLY_EXCLUDE_TYPE", ResetReapplyExcludeType::from_str_name);
    ResetWorkflowExecutionRequest {
        request_id: phrase.option("request").map_or_else(|| host.context().new_id(), str::to_owned),
        workflow_task_finish_event_id: phrase.word(1).parse().unwrap(),
        reset_reapply_exclude_types: vec![excluded],
        ..Default::default()
    }
}

fn is_repeat(host: &mut Host, request_id: &str) -> bool {
    let is_repeat = host.step(Selector::Start(request_id.into()), |step| {
        Ok(step.execution.found().is_some_and(|run| run.was_reset_by(request_id)))
    });
    is_repeat.unwrap()
}

fn read_all(host: &mut Host, reset: &mut Reset, base_id: RunId) {
    let LaterRuns { mut successor, mut siblings } = read(host, reset, base_id, Relation::Base);
    while let Some(run_id) = successor {
        successor = read(host, reset, run_id.borrowed(), Relation::Successor).successor;
    }
    let mut seen = BTreeSet::new();
    while let Some(run_id) = siblings.pop().filter(|_| reset.awaits_operations()) {
        if seen.insert(run_id.clone()) {
            siblings.extend(read(host, reset, run_id.borrowed(), Relation::Sibling).siblings);
        }
    }
}

struct LaterRuns {
    successor: Option<OwnedRunId>,
    siblings: Vec<OwnedRunId>,
}

/// Gives `reset` all that one run holds.
fn read(host: &mut Host, reset: &mut Reset, run_id: RunId, relation: Relation) -> LaterRuns {
    let history = host.history(run_id).to_vec();
    let later_runs = host.step(Selector::run(run_id), |step| {
        let run = step.execution.run()?;
        reset.take_late_outcomes(run);
        for event in history.into_iter().chain(run.buffered_events().cloned()) {
            reset.take(event, relation);
        }
        let has_continued = run.status() == WorkflowExecutionStatus::ContinuedAsNew;
        Ok(LaterRuns {
            successor: run.successor_run_id().filter(|_| has_continued).map(RunId::to_owned),
            siblings: run.sibling_run_ids().map(RunId::to_owned).collect(),
        })
    });
    later_runs.unwrap()
}
