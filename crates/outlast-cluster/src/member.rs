//! A node's life in a cluster: it joins, renews its lease, hands over shards, buries the dead, and leaves.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_core::{Error, Result, Shards};
use outlast_store::{LeaseStatus, Leases, NodeId};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::lease::Lease;
use crate::probe::Vigil;
use crate::rollback::LastLease;
use crate::shard_map::{Node, ShardMap};
use crate::{Cluster, Membership, Rollback, View};

const RENEWALS_PER_TERM: u32 = 5;
pub(crate) const RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn within<T, E: Into<Error>>(
    term: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    timeout(term, work)
        .await
        .map_err(|_| Error::Unavailable("it does not answer".into()))?
        .map_err(Into::into)
}

impl Membership {
    pub(crate) fn leases(&self) -> &dyn Leases {
        self.store.leases().expect("a cluster's store has leases")
    }
}

impl Cluster {
    /// Takes part until it is dropped. A node that was taken for dead forgets all, and joins as a new one.
    pub async fn run(self: Arc<Self>) {
        let Some(membership) = &self.membership else { return };
        let mut last_lease = None;
        while let Some(node) =
            self.shard_listener().map(|shard_listener| shard_listener.entropy() as NodeId & NodeId::MAX)
        {
            if let Err(error) = membership.leases().take(node, membership.term).await {
                tracing::error!(%error, "cannot take a lease");
                sleep(membership.term / RENEWALS_PER_TERM).await;
                continue;
            }
            *self.lease.write() = Lease::new(node, Shards::none());
            let database = match within(membership.term, self.inspect(membership, node, last_lease)).await {
                Ok(database) => database,
                Err(error) => {
                    tracing::error!(%error, "cannot join the cluster");
                    sleep(membership.term / RENEWALS_PER_TERM).await;
                    continue;
                }
            };
            // What was read before may have come from another database.
            self.unload().await;
            let (suspects, suspected) = watch::channel(Vec::new());
            let views = self.view.subscribe();
            tokio::select! {
                biased;
                () = self.keep_lease(membership, node, &database, suspects) => {}
                _ = self.keep_shards(membership, node, views) => {}
                _ = self.evict_dead_nodes(membership, suspected) => {}
            }
            *self.lease.write() = Lease::new(node, Shards::none());
            self.unload().await;
            if self.leaving.is_cancelled() {
                return;
            }
            tracing::warn!("this node has lost its lease, and joins the cluster afresh");
            last_lease = Some(LastLease::of(membership, node).await);
        }
    }

    /// Returns when the lease is lost, or the database may have gone back. It waits for nothing but the store.
    async fn keep_lease(
        &self,
        membership: &Membership,
        node: NodeId,
        database: &str,
        suspects: watch::Sender<Vec<NodeId>>,
    ) {
        let (term, leases) = (membership.term, membership.leases());
        let (mut known_version, mut highest_version) = (-1, -1);
        let (mut steady_since, mut blind_since, mut has_joined) = (Instant::now(), None, false);
        loop {
            let (asked_at, asked_by_clock) = (Instant::now(), (membership.clock)());
            let renewal = async {
                let lease_status = leases.renew(node, term, known_version).await?;
                leases.identity().await.map(|identity| lease_status.filter(|_| identity == database))
            };
            let lease_status = match within(term, renewal).await {
                Ok(Some(lease_status)) if lease_status.version >= highest_version => lease_status,
                Ok(_) => return,
                Err(error) => {
                    if self.is_in_touch() {
                        tracing::warn!(%error, "cannot renew this node's lease in the database");
                    }
                    sleep(2 * RETRY).await;
                    // A database that comes back without its last commits gives their versions out again.
                    (steady_since, known_version) = (Instant::now(), -1);
                    continue;
                }
            };
            if lease_status.version != known_version
                && let Err(error) = within(term, self.read_shard_map(membership, &lease_status)).await
            {
                // To go on renewing would keep shards that it cannot serve.
                let gives_way = blind_since.get_or_insert(asked_at).elapsed() > term;
                if gives_way {
                    tracing::error!(%error, "this node cannot read the database, so it lets its lease lapse");
                }
                sleep(if gives_way { 2 * term } else { 2 * RETRY }).await;
                steady_since = Instant::now();
                continue;
            }
            (known_version, highest_version, blind_since) =
                (lease_status.version, lease_status.version, None);
            if self.view().shard_map.database != database {
                return;
            }
            match self.has_node(node) {
                false if has_joined => return,
                is_listed => has_joined = is_listed,
            }
            if has_joined {
                let was_in_touch = self.is_in_touch();
                // The margin is for clocks that run at different rates.
                self.lease.write().renew(asked_at, asked_by_clock, term * 9 / 10);
                if !was_in_touch {
                    steady_since = asked_at;
                    self.on_rebalance();
                }
            }
            // After an outage of the database every lease has lapsed, and each gets time to be renewed.
            if steady_since.elapsed() >= term * 2 / RENEWALS_PER_TERM {
                let listed = self.view().node_signals.keys().copied().collect::<Vec<_>>();
                let unleased = listed
                    .into_iter()
                    .filter(|id| !lease_status.live.contains(id) && !lease_status.lapsed.contains(id));
                suspects.send_replace(
                    unleased.chain(lease_status.lapsed.clone()).filter(|id| *id != node).collect(),
                );
            }
            _ = timeout(term / RENEWALS_PER_TERM, self.nudge.notified()).await;
        }
    }

    async fn read_shard_map(&self, membership: &Membership, lease_status: &LeaseStatus) -> Result<()> {
        let shard_map = ShardMap::decode(lease_status.shard_map.as_deref().unwrap_or_default())
            .map_err(Error::damaged)?;
        if !shard_map.nodes.is_empty() {
            membership.link.use_credentials(&shard_map.credentials)?;
        }
        self.refresh().await?;
        self.adopt(lease_status.version, shard_map);
        Ok(())
    }

    fn adopt(&self, version: i64, shard_map: ShardMap) {
        let old = self.view();
        let signals = |node: &Node| (node.id, old.node_signals.get(&node.id).cloned().unwrap_or_default());
        let new = Arc::new(View {
            version,
            node_signals: shard_map.nodes.iter().map(signals).collect(),
            shard_map,
        });
        self.view.send_replace(new.clone());
        for (id, signals) in old.node_signals.iter().chain(&new.node_signals) {
            let node = new.shard_map.node(*id);
            if node.is_none() {
                signals.gone.cancel();
            }
            if node.is_none_or(|node| node.is_leaving) {
                signals.leaving.cancel();
            }
        }
        if new.shard_map.nodes != old.shard_map.nodes {
            self.on_rebalance();
        }
    }

    /// Keeps this node's entry in the shard map, and the shards that it serves, true to each other.
    async fn keep_shards(
        &self,
        membership: &Membership,
        node: NodeId,
        mut views: watch::Receiver<Arc<View>>,
    ) -> Infallible {
        // The view may be from before this lease.
        _ = views.changed().await;
        let (mut settled, mut is_reachable, mut vigil) = (None, false, Vigil::default());
        loop {
            let (view, is_leaving) = (views.borrow_and_update().clone(), self.leaving.is_cancelled());
            let mut shard_map = view.shard_map.clone();
            if let Some(entry) = shard_map.node_mut(node) {
                // Most versions change nothing that bears on this node, and there are many shards to judge.
                let case = ((view.shard_map.candidates(), view.shard_map.rollback), entry.shards.clone());
                let kept =
                    if settled.as_ref() == Some(&case) { self.held() } else { view.shard_map.kept_by(entry) };
                settled = Some((case.0, kept.bitmap().to_vec()));
                (entry.shards, entry.is_leaving) = (kept.bitmap().to_vec(), is_leaving);
                self.hold(kept).await;
            } else if !is_reachable && !shard_map.nodes.is_empty() {
                is_reachable = self.probe(membership, &shard_map.nodes, &mut vigil).await;
                continue;
            } else {
                self.obstacle.lock().take();
                if shard_map.nodes.is_empty() {
                    shard_map.credentials = membership.link.new_credentials();
                }
                shard_map.nodes.push(Node::new(node, &membership.address, &membership.roles));
            }
            if shard_map == view.shard_map && shard_map.is_guard_due_from(node) {
                if let Err(error) = self.guard(shard_map.rollback()).await {
                    tracing::error!(%error, "cannot record that the database has gone back");
                    sleep(2 * RETRY).await;
                    continue;
                }
                shard_map.rollback = None;
            }
            if shard_map != view.shard_map {
                self.swap(membership, view.version, shard_map).await;
                continue;
            }
            tokio::select! {
                biased;
                _ = views.changed() => {}
                () = self.leaving.cancelled(), if !is_leaving => {}
            }
        }
    }

    async fn hold(&self, shards: Shards) {
        let old = std::mem::replace(&mut self.lease.write().shards, shards.clone());
        if old != shards {
            self.on_rebalance();
        }
        if old.bitmap().iter().zip(shards.bitmap()).any(|(old, new)| old & !new != 0) {
            self.unload().await;
        }
    }

    async fn evict_dead_nodes(
        &self,
        membership: &Membership,
        mut suspects: watch::Receiver<Vec<NodeId>>,
    ) -> Infallible {
        loop {
            _ = suspects.changed().await;
            let suspects = suspects.borrow_and_update().clone();
            for node in suspects {
                if membership.leases().revoke(node, true).await == Ok(true)
                    && let Some(address) = self.view().shard_map.node(node).map(|node| node.address.clone())
                {
                    tracing::warn!(?address, "a node has gone silent, so its slots go to the others");
                    self.amend(membership, |shard_map| shard_map.nodes.retain(|it| it.id != node)).await;
                }
            }
        }
    }

    /// Returns whether the change was made. Either way the view has moved on, if the store answers.
    async fn swap(&self, membership: &Membership, version: i64, mut shard_map: ShardMap) -> bool {
        shard_map.assign_free_shards();
        let Ok(is_made) = membership.leases().swap_shard_map(version, shard_map.encode_to_vec()).await else {
            sleep(RETRY).await;
            return false;
        };
        if self.catch_up(version + 1).await.is_ok() && is_made {
            // Those that are slow to answer will read it by themselves.
            _ = timeout(RETRY, join_all(shard_map.nodes.iter().map(|node| self.ping(node.id)))).await;
        }
        is_made
    }

    /// Gives the version that has the change.
    async fn amend(&self, membership: &Membership, change: impl Fn(&mut ShardMap)) -> i64 {
        loop {
            let view = self.view();
            let mut shard_map = view.shard_map.clone();
            change(&mut shard_map);
            if self.swap(membership, view.version, shard_map).await {
                return view.version + 1;
            }
        }
    }

    pub(crate) async fn catch_up(&self, version: i64) -> Result<()> {
        if let Some(membership) = self.membership.as_ref().filter(|_| self.view.borrow().version < version) {
            let mut views = self.view.subscribe();
            self.nudge.notify_one();
            let caught_up = timeout(membership.term, views.wait_for(|view| view.version >= version)).await;
            caught_up.map_err(|_| Error::Unavailable("a node cannot reach the database".into()))?.ok();
        }
        Ok(())
    }

    /// Returns when each node has had its tenant refresh, or cannot serve until it has.
    pub async fn announce(&self) {
        let Some(membership) = &self.membership else {
            while self.refresh().await.is_err() {
                sleep(RETRY).await;
            }
            return;
        };
        let version = self.amend(membership, |_| {}).await;
        let reach = async |node: NodeId| {
            while self.has_node(node) && self.ping(node).await.is_err() {
                sleep(RETRY).await;
            }
        };
        let reach_all = async {
            while self.catch_up(version).await.is_err() {}
            join_all(self.nodes().iter().map(|node| reach(node.id))).await
        };
        _ = timeout(membership.term, reach_all).await;
    }

    /// Returns when the other nodes have all the shards that they can take.
    pub async fn hand_over(&self) {
        self.leaving.cancel();
        let is_done = |view: &Arc<View>| match view.shard_map.node(self.id()) {
            Some(node) => node.is_leaving && view.shard_map.kept_by(node).bitmap() == node.shards,
            None => true,
        };
        if !self.is_alone() {
            _ = self.view.subscribe().wait_for(is_done).await;
        }
    }

    /// Spares the others the wait for its lease to lapse. [`Self::run`] must have been dropped.
    pub async fn depart(&self) -> Result<()> {
        let Some(membership) = &self.membership else { return Ok(()) };
        let (leases, node) = (membership.leases(), self.id());
        self.lease.write().shards = Shards::none();
        while let Some(LeaseStatus { version, shard_map, .. }) =
            leases.renew(node, membership.term, -1).await?
        {
            let mut shard_map = ShardMap::decode(&*shard_map.unwrap_or_default()).map_err(Error::damaged)?;
            shard_map.nodes.retain(|it| it.id != node);
            shard_map.assign_free_shards();
            if leases.swap_shard_map(version, shard_map.encode_to_vec()).await? {
                self.adopt(version + 1, shard_map.clone());
                leases.revoke(node, false).await?;
                _ = timeout(RETRY, join_all(shard_map.nodes.iter().map(|node| self.ping(node.id)))).await;
                break;
            }
        }
        Ok(())
    }

    async fn refresh(&self) -> Result<()> {
        let Some(shard_listener) = self.shard_listener() else { return Ok(()) };
        shard_listener.refresh().await
    }

    async fn guard(&self, rollback: Rollback) -> Result<()> {
        self.shard_listener()
            .ok_or_else(|| Error::Unavailable("the node has stopped".into()))?
            .guard(rollback)
            .await
    }

    fn on_rebalance(&self) {
        self.shard_listener().into_iter().for_each(|shard_listener| shard_listener.on_rebalance());
    }

    async fn unload(&self) {
        if let Some(shard_listener) = self.shard_listener() {
            shard_listener.unload().await;
        }
    }
}
