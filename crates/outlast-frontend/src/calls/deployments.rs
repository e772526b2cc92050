//! The methods that describe and change worker deployments.

use std::sync::Arc;

use outlast_core::deployment::{self, Deployment, DeploymentRegistry, Promotion, Release, Version, label};
use outlast_core::namespace::Namespace;
use outlast_core::{Context, Error, Result};
use outlast_proto::api::describe_worker_deployment_version_response::VersionTaskQueue;
use outlast_proto::api::list_worker_deployments_response::WorkerDeploymentSummary;
use outlast_proto::api::worker_deployment_info::WorkerDeploymentVersionSummary;
use outlast_proto::api::*;

use crate::call::Call;
use crate::components::Components;
use crate::deployments::{
    drainage, find_spare, make_room, measure, queues, require_drained, require_no_pollers,
};
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;
use crate::schema::MeasureVersionQueue;

const PAGE_MAX: usize = 100;

const BY_NAMESPACE: Routing = Routing::Registration(&[1]);

pub fn declare(routes: &mut Routes) {
    routes.add(create, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(describe, Routing::AnyNode, Access::Read, Class::Other, Waits::Never, Standby::ByRole);
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(delete, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(set_current, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(set_ramping, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(set_manager, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(create_version, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(describe_version, Routing::AnyNode, Access::Read, Class::Other, Waits::Never, Standby::ByRole);
    routes.add(delete_version, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);
    routes.add(set_metadata, BY_NAMESPACE, Access::Intervene, Class::Other, Waits::Never, Standby::Forward);

    routes.replaced_by_deployments::<UpdateWorkerBuildIdCompatibilityRequest>();
    routes.replaced_by_deployments::<GetWorkerBuildIdCompatibilityRequest>();
    routes.replaced_by_deployments::<UpdateWorkerVersioningRulesRequest>();
    routes.replaced_by_deployments::<GetWorkerVersioningRulesRequest>();
    routes.replaced_by_deployments::<GetWorkerTaskReachabilityRequest>();
    routes.replaced_by_deployments::<DescribeDeploymentRequest>();
    routes.replaced_by_deployments::<ListDeploymentsRequest>();
    routes.replaced_by_deployments::<GetDeploymentReachabilityRequest>();
    routes.replaced_by_deployments::<GetCurrentDeploymentRequest>();
    routes.replaced_by_deployments::<SetCurrentDeploymentRequest>();
}

pub fn register_requests(components: &Arc<Components>) {
    let node = &components.engine.node;
    node.cluster.register::<MeasureVersionQueue>(node);
}

async fn edit<T: Send>(
    call: &Call,
    namespace: &Namespace,
    edit: impl FnOnce(&Context, &mut DeploymentRegistry) -> Result<T> + Send,
) -> Result<T> {
    let edit = |cx: &Context, namespace: &mut Namespace| {
        namespace.edit_deployments(|deployments| edit(cx, deployments))
    };
    call.engine().namespaces.edit(namespace.name(), edit).await
}

fn required(version: Option<Version>, text: &str) -> Result<Version> {
    deployment::named(version, text)?.ok_or_else(|| Error::invalid("deployment_version is not set"))
}

async fn summary(
    call: &Call,
    namespace: &Namespace,
    release: &Release,
) -> Result<WorkerDeploymentVersionSummary> {
    Ok(release.summary(drainage(call.node(), namespace, release).await?))
}

async fn create(
    call: Call,
    request: CreateWorkerDeploymentRequest,
) -> Result<CreateWorkerDeploymentResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let conflict_token = edit(&call, &namespace, |cx, deployments| deployments.create(cx, request)).await?;
    Ok(CreateWorkerDeploymentResponse { conflict_token })
}

async fn describe(
    call: Call,
    request: DescribeWorkerDeploymentRequest,
) -> Result<DescribeWorkerDeploymentResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let deployment = namespace.deployments().deployment(&request.deployment_name)?;
    let mut summaries = Vec::new();
    for release in deployment.versions.iter().rev() {
        summaries.push(summary(&call, &namespace, release).await?);
    }
    let conflict_token = deployment.conflict_token.clone();
    Ok(DescribeWorkerDeploymentResponse {
        conflict_token,
        worker_deployment_info: Some(deployment.describe(summaries)),
    })
}

async fn list(call: Call, request: ListWorkerDeploymentsRequest) -> Result<ListWorkerDeploymentsResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let mut response = ListWorkerDeploymentsResponse::default();
    let rows =
        usize::try_from(request.page_size).ok().filter(|it| (1..PAGE_MAX).contains(it)).unwrap_or(PAGE_MAX);
    let from = String::from_utf8(request.next_page_token)
        .map_err(|_| Error::invalid("next_page_token is not valid"))?;
    for (name, deployment) in namespace.deployments().deployments.range(from..) {
        if response.worker_deployments.len() == rows {
            response.next_page_token = name.clone().into();
            break;
        }
        let WorkerDeploymentInfo { name, create_time, routing_config, .. } = deployment.describe(Vec::new());
        let latest_version_summary = match deployment.versions.last() {
            Some(latest) => Some(summary(&call, &namespace, latest).await?),
            None => None,
        };
        response.worker_deployments.push(WorkerDeploymentSummary {
            name,
            create_time,
            routing_config,
            latest_version_summary,
            current_version_summary: deployment.current().map(|it| it.summary(None)),
            ramping_version_summary: deployment.ramping().map(|it| it.summary(None)),
        });
    }
    Ok(response)
}

async fn delete(
    call: Call,
    request: DeleteWorkerDeploymentRequest,
) -> Result<DeleteWorkerDeploymentResponse> {
    let namespace = call.namespace(&request.namespace)?;
    edit(&call, &namespace, |_, deployments| deployments.delete(&request.deployment_name)).await?;
    Ok(Default::default())
}

/// The two requests have the same fields.
macro_rules! promote {
    ($call:ident, $request:ident, $percentage:expr) => {{
        let version =
            Version { deployment_name: $request.deployment_name.clone(), build_id: $request.build_id };
        #[expect(deprecated, reason = "clients still name a version in a string")]
        let text = $request.version;
        let promotion = Promotion {
            deployment: $request.deployment_name,
            version: deployment::named(Some(version).filter(|it| !it.build_id.is_empty()), &text)?,
            percentage: $percentage,
            conflict_token: $request.conflict_token,
            identity: $request.identity,
            creates: $request.allow_no_pollers,
        };
        promote(&$call, &$request.namespace, promotion, $request.ignore_missing_task_queues).await?
    }};
}

/// Gives the routing as it was before, and the new conflict token.
async fn promote(
    call: &Call,
    name: &str,
    promotion: Promotion,
    ignores_queues: bool,
) -> Result<(RoutingConfig, Vec<u8>)> {
    let namespace = call.namespace(name)?;
    let mut spare = None;
    let deployment = namespace.deployments().deployment(&promotion.deployment).ok();
    if let Some((deployment, version)) = deployment.zip(promotion.version.as_ref()) {
        let is_known = promotion.creates || deployment.version(&version.build_id).is_ok();
        let is_ramping = deployment.ramping().is_some_and(|it| it.id == *version);
        if is_known && !ignores_queues && !(is_ramping && promotion.percentage.is_some()) {
            require_queues(call, &namespace, deployment, version).await?;
        }
        if promotion.creates {
            spare = find_spare(call.engine(), &namespace, version).await?;
        }
    }
    // Only a partial ramp leaves tasks for one version behind those for another.
    let is_partial = promotion.percentage.is_some_and(|percentage| 0.0 < percentage && percentage < 100.0);
    let ramped = promotion.version.as_ref().and_then(|it| namespace.deployments().version(it).ok());
    let ramped = ramped.or(deployment.and_then(Deployment::current)).filter(|_| is_partial);
    let change = edit(call, &namespace, |cx, deployments| {
        if let Some(new) = &promotion.version {
            make_room(deployments, spare.as_ref(), new)?;
        }
        deployments.promote(cx, promotion)
    });
    let changed = change.await?;
    for queue in ramped.into_iter().flat_map(|release| queues(&namespace, release)) {
        call.dispatcher().reroute_backlog(queue);
    }
    Ok(changed)
}

/// Refuses a version that would leave a busy queue of the current one with no workers.
async fn require_queues(
    call: &Call,
    namespace: &Namespace,
    deployment: &Deployment,
    new: &Version,
) -> Result<()> {
    let Some(current) = deployment.current() else { return Ok(()) };
    let deployments = namespace.deployments();
    for queue in queues(namespace, current) {
        let routed = deployments
            .route(queue.kind, &queue.name)
            .and_then(|it| it.info.current_deployment_version.as_ref());
        if routed == Some(&current.id) && !deployments.has_queue(new, queue.kind, &queue.name) {
            let VersionTaskQueue { name, stats, .. } = measure(call.node(), queue, &current.id).await?;
            if stats.is_some_and(|it| it.approximate_backlog_count > 0 || it.tasks_add_rate > 0.0) {
                return Err(Error::Precondition(format!(
                    "version '{}' is missing active task queues from the current version, such as {name:?}",
                    label(new)
                )));
            }
        }
    }
    Ok(())
}

async fn set_current(
    call: Call,
    request: SetWorkerDeploymentCurrentVersionRequest,
) -> Result<SetWorkerDeploymentCurrentVersionResponse> {
    let (before, conflict_token) = promote!(call, request, None);
    #[expect(deprecated, reason = "clients still read what was there before")]
    let response = SetWorkerDeploymentCurrentVersionResponse {
        conflict_token,
        previous_version: before.current_version,
        previous_deployment_version: before.current_deployment_version,
    };
    Ok(response)
}

async fn set_ramping(
    call: Call,
    request: SetWorkerDeploymentRampingVersionRequest,
) -> Result<SetWorkerDeploymentRampingVersionResponse> {
    let (before, conflict_token) = promote!(call, request, Some(request.percentage));
    #[expect(deprecated, reason = "clients still read what was there before")]
    let response = SetWorkerDeploymentRampingVersionResponse {
        conflict_token,
        previous_version: before.ramping_version,
        previous_deployment_version: before.ramping_deployment_version,
        previous_percentage: before.ramping_version_percentage,
    };
    Ok(response)
}

#[expect(deprecated, reason = "clients still read what was there before")]
async fn set_manager(
    call: Call,
    request: SetWorkerDeploymentManagerRequest,
) -> Result<SetWorkerDeploymentManagerResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let (previous_manager_identity, conflict_token) =
        edit(&call, &namespace, |cx, deployments| deployments.set_manager(cx, request)).await?;
    Ok(SetWorkerDeploymentManagerResponse { conflict_token, previous_manager_identity })
}

async fn create_version(
    call: Call,
    request: CreateWorkerDeploymentVersionRequest,
) -> Result<CreateWorkerDeploymentVersionResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let version = required(request.deployment_version, "")?;
    if request.compute_config.is_some_and(|config| !config.scaling_groups.is_empty()) {
        return Err(Error::Unimplemented(
            "compute_config is not supported: Outlast launches no workers".into(),
        ));
    }
    let spare = find_spare(call.engine(), &namespace, &version).await?;
    let create = edit(&call, &namespace, |cx, deployments| {
        make_room(deployments, spare.as_ref(), &version)?;
        deployments.create_version(cx, &version, request.identity, request.request_id)
    });
    create.await?;
    Ok(Default::default())
}

#[expect(deprecated, reason = "clients still name a version in a string")]
async fn describe_version(
    call: Call,
    request: DescribeWorkerDeploymentVersionRequest,
) -> Result<DescribeWorkerDeploymentVersionResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let release =
        namespace.deployments().version(&required(request.deployment_version, &request.version)?)?;
    let mut version_task_queues = Vec::new();
    for queue in queues(&namespace, release) {
        version_task_queues.push(if request.report_task_queue_stats {
            measure(call.node(), queue, &release.id).await?
        } else {
            VersionTaskQueue { name: queue.name, r#type: queue.kind.into(), ..Default::default() }
        });
    }
    let worker_deployment_version_info =
        Some(release.describe(drainage(call.node(), &namespace, release).await?));
    Ok(DescribeWorkerDeploymentVersionResponse { worker_deployment_version_info, version_task_queues })
}

#[expect(deprecated, reason = "clients still name a version in a string")]
async fn delete_version(
    call: Call,
    request: DeleteWorkerDeploymentVersionRequest,
) -> Result<DeleteWorkerDeploymentVersionResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let version = required(request.deployment_version, &request.version)?;
    if let Ok(release) = namespace.deployments().version(&version) {
        release.require_retired()?;
        if !request.skip_drainage {
            require_drained(call.node(), &namespace, release).await?;
        }
        require_no_pollers(call.engine(), &namespace, release).await?;
    }
    edit(&call, &namespace, |_, deployments| deployments.delete_version(&version, Some(&request.identity)))
        .await?;
    Ok(Default::default())
}

#[expect(deprecated, reason = "clients still name a version in a string")]
async fn set_metadata(
    call: Call,
    request: UpdateWorkerDeploymentVersionMetadataRequest,
) -> Result<UpdateWorkerDeploymentVersionMetadataResponse> {
    let namespace = call.namespace(&request.namespace)?;
    let version = required(request.deployment_version.clone(), &request.version)?;
    let metadata =
        edit(&call, &namespace, |cx, deployments| deployments.set_metadata(cx, &version, request)).await?;
    Ok(UpdateWorkerDeploymentVersionMetadataResponse { metadata: Some(metadata) })
}
