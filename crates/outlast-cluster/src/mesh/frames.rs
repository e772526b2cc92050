//! Frames on a stream of bytes, the same in both directions.
//!
//! All that a node has for a peer after one tick of its runtime goes out in one write. A large body goes in chunks,
//! which take turns with the frames of other calls.
//!
//! Knows nothing of which call awaits an answer.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_util::StreamExt;
use parking_lot::Mutex;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadHalf};
use tokio::sync::Notify;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::task::AbortOnDropHandle;

use crate::schema::frame::Content;
use crate::schema::{Answer, Call, Chunk, Frame, Notice};

/// Far above any body that a node makes. A peer that announces more is hung up on.
pub const BODY_BYTES_MAX: usize = 1 << 30;
const CHUNK_BYTES: usize = 32 << 10;
/// A write takes no further frame once it has this size, so a new frame soon gets its turn.
const WRITE_BYTES: usize = 128 << 10;
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(2);
/// A peer that misses this many keep-alives is taken for dead. Counting them, and not the time, spares the peers of
/// a node that was itself paused.
const KEEP_ALIVES_MISSED_MAX: u32 = 6;
/// The call id of a frame that concerns the connection itself.
const NO_CALL: u64 = 0;

pub trait Socket: AsyncRead + AsyncWrite + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + 'static> Socket for S {}

/// Begins to write what `queue` is given. The writer ends if the socket fails, which the reader then finds too.
pub fn open<S: Socket>(
    socket: S,
    queue: Arc<SendQueue>,
) -> (FrameReader<S>, AbortOnDropHandle<io::Result<()>>) {
    let (incoming, outgoing) = tokio::io::split(socket);
    let writer = AbortOnDropHandle::new(tokio::spawn(queue.clone().write_to(outgoing)));
    let codec = LengthDelimitedCodec::builder().max_frame_length(BODY_BYTES_MAX).new_codec();
    let frames = FramedRead::with_capacity(incoming, codec, WRITE_BYTES);
    let mut keep_alive = interval(KEEP_ALIVE_EVERY);
    keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
    (FrameReader { frames, partial_bodies: HashMap::new(), queue, keep_alive, keep_alives_missed: 0 }, writer)
}

impl Content {
    fn body(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Call(Call { body, .. }) | Self::Answer(Answer { body, .. }) => Some(body),
            Self::Chunk(_) | Self::Notice(_) => None,
        }
    }
}

impl From<Notice> for Content {
    fn from(notice: Notice) -> Self {
        Self::Notice(notice.into())
    }
}

/// What waits to be written: at most one frame for each call.
#[derive(Default)]
pub struct SendQueue {
    waiting: Mutex<Waiting>,
    has_work: Notify,
}

#[derive(Default)]
struct Waiting {
    by_call: HashMap<u64, Content>,
    /// The keys of `by_call`, in the order of their turns.
    turns: VecDeque<u64>,
    is_closing: bool,
}

impl SendQueue {
    /// Takes the place of whatever the call still has waiting.
    pub fn push(&self, call_id: u64, content: Content) {
        let mut waiting = self.waiting.lock();
        if waiting.by_call.insert(call_id, content).is_none() {
            waiting.turns.push_back(call_id);
        }
        drop(waiting);
        self.has_work.notify_one();
    }

    pub fn len(&self) -> usize {
        self.waiting.lock().turns.len()
    }

    /// Empties the queue, and gives by call id what the peer will therefore never get.
    pub fn withdraw_all(&self) -> HashMap<u64, Content> {
        std::mem::take(&mut *self.waiting.lock()).by_call
    }

    /// Has the writer say goodbye and end, once nothing waits.
    pub fn close(&self) {
        self.waiting.lock().is_closing = true;
        self.has_work.notify_one();
    }

    async fn write_to(self: Arc<Self>, socket: impl AsyncWrite) -> io::Result<()> {
        let mut socket = std::pin::pin!(socket);
        let mut buffer = Vec::new();
        loop {
            while buffer.len() < WRITE_BYTES
                && let Some(frame) = self.next_frame()
            {
                encode(&frame, &mut buffer);
            }
            if !buffer.is_empty() {
                socket.write_all(&buffer).await?;
                socket.flush().await?;
                buffer.clear();
                buffer.shrink_to(2 * WRITE_BYTES);
            } else if self.is_drained() {
                encode(&Frame { call_id: NO_CALL, content: Some(Notice::Goodbye.into()) }, &mut buffer);
                socket.write_all(&buffer).await?;
                return socket.shutdown().await;
            } else {
                self.has_work.notified().await;
                // The other tasks of this tick get to add their frames to the write.
                tokio::task::yield_now().await;
            }
        }
    }

    fn is_drained(&self) -> bool {
        let waiting = self.waiting.lock();
        waiting.is_closing && waiting.turns.is_empty()
    }

    fn next_frame(&self) -> Option<Frame> {
        let mut waiting = self.waiting.lock();
        let call_id = waiting.turns.pop_front()?;
        let mut content = waiting.by_call.remove(&call_id).expect("a call that has a turn has a frame");
        let Some(body) = content.body().filter(|body| body.len() > CHUNK_BYTES) else {
            return Some(Frame { call_id, content: Some(content) });
        };
        let chunk = Chunk { bytes_left: body.len() as u64, bytes: body.split_to(CHUNK_BYTES) };
        waiting.by_call.insert(call_id, content);
        waiting.turns.push_back(call_id);
        Some(Frame { call_id, content: Some(Content::Chunk(chunk)) })
    }
}

fn encode(frame: &Frame, buffer: &mut Vec<u8>) {
    buffer.put_u32(frame.encoded_len() as u32);
    frame.encode(buffer).expect("a vector grows");
}

pub struct FrameReader<S> {
    frames: FramedRead<ReadHalf<S>, LengthDelimitedCodec>,
    /// The chunks that have come so far, by call id.
    partial_bodies: HashMap<u64, Vec<u8>>,
    queue: Arc<SendQueue>,
    keep_alive: Interval,
    keep_alives_missed: u32,
}

impl<S: Socket> FrameReader<S> {
    /// The next call, answer or notice, whole, with its call id. Dropping the future loses nothing.
    ///
    /// Keep-alives are sent only while this is awaited.
    pub async fn next(&mut self) -> io::Result<(u64, Content)> {
        loop {
            let Frame { call_id, content } = self.next_frame().await?;
            match content {
                Some(Content::Chunk(chunk)) => self.add_chunk(call_id, chunk)?,
                Some(mut content) => {
                    // A notice discards the chunks of its call.
                    let mut whole = self.partial_bodies.remove(&call_id).unwrap_or_default();
                    if let Some(body) = content.body() {
                        // Even a small body is copied, or a long poll would keep the whole read buffer alive.
                        whole.extend_from_slice(body);
                        *body = whole.into();
                    }
                    return Ok((call_id, content));
                }
                // It is of a later release.
                None => {}
            }
        }
    }

    fn add_chunk(&mut self, call_id: u64, Chunk { bytes, bytes_left }: Chunk) -> io::Result<()> {
        let body = self.partial_bodies.entry(call_id).or_default();
        let bytes_left = bytes.len().max(bytes_left as usize);
        if body.len().saturating_add(bytes_left) > BODY_BYTES_MAX {
            return Err(io::Error::other("it sends a body that is too large"));
        }
        body.reserve_exact(bytes_left);
        body.extend_from_slice(&bytes);
        Ok(())
    }

    async fn next_frame(&mut self) -> io::Result<Frame> {
        while self.keep_alives_missed <= KEEP_ALIVES_MISSED_MAX {
            tokio::select! {
                biased;
                _ = self.keep_alive.tick() => {
                    self.queue.push(NO_CALL, Notice::KeepAlive.into());
                    self.keep_alives_missed += 1;
                }
                frame = self.frames.next() => {
                    self.keep_alives_missed = 0;
                    let frame = frame.ok_or_else(|| io::Error::other("it has closed the connection"))??;
                    return Ok(Frame::decode(frame.freeze())?);
                }
            }
        }
        Err(io::Error::other("it has fallen silent"))
    }
}
