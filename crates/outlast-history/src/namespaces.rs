//! Changes namespaces, and clears away those that are deleted.

use std::sync::Arc;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::replication::Side;
use outlast_core::{Alias, Context, Error, Key, Machine, NamespaceKey, Result};
use outlast_proto::api::RegisterNamespaceRequest;
use tokio::sync::oneshot;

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

    /// A namespace that has been emptied leaves the directory.
    fn conclude(self: &Arc<Self>, turn: &mut Turn<Self>) {
        if turn.family.members().any(|it| it.is_deleted()) {
            self.announce(turn);
        }
    }
}

/// A deleted namespace has one errand: to be emptied.
impl Courier for Namespaces {
    type Letter = NamespaceKey;
    type Answer = ();

    fn sender(registration: &Registration) -> Option<Key> {
        registration.next_deadline().map(|_| registration.key())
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
    pub(crate) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        Host::install(shared, |host| Self { host })
    }

    /// Tells every node once the step is durable, even if its caller has gone by then.
    fn announce(&self, turn: &mut Turn<Self>) -> oneshot::Receiver<()> {
        let (shared, (done, announced)) = (self.host.shared.clone(), oneshot::channel());
        turn.after_commit(move || {
            shared.clone().spawn(async move {
                shared.cluster.announce().await;
                _ = done.send(());
            });
        });
        announced
    }

    /// Every call that starts after this returns, on any node, sees the change.
    pub async fn change<T: Send>(
        self: &Arc<Self>,
        name: &str,
        change: impl FnOnce(&mut Turn<Self>) -> Result<T> + Send,
    ) -> Result<T> {
        let step = self.step(ROOT, name, Alias::Current, |turn| {
            let result = change(turn);
            // The refusal of a repeat promises as much as the answer that was lost.
            match result {
                Ok(_) | Err(Error::NamespaceExists(_)) => Ok((result, self.announce(turn))),
                Err(error) => Err(error),
            }
        });
        let (result, announced) = step.await?;
        announced.await.map_err(|_| Error::Unavailable("the server is shutting down".into()))?;
        result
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

    /// Changes what belongs to the cluster, and to no namespace.
    pub async fn edit_cluster<T: Send>(
        self: &Arc<Self>,
        edit: impl FnOnce(&Context, &mut Namespace) -> Result<T> + Send,
    ) -> Result<T> {
        self.cluster_id().await?;
        self.change("", |turn| edit(&turn.cx, turn.family.current.as_mut().expect("it has an id").edit()))
            .await
    }

    pub async fn register(self: &Arc<Self>, request: RegisterNamespaceRequest) -> Result<()> {
        let name = request.namespace.clone();
        self.change(&name, |turn| {
            let registration = Registration::new(&turn.cx, request)?;
            if turn.family.current.as_ref().is_some_and(|it| it.namespace().is_in_service()) {
                return Err(Error::NamespaceExists(name.clone()));
            }
            turn.family.next = Some(registration);
            Ok(())
        })
        .await
    }

    /// Changes a namespace's settings, which only its active side may.
    pub async fn edit<T: Send>(
        self: &Arc<Self>,
        name: &str,
        edit: impl FnOnce(&Context, &mut Namespace) -> Result<T> + Send,
    ) -> Result<T> {
        self.edit_any_side(name, |cx, namespace| match namespace.side() {
            Side::Active | Side::Frozen => edit(cx, namespace),
            Side::Standby | Side::Diverged => Err(Error::Resting(namespace.key())),
        })
        .await
    }

    pub async fn edit_any_side<T: Send>(
        self: &Arc<Self>,
        name: &str,
        edit: impl FnOnce(&Context, &mut Namespace) -> Result<T> + Send,
    ) -> Result<T> {
        self.change(name, |turn| {
            let registration = turn.family.found().filter(|it| it.namespace().is_in_service());
            edit(&turn.cx, registration.ok_or_else(|| Error::NamespaceNotFound(name.to_owned()))?.edit())
        })
        .await
    }
}
