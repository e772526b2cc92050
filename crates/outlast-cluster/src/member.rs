//! A node's life in a cluster: it joins, renews its lease, hands over slots, buries the dead, and leaves.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outlast_core::{Error, Result, Slots};
use outlast_store::{Leases, NodeId, Roll};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::probe::Vigil;
use crate::rollback::LastLease;
use crate::roster::{Node, Roster};
use crate::tenure::Tenure;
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
        while let Some(node) = self.tenant().map(|tenant| tenant.entropy() as NodeId & NodeId::MAX) {
            if let Err(error) = membership.leases().take(node, membership.term).await {
                tracing::error!(%error, "cannot take a lease");
                sleep(membership.term / RENEWALS_PER_TERM).await;
                continue;
            }
            *self.tenure.write() = Tenure::new(node, Slots::none());
            let database = match within(membership.term, self.inspect(membership, node, last_lease)).await {
                Ok(database) => database,
                Err(error) => {
                    tracing::error!(%error, "cannot join the cluster");
                    sleep(membership.term / RENEWALS_PER_TERM).await;
                    continue;
                }
            };
            // What was read before may have come from another database.
            self.vacate().await;
            let (suspects, suspected) = watch::channel(Vec::new());
            let views = self.view.subscribe();
            tokio::select! {
                biased;
                () = self.keep_lease(membership, node, &database, suspects) => {}
                _ = self.keep_slots(membership, node, views) => {}
                _ = self.bury(membership, suspected) => {}
            }
            *self.tenure.write() = Tenure::new(node, Slots::none());
            self.vacate().await;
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
                let roll = leases.renew(node, term, known_version).await?;
                leases.identity().await.map(|identity| roll.filter(|_| identity == database))
            };
            let roll = match within(term, renewal).await {
                Ok(Some(roll)) if roll.version >= highest_version => roll,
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
            if roll.version != known_version
                && let Err(error) = within(term, self.read_roster(membership, &roll)).await
            {
                // To go on renewing would keep slots that it cannot serve.
                let gives_way = blind_since.get_or_insert(asked_at).elapsed() > term;
                if gives_way {
                    tracing::error!(%error, "this node cannot read the database, so it lets its lease lapse");
                }
                sleep(if gives_way { 2 * term } else { 2 * RETRY }).await;
                steady_since = Instant::now();
                continue;
            }
            (known_version, highest_version, blind_since) = (roll.version, roll.version, None);
            if self.view().roster.database != database {
                return;
            }
            match self.has_node(node) {
                false if has_joined => return,
                is_listed => has_joined = is_listed,
            }
            if has_joined {
                let was_in_touch = self.is_in_touch();
                // The margin is for clocks that run at different rates.
                self.tenure.write().renew(asked_at, asked_by_clock, term * 9 / 10);
                if !was_in_touch {
                    steady_since = asked_at;
                    self.reconsider();
                }
            }
            // After an outage of the database every lease has lapsed, and each gets time to be renewed.
            if steady_since.elapsed() >= term * 2 / RENEWALS_PER_TERM {
                let listed = self.view().fates.keys().copied().collect::<Vec<_>>();
                let unleased =
                    listed.into_iter().filter(|id| !roll.live.contains(id) && !roll.lapsed.contains(id));
                suspects.send_replace(unleased.chain(roll.lapsed.clone()).filter(|id| *id != node).collect());
            }
            _ = timeout(term / RENEWALS_PER_TERM, self.nudge.notified()).await;
        }
    }

    async fn read_roster(&self, membership: &Membership, roll: &Roll) -> Result<()> {
        let roster = Roster::decode(roll.roster.as_deref().unwrap_or_default()).map_err(Error::damaged)?;
        if !roster.nodes.is_empty() {
            membership.link.use_credentials(&roster.credentials)?;
        }
        self.refresh().await?;
        self.adopt(roll.version, roster);
        Ok(())
    }

    fn adopt(&self, version: i64, roster: Roster) {
        let old = self.view();
        let fate = |node: &Node| (node.id, old.fates.get(&node.id).cloned().unwrap_or_default());
        let new = Arc::new(View { version, fates: roster.nodes.iter().map(fate).collect(), roster });
        self.view.send_replace(new.clone());
        for (id, fate) in old.fates.iter().chain(&new.fates) {
            let node = new.roster.node(*id);
            if node.is_none() {
                fate.gone.cancel();
            }
            if node.is_none_or(|node| node.is_leaving) {
                fate.leaving.cancel();
            }
        }
        if new.roster.nodes != old.roster.nodes {
            self.reconsider();
        }
    }

    /// Keeps this node's entry in the roster, and the slots that it serves, true to each other.
    async fn keep_slots(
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
            let mut roster = view.roster.clone();
            if let Some(entry) = roster.node_mut(node) {
                // Most versions change nothing that bears on this node, and there are many slots to judge.
                let case = ((view.roster.candidates(), view.roster.rollback), entry.slots.clone());
                let kept =
                    if settled.as_ref() == Some(&case) { self.held() } else { view.roster.kept_by(entry) };
                settled = Some((case.0, kept.bitmap().to_vec()));
                (entry.slots, entry.is_leaving) = (kept.bitmap().to_vec(), is_leaving);
                self.hold(kept).await;
            } else if !is_reachable && !roster.nodes.is_empty() {
                is_reachable = self.probe(membership, &roster.nodes, &mut vigil).await;
                continue;
            } else {
                self.obstacle.lock().take();
                if roster.nodes.is_empty() {
                    roster.credentials = membership.link.new_credentials();
                }
                roster.nodes.push(Node::new(node, &membership.address, &membership.roles));
            }
            if roster == view.roster && roster.is_guard_due_from(node) {
                if let Err(error) = self.guard(roster.rollback()).await {
                    tracing::error!(%error, "cannot record that the database has gone back");
                    sleep(2 * RETRY).await;
                    continue;
                }
                roster.rollback = None;
            }
            if roster != view.roster {
                self.swap(membership, view.version, roster).await;
                continue;
            }
            tokio::select! {
                biased;
                _ = views.changed() => {}
                () = self.leaving.cancelled(), if !is_leaving => {}
            }
        }
    }

    async fn hold(&self, slots: Slots) {
        let old = std::mem::replace(&mut self.tenure.write().slots, slots.clone());
        if old != slots {
            self.reconsider();
        }
        if old.bitmap().iter().zip(slots.bitmap()).any(|(old, new)| old & !new != 0) {
            self.vacate().await;
        }
    }

    async fn bury(&self, membership: &Membership, mut suspects: watch::Receiver<Vec<NodeId>>) -> Infallible {
        loop {
            _ = suspects.changed().await;
            let suspects = suspects.borrow_and_update().clone();
            for node in suspects {
                if membership.leases().revoke(node, true).await == Ok(true)
                    && let Some(address) = self.view().roster.node(node).map(|node| node.address.clone())
                {
                    tracing::warn!(?address, "a node has gone silent, so its slots go to the others");
                    self.amend(membership, |roster| roster.nodes.retain(|it| it.id != node)).await;
                }
            }
        }
    }

    /// Returns whether the change was made. Either way the view has moved on, if the store answers.
    async fn swap(&self, membership: &Membership, version: i64, mut roster: Roster) -> bool {
        roster.assign_free_slots();
        let Ok(is_made) = membership.leases().swap_roster(version, roster.encode_to_vec()).await else {
            sleep(RETRY).await;
            return false;
        };
        if self.catch_up(version + 1).await.is_ok() && is_made {
            // Those that are slow to answer will read it by themselves.
            _ = timeout(RETRY, join_all(roster.nodes.iter().map(|node| self.ping(node.id)))).await;
        }
        is_made
    }

    /// Gives the version that has the change.
    async fn amend(&self, membership: &Membership, change: impl Fn(&mut Roster)) -> i64 {
        loop {
            let view = self.view();
            let mut roster = view.roster.clone();
            change(&mut roster);
            if self.swap(membership, view.version, roster).await {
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

    /// Returns when the other nodes have all the slots that they can take.
    pub async fn hand_over(&self) {
        self.leaving.cancel();
        let is_done = |view: &Arc<View>| match view.roster.node(self.id()) {
            Some(node) => node.is_leaving && view.roster.kept_by(node).bitmap() == node.slots,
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
        self.tenure.write().slots = Slots::none();
        while let Some(Roll { version, roster, .. }) = leases.renew(node, membership.term, -1).await? {
            let mut roster = Roster::decode(&*roster.unwrap_or_default()).map_err(Error::damaged)?;
            roster.nodes.retain(|it| it.id != node);
            roster.assign_free_slots();
            if leases.swap_roster(version, roster.encode_to_vec()).await? {
                self.adopt(version + 1, roster.clone());
                leases.revoke(node, false).await?;
                _ = timeout(RETRY, join_all(roster.nodes.iter().map(|node| self.ping(node.id)))).await;
                break;
            }
        }
        Ok(())
    }

    async fn refresh(&self) -> Result<()> {
        let Some(tenant) = self.tenant() else { return Ok(()) };
        tenant.refresh().await
    }

    async fn guard(&self, rollback: Rollback) -> Result<()> {
        self.tenant().ok_or_else(|| Error::Unavailable("the node has stopped".into()))?.guard(rollback).await
    }

    fn reconsider(&self) {
        self.tenant().into_iter().for_each(|tenant| tenant.reconsider());
    }

    async fn vacate(&self) {
        if let Some(tenant) = self.tenant() {
            tenant.vacate().await;
        }
    }
}
