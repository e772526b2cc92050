//! Faults that random seeds found, and that take a cluster to show. Each is a script in place of the storm.

use crate::workload::operator;
use crate::world::database::NEXT_STALL;

#[track_caller]
fn check<Script: Future<Output = ()> + 'static>(script: fn() -> Script) {
    for seed in 0..12 {
        let outcome = crate::run(seed, true, move || crate::scenario(script()));
        assert!(outcome.violation.is_none(), "seed {seed}:\n{}", outcome.trace.unwrap_or_default());
    }
}

#[test]
fn a_start_that_is_slow_to_commit_does_not_outlive_its_namespace() {
    check(|| async {
        operator::use_and_delete_namespace(|| NEXT_STALL.set("commit stalls")).await;
    });
}
