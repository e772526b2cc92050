//! The messages that the build generates from `proto/outlast/`, with a module for each package.
//!
//! Holds no logic: each message's methods are beside the rules that use it.

#![allow(dead_code, reason = "only tests use the messages that describe numbered parts")]

#[cfg(test)]
pub mod testing;

pub mod access {
    include!(concat!(env!("OUT_DIR"), "/outlast.access.rs"));
}

pub mod activity {
    include!(concat!(env!("OUT_DIR"), "/outlast.activity.rs"));
}

pub mod batch {
    include!(concat!(env!("OUT_DIR"), "/outlast.batch.rs"));
}

pub mod common {
    include!(concat!(env!("OUT_DIR"), "/outlast.common.rs"));
}

pub mod cut_over {
    include!(concat!(env!("OUT_DIR"), "/outlast.cut_over.rs"));
}

pub mod deployment {
    include!(concat!(env!("OUT_DIR"), "/outlast.deployment.rs"));
}

pub mod namespace {
    include!(concat!(env!("OUT_DIR"), "/outlast.namespace.rs"));
}

pub mod nexus {
    include!(concat!(env!("OUT_DIR"), "/outlast.nexus.rs"));
}

pub mod queue {
    include!(concat!(env!("OUT_DIR"), "/outlast.queue.rs"));
}

pub mod replication {
    include!(concat!(env!("OUT_DIR"), "/outlast.replication.rs"));
}

pub mod run {
    include!(concat!(env!("OUT_DIR"), "/outlast.run.rs"));
}

pub mod schedule {
    include!(concat!(env!("OUT_DIR"), "/outlast.schedule.rs"));
}

pub mod search {
    include!(concat!(env!("OUT_DIR"), "/outlast.search.rs"));
}

pub mod standalone {
    include!(concat!(env!("OUT_DIR"), "/outlast.standalone.rs"));
}
