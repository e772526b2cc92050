//! Messages take time, and may be lost, late, repeated or cut off.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use outlast_cluster::TransportError;
use tokio::sync::oneshot;

use super::executor::Process;
use crate::dice::{self, pick, strikes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    /// Clients and workers.
    Outside,
    Database,
    Node(usize),
}

thread_local! {
    /// Nothing passes from the first of a pair to the second.
    pub static CUTS: RefCell<Vec<(Host, Host)>> = RefCell::default();
    /// For each site, whether the other cannot call it.
    pub static SEVERED: Cell<[bool; 2]> = const { Cell::new([false; 2]) };
}

/// Returns whether a message arrives. At a cut it is sent again for a while, as TCP would.
pub async fn cross(from: Host, to: Host) -> bool {
    let latency_ms_max = if dice::is_on("uneven latency") { pick([2, 2, 10, 40]) } else { 3 };
    dice::wait(0..latency_ms_max).await;
    for _ in 0..4 {
        if !CUTS.with_borrow(|cuts| cuts.contains(&(from, to))) {
            return true;
        }
        dice::wait(200..1500).await;
    }
    false
}

/// As [`cross`], for a message that may also be late or lost.
async fn travel(from: Host, to: Host) -> bool {
    if strikes("message is late", 0.02) {
        dice::wait(0..pick([100, 1000, 8000])).await;
    }
    !strikes("message is lost", 0.015) && cross(from, to).await
}

/// A lost message is noticed at once, or after a silence.
pub async fn notice_loss() {
    dice::wait(0..pick([5, 5, 3000])).await;
}

/// What a host does with a request, and in which process. Nothing if it is down.
pub type Serving<T> = Option<(Process, LocalBoxFuture<'static, T>)>;

/// A call over the network. The request travels on if its sender goes away, and is then hung up on.
pub fn exchange<T: 'static>(
    from: Host,
    to: Host,
    serve: impl Fn() -> Serving<T> + 'static,
) -> oneshot::Receiver<Result<T, TransportError>> {
    let serve = Rc::new(serve);
    let (mut caller, answer) = oneshot::channel();
    if strikes("message is duplicated", 0.02) {
        let serve = serve.clone();
        Process::WORLD.spawn(async move {
            dice::wait(0..pick([5, 3000])).await;
            _ = carry(from, to, &*serve, dice::wait(0..2000)).await;
        });
    }
    Process::WORLD.spawn(async move {
        let result = carry(from, to, &*serve, caller.closed()).await;
        if let Err(TransportError::Unanswered(_)) = result {
            notice_loss().await;
        }
        _ = caller.send(result);
    });
    answer
}

async fn carry<T: 'static>(
    from: Host,
    to: Host,
    serve: &impl Fn() -> Serving<T>,
    abandoned: impl Future,
) -> Result<T, TransportError> {
    let broken = || TransportError::Unanswered("the connection broke".to_owned());
    if !travel(from, to).await {
        return Err(broken());
    }
    let (process, work) =
        serve().ok_or_else(|| TransportError::NotSent("the connection was refused".to_owned()))?;
    let (mut done, result) = oneshot::channel();
    process.spawn(async move {
        tokio::select! {
            biased;
            () = done.closed() => {}
            value = work => drop(done.send(value)),
        }
    });
    let hang_up = async {
        abandoned.await;
        if !travel(from, to).await {
            notice_loss().await;
        }
    };
    let value = tokio::select! {
        biased;
        value = result => value.ok(),
        () = hang_up => None,
    };
    match value {
        Some(value) if travel(to, from).await => Ok(value),
        _ => Err(broken()),
    }
}
