//! All that handlers work with.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use outlast_history::Engine;
use outlast_matching::Workers;
use outlast_system::System;

use crate::deployments::Enrolments;
use crate::namespace_limits::NamespaceLimits;
use crate::security::Security;

pub struct Components {
    pub engine: Engine,
    pub system: System,
    pub namespace_limits: NamespaceLimits,
    /// The latest heartbeat of each worker, for the namespaces whose workers this node keeps.
    pub workers: Workers,
    pub enrolments: Arc<Enrolments>,
    security: Option<Security>,
    is_retiring: AtomicBool,
}

impl Components {
    pub fn new(engine: Engine, system: System, security: Option<Security>) -> Arc<Self> {
        Arc::new(Self {
            enrolments: Enrolments::new(&engine),
            engine,
            system,
            namespace_limits: NamespaceLimits::default(),
            workers: Workers::default(),
            security,
            is_retiring: AtomicBool::new(false),
        })
    }

    /// Missing if the server checks no credentials.
    pub fn security(&self) -> Option<&Security> {
        self.security.as_ref()
    }

    pub fn is_ready(&self) -> bool {
        !self.is_retiring.load(Relaxed) && self.engine.node.cluster.is_in_touch()
    }

    pub fn retire(&self) {
        self.is_retiring.store(true, Relaxed);
    }
}
