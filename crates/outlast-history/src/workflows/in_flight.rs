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
    all: InFlight,
    receiver: String,
    bytes: usize,
}

impl InFlight {
    /// A receiver's only call is let through, however large.
    pub fn admit(&self, receiver: String, payload_bytes: usize, bytes_max: usize) -> Option<Permit> {
        let (bytes, mut all) = (CALL_BYTES + payload_bytes, self.0.lock());
        let held = all.entry(receiver.clone()).or_default();
        (*held == 0 || *held + bytes <= bytes_max).then(|| {
            *held += bytes;
            Permit { all: self.clone(), receiver, bytes }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut all = self.all.0.lock();
        let held = all.remove_entry(&self.receiver).map(|(receiver, held)| (receiver, held - self.bytes));
        all.extend(held.filter(|(_, held)| *held > 0));
    }
}
