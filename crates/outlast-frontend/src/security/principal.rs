//! A caller whose identity has been proved.

use std::sync::Arc;

use outlast_core::access::Right;
use outlast_core::{Error, Result};

pub struct Principal {
    /// How it proved who it is, and that name: `key:ci`.
    label: String,
    permissions: Vec<String>,
}

impl Principal {
    pub(super) fn new(proof: &str, name: &str, permissions: Vec<String>) -> Arc<Self> {
        Arc::new(Self { label: [proof, ":", name].concat(), permissions })
    }

    pub(super) fn label(&self) -> &str {
        &self.label
    }

    pub(super) fn permissions(&self) -> &[String] {
        &self.permissions
    }

    pub fn may(&self, right: Right, namespace: &str) -> bool {
        right.is_granted(&self.permissions, namespace)
    }

    pub fn require(&self, right: Right, namespace: &str) -> Result<()> {
        if self.may(right, namespace) { Ok(()) } else { Err(self.lacks(right, &format!("{namespace:.200}"))) }
    }

    pub(super) fn lacks(&self, right: Right, scope: &str) -> Error {
        Error::Denied(format!("{} lacks the permission {scope}:{}", self.label, right.role()))
    }
}
