//! The pollers that one queue has from one version.

use std::collections::BTreeMap;
use std::time::Duration;

use outlast_core::Time;
use outlast_core::deployment::Version;
use outlast_proto::api::{PollerInfo, WorkerDeploymentOptions, WorkerVersioningMode};
use tokio::time::Instant;

use crate::{MEMORY, Poll, Poller, UNLIMITED_RATE};

const IDENTITIES_MAX: usize = 1000;

pub struct PollerGroup<D: Send + 'static> {
    pub version: Option<Version>,
    /// Longest waiting first.
    pub pollers: BTreeMap<u64, Poller<D>>,
    pub polled_at: Option<Instant>,
    /// When each last polled, and the rate that it asked for.
    identities: BTreeMap<String, (Time, Option<f64>)>,
}

impl<D: Send> PollerGroup<D> {
    pub fn new(version: Option<Version>) -> Self {
        Self { version, pollers: BTreeMap::new(), polled_at: None, identities: BTreeMap::new() }
    }

    pub fn add(&mut self, poller: Poller<D>) {
        let Poll { identity, now, rate, .. } = &poller.poll;
        self.polled_at = Some(Instant::now());
        if let Some(last) = self.identities.get_mut(identity) {
            *last = (*now, *rate);
        } else {
            self.identities.retain(|_, (last, _)| *now - *last < MEMORY);
            self.identities
                .extend((self.identities.len() < IDENTITIES_MAX).then(|| (identity.clone(), (*now, *rate))));
        }
        self.pollers.insert(poller.number, poller);
    }

    pub fn remove(&mut self, number: u64) -> Option<Poller<D>> {
        self.pollers.remove(&number).inspect(|_| self.polled_at = Some(Instant::now()))
    }

    /// The number of the poller that has waited longest.
    pub fn first(&mut self) -> Option<u64> {
        while let Some(first) = self.pollers.first_entry().filter(|first| first.get().reply.is_closed()) {
            first.remove();
        }
        self.pollers.keys().next().copied()
    }

    /// How long it has been without a poll.
    pub fn idle(&self) -> Option<Duration> {
        if self.pollers.is_empty() { self.polled_at.map(|at| at.elapsed()) } else { Some(Duration::ZERO) }
    }

    pub fn was_polled_within(&self, period: Duration) -> bool {
        !self.pollers.is_empty() || self.idle().is_some_and(|idle| idle < period)
    }

    pub fn recent(&self, now: Time) -> impl Iterator<Item = PollerInfo> {
        let recent = self.identities.iter().filter(move |(_, (last, _))| now - *last < MEMORY);
        recent.map(|(identity, (last, rate))| PollerInfo {
            identity: identity.clone(),
            last_access_time: last.wire(),
            rate_per_second: rate.unwrap_or(UNLIMITED_RATE),
            deployment_options: self.version.clone().map(|Version { deployment_name, build_id }| {
                let worker_versioning_mode = WorkerVersioningMode::Versioned.into();
                WorkerDeploymentOptions { deployment_name, build_id, worker_versioning_mode }
            }),
            ..Default::default()
        })
    }
}
