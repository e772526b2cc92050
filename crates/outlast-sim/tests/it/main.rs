//! The quick set. Any change to the server changes what a seed does, so no test names one.

use std::collections::BTreeSet;

use outlast_sim::{Summary, simulate};

#[test]
fn the_first_seeds_pass_and_reach_nearly_every_path() {
    let summary = Summary::of(0..80, 2, 1, || ());
    assert!(summary.violations.is_empty(), "{summary}");
    let reached = |kind| summary.paths.iter().filter(|(path, seeds)| path.0 == kind && **seeds > 0).count();
    for (kind, least) in [("Events", 42), ("Faults", 26), ("Calls", 17), ("Commands", 9), ("Shapes", 6)] {
        assert!(reached(kind) >= least, "too few {kind}:\n{summary}");
    }
    assert!(reached("Rollback") >= 3, "too few paths of a store that goes back:\n{summary}");
    assert!(reached("Standalone calls") >= 6, "too few calls of standalone activities:\n{summary}");
    assert!(summary.paths[&("Features", "poller is lent")] >= 5, "too few loans:\n{summary}");
}

/// Every fifth seed has two clusters, and a few in a hundred of those reach the rarest path.
#[test]
fn seeds_of_two_clusters_pass_and_reach_every_path_of_replication() {
    let mut reached = BTreeSet::new();
    let is_complete = (4..2500).step_by(5).any(|seed| {
        let summary = Summary::of(seed..seed + 1, 1, 1, || ());
        assert!(summary.violations.is_empty(), "{summary}");
        let paths = summary.paths.into_iter().filter(|(path, seeds)| path.0 == "Replication" && *seeds > 0);
        reached.extend(paths.map(|(path, _)| path));
        reached.len() >= 16
    });
    assert!(is_complete, "only {reached:?}");
}

/// Each run is on a new thread, whose hash maps have other keys.
#[test]
fn a_seed_gives_the_same_trace_each_time() {
    for seed in 0..6 {
        let [first, second] = [(); 2].map(|()| simulate(seed, true).trace.unwrap());
        assert!(first.contains("WorkflowExecutionStarted"), "{first}");
        assert_eq!(first.lines().zip(second.lines()).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
}
