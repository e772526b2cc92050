//! A namespace's search attributes.

use std::collections::{BTreeMap, HashMap};

use outlast_core::namespace::Namespace;
use outlast_core::{Result, require, search};
use outlast_proto::api::*;

use crate::call::Call;
use crate::method::{Access, Class, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_NAMESPACE: Routing = Routing::Registration(&[2]);

pub fn declare(routes: &mut Routes) {
    routes.add(create, BY_NAMESPACE, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(remove, BY_NAMESPACE, Access::Administer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(list, Routing::AnyNode, Access::Read, Class::Bulky, Waits::Never, Standby::PreferCopy);
    routes.add(get, Routing::AnyNode, Access::Identified, Class::Other, Waits::Never, Standby::PreferCopy);
}

async fn create(call: Call, request: AddSearchAttributesRequest) -> Result<AddSearchAttributesResponse> {
    require!(!request.search_attributes.is_empty(), "search_attributes is empty");
    let attributes = BTreeMap::from_iter(request.search_attributes);
    let add = |cx: &_, namespace: &mut Namespace| {
        attributes.iter().try_for_each(|(name, kind)| namespace.add_search_attribute(cx, name, *kind))
    };
    call.engine().namespaces.edit(call.namespace(&request.namespace)?.name(), add).await?;
    Ok(Default::default())
}

async fn remove(
    call: Call,
    request: RemoveSearchAttributesRequest,
) -> Result<RemoveSearchAttributesResponse> {
    require!(!request.search_attributes.is_empty(), "search_attributes is empty");
    let remove = |_: &_, namespace: &mut Namespace| {
        request.search_attributes.iter().try_for_each(|name| namespace.remove_search_attribute(name))
    };
    call.engine().namespaces.edit(call.namespace(&request.namespace)?.name(), remove).await?;
    Ok(Default::default())
}

async fn list(call: Call, request: ListSearchAttributesRequest) -> Result<ListSearchAttributesResponse> {
    Ok(ListSearchAttributesResponse {
        custom_attributes: HashMap::from_iter(call.namespace(&request.namespace)?.search_attributes.clone()),
        system_attributes: built_in(),
        storage_schema: HashMap::new(),
    })
}

/// The request names no namespace, so the answer can show no custom attribute.
async fn get(_: Call, _: GetSearchAttributesRequest) -> Result<GetSearchAttributesResponse> {
    Ok(GetSearchAttributesResponse { keys: built_in() })
}

fn built_in() -> HashMap<String, i32> {
    search::SYSTEM
        .iter()
        .chain(search::PREDEFINED)
        .map(|(name, kind)| (name.to_string(), *kind as i32))
        .collect()
}
