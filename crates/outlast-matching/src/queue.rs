//! One task queue's pollers, and their pairing with its tasks.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use outlast_core::{Ticket, Time};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::window::Window;
use crate::{MEMORY, Poll, Poller};

const IDENTITIES_MAX: usize = 1000;

pub struct Queue<D> {
    pub window: Window,
    /// Longest waiting first.
    pollers: BTreeMap<u64, Poller<D>>,
    /// Callers who each want the next poller.
    claimants: VecDeque<oneshot::Sender<Poller<D>>>,
    polled_at: Option<Instant>,
    identities: BTreeMap<String, Time>,
}

impl<D> Default for Queue<D> {
    fn default() -> Self {
        let (window, pollers, claimants, identities) = Default::default();
        Self { window, pollers, claimants, identities, polled_at: None }
    }
}

impl<D> Queue<D> {
    pub fn add_poller(&mut self, poller: Poller<D>) {
        let Poll { identity, now, .. } = &poller.poll;
        self.polled_at = Some(Instant::now());
        if let Some(last) = self.identities.get_mut(identity) {
            *last = *now;
        } else {
            self.identities.retain(|_, last| *now - *last < MEMORY);
            self.identities
                .extend((self.identities.len() < IDENTITIES_MAX).then(|| (identity.clone(), *now)));
        }
        self.pollers.insert(poller.number, poller);
    }

    pub fn remove_poller(&mut self, number: u64) {
        if self.pollers.remove(&number).is_some() {
            self.polled_at = Some(Instant::now());
        }
    }

    pub fn end_polls(&mut self, ends: impl Fn(&Poll) -> bool) {
        self.pollers.retain(|_, poller| !ends(&poller.poll));
    }

    /// Its only worker has gone for good.
    pub fn abandon(&mut self) {
        self.pollers.clear();
        self.polled_at = None;
    }

    pub fn add_claimant(&mut self, claimant: oneshot::Sender<Poller<D>>) {
        self.claimants.retain(|waiting| !waiting.is_closed());
        self.claimants.push_back(claimant);
    }

    pub fn claim(&mut self) -> Option<Poller<D>> {
        self.window.is_drained().then(|| self.next_poller())?
    }

    fn next_poller(&mut self) -> Option<Poller<D>> {
        let live =
            std::iter::from_fn(|| self.pollers.pop_first()).find(|(_, poller)| !poller.reply.is_closed())?;
        self.polled_at = Some(Instant::now());
        Some(live.1)
    }

    /// Serves claimants first.
    pub fn next_pair(&mut self) -> Option<(Ticket, Poller<D>)> {
        while !self.claimants.is_empty() {
            let poller = self.next_poller()?;
            if let Err(poller) = self.claimants.pop_front()?.send(poller) {
                self.pollers.insert(poller.number, poller);
            }
        }
        let poller = self.window.has_ticket().then(|| self.next_poller())??;
        Some((self.window.take()?, poller))
    }

    /// How many rows to read, if pollers wait while the store may hold more.
    pub fn begin_reload(&mut self) -> Option<usize> {
        (!self.pollers.is_empty()).then(|| self.window.begin_reload())?
    }

    pub fn was_polled_within(&self, period: Duration) -> bool {
        !self.pollers.is_empty() || self.polled_at.is_some_and(|at| at.elapsed() < period)
    }

    pub fn recent_pollers(&self, now: Time) -> Vec<(String, Time)> {
        let recent = self.identities.iter().filter(|(_, last)| now - **last < MEMORY);
        recent.map(|(identity, last)| (identity.clone(), *last)).collect()
    }

    pub fn is_in_use(&self) -> bool {
        self.was_polled_within(MEMORY)
            || self.window.is_busy()
            || self.claimants.iter().any(|it| !it.is_closed())
    }
}
