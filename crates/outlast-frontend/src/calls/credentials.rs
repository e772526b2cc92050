//! API keys and client certificates. A key is made by its user, so the server only ever holds its hash.

use outlast_core::{Error, Result, span};
use outlast_proto::access::{CredentialsRequest, CredentialsResponse};

use crate::call::Call;
use crate::method::{Access, Class, Field, Meaning, Standby, Waits};
use crate::routes::Routes;
use crate::routing::Routing;
use crate::schema::{SyncRevocationsRequest, SyncRevocationsResponse};

/// The name and permissions of a new credential, and the names of those that are revoked, rotated or resumed.
const CREDENTIALS_FIELDS: &[Field] = &[
    (Meaning::Subject, &[1, 1]),
    (Meaning::Subject, &[1, 2]),
    (Meaning::Subject, &[2]),
    (Meaning::Subject, &[3, 1]),
    (Meaning::Subject, &[4]),
];

#[rustfmt::skip]
pub fn declare(routes: &mut Routes) {
    // The client's node must refuse the call if that node checks no credentials.
    routes
        .add(credentials, Routing::Cluster, Access::ManageCredentials, Class::Other, Waits::Never, Standby::Forward)
        .with_fields(CREDENTIALS_FIELDS)
        .begins_on_clients_node();
    routes.add(sync_revocations, Routing::AnyNode, Access::Transfer, Class::Other, Waits::Never, Standby::Forward);
}

async fn credentials(call: Call, request: CredentialsRequest) -> Result<CredentialsResponse> {
    let security = call.components().security();
    if security.is_none() && call.caller().via.is_empty() {
        // Otherwise anyone could leave a key behind, for when the server is secured.
        return Err(Error::Precondition("this server checks no credentials; see `outlast secure`".into()));
    }
    let first_key = security.and_then(|security| security.first_key.as_ref());
    let revoked_name = request.revoke.clone();
    let revokes =
        revoked_name.is_some() || request.rotate.as_ref().is_some_and(|it| span(it.overlap).is_zero());
    let edit = call.engine().namespaces.edit_cluster(|cx, cluster| {
        let credentials = &mut cluster.credentials;
        if let Some(name) = &request.revoke {
            credentials.revoke(name, first_key, cx.now)?;
        }
        if let Some(new) = request.add {
            credentials.add(new, cx.now)?;
        }
        if let Some(rotation) = request.rotate {
            credentials.rotate(rotation, cx.now)?;
        }
        let mut resumed = request.resume;
        if request.resumes_all {
            resumed.extend(credentials.list(first_key).into_iter().map(|credential| credential.name));
        }
        credentials.resume(&resumed, first_key)?;
        Ok(credentials.list(first_key))
    });
    let credentials = edit.await?;
    let exchange = match security {
        Some(security) if revokes => {
            security.revocations.exchange_with_peers(&revoked_name.unwrap_or_default()).await
        }
        _ => Default::default(),
    };
    Ok(CredentialsResponse {
        credentials,
        peer_failures: exchange.failures,
        peers_with_namesake: exchange.peers_with_namesake,
    })
}

async fn sync_revocations(call: Call, request: SyncRevocationsRequest) -> Result<SyncRevocationsResponse> {
    match call.components().security() {
        Some(security) => security.revocations.answer_peer(request, security.first_key.as_ref()).await,
        // Otherwise anyone could bar a key, for when the server is secured.
        None => Ok(SyncRevocationsResponse::default()),
    }
}
