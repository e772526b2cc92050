//! API keys and client certificates. A key is made by its user, so the server only ever holds its hash.

use outlast_core::{Error, Result};
use outlast_proto::access::{CredentialsRequest, CredentialsResponse};

use crate::call::Call;
use crate::routes::Routes;

pub fn add(routes: &mut Routes) {
    routes.add(credentials);
}

async fn credentials(call: Call, request: CredentialsRequest) -> Result<CredentialsResponse> {
    let security = call.frontend.security.get();
    if security.is_none() && call.caller.via.is_empty() {
        // Or anyone could leave a key behind, for when the server is secured.
        return Err(Error::Precondition("this server checks no credentials; see `outlast secure`".into()));
    }
    let first = security.and_then(|security| security.first_key.as_ref());
    let edit = call.engine().namespaces.edit_cluster(|_, cluster| {
        request.revoke.iter().try_for_each(|name| cluster.credentials.revoke(name, first))?;
        request.add.into_iter().try_for_each(|new| cluster.credentials.add(new))?;
        Ok(CredentialsResponse { credentials: cluster.credentials.list(first) })
    });
    edit.await
}
