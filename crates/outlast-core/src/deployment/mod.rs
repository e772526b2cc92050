//! Worker deployments: their versions, and which of them are to get new work.
//!
//! They are part of their namespace, so that every node routes by them at once. Knows nothing of runs or
//! pollers: whoever deletes a version has seen that it has neither.

mod route;
mod view;

use std::collections::BTreeMap;

use outlast_proto::api::set_worker_deployment_manager_request::NewManagerIdentity;
use outlast_proto::api::worker_deployment_version_info::VersionTaskQueueInfo;
use outlast_proto::api::{WorkerDeploymentVersionStatus as Status, *};
use prost::Message;
pub use route::{Destination, Route, Routing, VersionId, VersionQueue};

use crate::namespace::Namespace;
pub use crate::schema::deployment::{Deployment, DeploymentRegistry, Release};
use crate::{Context, Error, Limits, Result, require, validate};

pub type Version = WorkerDeploymentVersion;

/// The search attribute of the runs that keep a version from draining.
pub const PINNED_ATTRIBUTE: &str = "OutlastPinnedVersion";
/// The search attribute of a closed, pinned run whose children, which inherit its version, are yet to start.
pub const PENDING_CHILD_ATTRIBUTE: &str = "OutlastPendingChildVersion";
const UNVERSIONED: &str = "__unversioned__";
/// A name and a build id together make one search attribute.
const NAME_BYTES_MAX: usize = 500;
const METADATA_BYTES_MAX: usize = 32 << 10;
/// A namespace's deployments are stored and cached as one value.
const REGISTRY_BYTES_MAX: usize = 4 << 20;

/// The version as search attributes and messages show it.
pub fn label(version: &Version) -> String {
    format!("{}:{}", version.deployment_name, version.build_id)
}

/// The version as the API's deprecated fields show it.
pub(crate) fn dotted(version: Option<&Version>) -> String {
    version
        .map_or(UNVERSIONED.to_owned(), |version| format!("{}.{}", version.deployment_name, version.build_id))
}

/// A request names a version in a message, or else in a deprecated string.
pub fn named(version: Option<Version>, text: &str) -> Result<Option<Version>> {
    let version = match (version, text.split_once(['.', ':'])) {
        (Some(version), _) => version,
        (None, Some((name, build_id))) => Version { deployment_name: name.into(), build_id: build_id.into() },
        (None, None) if text.is_empty() || text == UNVERSIONED => return Ok(None),
        (None, None) => return Err(Error::invalid("version is not of the form DEPLOYMENT.BUILD_ID")),
    };
    check_name(&version.deployment_name)?;
    check_part("build_id", &version.build_id)?;
    Ok(Some(version))
}

/// The version of a worker that has versioning on.
pub fn of_worker(options: Option<&WorkerDeploymentOptions>) -> Result<Option<Version>> {
    let options =
        options.filter(|options| options.worker_versioning_mode() == WorkerVersioningMode::Versioned);
    let Some(options) = options else { return Ok(None) };
    let version =
        Version { deployment_name: options.deployment_name.clone(), build_id: options.build_id.clone() };
    named(Some(version), "")
}

fn check_name(name: &str) -> Result<()> {
    require!(!name.contains(['.', ':']), "deployment_name may not contain '.' or ':'");
    check_part("deployment_name", name)
}

fn check_part(field: &str, text: &str) -> Result<()> {
    require!(!text.is_empty(), "{field} is not set");
    require!(
        text.len() <= NAME_BYTES_MAX,
        "{field} has {} bytes, where {NAME_BYTES_MAX} are allowed",
        text.len()
    );
    require!(!text.starts_with("__"), "{field} may not start with '__'");
    Ok(())
}

fn require_room(count: usize, limit: usize, what: &str) -> Result<()> {
    if count < limit {
        return Ok(());
    }
    let message = format!("the limit of {limit} {what} has been reached");
    Err(Error::Exhausted(ResourceExhaustedCause::WorkerDeploymentLimits, message))
}

/// A request to make a version current, or to ramp to it.
pub struct Promotion {
    pub deployment: String,
    /// None stands for the unversioned workers.
    pub version: Option<Version>,
    /// Left out, the version is to be current.
    pub percentage: Option<f32>,
    pub conflict_token: Vec<u8>,
    pub identity: String,
    /// The deployment and the version are created if they do not exist.
    pub creates: bool,
}

impl Namespace {
    pub fn deployments(&self) -> &DeploymentRegistry {
        static EMPTY: DeploymentRegistry =
            DeploymentRegistry { deployments: BTreeMap::new(), routes: Vec::new() };
        self.deployments.as_deref().unwrap_or(&EMPTY)
    }

    pub fn edit_deployments<T>(
        &mut self,
        edit: impl FnOnce(&mut DeploymentRegistry) -> Result<T>,
    ) -> Result<T> {
        let deployments = self.deployments.get_or_insert_default();
        let result = edit(deployments)?;
        deployments.plan_routes();
        require_room(deployments.encoded_len(), REGISTRY_BYTES_MAX, "bytes of a namespace's deployments")?;
        Ok(result)
    }
}

fn no_such_deployment(name: &str) -> Error {
    let missing = format!("no Worker Deployment found with name '{name}'; have its workers polled?");
    check_name(name).err().unwrap_or(Error::NotFound(missing))
}

impl DeploymentRegistry {
    pub fn deployment(&self, name: &str) -> Result<&Deployment> {
        self.deployments.get(name).ok_or_else(|| no_such_deployment(name))
    }

    fn deployment_mut(&mut self, name: &str) -> Result<&mut Deployment> {
        self.deployments.get_mut(name).ok_or_else(|| no_such_deployment(name))
    }

    pub fn version(&self, version: &Version) -> Result<&Release> {
        self.deployment(&version.deployment_name)?.version(&version.build_id)
    }

    /// Whether the version is new, and its deployment is full.
    pub fn lacks_room(&self, limits: &Limits, version: &Version) -> bool {
        self.deployments.get(&version.deployment_name).is_some_and(|deployment| {
            deployment.versions.len() >= limits.deployment_versions
                && deployment.index_of(&version.build_id).is_err()
        })
    }

    /// Whether a worker of the version has ever polled the queue.
    pub fn has_queue(&self, version: &Version, kind: TaskQueueType, name: &str) -> bool {
        self.version(version).is_ok_and(|release| release.has_queue(kind, name))
    }

    #[expect(deprecated, reason = "older clients read versions as strings")]
    fn ensure(&mut self, cx: &Context, name: &str) -> Result<&mut Deployment> {
        if !self.deployments.contains_key(name) {
            check_name(name)?;
            require_room(self.deployments.len(), cx.limits.deployments, "deployments in a namespace")?;
            let info =
                WorkerDeploymentInfo { name: name.into(), create_time: cx.now.wire(), ..Default::default() };
            let routing = RoutingConfig { current_version: dotted(None), ..Default::default() };
            let conflict_token = cx.new_stamp().to_be_bytes().into();
            self.deployments
                .insert(name.into(), Deployment { info, routing, conflict_token, ..Default::default() });
        }
        self.deployment_mut(name)
    }

    /// Gives the conflict token.
    pub fn create(&mut self, cx: &Context, request: CreateWorkerDeploymentRequest) -> Result<Vec<u8>> {
        let CreateWorkerDeploymentRequest { deployment_name: name, identity, request_id, .. } = request;
        let earlier = self.deployments.get(&name).map(|deployment| deployment.request_id.as_str());
        let is_repeat = check_creation(&cx.limits, &name, earlier, &request_id)?;
        let deployment = self.ensure(cx, &name)?;
        if !is_repeat {
            deployment.request_id = request_id;
            deployment.note_change(cx, identity)?;
        }
        Ok(deployment.conflict_token.clone())
    }

    pub fn create_version(
        &mut self,
        cx: &Context,
        id: &Version,
        identity: String,
        request_id: String,
    ) -> Result<()> {
        validate::length(&cx.limits, "identity", &identity)?;
        let deployment = self.deployment_mut(&id.deployment_name)?;
        let earlier = deployment.version(&id.build_id).ok().map(|release| release.request_id.as_str());
        let is_repeat = check_creation(&cx.limits, &label(id), earlier, &request_id)?;
        if !is_repeat {
            let release = deployment.ensure(cx, id)?;
            release.info.set_status(Status::Created);
            release.request_id = request_id;
            release.info.last_modifier_identity = identity;
        }
        Ok(())
    }

    /// A worker of the version polls the queue.
    pub fn enrol(&mut self, cx: &Context, id: &Version, kind: TaskQueueType, name: &str) -> Result<()> {
        let release = self.ensure(cx, &id.deployment_name)?.ensure(cx, id)?;
        if !release.has_queue(kind, name) {
            let queues = &mut release.info.task_queue_infos;
            require_room(queues.len(), cx.limits.version_queues, "task queues in a version")?;
            queues.push(VersionTaskQueueInfo { name: name.into(), r#type: kind.into() });
        }
        if release.info.status() == Status::Created {
            release.info.set_status(Status::Inactive);
        }
        Ok(())
    }

    /// Gives the routing as it was, and the conflict token.
    #[expect(deprecated, reason = "older clients read versions as strings")]
    pub fn promote(&mut self, cx: &Context, promotion: Promotion) -> Result<(RoutingConfig, Vec<u8>)> {
        let Promotion { deployment: name, version, percentage, conflict_token, identity, creates } =
            promotion;
        require!(
            percentage.is_none_or(|percentage| (0.0..=100.0).contains(&percentage)),
            "percentage must be from 0 to 100"
        );
        require!(
            version.iter().all(|version| version.deployment_name == name),
            "version is of another deployment"
        );
        let deployment = if creates { self.ensure(cx, &name)? } else { self.deployment_mut(&name)? };
        let before = deployment.routing.clone();
        let (mut current, mut ramping, mut share) = routed(&before);
        match percentage {
            Some(percentage) => {
                ramping.clone_from(&version);
                share = percentage;
            }
            None if ramping == version && current != version => {
                // The ramping version becomes current, which ends the ramp.
                current = ramping.take();
                share = 0.0;
            }
            None => current.clone_from(&version),
        }
        let is_change = (current.clone(), ramping.clone(), share) != routed(&before);
        if !is_change && identity == deployment.info.last_modifier_identity {
            // A repeat, whose token has been spent.
            return Ok((before, deployment.conflict_token.clone()));
        }
        deployment.check_token(&conflict_token)?;
        deployment.check_manager(&identity)?;
        let is_ramping = ramping.is_some() || share > 0.0;
        if is_ramping && ramping == current {
            return Err(Error::Precondition(format!(
                "version {} is already current",
                dotted(ramping.as_ref())
            )));
        }
        if let Some(id) = &version {
            if creates {
                deployment.ensure(cx, id)?;
            } else {
                deployment.version(&id.build_id)?;
            }
        }
        let routing = &mut deployment.routing;
        let now = cx.now.wire();
        routing.current_version = dotted(current.as_ref());
        routing.ramping_version = if is_ramping { dotted(ramping.as_ref()) } else { String::new() };
        let is_new_ramp = routing.ramping_version != before.ramping_version;
        if current != before.current_deployment_version {
            routing.current_version_changed_time = now;
        }
        if is_new_ramp {
            routing.ramping_version_changed_time = now;
        }
        if is_new_ramp || share != before.ramping_version_percentage {
            routing.ramping_version_percentage_changed_time = now;
        }
        routing.current_deployment_version = current;
        routing.ramping_deployment_version = ramping;
        routing.ramping_version_percentage = share;
        routing.revision_number += i64::from(is_change);
        for release in &mut deployment.versions {
            release.follow(routing, now);
        }
        deployment.note_change(cx, identity)?;
        Ok((before, deployment.conflict_token.clone()))
    }

    /// Gives the previous manager, and the conflict token.
    pub fn set_manager(
        &mut self,
        cx: &Context,
        request: SetWorkerDeploymentManagerRequest,
    ) -> Result<(String, Vec<u8>)> {
        validate::name(&cx.limits, "identity", &request.identity)?;
        let manager = match request.new_manager_identity {
            Some(NewManagerIdentity::ManagerIdentity(manager)) => manager,
            Some(NewManagerIdentity::Self_(true)) => request.identity.clone(),
            _ => String::new(),
        };
        validate::length(&cx.limits, "manager_identity", &manager)?;
        let deployment = self.deployment_mut(&request.deployment_name)?;
        let before = std::mem::replace(&mut deployment.info.manager_identity, manager);
        if before != deployment.info.manager_identity
            || request.identity != deployment.info.last_modifier_identity
        {
            deployment.check_token(&request.conflict_token)?;
            deployment.note_change(cx, request.identity)?;
        }
        Ok((before, deployment.conflict_token.clone()))
    }

    pub fn set_metadata(
        &mut self,
        cx: &Context,
        id: &Version,
        request: UpdateWorkerDeploymentVersionMetadataRequest,
    ) -> Result<VersionMetadata> {
        let upserts = request.upsert_entries;
        let removals = request.remove_entries;
        require!(
            !upserts.is_empty() || !removals.is_empty(),
            "upsert_entries and remove_entries are both empty"
        );
        validate::length(&cx.limits, "identity", &request.identity)?;
        let deployment = self.deployment_mut(&id.deployment_name)?;
        let index = deployment.index_of(&id.build_id)?;
        let info = &mut deployment.versions[index].info;
        info.last_modifier_identity = request.identity;
        let metadata = info.metadata.get_or_insert_default();
        metadata.entries.extend(upserts);
        for key in &removals {
            metadata.entries.remove(key);
        }
        let bytes = metadata.encoded_len();
        require!(
            bytes <= METADATA_BYTES_MAX,
            "metadata has {bytes} bytes, where {METADATA_BYTES_MAX} are allowed"
        );
        Ok(metadata.clone())
    }

    /// With no `identity`, it is the server that makes room. Deleting what is not there does nothing.
    pub fn delete_version(&mut self, id: &Version, identity: Option<&str>) -> Result<()> {
        let deployment = self.deployment_mut(&id.deployment_name)?;
        let Ok(index) = deployment.index_of(&id.build_id) else { return Ok(()) };
        deployment.versions[index].require_retired()?;
        if let Some(identity) = identity {
            deployment.check_manager(identity)?;
        }
        deployment.versions.remove(index);
        Ok(())
    }

    pub fn delete(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        match self.deployments.remove(name) {
            Some(deployment) if !deployment.versions.is_empty() => {
                Err(Error::Precondition("deployment has versions, can't be deleted".into()))
            }
            _ => Ok(()),
        }
    }
}

/// The current version, the ramping version, and the ramp's percentage.
fn routed(routing: &RoutingConfig) -> (Option<Version>, Option<Version>, f32) {
    let RoutingConfig { current_deployment_version: current, ramping_deployment_version: ramping, .. } =
        routing;
    (current.clone(), ramping.clone(), routing.ramping_version_percentage)
}

/// Gives whether the request is a repeat of the one that made what is there.
fn check_creation(limits: &Limits, name: &str, earlier: Option<&str>, request_id: &str) -> Result<bool> {
    validate::length(limits, "request_id", request_id)?;
    match earlier {
        Some(earlier) if earlier != request_id || earlier.is_empty() => {
            Err(Error::Exists(format!("{name:?} already exists")))
        }
        _ => Ok(earlier.is_some()),
    }
}

impl Deployment {
    fn index_of(&self, build_id: &str) -> Result<usize> {
        let missing = || format!("build ID '{build_id}' not found in Worker Deployment '{}'", self.info.name);
        self.versions
            .iter()
            .rposition(|release| release.id.build_id == build_id)
            .ok_or_else(|| Error::NotFound(missing()))
    }

    pub fn version(&self, build_id: &str) -> Result<&Release> {
        self.index_of(build_id).map(|index| &self.versions[index])
    }

    pub fn current(&self) -> Option<&Release> {
        self.version(&self.routing.current_deployment_version.as_ref()?.build_id).ok()
    }

    pub fn ramping(&self) -> Option<&Release> {
        self.version(&self.routing.ramping_deployment_version.as_ref()?.build_id).ok()
    }

    fn ensure(&mut self, cx: &Context, id: &Version) -> Result<&mut Release> {
        if self.index_of(&id.build_id).is_err() {
            require_room(self.versions.len(), cx.limits.deployment_versions, "versions in a deployment")?;
            let status = Status::Inactive.into();
            let create_time = cx.now.wire();
            let info = WorkerDeploymentVersionInfo { status, create_time, ..Default::default() };
            self.versions.push(Release { id: id.clone(), info, request_id: String::new() });
        }
        self.index_of(&id.build_id).map(|index| &mut self.versions[index])
    }

    fn check_token(&self, token: &[u8]) -> Result<()> {
        let is_fresh = token.is_empty() || token == self.conflict_token;
        if is_fresh { Ok(()) } else { Err(Error::Precondition("conflict token mismatch".into())) }
    }

    fn check_manager(&self, identity: &str) -> Result<()> {
        let manager = &self.info.manager_identity;
        if manager.is_empty() || manager == identity {
            return Ok(());
        }
        Err(Error::Precondition(format!(
            "only its manager, {manager:?}, may change the deployment; unset or replace it"
        )))
    }

    /// Notes who made a change, and replaces the conflict token.
    fn note_change(&mut self, cx: &Context, identity: String) -> Result<()> {
        validate::length(&cx.limits, "identity", &identity)?;
        self.info.last_modifier_identity = identity;
        self.conflict_token = cx.new_stamp().to_be_bytes().into();
        Ok(())
    }
}

impl Release {
    pub fn queues(&self) -> impl Iterator<Item = (TaskQueueType, &str)> {
        self.info.task_queue_infos.iter().map(|queue| (queue.r#type(), &*queue.name))
    }

    pub fn has_queue(&self, kind: TaskQueueType, name: &str) -> bool {
        self.queues().any(|queue| queue == (kind, name))
    }

    pub fn require_retired(&self) -> Result<()> {
        let is_active = matches!(self.info.status(), Status::Current | Status::Ramping);
        if is_active { Err(self.undeletable("is current or ramping")) } else { Ok(()) }
    }

    pub fn undeletable(&self, cause: &str) -> Error {
        Error::Precondition(format!("version '{}' cannot be deleted since it {cause}", label(&self.id)))
    }

    /// Brings the version's status and times up to date with its deployment's routing.
    fn follow(&mut self, routing: &RoutingConfig, now: Option<Timestamp>) {
        let id = Some(&self.id);
        let info = &mut self.info;
        let (status, percentage) = match info.status() {
            _ if routing.current_deployment_version.as_ref() == id => (Status::Current, 0.0),
            _ if routing.ramping_deployment_version.as_ref() == id => {
                (Status::Ramping, routing.ramping_version_percentage)
            }
            Status::Current | Status::Ramping => (Status::Draining, 0.0),
            _ => return,
        };
        if (status, percentage) != (info.status(), info.ramp_percentage) {
            info.status = status.into();
            info.ramp_percentage = percentage;
            info.routing_changed_time = now;
            info.current_since_time = now.filter(|_| status == Status::Current);
            info.ramping_since_time = info.ramping_since_time.or(now).filter(|_| status == Status::Ramping);
            info.last_deactivation_time = now.filter(|_| status == Status::Draining);
            info.last_current_time = info.current_since_time.or(info.last_current_time);
            info.first_activation_time = info.first_activation_time.or(now);
        }
    }
}
