//! The wire messages under one name, and conversions for their well-known types.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use prost::Name;
use prost_reflect::{DescriptorPool, DeserializeOptions, DynamicMessage, MessageDescriptor};

pub use temporalio_protos::temporal::api::{
    command::v1::{command::Attributes as CommandAttributes, *},
    common::v1::*,
    deployment::v1::{WorkerDeploymentOptions, WorkerDeploymentVersion},
    enums::v1::*,
    failure::v1::{failure::FailureInfo, *},
    history::v1::{history_event::Attributes as Event, *},
    protocol::v1::{Message, message::SequencingId},
    query::v1::*,
    schedule::v1::*,
    taskqueue::v1::{StickyExecutionAttributes, TaskQueue},
    update::v1 as update,
    workflow::v1::{
        NewWorkflowExecutionInfo, VersioningOverride, WorkflowExecutionInfo, WorkflowExecutionOptions,
        versioning_override,
    },
    workflowservice::v1::*,
};

/// Servers count in 64-bit nanoseconds, so a longer duration would overflow there.
const DURATION_MAX: Duration = Duration::from_hours(100 * 365 * 24);

pub fn duration(duration: Duration) -> Option<prost_wkt_types::Duration> {
    duration.min(DURATION_MAX).try_into().ok()
}

/// Zero on the wire means "not set".
pub fn duration_if_set(wire: Option<prost_wkt_types::Duration>) -> Option<Duration> {
    wire?.try_into().ok().filter(|duration: &Duration| !duration.is_zero())
}

pub fn time(timestamp: Option<prost_wkt_types::Timestamp>) -> SystemTime {
    timestamp.and_then(|timestamp| timestamp.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

pub fn queue(name: impl Into<String>) -> Option<TaskQueue> {
    Some(TaskQueue { name: name.into(), kind: TaskQueueKind::Normal.into(), ..Default::default() })
}

pub fn execution(workflow_id: impl Into<String>, run_id: impl Into<String>) -> Option<WorkflowExecution> {
    Some(WorkflowExecution { workflow_id: workflow_id.into(), run_id: run_id.into() })
}

pub fn command(attributes: impl Into<CommandAttributes>) -> Command {
    let attributes = attributes.into();
    let command_type = attributes.as_type().into();
    Command { command_type, attributes: Some(attributes), ..Default::default() }
}

pub fn failed_query(failure: Failure) -> WorkflowQueryResult {
    WorkflowQueryResult {
        result_type: QueryResultType::Failed.into(),
        error_message: failure.message.clone(),
        failure: Some(failure),
        ..Default::default()
    }
}

pub fn from_json<M: Name + Default>(json: &[u8]) -> crate::Result<M> {
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let mut json = serde_json::Deserializer::from_slice(json);
    Ok(DynamicMessage::deserialize_with_options(descriptor::<M>(), &mut json, &options)?.transcode_to()?)
}

pub fn to_json<M: Name>(message: &M) -> crate::Result<serde_json::Value> {
    Ok(serde_json::to_value(DynamicMessage::decode(descriptor::<M>(), &*message.encode_to_vec())?)?)
}

fn descriptor<M: Name>() -> MessageDescriptor {
    static API: LazyLock<DescriptorPool> = LazyLock::new(|| {
        DescriptorPool::decode(&include_bytes!(env!("API_DESCRIPTORS"))[..])
            .expect("the descriptors are valid")
    });
    API.get_message_by_name(&M::full_name()).expect("the message is part of the API")
}
