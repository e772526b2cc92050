//! Temporal's API, described. Nothing is parsed until it is first needed.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::LazyLock;

use bytes::Bytes;
use outlast_proto::DESCRIPTORS;
use prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{
    DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, ReflectMessage, Value,
};
use tonic::body::Body;
use tonic_reflection::server::Builder;
use tower::util::BoxCloneSyncService;

const SERVICES: [&str; 3] = [
    "temporal.api.workflowservice.v1.WorkflowService",
    "temporal.api.operatorservice.v1.OperatorService",
    "grpc.health.v1.Health",
];
const VALID: &str = "the build made the descriptors";

pub static API: LazyLock<DescriptorPool> = LazyLock::new(|| {
    #[derive(Message)]
    struct Files(#[prost(bytes = "bytes", repeated, tag = 1)] Vec<Bytes>);
    // The comments are most of their size, so they are dropped file by file.
    let bare = |file| FileDescriptorProto { source_code_info: None, ..Message::decode(file).expect(VALID) };
    let Files(files) = Files::decode(Bytes::from_static(DESCRIPTORS)).expect(VALID);
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_protos(files.into_iter().map(bare)).expect(VALID);
    pool
});

pub fn methods() -> impl Iterator<Item = MethodDescriptor> {
    SERVICES.iter().flat_map(|name| Vec::from_iter(API.get_service_by_name(name).expect(VALID).methods()))
}

/// If two services have a method of this name, it is the first's.
pub fn method_named(name: &str) -> Option<&'static MethodDescriptor> {
    static BY_NAME: LazyLock<BTreeMap<String, MethodDescriptor>> = LazyLock::new(|| {
        let mut by_name = BTreeMap::new();
        for method in methods() {
            by_name.entry(method.name().to_owned()).or_insert(method);
        }
        by_name
    });
    BY_NAME.get(name)
}

pub fn path(method: &MethodDescriptor) -> String {
    format!("/{}/{}", method.parent_service().full_name(), method.name())
}

/// Of an encoded `HistoryEvent`, at any depth. Fields that Temporal has retired do not count.
pub fn has_unknown_fields(event: &[u8]) -> bool {
    DynamicMessage::decode(history_event(), event).is_ok_and(|event| holds_unknown(&Value::Message(event)))
}

fn holds_unknown(value: &Value) -> bool {
    match value {
        Value::Message(message) => {
            let kind = message.descriptor();
            let is_retired = |number| kind.reserved_ranges().any(|range| range.contains(&number));
            message.unknown_fields().any(|field| !is_retired(field.number()))
                || message.fields().any(|(_, value)| holds_unknown(value))
        }
        Value::List(values) => values.iter().any(holds_unknown),
        Value::Map(entries) => entries.values().any(holds_unknown),
        _ => false,
    }
}

pub fn history_event() -> MessageDescriptor {
    API.get_message_by_name("temporal.api.history.v1.HistoryEvent").expect(VALID)
}

type Reflection = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Infallible>;

/// The gRPC reflection service at `path`, if there is one.
pub fn reflection(path: &str) -> Option<Reflection> {
    fn builder() -> Builder<'static> {
        let builder = Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        SERVICES.into_iter().fold(builder, Builder::with_service_name)
    }
    static V1: LazyLock<Reflection> = LazyLock::new(|| Reflection::new(builder().build_v1().expect(VALID)));
    static ALPHA: LazyLock<Reflection> =
        LazyLock::new(|| Reflection::new(builder().build_v1alpha().expect(VALID)));
    match path {
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" => Some(V1.clone()),
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => Some(ALPHA.clone()),
        _ => None,
    }
}
