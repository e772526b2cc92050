//! In which namespaces a call needs the [`Access`] that its method declares.
//!
//! The fields that matter are read straight from the request's bytes, and no payload is decoded. Where
//! a field comes twice, both values are judged.

use std::collections::HashMap;

use bytes::Bytes;
use outlast_core::access::{EVERYWHERE, Right};
use outlast_core::namespace::{NamespaceRegistry, SETTING_PREFIX};
use outlast_core::{Error, NamespaceKey, Result};
use outlast_proto::token::TaskToken;
use prost::Message;
use prost_reflect::{Kind, MessageDescriptor, MethodDescriptor};

use super::{Principal, callbacks};
use crate::descriptors;
use crate::fields::visit;
use crate::method::{Access, Meaning, Method};

/// The usual names of the fields that matter. Each applies to those of Temporal's requests that have it.
const FIELDS: &[(Meaning, &str)] = &[
    (Meaning::Namespace, "namespace"),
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

/// No honest request has so many different values in these fields.
const VALUES_MAX: usize = 256;

pub struct Rules(HashMap<String, Rule>);

pub struct Rule {
    pub access: Access,
    fields: Vec<(Meaning, Vec<u32>)>,
    /// The type of the response, if a reader may call the method and the response can hold a callback.
    pub response_with_callbacks: Option<MessageDescriptor>,
}

impl Rules {
    /// A method that has no rule is denied.
    pub fn new<'a>(methods: impl Iterator<Item = &'a Method>) -> Self {
        let descriptors: HashMap<_, _> =
            descriptors::methods().map(|method| (descriptors::path(&method), method)).collect();
        let allowed = methods.filter(|method| method.access != Access::Nobody);
        Self(
            allowed
                .map(|method| (method.path.clone(), Rule::new(method, descriptors.get(&method.path))))
                .collect(),
        )
    }

    pub fn find(&self, path: &str) -> Option<&Rule> {
        self.0.get(path)
    }
}

/// The field numbers that lead to a field of text or bytes.
fn numbers(message: MessageDescriptor, path: &str) -> Option<Vec<u32>> {
    let mut kind = Kind::Message(message);
    let mut numbers = Vec::new();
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
    fn new(method: &Method, descriptor: Option<&MethodDescriptor>) -> Self {
        let fields = method.fields.iter().map(|(meaning, numbers)| (*meaning, numbers.to_vec())).collect();
        let mut rule = Self { access: method.access, fields, response_with_callbacks: None };
        let Some(descriptor) = descriptor else { return rule };
        for (meaning, paths) in FIELDS {
            let found = paths.split_whitespace().filter_map(|path| numbers(descriptor.input(), path));
            rule.fields.extend(found.map(|numbers| (*meaning, numbers)));
        }
        let is_for_readers = matches!(method.access, Access::Look | Access::Read);
        if is_for_readers && callbacks::can_be_in(&descriptor.output()) {
            rule.response_with_callbacks = Some(descriptor.output());
        }
        rule
    }

    pub fn read<'a>(&self, request: &'a Bytes) -> Result<Claims<'a>> {
        let mut values = Vec::new();
        for (meaning, numbers) in &self.fields {
            let read = visit(request, numbers, &mut |value| {
                let is_plain_data =
                    *meaning == Meaning::DataKey && !value.starts_with(SETTING_PREFIX.as_bytes());
                if !is_plain_data && values.len() <= VALUES_MAX && !values.contains(&(*meaning, value)) {
                    values.push((*meaning, value));
                }
            });
            read.ok_or_else(|| Error::invalid("the request is not valid protobuf"))?;
        }
        outlast_core::require!(values.len() <= VALUES_MAX, "the request names over {VALUES_MAX} namespaces");
        let changes = values.iter().any(|(meaning, _)| *meaning == Meaning::Change);
        let access = if changes { Access::Intervene } else { self.access };
        let right = match access {
            Access::Anyone | Access::AnyoneButBadKey | Access::Identified => None,
            Access::Look => Some(Right::Look),
            Access::Read => Some(Right::Read),
            Access::Work => Some(Right::Work),
            Access::Write | Access::Intervene => Some(Right::Write),
            Access::Administer | Access::ManageCredentials | Access::Transfer => Some(Right::Administer),
            Access::Nobody => unreachable!("a method that nobody may call has no rule"),
        };
        let is_audited = matches!(access, Access::Intervene | Access::Administer | Access::ManageCredentials);
        Ok(Claims { right, is_audited, values })
    }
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
        let routes = crate::calls::routes();
        let rules = Rules::new(routes.methods());
        let ruled = std::collections::BTreeSet::from_iter(rules.0.keys().map(String::as_str));
        // A server that checks credentials never skips time.
        let paths = routes.methods().map(|method| method.path.as_str());
        assert_eq!(ruled, paths.filter(|path| !path.contains(".TestService/")).collect());
    }

    #[test]
    fn every_field_is_in_some_request() {
        for path in FIELDS.iter().flat_map(|(_, paths)| paths.split_whitespace()) {
            assert!(descriptors::methods().any(|method| numbers(method.input(), path).is_some()), "{path}");
        }
    }
}
