//! Which shards and ids are busiest, from a sample of recent steps.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outlast_cluster::Request;
use outlast_core::shard::mix;
use outlast_core::{EntityId, Kind, Limits, Result, Role, Shard};
use outlast_proto::own::{BusyShard, BusyWorkflow, ClusterStatusResponse, NodeStatus};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::Instant;

use super::Shared;

const STEPS_PER_SAMPLE: u64 = 8;
const SAMPLES_MAX: usize = 2048;
const PERIOD: Duration = Duration::from_secs(60);
const BUSIEST: usize = 10;

#[derive(Default)]
pub struct HotKeys {
    steps: AtomicU64,
    samples: Mutex<VecDeque<(Instant, EntityId)>>,
}

impl HotKeys {
    pub fn note(&self, entity_id: &EntityId) {
        // A fixed stride could fall in step with a workload.
        if mix(self.steps.fetch_add(1, Relaxed)).is_multiple_of(STEPS_PER_SAMPLE) {
            let mut samples = self.samples.lock();
            if samples.len() == SAMPLES_MAX {
                samples.pop_front();
            }
            samples.push_back((Instant::now(), entity_id.clone()));
        }
    }
}

#[derive(Message)]
pub struct Survey {}

impl Request for Survey {
    const METHOD: &str = "Survey";
    type Service = Shared;
    type Reply = ClusterStatusResponse;

    async fn serve(&self, shared: &Arc<Shared>) -> Result<ClusterStatusResponse> {
        let mut samples = shared.hot_keys.samples.lock().clone();
        samples.retain(|(at, _)| at.elapsed() < PERIOD);
        let period = samples.front().map_or(PERIOD, |(at, _)| at.elapsed().max(Duration::from_secs(1)));
        let each = STEPS_PER_SAMPLE as f64 / period.as_secs_f64();
        let (mut shards, mut workflows) = (BTreeMap::<_, f64>::new(), BTreeMap::<_, f64>::new());
        for (_, entity_id) in &samples {
            *shards.entry(entity_id.shard()).or_default() += each;
            if entity_id.kind == Kind::RUN {
                *workflows.entry(entity_id).or_default() += each;
            }
        }
        let shards = shards.into_iter().map(|(shard, steps_per_second)| {
            let (role, number) = (shard.role().name().to_owned(), shard.number().into());
            BusyShard { role, number, node: String::new(), steps_per_second }
        });
        let registry = shared.registry();
        let workflows = workflows.into_iter().filter_map(|(entity_id, steps_per_second)| {
            let namespace = registry.by_key(entity_id.namespace)?.name().to_owned();
            let shard = entity_id.shard().number().into();
            Some(BusyWorkflow { namespace, workflow_id: entity_id.name.clone(), shard, steps_per_second })
        });
        let mut limits = Limits::clone(&shared.limits);
        let limits = limits.each().into_iter().map(|(name, _, value)| (name.to_owned(), *value as u64));
        let steps_per_second = each * samples.len() as f64;
        let nodes = vec![NodeStatus { steps_per_second, limits: limits.collect(), ..Default::default() }];
        Ok(busiest(ClusterStatusResponse { nodes, shards: shards.collect(), workflows: workflows.collect() }))
    }
}

fn busiest(mut status: ClusterStatusResponse) -> ClusterStatusResponse {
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

impl Shared {
    pub async fn cluster_status(&self) -> ClusterStatusResponse {
        let (mut status, mut nodes) = (ClusterStatusResponse::default(), self.cluster.nodes());
        nodes.sort_by(|a, b| a.address.cmp(&b.address));
        let surveys = self.cluster.ask_each(&Vec::from_iter(nodes.iter().map(|it| it.id)), &Survey {}).await;
        for (node, survey) in nodes.into_iter().zip(surveys) {
            let error = survey.as_ref().err().map(ToString::to_string).unwrap_or_default();
            let survey = survey.unwrap_or_default();
            let count =
                |role: Role| Shard::all_in(&node.shards).filter(|shard| shard.role() == role).count() as u32;
            status
                .shards
                .extend(survey.shards.into_iter().map(|it| BusyShard { node: node.address.clone(), ..it }));
            status.workflows.extend(survey.workflows);
            status.nodes.push(NodeStatus {
                shards: node.roles().map(|role| (role.name().to_owned(), count(role))).collect(),
                address: node.address,
                release: node.release,
                is_leaving: node.is_leaving,
                error,
                steps_per_second: survey.nodes.iter().map(|it| it.steps_per_second).sum(),
                limits: survey.nodes.into_iter().flat_map(|it| it.limits).collect(),
            });
        }
        drop_agreed_limits(&mut status.nodes);
        busiest(status)
    }
}
