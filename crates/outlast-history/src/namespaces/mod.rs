//! Changes namespaces, and clears away those that are deleted.

mod default;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use outlast_core::namespace::{Namespace, Registration};
use outlast_core::replication::ReplicationRole;
use outlast_core::{Context, Entity, Error, NamespaceKey, Result, Role, RowId, Selector, Shard};
use outlast_proto::api::RegisterNamespaceRequest;
use tokio::sync::oneshot;

use crate::host::{Entities, Host, OutboxRelay, Service, Transaction};
use crate::node::Node;
use crate::schema::RegisterDefault;

const ROOT: NamespaceKey = NamespaceKey::ROOT;
/// Names the registration that holds what belongs to the cluster, and to no namespace.
const CLUSTER: &str = "";

pub struct Namespaces {
    host: Host<Self>,
    entities: Arc<Entities>,
    /// The store was new when this node started, and may have no namespace yet.
    lacks_default: AtomicBool,
}

impl Service for Namespaces {
    type Entity = Registration;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn register_requests(self: &Arc<Self>) {
        self.node().cluster.register::<RegisterDefault>(self);
    }

    fn wake(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        self.send_pending_messages(tx);
    }

    /// A namespace that has been emptied leaves the namespace registry.
    fn conclude(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        if tx.execution.members().any(|registration| registration.is_deleted()) {
            self.announce(tx);
        }
    }
}

/// A deleted namespace has one message in its outbox: that it is to be emptied.
impl OutboxRelay for Namespaces {
    type Message = NamespaceKey;
    type Answer = ();

    fn sender(registration: &Registration) -> Option<RowId> {
        registration.next_deadline().map(|_| registration.row_id())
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
            match self.entities.purge(key).await {
                Ok(()) => emptied.push((key, ())),
                Err(error) => tracing::error!(%error, "cannot empty a deleted namespace"),
            }
        }
        emptied
    }
}

impl Namespaces {
    pub(crate) fn new(node: &Arc<Node>, entities: &Arc<Entities>) -> Self {
        Self { host: Host::new(node), entities: entities.clone(), lacks_default: AtomicBool::new(false) }
    }

    /// The shard of a namespace's registration.
    pub fn shard_of(name: &str) -> Shard {
        Role::History.shard_of(name)
    }

    /// The shard of the cluster's own registration.
    pub fn cluster_shard() -> Shard {
        Self::shard_of(CLUSTER)
    }

    /// Tells every node once the step is durable, even if its caller has gone by then.
    fn announce(&self, tx: &mut Transaction<Self>) -> oneshot::Receiver<()> {
        let (done, announced) = oneshot::channel();
        let node = self.node().clone();
        tx.after_commit(move || {
            let cluster = node.cluster.clone();
            node.supervisor.spawn(async move {
                cluster.announce().await;
                _ = done.send(());
            });
        });
        announced
    }

    /// Every call that starts after this returns, on any node, sees the change.
    pub async fn change<T: Send>(
        self: &Arc<Self>,
        name: &str,
        change: impl FnOnce(&mut Transaction<Self>) -> Result<T> + Send,
    ) -> Result<T> {
        let step = self.step(ROOT, name, Selector::Current, |tx| {
            let result = change(tx);
            // The refusal of a repeat promises as much as the answer that was lost.
            match result {
                Ok(_) | Err(Error::NamespaceExists(_)) => Ok((result, self.announce(tx))),
                Err(error) => Err(error),
            }
        });
        let (result, announced) = step.await?;
        announced.await.map_err(|_| Error::Unavailable("the server is shutting down".into()))?;
        result
    }

    /// The id is made when it is first asked for, and stays the same for the life of the store.
    pub async fn cluster_id(self: &Arc<Self>) -> Result<String> {
        self.step(ROOT, CLUSTER, Selector::Current, |tx| {
            let cluster = match &tx.execution.current {
                Some(cluster) => cluster,
                None => tx.execution.next.insert(Box::new(Registration::of_cluster(&tx.cx))),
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
        let change = self.change(CLUSTER, |tx| {
            let cluster =
                tx.execution.current.as_deref_mut().expect("the cluster has just been given its id");
            edit(&tx.cx, cluster.edit())
        });
        change.await
    }

    pub async fn register(self: &Arc<Self>, request: RegisterNamespaceRequest) -> Result<()> {
        let name = request.namespace.clone();
        self.change(&name, |tx| {
            let registration = Registration::new(&tx.cx, request)?;
            if tx.execution.current.as_deref().is_some_and(|it| it.namespace().is_in_service()) {
                return Err(Error::NamespaceExists(name.clone()));
            }
            tx.execution.next = Some(Box::new(registration));
            Ok(())
        })
        .await
    }

    /// Changes a namespace's settings, which only its active cluster may.
    pub async fn edit<T: Send>(
        self: &Arc<Self>,
        name: &str,
        edit: impl FnOnce(&Context, &mut Namespace) -> Result<T> + Send,
    ) -> Result<T> {
        self.edit_in_any_role(name, |cx, namespace| match namespace.replication_role() {
            ReplicationRole::Active | ReplicationRole::Handover => edit(cx, namespace),
            ReplicationRole::Standby | ReplicationRole::Diverged => {
                Err(Error::NamespaceNotActive(namespace.key()))
            }
        })
        .await
    }

    pub async fn edit_in_any_role<T: Send>(
        self: &Arc<Self>,
        name: &str,
        edit: impl FnOnce(&Context, &mut Namespace) -> Result<T> + Send,
    ) -> Result<T> {
        self.change(name, |tx| {
            let registration = tx.execution.found().filter(|it| it.namespace().is_in_service());
            let registration = registration.ok_or_else(|| Error::NamespaceNotFound(name.to_owned()))?;
            edit(&tx.cx, registration.edit())
        })
        .await
    }
}
