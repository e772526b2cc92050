//! When this node last began to serve. See [`outlast_core::Context::serving_since`].

use outlast_core::Time;
use parking_lot::RwLock;

pub struct ServingSince(RwLock<Time>);

impl ServingSince {
    pub(super) fn new(now: Time) -> Self {
        Self(RwLock::new(now))
    }

    pub fn get(&self) -> Time {
        *self.0.read()
    }

    pub(super) fn set(&self, now: Time) {
        *self.0.write() = now;
    }
}
