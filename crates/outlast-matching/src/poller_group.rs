//! The pollers that one queue has from one version.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::Time;
use outlast_core::deployment::Version;
use outlast_proto::api::{PollerInfo, WorkerDeploymentOptions, WorkerVersioningMode};
use tokio::time::Instant;

use crate::{Outcome, POLLER_MEMORY, Poller, UNLIMITED_RATE};

/// Further identities are served, but not listed.
const IDENTITIES_MAX: usize = 1000;

pub struct PollerGroup<D: Send + 'static> {
    pub version: Option<Version>,
    /// By number, so the poller that has waited longest comes first.
    pub pollers: BTreeMap<u64, Poller<D>>,
    /// When a poll last began or ended.
    pub polled_at: Option<Instant>,
    /// By identity.
    last_polls: BTreeMap<String, LastPoll>,
}

/// A worker's latest poll.
pub struct LastPoll {
    pub at: Time,
    pub rate: Option<f64>,
}

impl LastPoll {
    fn is_recent(&self, now: Time) -> bool {
        now - self.at < POLLER_MEMORY
    }
}

impl<D: Send> PollerGroup<D> {
    pub fn new(version: Option<Version>) -> Self {
        Self { version, pollers: BTreeMap::new(), polled_at: None, last_polls: BTreeMap::new() }
    }

    pub fn add(&mut self, poller: Poller<D>) {
        self.polled_at = Some(Instant::now());
        self.remember(&poller.poll.identity, LastPoll { at: poller.poll.now, rate: poller.poll.rate });
        self.pollers.insert(poller.number, poller);
    }

    pub fn remember(&mut self, identity: &str, latest: LastPoll) {
        if let Some(last) = self.last_polls.get_mut(identity) {
            *last = latest;
            return;
        }
        self.last_polls.retain(|_, last| last.is_recent(latest.at));
        if self.last_polls.len() < IDENTITIES_MAX {
            self.last_polls.insert(identity.to_owned(), latest);
        }
    }

    pub fn take_last_polls(&mut self) -> Vec<(String, LastPoll)> {
        std::mem::take(&mut self.last_polls).into_iter().collect()
    }

    pub fn remove(&mut self, number: u64) -> Option<Poller<D>> {
        let poller = self.pollers.remove(&number)?;
        self.polled_at = Some(Instant::now());
        Some(poller)
    }

    pub fn has_poller(&mut self) -> bool {
        self.longest_waiting().is_some()
    }

    pub fn take_longest_waiting(&mut self) -> Option<Poller<D>> {
        let number = self.longest_waiting()?;
        self.remove(number)
    }

    /// Takes up to `count` pollers, those first that have waited longest. Gives how many there were.
    pub fn send_away(&mut self, count: usize, outcome: impl Fn() -> Outcome<D>) -> usize {
        let mut sent = 0;
        while sent < count
            && let Some(poller) = self.take_longest_waiting()
        {
            poller.send_away(outcome());
            sent += 1;
        }
        sent
    }

    /// The number of the first poller whose poll is still open. Drops those before it.
    fn longest_waiting(&mut self) -> Option<u64> {
        while let Some(first) = self.pollers.first_entry() {
            if !first.get().has_ended() {
                return Some(*first.key());
            }
            first.remove();
        }
        None
    }

    /// The time since the last poll. It is zero while a poll is open.
    pub fn idle(&self) -> Option<Duration> {
        if self.pollers.is_empty() { self.polled_at.map(|at| at.elapsed()) } else { Some(Duration::ZERO) }
    }

    pub fn was_polled_within(&self, period: Duration) -> bool {
        !self.pollers.is_empty() || self.idle().is_some_and(|idle| idle < period)
    }

    pub fn recent_pollers(&self, now: Time) -> impl Iterator<Item = PollerInfo> {
        let recent = self.last_polls.iter().filter(move |(_, last)| last.is_recent(now));
        recent.map(|(identity, last)| PollerInfo {
            identity: identity.clone(),
            last_access_time: last.at.wire(),
            rate_per_second: last.rate.unwrap_or(UNLIMITED_RATE),
            deployment_options: self.version.clone().map(|Version { deployment_name, build_id }| {
                let worker_versioning_mode = WorkerVersioningMode::Versioned.into();
                WorkerDeploymentOptions { deployment_name, build_id, worker_versioning_mode }
            }),
            ..Default::default()
        })
    }
}
