//! `outlast cluster status`: each node's shards and load, and the busiest shards and workflows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::{Kind, Limits, Result, Role, Shard};
use outlast_proto::own::{BusyShard, BusyWorkflow, ClusterStatusResponse, NodeStatus};

use crate::node::Node;
use crate::schema::ReportLoad;

/// How many shards, and how many workflows, are shown.
const BUSIEST: usize = 10;

pub(crate) fn register_requests(node: &Arc<Node>) {
    node.cluster.register::<ReportLoad>(node);
}

/// Asks every node. One that does not answer is shown with the error.
pub async fn cluster_status(node: &Node) -> ClusterStatusResponse {
    let mut members = node.cluster.nodes();
    members.sort_by(|a, b| a.address.cmp(&b.address));
    let ids: Vec<_> = members.iter().map(|member| member.id).collect();
    let reports = node.cluster.ask_each(&ids, &ReportLoad {}).await;

    let mut status = ClusterStatusResponse::default();
    for (member, report) in members.into_iter().zip(reports) {
        let error = report.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let ClusterStatusResponse { nodes: load, shards, workflows } = report.unwrap_or_default();
        let count_shards =
            |role: Role| Shard::all_in(&member.shards).filter(|shard| shard.role() == role).count() as u32;
        let shards = shards.into_iter().map(|shard| BusyShard { node: member.address.clone(), ..shard });
        status.shards.extend(shards);
        status.workflows.extend(workflows);
        status.nodes.push(NodeStatus {
            shards: member.roles().map(|role| (role.name().to_owned(), count_shards(role))).collect(),
            address: member.address,
            release: member.release,
            is_leaving: member.is_leaving,
            error,
            steps_per_second: load.iter().map(|load| load.steps_per_second).sum(),
            limits: load.into_iter().flat_map(|load| load.limits).collect(),
        });
    }
    drop_agreed_limits(&mut status.nodes);
    keep_busiest(status)
}

impl Request for ReportLoad {
    const METHOD: &str = "ReportLoad";
    type Service = Node;
    type Reply = ClusterStatusResponse;

    async fn serve(&self, node: &Arc<Node>) -> Result<ClusterStatusResponse> {
        let recent = node.hot_keys.recent_steps();
        let mut shard_rates = BTreeMap::<_, f64>::new();
        let mut workflow_rates = BTreeMap::<_, f64>::new();
        for entity_id in &recent.samples {
            *shard_rates.entry(entity_id.shard()).or_default() += recent.steps_per_second_each;
            if entity_id.kind == Kind::RUN {
                *workflow_rates.entry(entity_id).or_default() += recent.steps_per_second_each;
            }
        }
        let shards = shard_rates.into_iter().map(|(shard, steps_per_second)| BusyShard {
            role: shard.role().name().to_owned(),
            number: shard.number().into(),
            node: String::new(),
            steps_per_second,
        });
        let registry = node.registry.snapshot();
        let workflows = workflow_rates.into_iter().filter_map(|(entity_id, steps_per_second)| {
            Some(BusyWorkflow {
                namespace: registry.by_key(entity_id.namespace)?.name().to_owned(),
                workflow_id: entity_id.name.clone(),
                shard: entity_id.shard().number().into(),
                steps_per_second,
            })
        });
        let mut limits = Limits::clone(&node.limits);
        let limits = limits.each().into_iter().map(|(name, _, value)| (name.to_owned(), *value as u64));
        let steps_per_second = recent.steps_per_second_each * recent.samples.len() as f64;
        Ok(keep_busiest(ClusterStatusResponse {
            nodes: vec![NodeStatus { steps_per_second, limits: limits.collect(), ..Default::default() }],
            shards: shards.collect(),
            workflows: workflows.collect(),
        }))
    }
}

fn keep_busiest(mut status: ClusterStatusResponse) -> ClusterStatusResponse {
    status.shards.sort_by(|a, b| b.steps_per_second.total_cmp(&a.steps_per_second));
    status.shards.truncate(BUSIEST);
    status.workflows.sort_by(|a, b| b.steps_per_second.total_cmp(&a.steps_per_second));
    status.workflows.truncate(BUSIEST);
    status
}

/// A node that did not answer has no limits, and so disagrees with nobody.
fn drop_agreed_limits(nodes: &mut [NodeStatus]) {
    let mut values = BTreeMap::<String, BTreeSet<u64>>::new();
    for (name, value) in nodes.iter().flat_map(|node| &node.limits) {
        values.entry(name.clone()).or_default().insert(*value);
    }
    for node in nodes {
        node.limits.retain(|name, _| values[name].len() > 1);
    }
}
