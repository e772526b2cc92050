//! What each method needs of its caller, and in which namespaces.
//!
//! The fields that matter are read straight from the request's bytes, and no payload is decoded. Where
//! a field comes twice, both values are judged.

use std::collections::HashMap;

use bytes::Bytes;
use outlast_core::access::{EVERYWHERE, Right};
use outlast_core::namespace::{NamespaceRegistry, SETTING_PREFIX};
use outlast_core::{Error, NamespaceKey, Result};
use outlast_proto::own;
use outlast_proto::token::TaskToken;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{Kind, MessageDescriptor};

use super::{Principal, callbacks};
use crate::descriptors;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Nothing,
    /// Clients call it as they connect, which may be before they have a key. A bad key is refused all the same.
    NoBadKey,
    Identity,
    /// In every namespace that the request names. If it names none, everywhere.
    To(Right),
    /// As writing, and logged.
    Intervention,
    /// As administering, but not logged: another cluster or an import calls it again and again.
    Transfer,
}

/// A method that is not here is denied.
const RULES: &[(Need, &str)] = &[
    (Need::Nothing, "Check"),
    (Need::NoBadKey, "GetSystemInfo"),
    (Need::Identity, "GetClusterInfo GetSearchAttributes ListNamespaces"),
    (Need::To(Right::Look), "DescribeNamespace GetWorkflowExecutionHistory"),
    (
        Need::To(Right::Read),
        "CountActivityExecutions CountSchedules CountWorkers CountWorkflowExecutions
         DescribeActivityExecution DescribeBatchOperation DescribeSchedule DescribeTaskQueue DescribeWorker
         DescribeWorkerDeployment DescribeWorkerDeploymentVersion DescribeWorkflowExecution GetNexusEndpoint
         GetWorkflowExecutionHistoryReverse ListActivityExecutions ListArchivedWorkflowExecutions
         ListBatchOperations ListClosedWorkflowExecutions ListClusters ListNexusEndpoints
         ListOpenWorkflowExecutions ListScheduleMatchingTimes ListSchedules ListSearchAttributes
         ListTaskQueuePartitions ListWorkerDeployments ListWorkers ListWorkflowExecutions
         PollActivityExecution PollWorkflowExecutionUpdate QueryWorkflow ScanWorkflowExecutions",
    ),
    (
        Need::To(Right::Work),
        "PollActivityTaskQueue PollNexusTaskQueue PollWorkflowTaskQueue RecordActivityTaskHeartbeat
         RecordActivityTaskHeartbeatById RecordWorkerHeartbeat ResetStickyTaskQueue
         RespondActivityTaskCanceled RespondActivityTaskCanceledById RespondActivityTaskCompleted
         RespondActivityTaskCompletedById RespondActivityTaskFailed RespondActivityTaskFailedById
         RespondNexusTaskCompleted RespondNexusTaskFailed RespondQueryTaskCompleted
         RespondWorkflowTaskCompleted RespondWorkflowTaskFailed ShutdownWorker",
    ),
    (
        Need::To(Right::Write),
        "ExecuteMultiOperation SignalWithStartWorkflowExecution SignalWorkflowExecution
         StartActivityExecution StartWorkflowExecution UpdateWorkflowExecution",
    ),
    (
        Need::Intervention,
        "CreateSchedule CreateWorkerDeployment CreateWorkerDeploymentVersion DeleteActivityExecution
         DeleteSchedule DeleteWorkerDeployment DeleteWorkerDeploymentVersion DeleteWorkflowExecution
         PatchSchedule PauseActivity PauseWorkflowExecution RequestCancelActivityExecution
         RequestCancelWorkflowExecution ResetActivity ResetWorkflowExecution
         SetWorkerDeploymentCurrentVersion SetWorkerDeploymentManager SetWorkerDeploymentRampingVersion
         StartBatchOperation StopBatchOperation TerminateActivityExecution TerminateWorkflowExecution
         UnpauseActivity UnpauseWorkflowExecution UpdateActivityOptions UpdateSchedule UpdateTaskQueueConfig
         UpdateWorkerDeploymentVersionMetadata UpdateWorkflowExecutionOptions",
    ),
    (
        Need::To(Right::Administer),
        "AddOrUpdateRemoteCluster RemoveRemoteCluster
         AddSearchAttributes CreateNexusEndpoint DeleteNamespace DeleteNexusEndpoint DeprecateNamespace
         RegisterNamespace RemoveSearchAttributes UpdateNamespace UpdateNexusEndpoint",
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Namespace,
    NamespaceId,
    Token,
    /// A namespace that a workflow's command reaches into.
    Target,
    /// A key of a namespace's data. Some are its limits, which its own admin must not lift.
    DataKey,
    /// Makes a read an intervention.
    Change,
    /// For the log.
    Subject,
}

/// Each applies to the requests that have it.
const FIELDS: &[(Meaning, &str)] = &[
    (Meaning::Namespace, "namespace"),
    (Meaning::NamespaceId, "id namespace_id"),
    (Meaning::Token, "task_token"),
    (
        Meaning::Target,
        "commands.start_child_workflow_execution_command_attributes.namespace
         commands.signal_external_workflow_execution_command_attributes.namespace
         commands.request_cancel_external_workflow_execution_command_attributes.namespace",
    ),
    (Meaning::DataKey, "data.key update_info.data.key"),
    (
        Meaning::Subject,
        "workflow_id execution.workflow_id workflow_execution.workflow_id schedule_id job_id task_queue
         activity_id spec.name deployment_name build_id deployment_version.deployment_name
         deployment_version.build_id frontend_address cluster_name replication_config.active_cluster_name",
    ),
];

/// Outlast's own methods have no descriptors, so their fields go by number.
type OwnRule = (&'static str, Need, &'static [(Meaning, &'static [u32])]);
const OWN_RULES: &[OwnRule] = {
    use Meaning::*;
    &[
        ("ClusterStatus", Need::To(Right::Read), &[]),
        (
            "Credentials",
            Need::To(Right::Administer),
            &[(Subject, &[1, 1]), (Subject, &[1, 2]), (Subject, &[2]), (Subject, &[3, 1]), (Subject, &[4])],
        ),
        (
            "QueueCaps",
            Need::To(Right::Read),
            &[(Namespace, &[1]), (Subject, &[2]), (Change, &[4]), (Change, &[5])],
        ),
        // A history can speak for any namespace, so these take an admin of them all.
        ("ImportNamespace", Need::To(Right::Administer), &[(Subject, &[1])]),
        ("ImportRun", Need::Transfer, &[]),
        ("ImportSchedule", Need::Transfer, &[]),
        ("GreetPeer", Need::Transfer, &[]),
        ("FetchMachines", Need::Transfer, &[]),
        ("FetchEvents", Need::Transfer, &[]),
        ("RelayMessage", Need::Transfer, &[]),
        ("ShareCatalog", Need::Transfer, &[]),
        ("FailoverNamespace", Need::To(Right::Administer), &[(Namespace, &[1]), (Subject, &[2])]),
        ("SyncRevocations", Need::Transfer, &[]),
        ("ReplicationStatus", Need::To(Right::Read), &[(Namespace, &[1])]),
        ("Survey", Need::To(Right::Read), &[(Namespace, &[1])]),
    ]
};

/// No honest request has so many different values in these fields.
const VALUES_MAX: usize = 256;

pub struct Rules(HashMap<String, Rule>);

pub struct Rule {
    pub need: Need,
    fields: Vec<(Meaning, Vec<u32>)>,
    /// The type of the response, if a reader may call the method and the response can hold a callback.
    pub response_with_callbacks: Option<MessageDescriptor>,
}

impl Rules {
    pub fn new() -> Self {
        let each = |(need, methods): &'static (Need, &str)| methods.split_whitespace().map(|it| (it, *need));
        let needs: HashMap<_, _> = RULES.iter().flat_map(each).collect();
        let temporal = descriptors::methods().filter_map(|method| {
            let (need, mut fields) = (*needs.get(method.name())?, Vec::new());
            for (meaning, paths) in FIELDS {
                // Elsewhere, `id` is an activity's.
                if *meaning != Meaning::NamespaceId || method.name().ends_with("Namespace") {
                    let found = paths.split_whitespace().filter_map(|path| numbers(method.input(), path));
                    fields.extend(found.map(|numbers| (*meaning, numbers)));
                }
            }
            let is_for_readers = matches!(need, Need::To(Right::Look | Right::Read));
            let response_with_callbacks =
                Some(method.output()).filter(|response| is_for_readers && callbacks::can_be_in(response));
            Some((descriptors::path(&method), Rule { need, fields, response_with_callbacks }))
        });
        let own = OWN_RULES.iter().map(|(method, need, fields)| {
            let fields = fields.iter().map(|(meaning, numbers)| (*meaning, numbers.to_vec())).collect();
            let rule = Rule { need: *need, fields, response_with_callbacks: None };
            (format!("/{}.OutlastService/{method}", own::PACKAGE), rule)
        });
        Self(temporal.chain(own).collect())
    }

    pub fn find(&self, path: &str) -> Option<&Rule> {
        self.0.get(path)
    }
}

/// The way to a field of text or bytes.
fn numbers(message: MessageDescriptor, path: &str) -> Option<Vec<u32>> {
    let (mut kind, mut numbers) = (Kind::Message(message), Vec::new());
    for name in path.split('.') {
        let field = kind.as_message()?.get_field_by_name(name)?;
        numbers.push(field.number());
        kind = field.kind();
    }
    matches!(kind, Kind::String | Kind::Bytes).then_some(numbers)
}

/// What one request asks for.
pub struct Claims<'a> {
    right: Option<Right>,
    pub is_audited: bool,
    values: Vec<(Meaning, &'a [u8])>,
}

impl Rule {
    pub fn read<'a>(&self, request: &'a Bytes) -> Result<Claims<'a>> {
        let mut values = Vec::new();
        for (meaning, numbers) in &self.fields {
            let read = visit(request, numbers, &mut |value| {
                let is_idle = *meaning == Meaning::DataKey && !value.starts_with(SETTING_PREFIX.as_bytes());
                if !is_idle && values.len() <= VALUES_MAX && !values.contains(&(*meaning, value)) {
                    values.push((*meaning, value));
                }
            });
            read.ok_or_else(|| Error::invalid("the request is not valid protobuf"))?;
        }
        outlast_core::require!(values.len() <= VALUES_MAX, "the request names over {VALUES_MAX} namespaces");
        let changes = values.iter().any(|(meaning, _)| *meaning == Meaning::Change);
        let (right, is_audited) = match if changes { Need::Intervention } else { self.need } {
            Need::Nothing | Need::NoBadKey | Need::Identity => (None, false),
            Need::To(right) => (Some(right), right == Right::Administer),
            Need::Intervention => (Some(Right::Write), true),
            Need::Transfer => (Some(Right::Administer), false),
        };
        Ok(Claims { right, is_audited, values })
    }
}

/// Every value of the field, with the decoder's own idea of where fields end.
fn visit<'a>(mut bytes: &'a [u8], numbers: &[u32], take: &mut impl FnMut(&'a [u8])) -> Option<()> {
    let Some((wanted, rest)) = numbers.split_first() else {
        take(bytes);
        return Some(());
    };
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        if (number, wire_type) == (*wanted, WireType::LengthDelimited) {
            let length = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
            visit(bytes.split_off(..length)?, rest, take)?;
        } else {
            skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
        }
    }
    Some(())
}

impl<'a> Claims<'a> {
    fn all(&self, wanted: Meaning) -> impl Iterator<Item = &'a [u8]> {
        let is_wanted = move |(meaning, value): &&(Meaning, &[u8])| *meaning == wanted && !value.is_empty();
        self.values.iter().filter(is_wanted).map(|(_, value)| *value)
    }

    pub fn judge(&self, principal: &Principal, registry: &NamespaceRegistry) -> Result<()> {
        self.right.map_or(Ok(()), |right| self.require(right, principal, registry))
    }

    /// The principal must have `right` wherever the request reaches.
    pub fn require(&self, right: Right, principal: &Principal, registry: &NamespaceRegistry) -> Result<()> {
        let mut is_scoped = false;
        for name in self.all(Meaning::Namespace) {
            principal.require(right, &String::from_utf8_lossy(name))?;
            is_scoped = true;
        }
        // The handler refuses a token that cannot be decoded.
        let tokens = self.all(Meaning::Token).filter_map(|token| TaskToken::decode(token).ok());
        let homes = Vec::from_iter(tokens.map(|token| registry.by_key(NamespaceKey(token.namespace))));
        let ids =
            self.all(Meaning::NamespaceId).map(|id| registry.iter().find(|it| it.id().as_bytes() == id));
        for namespace in homes.iter().copied().chain(ids) {
            // The refusal tells neither its name nor whether it exists.
            if !principal.may(right, namespace.map_or(EVERYWHERE, |namespace| namespace.name())) {
                return Err(principal.lacks(right, "<the namespace of that token or id>"));
            }
            is_scoped = true;
        }
        for target in self.all(Meaning::Target).map(String::from_utf8_lossy) {
            if !homes.iter().all(|home| home.is_some_and(|home| home.name() == target)) {
                principal.require(Right::Write, &target)?;
            }
        }
        if !is_scoped || self.all(Meaning::DataKey).next().is_some() {
            principal.require(right, EVERYWHERE)?;
        }
        Ok(())
    }

    /// The namespace, and what in it the call is about.
    pub fn for_log(&self) -> (String, String) {
        let text = |values: Vec<&[u8]>| format!("{:.1000}", String::from_utf8_lossy(&values.join(&b' ')));
        let namespaces = self.all(Meaning::Namespace).chain(self.all(Meaning::NamespaceId));
        (text(namespaces.collect()), text(self.all(Meaning::Subject).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_methods_with_a_rule_are_those_with_a_handler() {
        let (rules, routes) = (Rules::new(), crate::calls::routes());
        let ruled = std::collections::BTreeSet::from_iter(rules.0.keys().map(String::as_str));
        // A server that checks credentials never skips time.
        assert_eq!(ruled, routes.paths().filter(|path| !path.contains(".TestService/")).collect());
    }

    #[test]
    fn every_field_is_in_some_request() {
        for path in FIELDS.iter().flat_map(|(_, paths)| paths.split_whitespace()) {
            assert!(descriptors::methods().any(|method| numbers(method.input(), path).is_some()), "{path}");
        }
    }
}
