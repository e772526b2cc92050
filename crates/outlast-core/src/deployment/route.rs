//! Which workers get a task.
//!
//! A queue's backlog is split into version queues, and one version serves each. Only a pinned task's version queue
//! names its version, so the rest follow a change of routing without being rewritten.

use std::collections::BTreeMap;

use outlast_proto::api::*;
use uuid::Uuid;

use super::{DeploymentRegistry, Version, dotted, label};
use crate::QueueId;
use crate::namespace::Namespace;
pub use crate::schema::deployment::Route;

/// The workers of one version, or by default those of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct VersionId(pub u64);

impl VersionId {
    pub fn of(version: Option<&Version>) -> Self {
        // The top bit keeps an id apart from the numbers of the unpinned version queues.
        Self(version.map_or(0, |version| digest(&label(version)) | (1 << 63)))
    }
}

/// Stores keep the result, so it must never change.
fn digest(text: &str) -> u64 {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, text.as_bytes()).as_u64_pair().0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VersionQueue(pub u64);

impl VersionQueue {
    pub const MAIN: VersionQueue = VersionQueue(0);
    /// For the workflow ids that fall within the ramp.
    pub const RAMP: VersionQueue = VersionQueue(1);
    /// For the runs that asked to begin on the ramping version.
    pub const TRIAL: VersionQueue = VersionQueue(2);
    pub const UNPINNED: [VersionQueue; 3] = [VersionQueue::MAIN, VersionQueue::RAMP, VersionQueue::TRIAL];

    /// The version queue of the tasks that are pinned to a version. Unversioned workers have the main one.
    pub fn pinned(VersionId(version_id): VersionId) -> Self {
        Self(version_id)
    }
}

/// Who serves each of a queue's unpinned version queues.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Routing([VersionId; VersionQueue::UNPINNED.len()]);

impl Routing {
    pub fn serving(self, VersionQueue(version_queue): VersionQueue) -> VersionId {
        usize::try_from(version_queue)
            .ok()
            .and_then(|index| self.0.get(index).copied())
            .unwrap_or(VersionId(version_queue))
    }
}

/// Where a task waits, and for whom.
pub struct Destination<'a> {
    pub version_queue: VersionQueue,
    pub version: Option<&'a Version>,
}

impl<'a> Destination<'a> {
    pub fn pinned(version: &'a Version) -> Self {
        Self { version_queue: VersionQueue::pinned(VersionId::of(Some(version))), version: Some(version) }
    }

    pub fn version_id(&self) -> VersionId {
        VersionId::of(self.version)
    }
}

impl Route {
    fn serving(&self, version_queue: VersionQueue) -> Option<&Version> {
        let ramping = self.info.ramping_deployment_version.as_ref();
        let is_for_ramp = match version_queue {
            VersionQueue::MAIN => self.info.ramping_version_percentage >= 100.0,
            VersionQueue::RAMP => self.info.ramping_version_percentage > 0.0,
            _ => ramping.is_some(),
        };
        if is_for_ramp { ramping } else { self.info.current_deployment_version.as_ref() }
    }

    /// Whether the ramp divides the queue's tasks between two versions.
    pub fn is_split(&self) -> bool {
        self.serving(VersionQueue::MAIN) != self.serving(VersionQueue::RAMP)
    }

    fn routing(&self) -> Routing {
        Routing(VersionQueue::UNPINNED.map(|version_queue| VersionId::of(self.serving(version_queue))))
    }
}

impl DeploymentRegistry {
    pub fn route(&self, kind: TaskQueueType, name: &str) -> Option<&Route> {
        let index = self.routes.binary_search_by(|route| (route.kind(), &*route.name).cmp(&(kind, name)));
        index.ok().map(|index| &self.routes[index])
    }

    /// As [`Self::destination`], for a task that does not ask for the ramping version.
    pub(crate) fn usual_destination(&self, kind: TaskQueueType, queue: &str, id: &str) -> Destination<'_> {
        let asks_for_ramping = false;
        self.destination(kind, queue, id, asks_for_ramping)
    }

    /// Where a task goes that is not pinned. `id` is that of its workflow, standalone activity or Nexus request. An id
    /// that is within a ramp stays within it as it grows.
    pub fn destination(
        &self,
        kind: TaskQueueType,
        queue: &str,
        id: &str,
        asks_for_ramping: bool,
    ) -> Destination<'_> {
        let Some(route) = self.route(kind, queue) else {
            return Destination { version_queue: VersionQueue::MAIN, version: None };
        };
        let share = f64::from(route.info.ramping_version_percentage) / 100.0;
        let is_within_ramp = || ((digest(id) >> 32) as f64) < share * (1u64 << 32) as f64;
        let version_queue = if asks_for_ramping && route.info.ramping_deployment_version.is_some() {
            VersionQueue::TRIAL
        } else if share > 0.0 && is_within_ramp() {
            VersionQueue::RAMP
        } else {
            VersionQueue::MAIN
        };
        Destination { version_queue, version: route.serving(version_queue) }
    }

    /// Each version queue of the queue that may hold tasks, with its version.
    pub fn version_queues(&self, queue: &QueueId) -> Vec<(VersionQueue, VersionId)> {
        let versions = self.deployments.values().flat_map(|deployment| &deployment.versions);
        let members = versions.filter(|release| release.has_queue(queue.kind, &queue.name));
        let pinned = members.map(|release| VersionQueue::pinned(VersionId::of(Some(&release.id))));
        let routing = self.route(queue.kind, &queue.name).map(Route::routing).unwrap_or_default();
        VersionQueue::UNPINNED
            .into_iter()
            .chain(pinned)
            .map(|version_queue| (version_queue, routing.serving(version_queue)))
            .collect()
    }

    /// The version whose own version queue this is, if any.
    pub fn pinned_to(&self, queue: &QueueId) -> Option<&Version> {
        let version_queue = queue.version_queue;
        if VersionQueue::UNPINNED.contains(&version_queue) {
            return None;
        }
        let versions = self.deployments.values().flat_map(|deployment| &deployment.versions);
        let members = versions.filter(|release| release.has_queue(queue.kind, &queue.name));
        members.map(|release| &release.id).find(|id| Destination::pinned(id).version_queue == version_queue)
    }

    /// A queue that is in several deployments follows the latest change.
    #[expect(deprecated, reason = "older clients read versions as strings")]
    pub(super) fn plan_routes(&mut self) {
        let mut changes = Vec::new();
        for deployment in self.deployments.values() {
            let routing = &deployment.routing;
            let current = deployment.current();
            if let Some(release) = current {
                changes.push((routing.current_version_changed_time, None, release));
            }
            // A ramp to unversioned workers is for the queues of the current version.
            let ramped =
                deployment.ramping().or(current.filter(|_| routing.ramping_version_percentage > 0.0));
            if let Some(release) = ramped {
                changes.push((routing.ramping_version_percentage_changed_time, Some(routing), release));
            }
        }
        changes.sort_by_key(|(at, ..)| at.map(crate::Time::from));
        let mut routes = BTreeMap::new();
        for (at, ramp, version) in changes {
            for (kind, name) in version.queues() {
                let info: &mut TaskQueueVersioningInfo = routes.entry((kind, name)).or_default();
                if let Some(routing) = ramp {
                    info.ramping_deployment_version.clone_from(&routing.ramping_deployment_version);
                    info.ramping_version.clone_from(&routing.ramping_version);
                    info.ramping_version_percentage = routing.ramping_version_percentage;
                } else {
                    info.current_deployment_version = Some(version.id.clone());
                }
                info.current_version = dotted(info.current_deployment_version.as_ref());
                info.update_time = at;
            }
        }
        let routes = routes.into_iter().map(|((kind, name), info)| Route {
            kind: kind.into(),
            name: name.into(),
            info,
        });
        self.routes = routes.collect();
    }
}

impl Namespace {
    /// Gives nothing if the namespace has never had a deployment, so that all its tasks are in main version queues.
    pub fn routing(&self) -> Option<BTreeMap<QueueId, Routing>> {
        let id = |route: &Route| QueueId::new(self.key(), route.kind(), route.name.clone());
        Some(self.deployments.as_ref()?.routes.iter().map(|route| (id(route), route.routing())).collect())
    }
}
