//! The end of a connection that has dialled, and makes calls.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::CALLS_MAX;
use super::frames::{self, BODY_BYTES_MAX, SendQueue, Socket};
use crate::schema::Notice;
use crate::schema::frame::Content;
use crate::{Answer, Call, TransportError};

type Outcome = Result<Answer, TransportError>;

/// Takes calls from the moment that it begins to dial. Dropping it hangs up.
pub struct Connection {
    calls: Arc<Calls>,
    _reader: AbortOnDropHandle<()>,
}

struct Calls {
    address: String,
    queue: Arc<SendQueue>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_call_id: u64,
    /// Who waits for each call's outcome.
    pending: HashMap<u64, oneshot::Sender<Outcome>>,
    /// Why the connection has ended.
    ended_by: Option<String>,
}

/// Cancels the call when dropped, unless it has had its outcome.
struct PendingCall<'a> {
    calls: &'a Calls,
    call_id: u64,
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        if self.calls.state.lock().pending.remove(&self.call_id).is_some() {
            self.calls.queue.push(self.call_id, Notice::Cancelled.into());
        }
    }
}

impl Connection {
    pub fn open(address: &str, dial: impl Future<Output = io::Result<impl Socket>> + Send + 'static) -> Self {
        let calls =
            Arc::new(Calls { address: address.to_owned(), queue: Arc::default(), state: Mutex::default() });
        Self { _reader: AbortOnDropHandle::new(tokio::spawn(calls.clone().carry(dial))), calls }
    }

    pub fn is_open(&self) -> bool {
        self.calls.state.lock().ended_by.is_none()
    }

    pub async fn call(&self, call: Call) -> Outcome {
        let (caller, outcome) = oneshot::channel();
        let _pending = self.calls.begin(call, caller)?;
        outcome.await.expect("a pending call is given its outcome")
    }
}

impl Calls {
    fn begin(&self, call: Call, caller: oneshot::Sender<Outcome>) -> Result<PendingCall<'_>, TransportError> {
        if call.body.len() > BODY_BYTES_MAX {
            return Err(self.not_sent("the request is too large"));
        }
        let mut state = self.state.lock();
        if let Some(cause) = &state.ended_by {
            return Err(self.not_sent(cause));
        }
        // A call that was given up holds a place in the queue until the peer reads again.
        if state.pending.len().max(self.queue.len()) >= CALLS_MAX {
            return Err(self.not_sent("too many calls wait for it"));
        }
        state.last_call_id += 1;
        let call_id = state.last_call_id;
        state.pending.insert(call_id, caller);
        self.queue.push(call_id, Content::Call(call));
        Ok(PendingCall { calls: self, call_id })
    }

    /// Runs the connection from its dialling to its end, and then fails the calls that are left.
    async fn carry(self: Arc<Self>, dial: impl Future<Output = io::Result<impl Socket>>) {
        let ending = async { self.read_until_goodbye(dial.await?).await }.await;
        let cause = ending.as_ref().map_or_else(io::Error::to_string, |()| "it has stopped".to_owned());
        let mut state = self.state.lock();
        let unwritten = self.queue.withdraw_all();
        for (call_id, caller) in state.pending.drain() {
            let may_have_been_served = ending.is_err() && !unwritten.contains_key(&call_id);
            let error = if may_have_been_served { self.unanswered(&cause) } else { self.not_sent(&cause) };
            _ = caller.send(Err(error));
        }
        state.ended_by = Some(cause);
    }

    async fn read_until_goodbye(&self, socket: impl Socket) -> io::Result<()> {
        let (mut reader, _writer) = frames::open(socket, self.queue.clone());
        loop {
            let (call_id, content) = reader.next().await?;
            let outcome = match content {
                Content::Answer(answer) => Ok(answer),
                notice if notice == Notice::Refused.into() => Err(self.not_sent("it takes no more calls")),
                notice if notice == Notice::Failed.into() => {
                    Err(self.unanswered("it hit a fault of its own"))
                }
                notice if notice == Notice::Goodbye.into() => return Ok(()),
                _ => continue,
            };
            let caller = self.state.lock().pending.remove(&call_id);
            if let Some(caller) = caller {
                _ = caller.send(outcome);
            }
        }
    }

    fn not_sent(&self, cause: impl Display) -> TransportError {
        TransportError::NotSent(format!("cannot connect to {}: {cause}", self.address))
    }

    fn unanswered(&self, cause: impl Display) -> TransportError {
        TransportError::Unanswered(format!("the node at {} did not answer: {cause}", self.address))
    }
}
