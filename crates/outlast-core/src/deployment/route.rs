//! Which workers get a task.
//!
//! A queue's backlog is split into lanes, and one crew serves each. Only a pinned task's lane names its
//! version, so the rest follow a change of routing without being rewritten.

use std::borrow::Cow;
use std::collections::BTreeMap;

use outlast_proto::api::*;
use prost::Message;
use uuid::Uuid;

use super::{Registry, Version, dotted, label};
use crate::QueueId;
use crate::namespace::Namespace;
use crate::validate::RESERVED_QUEUES;

/// The workers of one version, or by default those of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Crew(pub u64);

impl Crew {
    pub fn of(version: Option<&Version>) -> Self {
        Self(version.map_or(0, |version| digest(&label(version)) | 1 << 63))
    }
}

/// Stores keep the result, so it must never change.
fn digest(text: &str) -> u64 {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, text.as_bytes()).as_u64_pair().0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane(pub u64);

impl Lane {
    pub const MAIN: Lane = Lane(0);
    /// For the workflow ids that fall within the ramp.
    pub const RAMP: Lane = Lane(1);
    /// For the runs that asked to begin on the ramping version.
    pub const TRIAL: Lane = Lane(2);
    pub const UNPINNED: [Lane; 3] = [Lane::MAIN, Lane::RAMP, Lane::TRIAL];

    /// For the unversioned crew, the main lane.
    pub fn pinned(Crew(crew): Crew) -> Self {
        Self(crew)
    }
}

/// To a store, each lane is a queue of its own.
impl QueueId {
    pub fn in_lane(self, Lane(lane): Lane) -> Self {
        if lane == 0 {
            self
        } else {
            Self { name: format!("{RESERVED_QUEUES}{lane:x}/{}", self.name), ..self }
        }
    }

    /// Its lane, and the name of the whole queue.
    pub fn split(&self) -> (Lane, &str) {
        let parts = self.name.strip_prefix(RESERVED_QUEUES).and_then(|rest| rest.split_once('/'));
        let parts = parts.and_then(|(lane, name)| Some((Lane(u64::from_str_radix(lane, 16).ok()?), name)));
        parts.unwrap_or((Lane::MAIN, &self.name))
    }

    pub fn lane(&self) -> Lane {
        self.split().0
    }

    pub fn whole(&self) -> Cow<'_, Self> {
        match self.split() {
            (Lane::MAIN, _) => Cow::Borrowed(self),
            (_, name) => Cow::Owned(Self { name: name.to_owned(), ..*self }),
        }
    }
}

/// Who serves each of a queue's unpinned lanes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Crews([Crew; Lane::UNPINNED.len()]);

impl Crews {
    pub fn serving(self, Lane(lane): Lane) -> Crew {
        usize::try_from(lane).ok().and_then(|place| self.0.get(place).copied()).unwrap_or(Crew(lane))
    }
}

/// Where a task waits, and for whom.
pub struct Destination<'a> {
    pub lane: Lane,
    pub version: Option<&'a Version>,
}

impl<'a> Destination<'a> {
    pub fn pinned(version: &'a Version) -> Self {
        Self { lane: Lane::pinned(Crew::of(Some(version))), version: Some(version) }
    }

    pub fn crew(&self) -> Crew {
        Crew::of(self.version)
    }
}

/// What the deployments together say of one queue.
#[derive(Clone, PartialEq, Message)]
pub struct Route {
    #[prost(enumeration = "TaskQueueType", tag = 1)]
    kind: i32,
    #[prost(string, tag = 2)]
    name: String,
    #[prost(message, required, tag = 3)]
    pub info: TaskQueueVersioningInfo,
}

impl Route {
    fn serving(&self, lane: Lane) -> Option<&Version> {
        let ramping = self.info.ramping_deployment_version.as_ref();
        let is_for_ramp = match lane {
            Lane::MAIN => self.info.ramping_version_percentage >= 100.0,
            Lane::RAMP => self.info.ramping_version_percentage > 0.0,
            _ => ramping.is_some(),
        };
        if is_for_ramp { ramping } else { self.info.current_deployment_version.as_ref() }
    }

    /// Whether the ramp divides the queue's tasks between two versions.
    pub fn is_split(&self) -> bool {
        self.serving(Lane::MAIN) != self.serving(Lane::RAMP)
    }

    fn crews(&self) -> Crews {
        Crews(Lane::UNPINNED.map(|lane| Crew::of(self.serving(lane))))
    }
}

impl Registry {
    pub fn route(&self, kind: TaskQueueType, name: &str) -> Option<&Route> {
        let place = self.routes.binary_search_by(|route| (route.kind(), &*route.name).cmp(&(kind, name)));
        place.ok().map(|place| &self.routes[place])
    }

    /// Of a task that is not pinned. An id that is within a ramp stays within it as it grows.
    pub fn destination(
        &self,
        kind: TaskQueueType,
        queue: &str,
        workflow_id: &str,
        asks_for_ramping: bool,
    ) -> Destination<'_> {
        let Some(route) = self.route(kind, queue) else {
            return Destination { lane: Lane::MAIN, version: None };
        };
        let share = f64::from(route.info.ramping_version_percentage) / 100.0;
        let lane = if asks_for_ramping && route.info.ramping_deployment_version.is_some() {
            Lane::TRIAL
        } else if share > 0.0 && ((digest(workflow_id) >> 32) as f64) < share * (1u64 << 32) as f64 {
            Lane::RAMP
        } else {
            Lane::MAIN
        };
        Destination { lane, version: route.serving(lane) }
    }

    /// Each lane of the queue that may hold tasks, with its crew.
    pub fn lanes(&self, queue: &QueueId) -> Vec<(Lane, Crew)> {
        let versions = self.deployments.values().flat_map(|deployment| &deployment.versions);
        let members = versions.filter(|it| it.has_queue(queue.kind, &queue.name));
        let pinned = members.map(|it| Lane::pinned(Crew::of(Some(&it.id))));
        let crews = self.route(queue.kind, &queue.name).map(Route::crews).unwrap_or_default();
        Lane::UNPINNED.into_iter().chain(pinned).map(|lane| (lane, crews.serving(lane))).collect()
    }

    /// The version whose own lane this is, if any.
    pub fn pinned_to(&self, queue: &QueueId) -> Option<&Version> {
        let (lane, name) = Some(queue.split()).filter(|(lane, _)| !Lane::UNPINNED.contains(lane))?;
        let versions = self.deployments.values().flat_map(|deployment| &deployment.versions);
        let members = versions.filter(|it| it.has_queue(queue.kind, name));
        members.map(|it| &it.id).find(|id| Destination::pinned(id).lane == lane)
    }

    /// A queue that is in several deployments follows the latest change.
    #[expect(deprecated, reason = "older clients read versions as strings")]
    pub(super) fn plan_routes(&mut self) {
        let mut changes = Vec::new();
        for deployment in self.deployments.values() {
            let (routing, current) = (&deployment.routing, deployment.current());
            changes.extend(current.map(|it| (routing.current_version_changed_time, None, it)));
            // A ramp to unversioned workers is for the queues of the current version.
            let ramped =
                deployment.ramping().or(current.filter(|_| routing.ramping_version_percentage > 0.0));
            changes.extend(
                ramped.map(|it| (routing.ramping_version_percentage_changed_time, Some(routing), it)),
            );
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
                (info.current_version, info.update_time) =
                    (dotted(info.current_deployment_version.as_ref()), at);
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
    /// Gives nothing if it has never had a deployment, so that all its tasks are in main lanes.
    pub fn crews(&self) -> Option<BTreeMap<QueueId, Crews>> {
        let id =
            |route: &Route| QueueId { namespace: self.key(), kind: route.kind(), name: route.name.clone() };
        Some(self.deployments.as_ref()?.routes.iter().map(|route| (id(route), route.crews())).collect())
    }
}
