//! Faults that random seeds found, and that take a cluster to show. Each is a script in place of the storm.

use futures_util::future::join;

use crate::dice;
use crate::workload::{clients, operator};
use crate::world::database::NEXT_FAULT;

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
        operator::use_and_delete_namespace(|| NEXT_FAULT.set("commit stalls")).await;
    });
}

#[test]
fn a_commit_in_doubt_that_a_list_has_applied_leaves_nothing_stale() {
    check(|| async {
        let id = || "order-0".to_owned();
        clients::start(id()).await;
        clients::terminate(id()).await;
        NEXT_FAULT.set("commit lands unacknowledged");
        let meanwhile = async {
            dice::wait(100..101).await;
            clients::list(id()).await
        };
        join(clients::start(id()), meanwhile).await;
        clients::describe(id()).await;
        clients::terminate(id()).await;
    });
}
