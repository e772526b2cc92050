//! Doing several things at once, sharing state among them, and cleaning up.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::Location;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Either, LocalBoxFuture, abortable, select};

use super::{Context, sleep};
use crate::replay::ledger::OpKind;
use crate::replay::scope::{self, Pending};
use crate::{Error, Result};

/// Waits for the first of two futures, and drops the other, which cancels it.
///
/// If both are ready, `left` wins. That makes it safe for replay, where `tokio::select!` without
/// `biased;` is not. To keep the loser running, pin it and pass it by reference.
pub async fn race<L: Future, R: Future>(left: L, right: R) -> Either<L::Output, R::Output> {
    match select(pin!(left), pin!(right)).await {
        Either::Left((value, _)) => Either::Left(value),
        Either::Right((value, _)) => Either::Right(value),
    }
}

impl Context {
    /// Gives `future` this long. After that it is dropped, which cancels it, and the value is `None`.
    #[track_caller]
    pub fn timeout<T>(
        self,
        limit: Duration,
        future: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<Option<T>>> {
        // The timer outlives the workflow's cancellation, so that `future` gets to wind down.
        let timer = self.shield(sleep(limit, Location::caller()));
        race(future, timer).map(|first| match first {
            Either::Left(value) => value.map(Some),
            Either::Right(elapsed) => elapsed.map(|()| None),
        })
    }

    /// Runs `future` beside the caller, until it ends or the workflow does.
    #[track_caller]
    pub fn spawn<T: 'static>(self, future: impl Future<Output = T> + 'static) -> Task<T> {
        let site = Location::caller();
        let pending = Pending::begin_even_if_cancelled(site, |_, _| OpKind::Task);
        let id = pending.id;
        let result = Rc::new(Cell::new(None));
        let result_of_task = result.clone();
        let (future, abort) = abortable(future);
        let task = future.map(move |value| {
            result_of_task.set(value.ok());
            scope::with(|scope| scope.ledger.resolve(id, Ok(None)));
        });
        scope::with(|scope| scope.executor.spawn(site, task));
        let output = pending.outcome().map(move |_| result.take().expect("only `abort` leaves no value"));
        Task { output: output.boxed_local(), abort }
    }

    /// Runs `future` as if the workflow had not been cancelled, for cleaning up.
    pub fn shield<T>(self, future: impl Future<Output = T>) -> impl Future<Output = T> {
        let mut future = Box::pin(future);
        poll_fn(move |cx| {
            let outer = scope::with(|scope| std::mem::replace(&mut scope.executor.shielded, true));
            let poll = future.as_mut().poll(cx);
            scope::with(|scope| scope.executor.shielded = outer);
            poll
        })
    }

    /// Runs `steps`. If they fail or are cancelled, runs the compensations that they registered,
    /// newest first, and then returns the error.
    ///
    /// A compensation that fails does not stop the others. The error then says so, and has the
    /// original as its cause. Dropping this future, as a lost [`race`] does, runs none of them.
    pub async fn saga<T>(self, steps: impl AsyncFnOnce(&Saga) -> Result<T>) -> Result<T> {
        let saga = Saga { compensations: RefCell::default() };
        let mut result = steps(&saga).await;
        while let Err(error) = &result
            && let Some(compensation) = saga.pop()
        {
            if let Err(problem) = self.shield(compensation).await {
                let message = format!("a compensation failed ({problem}) after");
                result = Err(Error::application("CompensationFailed", message).caused_by(error.clone()));
            }
        }
        result
    }

    /// Makes a value that handlers and tasks can share. It lives as long as the run.
    #[track_caller]
    pub fn state<T: 'static>(self, initial: T) -> State<T> {
        scope::change(|scope| {
            scope.states.push(Rc::new(RefCell::new(initial)));
            State { index: scope.states.len() - 1, value: PhantomData }
        })
    }
}

/// A spawned future. Await it for its value. Dropping this lets it run on.
pub struct Task<T> {
    output: LocalBoxFuture<'static, T>,
    abort: AbortHandle,
}

impl<T> Task<T> {
    /// Drops the future, which cancels what it was waiting for.
    pub fn abort(self) {
        self.abort.abort();
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut std::task::Context) -> Poll<T> {
        self.output.poll_unpin(cx)
    }
}

/// Collects the compensations of [`Context::saga`].
pub struct Saga {
    compensations: RefCell<Vec<LocalBoxFuture<'static, Result<()>>>>,
}

impl Saga {
    /// Keeps `compensation` unstarted, to run if the saga fails.
    ///
    /// Register it before the step that it undoes: a step that timed out may have taken effect.
    pub fn on_failure<T>(&self, compensation: impl Future<Output = Result<T>> + 'static) {
        self.compensations.borrow_mut().push(compensation.map(|result| result.map(drop)).boxed_local());
    }

    fn pop(&self) -> Option<LocalBoxFuture<'static, Result<()>>> {
        self.compensations.borrow_mut().pop()
    }
}

/// A value shared within one run, from [`Context::state`]. It is `Copy`, so closures can take it freely.
pub struct State<T> {
    index: usize,
    value: PhantomData<*const T>,
}

impl<T> Copy for State<T> {}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: 'static> State<T> {
    /// A copy of the value.
    pub fn get(self) -> T
    where
        T: Clone,
    {
        self.read(T::clone)
    }

    /// Looks at the value.
    pub fn read<R>(self, look: impl FnOnce(&T) -> R) -> R {
        let state = scope::with(|scope| scope.states[self.index].clone());
        look(&Self::cell(state).borrow())
    }

    /// Replaces the value.
    #[track_caller]
    pub fn set(self, value: T) {
        self.update(|old| std::mem::replace(old, value));
    }

    /// Changes the value.
    ///
    /// # Panics
    /// In a query, a validator, a condition or a side effect, which may only read.
    #[track_caller]
    pub fn update<R>(self, change: impl FnOnce(&mut T) -> R) -> R {
        let state = scope::change(|scope| scope.states[self.index].clone());
        change(&mut Self::cell(state).borrow_mut())
    }

    fn cell(any: Rc<dyn Any>) -> Rc<RefCell<T>> {
        any.downcast().unwrap_or_else(|_| panic!("a `State` was used outside its run"))
    }
}
