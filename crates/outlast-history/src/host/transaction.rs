//! What a step sees, and how it asks for things to happen later.

use std::any::Any;
use std::sync::Arc;

use outlast_core::{Context, Entity, EntityId, Error, Execution, NamespaceKey, Result, Shard};
use outlast_matching::Until;
use outlast_proto::api::ResourceExhaustedCause;
use tokio::sync::oneshot;

use super::commit::Action;
use super::{Service, Shared, TimeSkippingClock};

pub struct Transaction<'a, S: Service> {
    pub cx: Context,
    pub entity_id: &'a EntityId,
    pub execution: &'a mut Execution<S::Entity>,
    pub live: &'a mut S::Live,
    pub(super) watchers: &'a mut Vec<Watcher<S::Entity>>,
    pub(super) actions: Vec<Action>,
    pub(super) pin: &'a dyn Fn() -> Arc<dyn Any + Send + Sync>,
    pub(super) skipping_clock: Option<&'a Arc<TimeSkippingClock>>,
    pub(super) is_wake: bool,
    /// Its namespace is not active here, so the step can only read.
    pub(super) is_inactive: bool,
    /// Set by an import, the one kind of step that may change a staged entity.
    pub(crate) is_import: bool,
}

/// Returns whether it still has to wait. Given no execution, it only sees whether its caller is still there.
pub(super) type Watcher<E> = Box<dyn FnMut(Option<(&mut Execution<E>, &mut Vec<Action>)>) -> bool + Send>;

impl<S: Service> Transaction<'_, S> {
    /// Runs `action` once the step is durable, in order with those of the execution's other steps.
    /// It is dropped if the step or its commit fails. It must not block.
    pub fn after_commit(&mut self, action: impl FnOnce() + Send + 'static) {
        self.actions.push(Box::new(action));
    }

    pub fn require_active(&self) -> Result<()> {
        if self.is_inactive { Err(Error::NamespaceNotActive(self.entity_id.namespace)) } else { Ok(()) }
    }

    /// Refuses what the step has done, if it was not free to.
    pub(super) fn vet(&mut self) -> Result<()> {
        let Execution { current, past, next, .. } = &mut *self.execution;
        if next.is_some()
            && self.entity_id.namespace != NamespaceKey::ROOT
            && !self.cx.namespace.is_in_service()
        {
            return Err(Error::NamespaceNotFound(self.cx.namespace.name().to_owned()));
        }
        let displaces_staged = next.is_some() && current.as_ref().is_some_and(Entity::is_staged);
        let mut known = current.iter_mut().chain(past);
        if self.is_inactive && (next.is_some() || known.any(|it| it.is_deleted() || it.is_changed())) {
            return Err(Error::NamespaceNotActive(self.entity_id.namespace));
        }
        let is_disturbed = |it: &mut S::Entity| it.is_staged() && !it.is_deleted() && it.is_changed();
        if !self.is_import && (displaces_staged || known.any(is_disturbed)) {
            let name = &self.entity_id.name;
            return Err(Error::Precondition(format!(
                "{name:?} has been imported, and waits for the cut-over"
            )));
        }
        Ok(())
    }

    /// Keeps the execution, and so its `live` state, in memory.
    pub fn pin(&self) -> Arc<dyn Any + Send + Sync> {
        (self.pin)()
    }

    /// Asks `look` at the end of this step and of each later one, until it finds something.
    pub fn watch<T: Send + 'static>(
        &mut self,
        mut look: impl FnMut(&mut Execution<S::Entity>) -> Option<T> + Send + 'static,
    ) -> Result<Watch<T>> {
        self.require_active()?;
        if self.watchers.len() >= self.cx.limits.waiters {
            self.watchers.retain_mut(|watcher| watcher(None));
        }
        if self.watchers.len() >= self.cx.limits.waiters {
            let message = format!("{} calls are waiting on this id already", self.watchers.len());
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        let (sender, found) = oneshot::channel();
        let mut sender = Some(sender);
        let (own_half, _half) =
            self.skipping_clock.map(|skipping_clock| skipping_clock.begin_watch()).unzip();
        self.watchers.push(Box::new(move |sight| {
            let _kept = &own_half;
            let Some(waiting) = sender.take().filter(|sender| !sender.is_closed()) else { return false };
            match sight.and_then(|(execution, actions)| Some((look(execution)?, actions))) {
                Some((value, actions)) => actions.push(Box::new(move || drop(waiting.send(value)))),
                None => sender = Some(waiting),
            }
            sender.is_some()
        }));
        Ok(Watch {
            found,
            shard: self.entity_id.shard(),
            namespace: self.entity_id.namespace,
            _pin: self.pin(),
            _half,
        })
    }

    pub(super) fn ask_watchers(&mut self) {
        self.watchers.retain_mut(|watcher| watcher(Some((self.execution, &mut self.actions))));
    }
}

pub struct Watch<T> {
    found: oneshot::Receiver<T>,
    shard: Shard,
    namespace: NamespaceKey,
    _pin: Arc<dyn Any + Send + Sync>,
    /// See [`TimeSkippingClock::begin_watch`].
    _half: Option<Arc<()>>,
}

impl<T> Watch<T> {
    /// What was found, once it is durable; or nothing, at `until`.
    pub async fn wait(self, shared: &Shared, until: &Until) -> Result<Option<T>> {
        until.run(self.found).await.transpose().or_else(|_| {
            shared.cluster.require(self.shard)?;
            shared.require_active(self.namespace)?;
            Err(Error::Unavailable("the state had to be reloaded".into()))
        })
    }
}
