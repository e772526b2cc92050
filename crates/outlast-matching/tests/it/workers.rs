//! How long heartbeats are remembered, and how many.

use std::time::Duration;

use outlast_core::{Error, Limits, NamespaceKey, Result, Time};
use outlast_matching::Workers;
use outlast_proto::api::{WorkerHeartbeat, WorkerStatus};

const NAMESPACE: NamespaceKey = NamespaceKey(1);

fn at(seconds: u64) -> Time {
    Time::default() + Duration::from_secs(seconds)
}

/// Each namespace has room for two workers.
fn beat(
    workers: &Workers,
    namespace: NamespaceKey,
    key: &str,
    status: WorkerStatus,
    seconds: u64,
) -> Result<()> {
    let beat =
        WorkerHeartbeat { worker_instance_key: key.into(), status: status.into(), ..Default::default() };
    workers.record(
        &Limits { worker_heartbeats_bytes: 1200, ..Limits::default() },
        namespace,
        &beat,
        at(seconds),
    )
}

fn listed(workers: &Workers, seconds: u64) -> Vec<String> {
    let listed = workers.list(NAMESPACE, String::new(), at(seconds));
    listed.iter().map(|worker| worker.heartbeat().worker_instance_key).collect()
}

#[test]
fn a_silent_worker_is_forgotten_and_makes_room() {
    let workers = Workers::default();
    let running = |namespace, key, seconds| beat(&workers, namespace, key, WorkerStatus::Running, seconds);
    for (key, seconds) in [("a", 0), ("b", 0), ("b", 200)] {
        running(NAMESPACE, key, seconds).unwrap();
    }
    assert!(matches!(running(NAMESPACE, "c", 200), Err(Error::Exhausted(..))));
    running(NamespaceKey(2), "c", 200).unwrap();
    assert_eq!(listed(&workers, 299), ["a", "b"]);
    assert!(workers.get(NAMESPACE, "a", at(300)).is_none());
    running(NAMESPACE, "c", 300).unwrap();
    assert_eq!(listed(&workers, 300), ["b", "c"]);
}

#[test]
fn a_late_heartbeat_does_not_bring_back_a_worker_that_shut_down() {
    let workers = Workers::default();
    for status in [WorkerStatus::Running, WorkerStatus::Shutdown, WorkerStatus::ShuttingDown] {
        beat(&workers, NAMESPACE, "a", status, 0).unwrap();
    }
    assert_eq!(listed(&workers, 0), [""; 0]);
}
