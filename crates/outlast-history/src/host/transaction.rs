//! What a step sees, and how it asks for things to happen later.

use std::any::Any;
use std::sync::Arc;

use outlast_core::{Context, Entity, EntityId, Error, Execution, NamespaceKey, Result};

use super::Service;
use super::read_only::ReadOnly;
use super::watch::{Watch, Watchers};
use crate::node::Action;
use crate::world::StepObserver;

/// Gives what keeps an execution in the cache for as long as it is held.
pub(super) type PinExecution<'a> = &'a dyn Fn() -> Arc<dyn Any + Send + Sync>;

pub struct Transaction<'a, S: Service> {
    pub cx: Context,
    pub entity_id: &'a EntityId,
    pub execution: &'a mut Execution<S::Entity>,
    pub live: &'a mut S::Live,
    pub(super) watchers: &'a mut Watchers<S::Entity>,
    pub(super) actions: Vec<Action>,
    pub(super) pin: PinExecution<'a>,
    pub(super) observer: &'a StepObserver,
    pub(super) read_only: ReadOnly,
    /// The timers have woken the found entity.
    pub(super) is_wake: bool,
}

impl<S: Service> Transaction<'_, S> {
    /// Runs `action` once the step is durable, in order with the actions of the execution's other steps.
    /// It is dropped if the step or its commit fails. It must not block.
    pub fn after_commit(&mut self, action: impl FnOnce() + Send + 'static) {
        self.actions.push(Box::new(action));
    }

    /// Whether the namespace is active here. If not, the step can only read.
    pub(super) fn is_active(&self) -> bool {
        self.read_only != ReadOnly::Everything
    }

    pub fn require_active(&self) -> Result<()> {
        if self.is_active() { Ok(()) } else { Err(Error::NamespaceNotActive(self.entity_id.namespace)) }
    }

    /// Makes this the one kind of step that may change a staged entity.
    pub(crate) fn begin_import(&mut self) {
        self.read_only = self.read_only.for_import();
    }

    /// Keeps the execution, and so its `live` state, in memory.
    pub fn pin(&self) -> Arc<dyn Any + Send + Sync> {
        (self.pin)()
    }

    /// Asks `look` at the end of this step and of each later one, until it finds something.
    pub fn watch<T: Send + 'static>(
        &mut self,
        look: impl FnMut(&mut Execution<S::Entity>) -> Option<T> + Send + 'static,
    ) -> Result<Watch<T>> {
        self.require_active()?;
        self.watchers.require_room(self.cx.limits.waiters)?;
        let pin = self.pin();
        Ok(self.watchers.add(look, self.entity_id, pin, self.observer))
    }

    /// Refuses what the step has done, if it was not free to.
    pub(super) fn check_changes(&mut self) -> Result<()> {
        let is_namespace_gone =
            self.entity_id.namespace != NamespaceKey::ROOT && !self.cx.namespace.is_in_service();
        if self.execution.next.is_some() && is_namespace_gone {
            return Err(Error::NamespaceNotFound(self.cx.namespace.name().to_owned()));
        }
        self.read_only.check(self.entity_id, self.execution)
    }

    /// Puts the execution back as the step found it.
    pub(super) fn undo(&mut self) {
        self.execution.next = None;
        self.execution.members().for_each(Entity::undo);
    }
}
