//! What `outlast import` calls.

use outlast_core::Result;
use outlast_proto::import::*;

use crate::call::Call;
use crate::method::{Access, Class, Meaning, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;

const BY_NAMESPACE: Routing = Routing::Registration(&[1]);

/// A history can speak for any namespace. So security reads no namespace from these requests, and they take an
/// admin of them all.
#[rustfmt::skip]
pub fn declare(routes: &mut Routes) {
    routes
        .add(namespace, BY_NAMESPACE, Access::Administer, Class::Control, Waits::Never, Standby::Forward)
        .with_fields(&[(Meaning::Subject, &[1])]);
    routes.add(run, Routing::WorkflowId(&[2, 1]), Access::Transfer, Class::Other, Waits::Never, Standby::Forward);
    routes.add(schedule, Routing::ScheduleId(&[2]), Access::Transfer, Class::Other, Waits::Never, Standby::Forward);
}

async fn namespace(call: Call, request: ImportNamespaceRequest) -> Result<()> {
    let known = call.namespace(&request.namespace)?;
    call.engine()
        .namespaces
        .edit(known.name(), |_, namespace| namespace.add_former_id(&request.former_id))
        .await
}

async fn run(call: Call, request: ImportRunRequest) -> Result<ImportRunResponse> {
    call.engine().imports.import_run(call.namespace_key(&request.namespace)?, request).await
}

async fn schedule(call: Call, request: ImportScheduleRequest) -> Result<ImportScheduleResponse> {
    call.engine().schedules.import(call.namespace_key(&request.namespace)?, request).await
}
