//! How a workflow receives signals, queries and updates.

use std::panic::Location;
use std::rc::Rc;

use futures_util::FutureExt;

use super::{Context, watch};
use crate::api::{Payload, Payloads};
use crate::data::parse;
use crate::replay::{Site, or_fault, scope};
use crate::{Data, Query, Result, Signal, Update};

impl Context {
    /// Takes the oldest unread signal of this name, waiting for one if need be. Dropping the future
    /// loses none. A signal whose value has the wrong type is logged and skipped.
    #[track_caller]
    pub fn signal<T: Data>(self, signal: Signal<T>) -> impl Future<Output = Result<T>> {
        let site = Location::caller();
        watch(site, move || take_signal(signal, site))
    }

    /// Takes the oldest unread signal of this name, if there is one.
    #[track_caller]
    pub fn try_signal<T: Data>(self, signal: Signal<T>) -> Option<T> {
        take_signal(signal, Location::caller())
    }

    /// Calls `handler` for each signal of this name, from the next `await` on, including those that
    /// came earlier. Handlers of all names are called in the order that their signals arrived.
    #[track_caller]
    pub fn on_signal<T: Data>(self, signal: Signal<T>, handler: impl Fn(T) + 'static) {
        let site = Location::caller();
        let handler = Rc::new(move |input| {
            if let Some(value) = read_signal(signal, input, site) {
                handler(value);
            }
        });
        scope::change(|scope| scope.handlers.signals.insert(signal.name, handler));
    }

    /// Answers a query, also after the workflow has ended. The handler may only read.
    #[track_caller]
    pub fn on_query<I: Data, O: Data>(self, query: Query<I, O>, handler: impl Fn(I) -> O + 'static) {
        let converter = scope::converter();
        let handler = Rc::new(move |input| converter.encode(&handler(converter.decode(input)?)));
        scope::change(|scope| scope.handlers.queries.insert(query.name, handler));
    }

    /// Handles an update, each request in a task of its own. Register it before the first `await`,
    /// since an update with no handler is refused.
    #[track_caller]
    pub fn on_update<I: Data, O: Data>(
        self,
        update: Update<I, O>,
        handler: impl AsyncFn(I) -> Result<O> + 'static,
    ) {
        self.on_validated_update(update, |_| Ok(()), handler);
    }

    /// Like [`on_update`](Self::on_update), but a request that `validator` refuses leaves no trace in
    /// the history. The validator may only read, and does not run in replay.
    #[track_caller]
    pub fn on_validated_update<I: Data, O: Data>(
        self,
        update: Update<I, O>,
        validator: impl Fn(&I) -> Result<()> + 'static,
        handler: impl AsyncFn(I) -> Result<O> + 'static,
    ) {
        let site = Location::caller();
        let handler = Rc::new(handler);
        let prepare = Rc::new(move |arguments: Vec<Payload>, validate| {
            let input = parse(&arguments)?;
            let handler = handler.clone();
            if validate {
                validator(&input)?;
            }
            let work = async move {
                let output = handler(input).await?;
                Ok(or_fault(scope::converter().encode(&output), site))
            };
            Ok(work.boxed_local())
        });
        scope::change(|scope| scope.handlers.updates.insert(update.name, (prepare, site)));
    }

    /// Waits until every update that has arrived is answered. Call it before returning, because an
    /// update that outlives the workflow fails.
    #[track_caller]
    pub fn updates_finished(self) -> impl Future<Output = Result<()>> {
        self.wait_until(|| scope::with(|scope| scope.task.updates_delivered && scope.updates_running == 0))
    }
}

fn take_signal<T: Data>(signal: Signal<T>, site: Site) -> Option<T> {
    loop {
        let (_, input) = scope::change(|scope| scope.signals.get_mut(signal.name)?.pop_front())?;
        if let Some(value) = read_signal(signal, input, site) {
            return Some(value);
        }
    }
}

/// A malformed signal must not jam the workflow, but a missing encryption key must not lose a good one.
fn read_signal<T: Data>(signal: Signal<T>, input: Option<Payloads>, site: Site) -> Option<T> {
    let value = parse(&or_fault(scope::converter().undo_codec_on_all(input), site));
    value.inspect_err(|error| tracing::warn!(name = signal.name, %error, "skipped a signal")).ok()
}
