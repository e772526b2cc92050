//! The format gate, which lets old and new nodes run together.
//!
//! A node drops the stored fields that it does not know when it writes an entity back. So a new field gets a new
//! format, and is set only while [`Context::format`](crate::Context::format) has reached that. A store's format
//! rises once every node understands the new one, and from then on no older node can join.

use std::fmt;

/// The version of all that is stored, and of the messages between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Format(pub i32);

impl Format {
    /// State and history have checksums. Nodes of this format and of later ones can share a store.
    pub const CHECKSUMS: Format = Format(2);

    /// The newest that this build understands.
    pub const NEWEST: Format = Self::CHECKSUMS;
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
