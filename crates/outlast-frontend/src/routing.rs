//! Which shard a call is for. Its method declares a routing key, which is read from the request's bytes.

use outlast_cluster::Scope;
use outlast_core::{NamespaceKey, Role};
use outlast_history::{Namespaces, shard_of_token};
use outlast_proto::token::TaskToken;
use prost::Message;

use crate::fields::{FieldPath, bytes_at, text_at};

/// A method's routing key, and where its request has that key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// The handler touches no shard. It may read the store, and may send requests to the owners of shards.
    AnyNode,
    WorkflowId(FieldPath),
    /// The id of a standalone activity.
    ActivityId(FieldPath),
    /// The workflow id or, if that is empty, the id of a standalone activity.
    WorkflowOrActivityId(FieldPath, FieldPath),
    TaskToken(FieldPath),
    /// The name of a task queue.
    TaskQueue(FieldPath),
    ScheduleId(FieldPath),
    /// The call's namespace, for what one node of this role keeps of the namespace as a whole.
    Namespace(Role),
    /// The name of a namespace whose registration the handler changes.
    Registration(FieldPath),
    /// The registration that holds what belongs to the cluster, and to no namespace.
    Cluster,
    /// No key tells whether the handler needs a shard, or which. It runs until it fails with `NotOwner`, and
    /// the call then goes to that shard's owner. Say why beside the declaration.
    FoundByHandler,
}

impl Routing {
    /// A request that lacks its key goes by the empty key, and its handler refuses it.
    pub fn scope(self, namespace: NamespaceKey, request: &[u8]) -> Scope {
        let text = |path| text_at(request, path);
        let shard = match self {
            Self::AnyNode => return Scope::NoShard,
            Self::FoundByHandler => return Scope::AnyShard,
            Self::WorkflowId(path) | Self::ActivityId(path) => Role::History.shard_of(text(path)),
            Self::WorkflowOrActivityId(workflow_id, activity_id) => match text(workflow_id) {
                "" => Role::History.shard_of(text(activity_id)),
                workflow_id => Role::History.shard_of(workflow_id),
            },
            Self::TaskToken(path) => {
                shard_of_token(&TaskToken::decode(bytes_at(request, path)).unwrap_or_default())
            }
            Self::TaskQueue(path) => namespace.queue_shard(text(path)),
            Self::ScheduleId(path) => Role::Worker.shard_of(text(path)),
            Self::Namespace(role) => namespace.shard(role),
            Self::Registration(path) => Namespaces::shard_of(text(path)),
            Self::Cluster => Namespaces::cluster_shard(),
        };
        Scope::Only(shard)
    }
}

#[cfg(test)]
mod tests {
    use outlast_proto::api::{SignalWorkflowExecutionRequest, WorkflowExecution};
    use prost_reflect::{Kind, MessageDescriptor};

    use super::*;
    use crate::descriptors;

    /// The names along the path, joined by dots. Missing unless the path ends at a field of text or bytes.
    fn field_at(request: MessageDescriptor, path: FieldPath) -> Option<String> {
        let mut kind = Kind::Message(request);
        let mut names = Vec::new();
        for number in path {
            let field = kind.as_message()?.get_field(*number)?;
            names.push(field.name().to_owned());
            kind = field.kind();
        }
        matches!(kind, Kind::String | Kind::Bytes).then(|| names.join("."))
    }

    #[test]
    fn every_routing_key_is_where_its_method_says() {
        let routes = crate::calls::routes();
        for descriptor in descriptors::methods() {
            let Some(route) = routes.find(&descriptors::path(&descriptor)) else { continue };
            let check = |path, endings: &[&str]| {
                let field = field_at(descriptor.input(), path).unwrap_or_default();
                let is_right = endings.iter().any(|ending| field.ends_with(ending));
                assert!(is_right, "{} has {field:?} at {path:?}, and not {endings:?}", descriptor.name());
            };
            match route.method.routing {
                Routing::AnyNode | Routing::FoundByHandler | Routing::Cluster => continue,
                Routing::Registration(path) => {
                    check(path, &["namespace"]);
                    continue;
                }
                Routing::WorkflowId(path) => check(path, &["workflow_id"]),
                Routing::ActivityId(path) => check(path, &["activity_id"]),
                Routing::WorkflowOrActivityId(workflow_id, activity_id) => {
                    check(workflow_id, &["workflow_id"]);
                    check(activity_id, &["activity_id"]);
                }
                Routing::TaskToken(path) => check(path, &["task_token"]),
                Routing::TaskQueue(path) => check(path, &["task_queue.name"]),
                Routing::ScheduleId(path) => check(path, &["schedule_id"]),
                Routing::Namespace(_) => {}
            }
            // The call counts against the namespace that is found there, before it is forwarded.
            check(&[1], &["namespace", "task_token"]);
        }
    }

    #[test]
    fn a_key_that_comes_twice_is_read_as_the_decoder_reads_it() {
        let signal = |workflow_id: &str, run_id: &str| {
            let execution = WorkflowExecution { workflow_id: workflow_id.into(), run_id: run_id.into() };
            SignalWorkflowExecutionRequest { workflow_execution: Some(execution), ..Default::default() }
                .encode_to_vec()
        };
        let request = [signal("first", ""), signal("second", ""), signal("", "run")].concat();
        let decoded = SignalWorkflowExecutionRequest::decode(&*request).unwrap().workflow_execution.unwrap();
        assert_eq!(decoded.workflow_id, "second");
        let scope = Routing::WorkflowId(&[2, 1]).scope(NamespaceKey::ROOT, &request);
        assert_eq!(scope, Scope::Only(Role::History.shard_of("second")));
    }
}
