//! Keeps the directory of namespaces in step with the store.

use std::sync::Arc;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::{Alias, Context, Error, Kind, NamespaceKey, Result};
use outlast_proto::api::RegisterNamespaceRequest;

use crate::host::{Host, Service, Shared, Turn};

/// Namespaces themselves belong to none.
const ROOT: NamespaceKey = NamespaceKey(0);

pub struct Namespaces {
    host: Host<Self>,
}

impl Service for Namespaces {
    type Machine = Registration;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn conclude(self: &Arc<Self>, turn: &mut Turn<Self>) {
        if let Some(registration) = turn.family.newest() {
            let (shared, namespace) = (self.host.shared.clone(), registration.namespace().clone());
            turn.after_commit(move || shared.edit_directory(|directory| directory.insert(namespace)));
        }
    }
}

impl Namespaces {
    pub(crate) async fn open(shared: &Arc<Shared>) -> Result<Arc<Self>> {
        let namespaces = Host::install(shared, |host| Self { host });
        for name in shared.store.names(ROOT, Kind::NAMESPACE, "", i32::MAX as usize).await? {
            namespaces.edit(&name, |_, _| Ok(())).await?;
        }
        Ok(namespaces)
    }

    pub async fn register(self: &Arc<Self>, request: RegisterNamespaceRequest) -> Result<()> {
        let name = request.namespace.clone();
        self.step(ROOT, &name, Alias::Current, |turn| {
            let registration = Registration::new(&turn.cx, request)?;
            if turn.family.current.is_some() {
                return Err(Error::NamespaceExists(name.clone()));
            }
            turn.family.next = Some(registration);
            Ok(())
        })
        .await
    }

    /// Every call that starts after this returns sees the change.
    pub async fn edit<T: Send>(
        self: &Arc<Self>,
        name: &str,
        edit: impl FnOnce(&Context, &mut Namespace) -> Result<T> + Send,
    ) -> Result<T> {
        self.step(ROOT, name, Alias::Current, |turn| {
            let registration =
                turn.family.found().ok_or_else(|| Error::NamespaceNotFound(name.to_owned()))?;
            edit(&turn.cx, registration.edit())
        })
        .await
    }
}
