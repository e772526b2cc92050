//! Two clusters, and a namespace that fails over between them while nodes, databases and the link fail.
//!
//! A *site* is one of the clusters, and is numbered 0 or 1.

pub mod checks;
pub mod handover;
pub mod link;
mod workload;

use std::time::Duration;

use futures_util::future::join4;
use outlast_core::replication::ReplicationRole;
use outlast_proto::api::*;
use outlast_system::replication::FailoverNamespaceRequest;
use tokio::time::timeout;
use tonic::Code;

use crate::checks::ending;
use crate::checks::model::MODEL;
use crate::dice::{self, chance, pick, uses};
use crate::journal::{self, ensure, note};
use crate::workload::api::{attempt_at, message, request};
use crate::workload::{NAMESPACE, span};
use crate::world::network::SEVERED;
use crate::world::nodes::{self, SITES};
use crate::world::{clock, database, faults};
use crate::{AFTERMATH, PATIENCE};

/// A namespace that stays active on the first site, and exchanges messages with the one that fails over.
const NEIGHBOUR: &str = "neighbour";

pub async fn scenario() {
    for site in 0..2 {
        database::at(site, || MODEL.with_borrow_mut(|model| model.site = Some(site)));
    }
    ensure!(timeout(2 * AFTERMATH, set_up()).await.is_ok(), "the clusters do not come up");
    let rest = async {
        let length = dice::millis(5000..30_000);
        join4(
            faults::storm(length, Vec::new()),
            break_link(length),
            operate(length),
            workload::clients(length),
        )
        .await;
        note!("waits for everything to end, and for the clusters to agree");
        while checks::unfinished().is_some() {
            dice::wait(1000..1001).await;
        }
    };
    let has_ended = timeout(PATIENCE, rest).await.is_ok();
    let left = checks::unfinished().unwrap_or_else(|| "a caller waits".to_owned());
    ensure!(has_ended, "{PATIENCE:?} on, and long after the last fault, {left}");
    checks::nothing_is_lost();
    checks::batches_have_skipped_nothing();
    for site in 0..2 {
        ending::audit(site);
    }
}

/// Sends the request until it is answered, and gives the answer's code.
async fn tell(site: usize, request: &impl prost::Name) -> Code {
    loop {
        if let Some(answer) = attempt_at::<_, ()>(Some(site), request, Duration::from_secs(40)).await {
            return answer.result.map_or_else(|status| status.code(), |()| Code::Ok);
        }
        dice::wait(0..500).await;
    }
}

async fn set_up() {
    nodes::set_up(2).await;
    for site in 0..2 {
        let frontend_address = (1 - site).to_string();
        let upsert = message!(AddOrUpdateRemoteClusterRequest {
            frontend_address,
            enable_remote_cluster_connection: true
        });
        ensure!(tell(site, &upsert).await == Code::Ok, "a cluster will not know the other");
        if site == 0 || uses("standby has an empty namespace of that name", 1.0) {
            let workflow_execution_retention_period = span(86_400_000..86_400_001);
            tell(site, &request!(RegisterNamespaceRequest { workflow_execution_retention_period })).await;
        }
    }
    workload::before_replication().await;
    let clusters =
        SITES.map(|name| message!(ClusterReplicationConfig { cluster_name: name.to_owned() })).into();
    let replication_config = Some(message!(NamespaceReplicationConfig { clusters }));
    let replicate = request!(UpdateNamespaceRequest { replication_config });
    if workload::has_neighbour() {
        let namespace = NEIGHBOUR.to_owned();
        let workflow_execution_retention_period = span(86_400_000..86_400_001);
        tell(0, &message!(RegisterNamespaceRequest { namespace, workflow_execution_retention_period })).await;
        if uses("neighbour has a standby", 1.0) {
            tell(0, &UpdateNamespaceRequest { namespace: NEIGHBOUR.to_owned(), ..replicate.clone() }).await;
        }
        workload::start_worker(NEIGHBOUR, Some(0));
    }
    ensure!(tell(0, &replicate).await == Code::Ok, "there is no standby");
    for _ in 0..2 {
        workload::start_worker(NAMESPACE, None);
    }
    // Under faults the first copy often takes the whole seed, and until it is done no failover can be made.
    if !uses("faults begin during the first copy", 0.3) {
        while !checks::has_copy() {
            dice::wait(50..51).await;
        }
    }
}

async fn break_link(length: Duration) {
    let until = clock::elapsed() + length;
    while dice::is_on("link between clusters breaks") && clock::elapsed() < until {
        dice::wait(0..8000).await;
        journal::record_path("Replication", "link breaks", true);
        sever(pick([[true, true], [true, true], [true, false], [false, true]]));
        dice::wait(0..pick([200, 3000, 12_000])).await;
        sever([false; 2]);
    }
}

fn sever(sites: [bool; 2]) {
    note!("FAULT: the link is severed {sites:?}");
    SEVERED.set(sites);
}

async fn operate(length: Duration) {
    let until = clock::elapsed() + length;
    while clock::elapsed() < until {
        dice::wait(0..pick([1000, 6000])).await;
        let Some(standby) =
            (0..2).find(|site| checks::replication_role(*site) == Some(ReplicationRole::Standby))
        else {
            continue;
        };
        let active_cluster_name = SITES[standby].to_owned();
        let replication_config =
            Some(message!(NamespaceReplicationConfig { active_cluster_name: active_cluster_name.clone() }));
        let update = request!(UpdateNamespaceRequest { replication_config });
        if dice::is_on("operator may force") && chance(0.6) {
            checks::allow_force();
            let force = request!(FailoverNamespaceRequest { active_cluster_name, may_force: true });
            if chance(0.8) {
                with_link_down(tell(standby, &force)).await;
            } else {
                tell(standby, &force).await;
            }
        } else if uses("standby is asked to take over with the link down", 0.2) {
            with_link_down(tell(standby, &update)).await;
        } else if uses("standby is asked to take over", 0.5) {
            let has_succeeded = tell(standby, &update).await == Code::Ok;
            journal::record_path("Replication", "standby has the active cluster hand over", has_succeeded);
        } else {
            tell(1 - standby, &update).await;
        }
    }
}

async fn with_link_down(work: impl Future) {
    sever([true; 2]);
    work.await;
    dice::wait(0..pick([100, 6000])).await;
    sever([false; 2]);
}
