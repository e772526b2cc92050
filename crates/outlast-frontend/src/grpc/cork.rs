//! Joins the answers of one commit into one write. By itself, HTTP/2 flushes after nearly every message.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

const BUFFER_BYTES: usize = 16 << 10;

/// A write wakes its task again, and is flushed by that task's next read. So it must always
/// read, or else shut the stream down, as an HTTP/2 connection does.
pub struct Corked<S> {
    stream: BufWriter<S>,
    owes_flush: bool,
}

impl<S: AsyncWrite> Corked<S> {
    pub fn new(stream: S) -> Self {
        Self { stream: BufWriter::with_capacity(BUFFER_BYTES, stream), owes_flush: false }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Corked<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        // A peer that is not reading may be waiting to write, so a full socket does not stop the read.
        if self.owes_flush {
            self.owes_flush = Pin::new(&mut self.stream).poll_flush(cx)?.is_pending();
        }
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Corked<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices));
        if !std::mem::replace(&mut self.owes_flush, true) {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
