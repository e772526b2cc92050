//! What `outlast import` calls.

use outlast_core::Result;
use outlast_proto::import::*;

use crate::call::Call;
use crate::routes::Routes;

pub fn add(routes: &mut Routes) {
    routes.add(namespace).add(run).add(schedule);
}

async fn namespace(call: Call, request: ImportNamespaceRequest) -> Result<()> {
    let known = call.namespace(&request.namespace)?;
    call.engine().namespaces.edit(known.name(), |_, it| it.add_former_id(&request.former_id)).await
}

async fn run(call: Call, request: ImportRunRequest) -> Result<ImportRunResponse> {
    call.engine().imports.import_run(call.key(&request.namespace)?, request).await
}

async fn schedule(call: Call, request: ImportScheduleRequest) -> Result<ImportScheduleResponse> {
    call.engine().schedules.import(call.key(&request.namespace)?, request).await
}
