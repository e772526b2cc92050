//! Long polls on an execution. Each looks at it after every step, and answers once what it saw is durable.

use std::any::Any;
use std::sync::Arc;

use outlast_core::{EntityId, Error, Execution, NamespaceKey, Result, Shard};
use outlast_matching::Until;
use outlast_proto::api::ResourceExhaustedCause;
use tokio::sync::oneshot;

use crate::node::{Action, Node};
use crate::world::{StepObserver, WatchGuard};

/// The caller's end of a long poll.
pub struct Watch<T> {
    found: oneshot::Receiver<T>,
    shard: Shard,
    namespace: NamespaceKey,
    _pin: Arc<dyn Any + Send + Sync>,
    _guard: WatchGuard,
}

impl<T> Watch<T> {
    /// What was found, once it is durable; or nothing, at `until`.
    pub async fn wait(self, node: &Node, until: &Until) -> Result<Option<T>> {
        match until.run(self.found).await {
            None => Ok(None),
            Some(Ok(found)) => Ok(Some(found)),
            // The execution was dropped from memory. The error tells the caller where to try again.
            Some(Err(_)) => {
                node.cluster.require(self.shard)?;
                node.registry.require_active(self.namespace)?;
                Err(Error::Unavailable("the state had to be reloaded".into()))
            }
        }
    }
}

/// The execution's ends of its long polls.
pub(super) struct Watchers<E>(Vec<Box<dyn Watcher<E>>>);

impl<E> Default for Watchers<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<E> Watchers<E> {
    pub fn require_room(&mut self, watchers_max: usize) -> Result<()> {
        if self.0.len() >= watchers_max {
            self.0.retain(|watcher| watcher.is_waiting());
        }
        if self.0.len() >= watchers_max {
            let message = format!("{} calls are waiting on this id already", self.0.len());
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        Ok(())
    }

    pub fn add<T: Send + 'static>(
        &mut self,
        look: impl FnMut(&mut Execution<E>) -> Option<T> + Send + 'static,
        entity_id: &EntityId,
        pin: Arc<dyn Any + Send + Sync>,
        observer: &StepObserver,
    ) -> Watch<T> {
        let (reply, found) = oneshot::channel();
        let (callers_guard, own_guard) = observer.on_watch();
        self.0.push(Box::new(LongPoll { look, reply: Some(reply), _guard: own_guard }));
        Watch {
            found,
            shard: entity_id.shard(),
            namespace: entity_id.namespace,
            _pin: pin,
            _guard: callers_guard,
        }
    }

    /// Lets each watcher look at the execution. The answers of those that find something go into `actions`.
    pub fn show(&mut self, execution: &mut Execution<E>, actions: &mut Vec<Action>) {
        self.0.retain_mut(|watcher| {
            if !watcher.is_waiting() {
                return false;
            }
            let Some(answer) = watcher.look_at(execution) else { return true };
            actions.push(answer);
            false
        });
    }
}

trait Watcher<E>: Send {
    /// Whether its caller is still there.
    fn is_waiting(&self) -> bool;

    /// Gives the action that answers the caller, if the execution has what it waits for.
    fn look_at(&mut self, execution: &mut Execution<E>) -> Option<Action>;
}

struct LongPoll<Look, T> {
    look: Look,
    reply: Option<oneshot::Sender<T>>,
    _guard: WatchGuard,
}

impl<E, Look, T> Watcher<E> for LongPoll<Look, T>
where
    Look: FnMut(&mut Execution<E>) -> Option<T> + Send,
    T: Send + 'static,
{
    fn is_waiting(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }

    fn look_at(&mut self, execution: &mut Execution<E>) -> Option<Action> {
        let found = (self.look)(execution)?;
        let reply = self.reply.take()?;
        Some(Box::new(move || drop(reply.send(found))))
    }
}
