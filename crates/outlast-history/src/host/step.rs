//! One step on an execution that is locked and loaded: apply, check, conclude, save.
//!
//! Nothing here awaits, so a caller that goes away cannot leave a step half done. Nothing here reaches the
//! committer either, so after a panic it is enough to drop the execution from memory.

use std::sync::Arc;

use outlast_core::{Context, Entity, EntityId, Error, Execution, Result, RowId, Time, decoded_bytes};
use outlast_store::Edit;

use super::Service;
use super::past_requests::PastRequests;
use super::read_only::ReadOnly;
use super::saving::{Row, Rows, Saving};
use super::transaction::{PinExecution, Transaction};
use super::watch::Watchers;
use crate::node::Action;
use crate::world::StepObserver;

/// An execution in memory.
pub(super) struct Loaded<S: Service> {
    pub execution: Execution<S::Entity>,
    /// Of the current entity, or of the tombstone in its place.
    pub current_row: Row,
    /// Past entities are not cached, so their writes must land before they are read again.
    pub has_written_past: bool,
    pub past_requests: PastRequests,
    /// Why the current entity could not be read. Past entities can still take steps.
    pub damage: Option<Error>,
    live: S::Live,
    watchers: Watchers<S::Entity>,
}

pub(super) type Input<'a, S> = &'a mut (dyn FnMut(&mut Transaction<S>) -> Result<()> + Send);

pub(super) struct Step<'a, S: Service> {
    pub service: &'a Arc<S>,
    pub entity_id: &'a EntityId,
    pub pin: PinExecution<'a>,
    /// Of the past entity or tombstone that the step's selector found. Otherwise a new row.
    pub past_row: Row,
}

/// What a step has for its caller and for the committer.
pub(super) struct Effects {
    pub result: Result<()>,
    pub edits: Vec<Edit>,
    pub actions: Vec<Action>,
}

impl<S: Service> Step<'_, S> {
    pub fn run(mut self, loaded: &mut Loaded<S>, input: Input<S>) -> Effects {
        loaded.assert_between_steps();
        let observer = StepObserver::begin(&*self.service.node().world);
        let Loaded { execution, current_row, has_written_past, past_requests, damage, live, watchers } =
            loaded;
        let cx = self.context(execution);
        let mut tx = Transaction {
            read_only: ReadOnly::in_namespace(&self.service.node().registry, &cx.namespace),
            cx,
            entity_id: self.entity_id,
            execution,
            live,
            watchers,
            actions: Vec::new(),
            pin: self.pin,
            observer: &observer,
            is_wake: false,
        };

        let result = input(&mut tx).and_then(|()| tx.check_changes());
        let (edits, mut actions) = if result.is_err() {
            tx.undo();
            (Vec::new(), Vec::new())
        } else if !tx.is_active() {
            tx.undo();
            (Vec::new(), tx.actions)
        } else {
            let next_row_id = self.conclude(&mut tx);
            let (edits, actions) = self.save(tx, current_row, next_row_id, damage.is_some());
            let current_row_id = execution.is_name_used().then_some(current_row.row_id);
            *has_written_past |= edits.iter().any(|edit| Some(edit.row_id) != current_row_id);
            past_requests.add(&edits);
            (edits, actions)
        };

        execution.past = None;
        execution.found_tombstone = None;
        loaded.assert_between_steps();
        actions.extend(observer.end_after_commit());
        Effects { result, edits, actions }
    }

    fn context(&self, execution: &mut Execution<S::Entity>) -> Context {
        let node = self.service.node();
        // An execution's time never goes back, though the clock may.
        let now = execution.members().map(|entity| entity.latest_time()).fold(node.world.now(), Time::max);
        let (limits, registry) = (node.limits.clone(), node.registry.snapshot());
        let mut cx = Context::new(now, node.world.entropy(), limits, registry, self.entity_id.namespace);
        cx.serving_since = node.serving_since.get();
        cx.format = node.store.format();
        cx
    }

    /// Does what follows from the input, in the same commit: the core starts any next run, the service starts
    /// tasks for waiting pollers, and long polls get their answers. Gives the row id of a new entity.
    fn conclude(&self, tx: &mut Transaction<S>) -> Option<RowId> {
        S::Entity::conclude(tx.execution, &tx.cx);
        let next_row_id = tx.execution.next.as_deref_mut().map(|next| {
            let row_id = self.service.node().row_ids.take();
            next.place(row_id);
            row_id
        });
        self.service.conclude(tx);
        tx.watchers.show(tx.execution, &mut tx.actions);
        assert_eq!(
            tx.execution.next.is_some(),
            next_row_id.is_some(),
            "an entity was created or dropped after the step had concluded"
        );
        next_row_id
    }

    /// After the commit the metrics are counted, then the timers and task queues hear of the change, and then
    /// the transaction's own actions run.
    fn save(
        &mut self,
        tx: Transaction<S>,
        current_row: &mut Row,
        next_row_id: Option<RowId>,
        is_current_damaged: bool,
    ) -> (Vec<Edit>, Vec<Action>) {
        let Transaction { cx, execution, actions: own_actions, observer, is_wake, .. } = tx;

        let node = self.service.node();
        let mut saving = Saving {
            node,
            entity_id: self.entity_id,
            cx: &cx,
            observer,
            is_wake,
            is_current_damaged,
            edits: Vec::new(),
            actions: Vec::new(),
        };
        saving.actions.extend(self.report(&cx));
        saving
            .save_execution(execution, Rows { current: current_row, past: &mut self.past_row, next_row_id });
        saving.actions.extend(own_actions);
        (saving.edits, saving.actions)
    }

    /// Logs the core's warnings, and gives the action that counts its metric events.
    fn report(&self, cx: &Context) -> Option<Action> {
        for warning in cx.take_warnings() {
            tracing::warn!(namespace = ?cx.namespace.name(), id = ?self.entity_id.name, "{warning}");
        }
        let events = cx.take_metric_events();
        if events.is_empty() {
            return None;
        }
        let (metrics, namespace) = (self.service.node().metrics.clone(), cx.namespace.clone());
        Some(Box::new(move || metrics.count(namespace.name(), &events)))
    }
}

impl<S: Service> Loaded<S> {
    pub fn new(execution: Execution<S::Entity>, current_row: Row) -> Self {
        Self {
            execution,
            current_row,
            has_written_past: false,
            past_requests: PastRequests::default(),
            damage: None,
            live: S::Live::default(),
            watchers: Watchers::default(),
        }
    }

    /// Roughly how much memory it takes.
    pub fn bytes(&mut self) -> usize {
        let stored_bytes = self.current_row.bytes();
        let state_bytes = match &mut self.execution {
            Execution { current: Some(entity), .. } => {
                size_of::<S::Entity>() + entity.memory_bytes(stored_bytes)
            }
            Execution { tombstone: Some(_), .. } => decoded_bytes(stored_bytes),
            _ => 0,
        };
        size_of::<Self>() + state_bytes + self.past_requests.memory_bytes()
    }

    /// Whether it holds nothing that is likely to be wanted again.
    pub fn is_spent(&self) -> bool {
        self.execution.current.as_deref().is_none_or(Entity::has_ended)
    }

    fn assert_between_steps(&self) {
        let Execution { current, next, tombstone, .. } = &self.execution;
        assert!(next.is_none(), "a new entity has outlived the step that created it");
        assert!(current.is_none() || tombstone.is_none(), "an entity and a tombstone are both current");
        assert!(
            !self.execution.is_name_used() || self.current_row.has_id(),
            "the current entity or tombstone has no row"
        );
    }
}
