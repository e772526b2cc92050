//! All that a step may know of the world outside its own state.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use crate::metric_event::MetricEvent;
use crate::namespace::{Namespace, NamespaceRegistry};
use crate::{Format, Limits, NamespaceKey, Time};

pub struct Context {
    pub now: Time,
    /// When this node last began to serve. Before that, it may have been down or cut off.
    pub serving_since: Time,
    /// The newest format that every node understands. A step sets no stored field of a later one.
    pub format: Format,
    pub limits: Arc<Limits>,
    pub namespace: Arc<Namespace>,
    pub registry: Arc<NamespaceRegistry>,
    entropy: Cell<u128>,
    warnings: RefCell<Vec<String>>,
    metric_events: RefCell<Vec<MetricEvent>>,
}

impl Context {
    pub fn new(
        now: Time,
        entropy: u128,
        limits: Arc<Limits>,
        registry: Arc<NamespaceRegistry>,
        namespace: NamespaceKey,
    ) -> Self {
        // A deleted namespace's entities still take steps, on their way out.
        let namespace = registry.by_key(namespace).cloned().unwrap_or_default();
        Self {
            now,
            serving_since: Time::default(),
            format: Format::CHECKSUMS,
            limits,
            namespace,
            registry,
            entropy: entropy.into(),
            warnings: RefCell::default(),
            metric_events: RefCell::default(),
        }
    }

    /// For checking what a command sends to another namespace.
    pub(crate) fn in_namespace(&self, name: &str) -> Self {
        let key = self.registry.by_name(name).unwrap_or(&self.namespace).key();
        let other = Self::new(self.now, self.random(), self.limits.clone(), self.registry.clone(), key);
        Self { format: self.format, ..other }
    }

    /// Stretches the step's entropy. Multiplying by an odd number loses none of it.
    fn random(&self) -> u128 {
        let next = self.entropy.get().wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645).wrapping_add(1);
        self.entropy.set(next);
        next
    }

    /// A version 7 UUID, as Temporal's run ids are.
    pub fn new_id(&self) -> String {
        let random = self.random().to_be_bytes();
        let random = random.first_chunk().expect("16 bytes hold 10");
        let millis = self.now.micros as u64 / 1000;
        uuid::Builder::from_unix_timestamp_millis(millis, random).into_uuid().to_string()
    }

    /// Never zero, which stands for no stamp.
    pub fn new_stamp(&self) -> u64 {
        (self.random() >> 64) as u64 | 1
    }

    /// A random part of `most`.
    pub fn jitter(&self, most: Duration) -> Duration {
        most.mul_f64((self.new_stamp() >> 12) as f64 / (1u64 << 52) as f64)
    }

    /// The host logs the text after the step.
    pub fn warn(&self, text: String) {
        self.warnings.borrow_mut().push(text);
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }

    pub(crate) fn record_metric(&self, metric_event: MetricEvent) {
        self.metric_events.borrow_mut().push(metric_event);
    }

    pub fn take_metric_events(&self) -> Vec<MetricEvent> {
        self.metric_events.take()
    }
}
