//! How a version comes to have a queue, and how an old version makes way for a new one.

use std::sync::Arc;

use outlast_cluster::Request;
use outlast_core::deployment::{Registry, Version};
use outlast_core::namespace::Namespace;
use outlast_core::{Context, Error, QueueId, Result};
use outlast_proto::api::TaskQueueType;
use prost::Message;

use super::drainage::require_unused;
use crate::Frontend;
use crate::call::Call;

/// A version's first poll of a queue. A poll is served where its queue is, so this has to be sent.
#[derive(Message)]
pub(super) struct Enrol {
    #[prost(string, tag = 1)]
    namespace: String,
    #[prost(message, required, tag = 2)]
    version: Version,
    #[prost(enumeration = "TaskQueueType", tag = 3)]
    kind: i32,
    #[prost(string, tag = 4)]
    queue: String,
    /// A version to delete, to make room.
    #[prost(message, optional, tag = 5)]
    spare: Option<Version>,
}

impl Enrol {
    fn apply(&self, cx: &Context, namespace: &mut Namespace) -> Result<()> {
        namespace.edit_registry(|registry| {
            make_room(registry, self.spare.as_ref(), &self.version)?;
            registry.enrol(cx, &self.version, self.kind(), &self.queue)
        })
    }
}

impl Request for Enrol {
    const METHOD: &str = "Enrol";
    type Service = Frontend;
    type Reply = ();

    async fn serve(&self, frontend: &Arc<Frontend>) -> Result<()> {
        frontend.engine.namespaces.edit(&self.namespace, |cx, namespace| self.apply(cx, namespace)).await
    }
}

pub async fn enrol(call: &Call, namespace: &str, queue: &QueueId, version: &Version) -> Result<()> {
    let namespace = &*call.namespace(namespace)?;
    if namespace.registry().has_queue(version, queue.kind, &queue.name) {
        return Ok(());
    }
    let shared = call.shared();
    let request = Enrol {
        namespace: namespace.name().into(),
        version: version.clone(),
        kind: queue.kind.into(),
        queue: queue.name.clone(),
        spare: find_spare(call, namespace, version).await?,
    };
    // Tried on a copy, since another node would not say why it refuses.
    let (now, limits) = (shared.world.now(), shared.limits.clone());
    request
        .apply(&Context::new(now, 0, limits, shared.directory(), namespace.key()), &mut namespace.clone())?;
    shared.cluster.ask(&call.frontend, &request).await?;
    if queue.kind == TaskQueueType::Activity {
        call.workflows().steer_backlog(vec![queue.clone()]);
    }
    Ok(())
}

/// The oldest version that is out of use, if a new one needs its place.
pub(super) async fn find_spare(call: &Call, namespace: &Namespace, new: &Version) -> Result<Option<Version>> {
    let Ok(deployment) = namespace.registry().deployment(&new.deployment_name) else { return Ok(None) };
    if deployment.versions.len() >= call.limits().deployment_versions
        && deployment.version(&new.build_id).is_err()
    {
        for release in &deployment.versions {
            match require_unused(call, namespace, release, false).await {
                Err(Error::Precondition(_)) => {}
                result => return result.map(|()| Some(release.id.clone())),
            }
        }
    }
    Ok(None)
}

pub(super) fn make_room(registry: &mut Registry, spare: Option<&Version>, new: &Version) -> Result<()> {
    spare.filter(|_| registry.version(new).is_err()).map_or(Ok(()), |it| registry.delete_version(it, None))
}
