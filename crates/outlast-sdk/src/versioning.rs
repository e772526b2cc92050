//! Runs old and new code side by side, so that a change need not suit the workflows that are under way.
//!
//! ```no_run
//! # use outlast_sdk::{Client, Context, Result};
//! use outlast_sdk::versioning::{Behavior, Version};
//! # async fn order(_: Context, (): ()) -> Result<()> { Ok(()) }
//! # async fn deploy(client: Client) -> Result<()> {
//! let version = Version::new("shop", "2.0");
//! let worker = client.task_queue("orders").worker().workflow(order);
//! let worker = worker.version(version.clone(), Behavior::Pinned).spawn();
//! // Once the worker has polled:
//! client.ramp(&version, 5.0).await?;
//! client.make_current(&version).await?;
//! # worker.shutdown().await }
//! ```

pub use crate::api::WorkerDeploymentVersionStatus as Status;
use crate::api::versioning_override::{self, PinnedOverride, PinnedOverrideBehavior};
use crate::client::rpc;
use crate::{Client, Error, Result, api};

/// One build of one program's workers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// Names the program.
    pub deployment: String,
    /// Names the build, such as by its commit.
    pub build_id: String,
}

/// What a workflow does when another version becomes current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behavior {
    /// It ends on the version on which it began, so its code may change freely.
    Pinned,
    /// It moves with its next task, so changes to its code need patches.
    AutoUpgrade,
}

/// Takes the place of a workflow's [`Behavior`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Override {
    /// It runs on this version, as do its children and later runs.
    Pinned(Version),
    /// It follows the current version.
    AutoUpgrade,
}

impl Version {
    /// The deployment's name may not contain `.` or `:`, and neither name may be empty or begin with `__`.
    pub fn new(deployment: impl Into<String>, build_id: impl Into<String>) -> Self {
        Self { deployment: deployment.into(), build_id: build_id.into() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_bad = |name: &String| name.is_empty() || name.starts_with("__");
        if is_bad(&self.deployment) || is_bad(&self.build_id) || self.deployment.contains(['.', ':']) {
            let rule = "names may not be empty or begin with `__`, nor a deployment's contain `.` or `:`";
            return Err(Error::new(format!("{self:?} is not valid: {rule}")));
        }
        Ok(())
    }

    fn into_wire(self) -> Option<api::WorkerDeploymentVersion> {
        Some(api::WorkerDeploymentVersion { deployment_name: self.deployment, build_id: self.build_id })
    }
}

impl Override {
    pub(crate) fn into_wire(self) -> api::VersioningOverride {
        let kind = match self {
            Self::Pinned(version) => versioning_override::Override::Pinned(PinnedOverride {
                behavior: PinnedOverrideBehavior::Pinned.into(),
                version: version.into_wire(),
            }),
            Self::AutoUpgrade => versioning_override::Override::AutoUpgrade(true),
        };
        api::VersioningOverride { r#override: Some(kind), ..Default::default() }
    }
}

impl Client {
    /// Sends new workflows, and those that auto-upgrade, to `version`.
    pub async fn make_current(&self, version: &Version) -> Result<()> {
        // An empty build id would mean the unversioned workers.
        version.check()?;
        let request = api::SetWorkerDeploymentCurrentVersionRequest {
            namespace: self.namespace().into(),
            deployment_name: version.deployment.clone(),
            build_id: version.build_id.clone(),
            identity: self.identity().into(),
            ..Default::default()
        };
        rpc!(self, set_worker_deployment_current_version, request).await.map(drop)
    }

    /// As [`make_current`](Self::make_current), but for a percentage of workflow ids. Zero ends the ramp.
    pub async fn ramp(&self, version: &Version, percentage: f32) -> Result<()> {
        version.check()?;
        let request = api::SetWorkerDeploymentRampingVersionRequest {
            namespace: self.namespace().into(),
            deployment_name: version.deployment.clone(),
            build_id: if percentage == 0.0 { String::new() } else { version.build_id.clone() },
            percentage,
            identity: self.identity().into(),
            ..Default::default()
        };
        rpc!(self, set_worker_deployment_ramping_version, request).await.map(drop)
    }

    /// Once it is [`Status::Drained`], its workers may stop. It is `NotFound` until one has polled.
    pub async fn version_status(&self, version: &Version) -> Result<Status> {
        let request = api::DescribeWorkerDeploymentVersionRequest {
            namespace: self.namespace().into(),
            deployment_version: version.clone().into_wire(),
            ..Default::default()
        };
        let described = rpc!(self, describe_worker_deployment_version, request).await?;
        Ok(described.worker_deployment_version_info.unwrap_or_default().status())
    }
}
