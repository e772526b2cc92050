//! Puts a node's parts and services together, and starts them.

use std::sync::{Arc, Weak};

use outlast_cluster::Cluster;
use outlast_core::Result;
use outlast_store::Store;

use crate::dispatch::Dispatcher;
use crate::host::{Entities, purge};
use crate::imports::Imports;
use crate::namespaces::Namespaces;
use crate::node::{Node, Options};
use crate::schedules::Schedules;
use crate::standalones::Standalones;
use crate::workflows::{Outside, Workflows};
use crate::world::World;

/// Every service, on one store.
#[derive(Clone)]
pub struct Engine {
    pub node: Arc<Node>,
    pub entities: Arc<Entities>,
    pub dispatcher: Arc<Dispatcher>,
    pub namespaces: Arc<Namespaces>,
    pub workflows: Arc<Workflows>,
    pub schedules: Arc<Schedules>,
    pub standalones: Arc<Standalones>,
    pub imports: Arc<Imports>,
}

impl Engine {
    /// No entity wakes until [`Self::start`], so that more services can register first.
    /// Without `outside`, no Nexus call or callback may go to a URL.
    pub async fn open(
        store: Arc<Store>,
        cluster: Arc<Cluster>,
        world: Arc<dyn World>,
        outside: Option<Arc<dyn Outside>>,
        options: Options,
    ) -> Result<Self> {
        let lending_rate_min = options.lending_rate_min;
        let node = Node::open(store, cluster, world, options).await?;
        crate::cluster_status::register_requests(&node);
        let entities = Entities::new(&node);
        purge::register_requests(&entities);
        let dispatcher = Dispatcher::new(&node, lending_rate_min);

        // Schedules start workflows, and workflows report their ends to schedules.
        let schedules = Arc::new_cyclic(|schedules: &Weak<Schedules>| {
            let workflows = Workflows::new(&node, &dispatcher, schedules.clone(), outside);
            Schedules::new(&node, Arc::new(workflows))
        });
        let workflows = schedules.workflows().clone();
        let standalones = Arc::new(Standalones::new(&node, &dispatcher));
        let imports = Arc::new(Imports::new(&node, &workflows));
        let namespaces = Arc::new(Namespaces::new(&node, &entities));

        entities.register(&workflows);
        entities.register(&schedules);
        entities.register(&standalones);
        entities.register(&imports);
        entities.register(&namespaces);
        dispatcher.set_owners(&workflows, &standalones);
        Ok(Self { node, entities, dispatcher, namespaces, workflows, schedules, standalones, imports })
    }

    /// Joins the cluster, and gives a new store the namespace `default`. Returns when the node may take
    /// calls from clients.
    pub async fn start(&self) -> Result<()> {
        // Joining moves the shard map's version, so the other nodes will know what this one has read by now.
        let is_store_new = self.node.registry.snapshot().iter().next().is_none();
        self.start_loops();
        self.node.cluster.await_touch().await?;
        if is_store_new {
            self.namespaces.register_default().await?;
        }
        Ok(())
    }

    /// The first part of [`Self::start`]: begins to join the cluster, and to wake entities.
    pub fn start_loops(&self) {
        let Node { supervisor, cluster, timers, matching, world, .. } = &*self.node;
        supervisor.spawn_vital("the lease loop", cluster.clone().run());
        supervisor.spawn_vital("the timer loop", timers.clone().run(self.entities.clone()));
        if let Some(clock) = world.skipping_clock() {
            let timers = timers.clone();
            let jumps = clock.clone().run(matching.clone(), move || timers.invalidate());
            supervisor.spawn_vital("the skipping clock", jumps);
        }
    }
}
