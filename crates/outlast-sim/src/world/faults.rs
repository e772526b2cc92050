//! The faults that take a while: each node, each worker and the network has one at a time.

use std::time::Duration;

use futures_util::future::{join, join_all, join3};

use super::executor::Process;
use super::network::{CUTS, Host};
use super::{clock, nodes};
use crate::dice::{self, chance, pick};
use crate::journal::note;
use crate::workload::workers;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    Pause,
    Restart,
    ClockJump,
    /// One host is cut off from all others.
    Isolation,
    /// One host is cut off from all but the clients and workers.
    PartialIsolation,
    /// Two hosts are cut off from each other.
    Cut,
}

const OF_NODES: &[(&str, usize, Fault)] = &[
    ("node crashes", 3, Fault::Crash),
    ("node is paused", 3, Fault::Pause),
    ("node is restarted in good order", 2, Fault::Restart),
    ("clock jumps", 2, Fault::ClockJump),
];
const OF_WORKERS: &[(&str, usize, Fault)] =
    &[("worker crashes", 1, Fault::Crash), ("worker stalls", 1, Fault::Pause)];
const OF_NETWORK: &[(&str, usize, Fault)] = &[
    ("host is isolated", 1, Fault::Isolation),
    ("node is reached by clients alone", 2, Fault::PartialIsolation),
    ("link is cut", 2, Fault::Cut),
];

/// Returns when the last fault is over, and all that was down has been started again.
pub async fn storm(length: Duration, workers: Vec<Process>) {
    let until = clock::elapsed() + length;
    let gap_ms = pick([1500, 5000, 12_000]);
    let next = |faults| async move {
        let gap = dice::millis(0..gap_ms).min(until.saturating_sub(clock::elapsed()));
        tokio::time::sleep(gap).await;
        if clock::elapsed() < until { dice::choose("Faults", faults) } else { None }
    };
    let nodes = (0..nodes::count()).map(|node| async move {
        while let Some(fault) = next(OF_NODES).await {
            harm_node(node, fault).await;
        }
    });
    let workers = workers.into_iter().enumerate().map(|(place, mut worker)| async move {
        while let Some(fault) = next(OF_WORKERS).await {
            if strike(worker, fault).await {
                worker = workers::start(place);
            }
        }
    });
    let network = async {
        while let Some(fault) = next(OF_NETWORK).await {
            partition(fault).await;
        }
    };
    dice::set_storm(pick([0.2, 1.0, 3.0]));
    let calm = async {
        tokio::time::sleep(length).await;
        dice::set_storm(0.0);
    };
    join3(join_all(nodes), join_all(workers), join(network, calm)).await;
}

/// Waits out a fault, which may be shorter than a lease or longer.
async fn outage() {
    dice::wait(0..pick([100, 2000, 9000])).await;
}

/// Strikes between any two polls. Returns whether the process has died.
async fn strike(process: Process, fault: Fault) -> bool {
    process.freeze_after(fastrand::usize(..30)).await;
    note!("FAULT: {fault:?} of {}", process.name());
    let dies = matches!(fault, Fault::Crash);
    if dies {
        process.kill();
    }
    outage().await;
    note!("brings back {}", process.name());
    process.thaw();
    dies
}

async fn harm_node(node: usize, fault: Fault) {
    match fault {
        Fault::ClockJump => clock::shift(Host::Node(node), fastrand::i64(-1000..1000) * pick([1, 1, 10])),
        Fault::Restart => {
            note!("FAULT: restart of node-{node}");
            nodes::stop(node).await;
            outage().await;
            nodes::start(node);
        }
        _ => {
            if strike(nodes::process(node), fault).await {
                nodes::start(node);
            }
        }
    }
}

async fn partition(fault: Fault) {
    let mut hosts: Vec<_> = (0..nodes::count()).map(Host::Node).chain([Host::Outside]).collect();
    if nodes::share_a_database() {
        hosts.push(Host::Database);
    }
    fastrand::shuffle(&mut hosts);
    match fault {
        Fault::Cut => hosts.truncate(2),
        Fault::PartialIsolation => hosts.retain(|host| *host != Host::Outside),
        _ => {}
    }
    let victim = hosts[0];
    let others = &hosts[1..];
    let is_one_way = chance(0.3);
    let pairs = others.iter().flat_map(|&other| [(victim, other), (other, victim)]);
    CUTS.set(pairs.step_by(if is_one_way { 2 } else { 1 }).collect());
    CUTS.with_borrow(|cuts| note!("FAULT: cuts {cuts:?}"));
    outage().await;
    note!("mends the network");
    CUTS.take();
}
