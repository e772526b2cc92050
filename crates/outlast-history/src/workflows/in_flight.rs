//! A bound on the bytes of the calls that are under way to each receiver, so that one that is down holds up no other.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// What a call counts for beside its payload. It also bounds the sockets that calls hold.
const CALL_BYTES: usize = 32 << 10;

#[derive(Clone, Default)]
pub struct InFlight(Arc<Mutex<BTreeMap<String, usize>>>);

/// To be kept until the call ends.
pub struct Permit {
    in_flight: InFlight,
    receiver: String,
    bytes: usize,
}

impl InFlight {
    /// A receiver's only call is let through, however large.
    pub fn admit(&self, receiver: String, payload_bytes: usize, bytes_max: usize) -> Option<Permit> {
        let bytes = CALL_BYTES + payload_bytes;
        let mut by_receiver = self.0.lock();
        let held_bytes = by_receiver.entry(receiver.clone()).or_default();
        if *held_bytes > 0 && *held_bytes + bytes > bytes_max {
            return None;
        }
        *held_bytes += bytes;
        Some(Permit { in_flight: self.clone(), receiver, bytes })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut by_receiver = self.in_flight.0.lock();
        let Some(held_bytes) = by_receiver.get_mut(&self.receiver) else { return };
        *held_bytes -= self.bytes;
        if *held_bytes == 0 {
            by_receiver.remove(&self.receiver);
        }
    }
}
