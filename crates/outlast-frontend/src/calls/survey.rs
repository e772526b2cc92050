//! A namespace's task queues, gathered from every node, for `outlast explain` and the web pages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use outlast_cluster::Request;
use outlast_core::queue::WHOLE_QUEUE;
use outlast_core::{NamespaceKey, QueueId, Result, Role};
use outlast_history::Node;
use outlast_proto::api::TaskQueueType;
use outlast_proto::own::{SurveyRequest, SurveyResponse, SurveyedPollerGroup, SurveyedQueue};

use crate::call::Call;
use crate::components::Components;
use crate::method::{Access, Class, Meaning, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;
use crate::schema::{Polled, PolledQueues};

pub fn declare(routes: &mut Routes) {
    routes
        .add(survey, Routing::AnyNode, Access::Read, Class::Other, Waits::Never, Standby::PreferActive)
        .with_fields(&[(Meaning::Namespace, &[1])]);
}

pub fn register_requests(components: &Arc<Components>) {
    let node = &components.engine.node;
    node.cluster.register::<PolledQueues>(node);
}

impl Request for PolledQueues {
    const METHOD: &str = "PolledQueues";
    type Service = Node;
    type Reply = Polled;

    async fn serve(&self, node: &Arc<Node>) -> Result<Polled> {
        let mut polled = Polled::default();
        for (id, is_sticky, idle) in node.matching.polled(NamespaceKey(self.namespace)) {
            if is_sticky {
                polled.sticky.push(id.name);
            } else if let Some(idle) = idle {
                let poller_groups = node.matching.idle_by_version(&id).into_iter();
                let poller_groups = poller_groups
                    .map(|(version, idle)| SurveyedPollerGroup { version, idle_ms: millis(idle) })
                    .collect();
                polled.normal.push(SurveyedQueue {
                    idle_ms: Some(millis(idle)),
                    poller_groups,
                    ..empty_queue(id)
                });
            }
        }
        Ok(polled)
    }
}

fn millis(idle: Duration) -> u64 {
    idle.as_micros().div_ceil(1000) as u64
}

fn empty_queue(QueueId { name, kind, .. }: QueueId) -> SurveyedQueue {
    SurveyedQueue { name, kind: kind.into(), ..Default::default() }
}

async fn survey(call: Call, request: SurveyRequest) -> Result<SurveyResponse> {
    let namespace = call.namespace_key(&request.namespace)?;
    let node = call.node();
    let question = PolledQueues { namespace: namespace.0 };
    let mut queues = BTreeMap::new();
    let mut sticky = BTreeSet::new();
    // A node that is left out would make its queues seem to have no worker.
    for polled in node.cluster.ask_all_with(Role::Matching, &question).await? {
        let normal = polled.normal.into_iter().filter(|queue| queue.kind() != TaskQueueType::Nexus);
        queues.extend(normal.map(|queue| ((queue.name.clone(), queue.kind()), queue)));
        sticky.extend(polled.sticky);
    }
    let in_use = if request.counts_work { call.dispatcher().queues_in_use().await? } else { Vec::new() };
    for id in in_use {
        if id.namespace == namespace && !sticky.contains(&id.name) {
            let sizes = node.matching.backlog_size(&id, node.world.now()).await?;
            let running = match id.kind {
                TaskQueueType::Activity => {
                    call.dispatcher().permits_taken(&id, vec![WHOLE_QUEUE.to_owned()]).await?[0]
                }
                _ => 0,
            };
            let pin = node
                .registry
                .snapshot()
                .by_key(namespace)
                .and_then(|it| it.deployments().pinned_to(&id).cloned());
            // Each version queue of a queue adds to it.
            let queue = queues.entry((id.name.clone(), id.kind)).or_insert_with(|| empty_queue(id));
            queue.backlog += sizes.iter().map(|size| size.count).sum::<u64>();
            queue.running += running;
            queue.pins.extend(pin);
            let oldest = sizes.iter().map(|size| size.oldest).chain(queue.oldest.map(Into::into));
            queue.oldest = oldest.min().and_then(|oldest| oldest.wire());
        }
    }
    let limit = |limit: usize| limit.try_into().unwrap_or(i64::MAX);
    Ok(SurveyResponse {
        now: node.world.now().wire(),
        history_events_max: limit(node.limits.history_events),
        history_bytes_max: limit(node.limits.history_bytes),
        queues: queues.into_values().collect(),
    })
}
