use std::sync::Arc;
use std::time::Duration;

use outlast_proto::api::start_batch_operation_request::Operation;
use outlast_proto::api::*;

use super::{Answer, Batch, Page, Target, Work};
use crate::schema::batch::StoredBatch;
use crate::schema::testing::check_parts;
use crate::{Context, NamespaceKey, Time};

/// A batch that may do 20 targets in a round.
fn start(operation: Operation) -> (Context, Batch) {
    let mut cx = Context::new(Time::default(), 1, Default::default(), Default::default(), NamespaceKey::ROOT);
    Arc::make_mut(&mut cx.namespace).info.set_state(NamespaceState::Registered);
    let request = StartBatchOperationRequest {
        job_id: "job".into(),
        reason: "why".into(),
        visibility_query: "WorkflowId = 'cron'".into(),
        max_operations_per_second: 200.0,
        operation: Some(operation),
        ..Default::default()
    };
    let batch = Batch::new(&cx, request).unwrap();
    (cx, batch)
}

/// An open run and 30 closed ones, of one workflow id.
fn listed() -> Answer {
    let target = |number: usize| Target {
        workflow_id: "cron".into(),
        run_id: number.to_string(),
        first_run_id: "30".into(),
        was_closed: number > 0,
    };
    Answer::Listed(Page { targets: (0..=30).map(target).collect(), next: None })
}

#[track_caller]
fn check_first_round(operation: Operation, size: usize) {
    let (cx, mut batch) = start(operation);
    let list_command = batch.command(&cx).unwrap();
    batch.acknowledge(&cx, list_command, listed());
    let Work::Round(_, round) = batch.command(&cx).unwrap().work else { panic!("it lists again") };
    assert_eq!(round.len(), size);
}

#[test]
fn runs_of_one_id_share_a_round_only_in_a_delete() {
    check_first_round(Operation::DeletionOperation(Default::default()), 20);
    check_first_round(Operation::TerminationOperation(Default::default()), 1);
}

#[test]
fn a_second_answer_to_one_command_skips_no_target() {
    let (mut cx, mut batch) = start(Operation::TerminationOperation(Default::default()));
    let [list, late_list] = [(); 2].map(|()| batch.command(&cx).unwrap());
    batch.acknowledge(&cx, list, listed());
    batch.acknowledge(&cx, late_list, Answer::Listed(Page::default()));
    for round in [(); 2].map(|()| batch.command(&cx).unwrap()) {
        batch.acknowledge(&cx, round, Answer::Done { completed: 1, failed: 0 });
    }

    cx.now = cx.now + Duration::from_secs(1);
    let Work::Round(_, round) = batch.command(&cx).unwrap().work else { panic!("it lists again") };
    assert_eq!((&*round[0].run_id, batch.describe().complete_operation_count), ("1", 1));
}

#[test]
fn the_schema_describes_every_stored_part() {
    check_parts!(Batch as StoredBatch {
        order,
        page,
        progress,
    });
}
