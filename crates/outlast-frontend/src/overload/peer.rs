//! What one connection makes the server hold: requests that have not all come, and answers not yet read.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use outlast_core::{Error, Limits, Result};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::budget::{Account, Charge};
use super::{CALL_BYTES, overloaded};
use crate::method::Class;

/// A gRPC message's flag and length.
const PREFIX_BYTES: usize = 5;
/// An answer this small is sent whatever its connection holds: its stream was let in, and costs more.
const SMALL_BYTES: usize = CALL_BYTES;

/// A request that is not copied keeps its connection's whole buffer, which a small one should not.
const UNCOPIED_FROM_BYTES: usize = 64 << 10;

/// One client's connection.
pub struct Peer {
    account: Arc<Account>,
    limits: Arc<Limits>,
    /// Stands for the current period of time. Each transfer holds the period in which it began, so a period that
    /// is still held shows a transfer that has stalled. There is none before the first call.
    period: Mutex<Option<Arc<()>>>,
    _place: OwnedSemaphorePermit,
}

/// An answer that the client has yet to read.
struct Unsent {
    bytes: Bytes,
    _charge: Option<Charge>,
    _period: Arc<()>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Peer {
    pub(super) fn new(account: Arc<Account>, limits: Arc<Limits>, place: OwnedSemaphorePermit) -> Arc<Self> {
        Arc::new(Self { account, limits, period: Mutex::default(), _place: place })
    }

    fn period(&self) -> Arc<()> {
        self.period.lock().get_or_insert_default().clone()
    }

    /// Returns when a transfer has lasted through a whole period, or when no call came in the first.
    pub async fn stalled(&self) {
        let mut previous = Arc::new(());
        loop {
            tokio::time::sleep(Duration::from_secs(self.limits.transfer_seconds.max(1) as u64)).await;
            match self.period.lock().replace(Arc::default()) {
                Some(ended) if Arc::strong_count(&previous) == 1 => previous = ended,
                _ => return,
            }
        }
    }

    /// Reads all of a request, or enough to tell that it is too large. Nothing is unpacked before then,
    /// or a few bytes that never end could hold megabytes.
    pub async fn receive(&self, class: Class, request: Request<Incoming>) -> Result<Request<Bytes>> {
        let _period = self.period();
        let (parts, mut body) = request.into_parts();
        let no_room = || overloaded("memory for this connection's requests");
        let mut charge = self.account.charge(CALL_BYTES, class).ok_or_else(no_room)?;
        let mut message = BytesMut::new();
        while message.len().saturating_sub(PREFIX_BYTES) <= self.limits.request_bytes
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|error| Error::Unavailable(error.to_string()))?;
            let data = frame.into_data().unwrap_or_default();
            if !charge.grow(data.len(), class) {
                return Err(no_room());
            }
            if message.is_empty() && data.len() >= UNCOPIED_FROM_BYTES && body.is_end_stream() {
                return Ok(Request::from_parts(parts, data));
            }
            message.extend_from_slice(&data);
        }
        Ok(Request::from_parts(parts, message.freeze()))
    }

    /// For HTTP/1, whose handlers read their own bodies: those are charged as they arrive, and timed.
    /// The charge lasts as long as the second value.
    pub fn meter(
        &self,
        request: Request<Incoming>,
    ) -> Option<(Request<axum::body::Body>, impl Send + use<>)> {
        let charge = Arc::new(Mutex::new(self.account.charge(CALL_BYTES, Class::Other)?));
        let growing = charge.clone();
        let period = self.period();
        let period = (!request.body().is_end_stream()).then_some(period);
        let count = move |data: hyper::Result<Bytes>| {
            // The body holds its period for as long as it is being read.
            let _period = &period;
            let data = data.map_err(|error| Error::Unavailable(error.to_string()))?;
            let fits = growing.lock().grow(data.len(), Class::Other);
            fits.then_some(data).ok_or_else(|| overloaded("memory for this connection's requests"))
        };
        Some((request.map(|body| axum::body::Body::from_stream(body.into_data_stream().map(count))), charge))
    }

    /// As [`Self::send`], for HTTP/1. With no room for the answer, the connection is closed.
    pub fn send_plain(self: Arc<Self>, response: Response<axum::body::Body>) -> Response<axum::body::Body> {
        let charge = move |data: Result<Bytes, axum::Error>| {
            self.send(data.map_err(|error| Error::Unavailable(error.to_string()))?)
        };
        response.map(|body| axum::body::Body::from_stream(body.into_data_stream().map(charge)))
    }

    /// Charges an answer until its last byte is written. With no room for it, the call fails instead.
    pub fn send(&self, bytes: Bytes) -> Result<Bytes> {
        let charge = self.account.charge(CALL_BYTES + bytes.len(), Class::Report);
        if charge.is_none() && bytes.len() > SMALL_BYTES {
            return Err(overloaded("memory for answers that this connection has yet to read"));
        }
        Ok(Bytes::from_owner(Unsent { bytes, _charge: charge, _period: self.period() }))
    }
}
