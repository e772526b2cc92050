//! What one connection makes the server hold: requests that have not all come, and answers not yet read.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use outlast_core::{Error, Limits, Result};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::budget::{Account, Charge};
use super::{CALL_BYTES, overloaded};
use crate::admission::Purpose;
use crate::status;

/// A gRPC message's flag and length.
const PREFIX_BYTES: usize = 5;
/// An answer this small is sent whatever its connection holds: its stream was let in, and costs more.
const SMALL_BYTES: usize = CALL_BYTES;

pub struct Peer {
    account: Arc<Account>,
    limits: Arc<Limits>,
    /// Each transfer holds the one that was here when it began. There is none before the first call.
    period: Mutex<Option<Arc<()>>>,
    _place: OwnedSemaphorePermit,
}

struct Unsent {
    bytes: Bytes,
    _hold: (Option<Charge>, Arc<()>),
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
    pub async fn receive(&self, purpose: Purpose, request: Request<Incoming>) -> Result<Request<Bytes>> {
        let ((parts, mut body), _period) = (request.into_parts(), self.period());
        let no_room = || overloaded("memory for this connection's requests");
        let mut charge = self.account.charge(CALL_BYTES, purpose).ok_or_else(no_room)?;
        let mut message = BytesMut::new();
        while message.len().saturating_sub(PREFIX_BYTES) <= self.limits.request_bytes
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(|error| Error::Unavailable(error.to_string()))?;
            let data = frame.into_data().unwrap_or_default();
            if !charge.grow(data.len(), purpose) {
                return Err(no_room());
            }
            message.extend_from_slice(&data);
        }
        Ok(Request::from_parts(parts, message.freeze()))
    }

    /// For a request over HTTP/1, which says how long it is or is taken to be as long as it may be.
    pub fn expect(&self, request: &Request<Incoming>) -> Option<Charge> {
        let bytes = request.body().size_hint().exact().map_or(usize::MAX, |bytes| bytes as usize);
        self.account.charge(CALL_BYTES + bytes.min(self.limits.request_bytes), Purpose::Other)
    }

    /// Charges the answer until its last byte is written. With no room for it, the call fails instead.
    pub fn send(self: Arc<Self>, response: Response<tonic::body::Body>) -> Response<tonic::body::Body> {
        let charge = move |frame: Frame<Bytes>| {
            let Some(bytes) = frame.data_ref().cloned() else { return frame };
            let charge = self.account.charge(CALL_BYTES + bytes.len(), Purpose::Report);
            if charge.is_none() && bytes.len() > SMALL_BYTES {
                let refusal = overloaded("memory for answers that this connection has yet to read");
                let mut trailers = http::HeaderMap::new();
                _ = status::from_error(refusal).add_header(&mut trailers);
                return Frame::trailers(trailers);
            }
            Frame::data(Bytes::from_owner(Unsent { bytes, _hold: (charge, self.period()) }))
        };
        response.map(|body| tonic::body::Body::new(body.map_frame(charge)))
    }
}
