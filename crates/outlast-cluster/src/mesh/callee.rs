//! The end of a connection that was dialled, and answers calls.

use std::collections::HashMap;
use std::io;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::CALLS_MAX;
use super::frames::{self, BODY_BYTES_MAX, SendQueue, Socket};
use crate::schema::Notice;
use crate::schema::frame::Content;
use crate::{Call, Cluster};

/// How long a node that has said goodbye waits for its peer to hang up.
const LINGER_MAX: Duration = Duration::from_secs(1);

/// Serves each call in a task of its own, until `stop` and then until those tasks have finished.
pub async fn serve(cluster: Arc<Cluster>, socket: impl Socket, stop: CancellationToken) -> io::Result<()> {
    let queue = Arc::new(SendQueue::default());
    let (mut reader, writer) = frames::open(socket, queue.clone());
    let mut tasks = JoinSet::new();
    let mut tasks_by_call = HashMap::<u64, AbortHandle>::new();
    let mut stopped = pin!(stop.cancelled());
    loop {
        tokio::select! {
            biased;
            Some(finished) = tasks.join_next() => {
                // A task that was aborted has nobody to answer.
                if let Ok((call_id, content)) = finished {
                    tasks_by_call.remove(&call_id);
                    queue.push(call_id, content);
                }
            }
            () = &mut stopped, if tasks_by_call.is_empty() => break,
            frame = reader.next() => match frame? {
                (call_id, Content::Call(_)) if stop.is_cancelled() || tasks.len() >= CALLS_MAX => {
                    queue.push(call_id, Notice::Refused.into());
                }
                (call_id, Content::Call(call)) => {
                    tasks_by_call.insert(call_id, tasks.spawn(answer(cluster.clone(), call_id, call)));
                }
                (call_id, notice) if notice == Notice::Cancelled.into() => {
                    tasks_by_call.remove(&call_id).inspect(AbortHandle::abort);
                }
                _ => {}
            }
        }
    }

    queue.close();
    // Hanging up first would reset the connection if the peer sent one more frame, and it would lose the answers
    // that it has yet to read.
    let peer_hangs_up = async { while reader.next().await.is_ok() {} };
    tokio::select! {
        biased;
        () = peer_hangs_up => {}
        () = writer.then(|_| sleep(LINGER_MAX)) => {}
    }
    Ok(())
}

async fn answer(cluster: Arc<Cluster>, call_id: u64, call: Call) -> (u64, Content) {
    let content = match AssertUnwindSafe(cluster.answer(call)).catch_unwind().await {
        Ok(answer) if answer.body.len() <= BODY_BYTES_MAX => Content::Answer(answer),
        _ => Notice::Failed.into(),
    };
    (call_id, content)
}
