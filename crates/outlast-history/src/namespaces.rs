//! Keeps the directory of namespaces in step with the store, and clears away those that are deleted.

use std::sync::Arc;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::{Alias, Context, Error, Key, Machine, NamespaceKey, Result};
use outlast_proto::api::RegisterNamespaceRequest;
use outlast_store::Resident;

use crate::host::{Courier, Host, Service, Shared, Turn};

const ROOT: NamespaceKey = NamespaceKey::ROOT;

pub struct Namespaces {
    host: Host<Self>,
}

impl Service for Namespaces {
    type Machine = Registration;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn wake(self: &Arc<Self>, turn: &mut Turn<Self>) {
        self.send_mail(turn);
    }

    fn conclude(self: &Arc<Self>, turn: &mut Turn<Self>) {
        let members = turn.family.members().map(|it| (it.namespace().clone(), it.is_deleted()));
        for (namespace, is_gone) in Vec::from_iter(members) {
            let shared = self.host.shared.clone();
            turn.after_commit(move || match is_gone {
                true => shared.withdraw(namespace.key()),
                false => shared.publish(namespace),
            });
        }
    }
}

/// A deleted namespace has one errand: to be emptied.
impl Courier for Namespaces {
    type Letter = NamespaceKey;
    type Answer = ();

    fn sender(registration: &Registration) -> Option<Key> {
        registration.next_deadline().map(|_| registration.namespace().key().into())
    }

    fn exchange(
        registration: &mut Registration,
        cx: &Context,
        emptied: Vec<(NamespaceKey, ())>,
    ) -> Vec<NamespaceKey> {
        if !emptied.is_empty() {
            registration.note_emptied();
        }
        let is_due = registration.next_deadline().is_some_and(|at| at <= cx.now);
        Vec::from_iter(is_due.then(|| registration.namespace().key()))
    }

    async fn deliver_all(
        self: &Arc<Self>,
        _: NamespaceKey,
        keys: Vec<NamespaceKey>,
    ) -> Vec<(NamespaceKey, ())> {
        let mut emptied = Vec::new();
        for key in keys {
            match self.host.shared.purge(key).await {
                Ok(()) => emptied.push((key, ())),
                Err(error) => tracing::error!(%error, "cannot empty a deleted namespace"),
            }
        }
        emptied
    }
}

impl Namespaces {
    pub(crate) async fn open(shared: &Arc<Shared>) -> Result<Arc<Self>> {
        let namespaces = Host::install(shared, |host| Self { host });
        for Resident { address, key, .. } in shared.store.residents(ROOT, i32::MAX as usize).await? {
            if address.kind == Registration::KIND
                && let Some(record) = shared.store.load(&address, &Alias::Key(key)).await?
            {
                let namespace = Registration::restore(&record.state)?.namespace().clone();
                shared.publish(namespace);
            }
        }
        Ok(namespaces)
    }

    /// Made when it is first asked for, and the same for the life of the store.
    pub async fn cluster_id(self: &Arc<Self>) -> Result<String> {
        self.step(ROOT, "", Alias::Current, |turn| {
            let cluster = match &turn.family.current {
                Some(cluster) => cluster,
                None => turn.family.next.insert(Registration::of_cluster(&turn.cx)),
            };
            Ok(cluster.namespace().id().to_owned())
        })
        .await
    }

    pub async fn register(self: &Arc<Self>, request: RegisterNamespaceRequest) -> Result<()> {
        let name = request.namespace.clone();
        self.step(ROOT, &name, Alias::Current, |turn| {
            let registration = Registration::new(&turn.cx, request)?;
            if turn.family.current.as_ref().is_some_and(|it| it.namespace().is_in_service()) {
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
            let registration = turn.family.found().filter(|it| it.namespace().is_in_service());
            edit(&turn.cx, registration.ok_or_else(|| Error::NamespaceNotFound(name.to_owned()))?.edit())
        })
        .await
    }
}
