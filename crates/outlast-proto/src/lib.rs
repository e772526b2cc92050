//! The messages that cross the wire: Temporal's API, Outlast's own, and the tokens that Outlast hands out.
//!
//! Holds no logic.

pub mod access;
pub mod import;
pub mod own;
mod spliced;
pub mod token;

/// The package `outlast.v1`, which [`access`], [`import`] and [`own`] export by topic.
mod v1 {
    include!(concat!(env!("OUT_DIR"), "/outlast.v1.rs"));
}

pub use spliced::{ActivityInput, HoldsHistory, Spliced, SplicedActivity};
pub use temporalio_protos::temporal::api::testservice::v1 as test_service;
pub use temporalio_protos::{google::rpc, grpc::health::v1 as health};

/// Temporal's messages and enums, in one namespace.
pub mod api {
    pub use prost_wkt_types::{Any, Duration, FieldMask, Timestamp};
    pub use temporalio_protos::temporal::api::{
        activity::v1::{
            ActivityExecutionInfo, ActivityExecutionListInfo, ActivityExecutionOutcome, ActivityOptions,
            activity_execution_outcome,
        },
        batch::v1::*,
        command::v1::{command::Attributes as CommandKind, *},
        common::v1::*,
        deployment::v1::*,
        enums::v1::*,
        errordetails::v1::*,
        failure::v1::{failure::FailureInfo, *},
        filter::v1::*,
        history::v1::{history_event::Attributes as EventKind, *},
        namespace::v1::*,
        nexus::v1 as nexus,
        operatorservice::v1::*,
        protocol::v1::{Message as ProtocolMessage, message::SequencingId},
        query::v1::*,
        replication::v1::*,
        schedule::v1::*,
        sdk::v1::{EventGroupMarker, UserMetadata},
        taskqueue::v1::*,
        update::v1 as update,
        worker::v1::*,
        workflow::v1::{OnConflictOptions, *},
        workflowservice::v1::*,
    };
}

/// All of Temporal's API, as an encoded `FileDescriptorSet`.
pub static DESCRIPTORS: &[u8] = include_bytes!(env!("DESCRIPTOR_PATH"));

/// The gRPC path of the method that takes `Request`.
pub fn path<Request: prost::Name>() -> String {
    let method = Request::NAME.trim_end_matches("Request");
    match Request::PACKAGE {
        package @ "temporal.api.workflowservice.v1" => format!("/{package}.WorkflowService/{method}"),
        package @ "temporal.api.operatorservice.v1" => format!("/{package}.OperatorService/{method}"),
        package @ "grpc.health.v1" => format!("/{package}.Health/{}", method.trim_start_matches("Health")),
        _ => own::path::<Request>(),
    }
}

/// Wraps a message with its type URL.
pub fn pack<M: prost::Name>(message: &M) -> api::Any {
    api::Any { type_url: format!("type.googleapis.com/{}", M::full_name()), value: message.encode_to_vec() }
}

/// The message in `any`, if it is a valid `M`.
pub fn unpack<M: prost::Name + Default>(any: &api::Any) -> Option<M> {
    let name = any.type_url.rsplit('/').next()?;
    if name != M::full_name() {
        return None;
    }
    M::decode(any.value.as_slice()).ok()
}
