//! Generates the messages that the core stores.

use outlast_proto_build::{Config, Result, generate};

/// Each has a module in `src/schema/mod.rs`.
const PACKAGES: &[&str] = &[
    "access",
    "activity",
    "batch",
    "common",
    "cut_over",
    "deployment",
    "namespace",
    "nexus",
    "queue",
    "replication",
    "run",
    "schedule",
    "search",
    "standalone",
];

/// These fields are large and seldom set, and a step clones every part that it touches.
const BOXED: &[&str] = &[
    ".outlast.activity.Activity.last_failure",
    ".outlast.activity.Activity.options_at_start",
    ".outlast.activity.Activity.original_options",
    ".outlast.activity.Activity.pause",
    ".outlast.namespace.Namespace.deployments",
    ".outlast.namespace.Namespace.replication",
    ".outlast.run.Call.last_failure",
    ".outlast.run.OutboxMessage.restore_marker",
    ".outlast.run.OutboxMessage.versioning",
    ".outlast.run.Recorded.pause",
    ".outlast.run.Recorded.versioning",
    ".outlast.run.WorkflowTask.pending_version",
    ".outlast.run.Working.restore_marker",
    ".outlast.run.Working.scheduled_by",
    ".outlast.run.Working.staged",
    ".outlast.run.Working.upgrade",
];

fn main() -> Result<()> {
    let mut config = Config::new();
    for field in BOXED {
        config.boxed(field);
    }
    config
        .bytes([".outlast.schedule.Start.template"])
        // These hold secrets, so their `Debug` is written by hand.
        .skip_debug([".outlast.nexus.EndpointRegistry", ".outlast.replication.Replication"])
        .type_attribute(".outlast.common.Time", "#[derive(PartialOrd, Ord)]")
        .extern_path(".outlast.v1.Credential", "::outlast_proto::access::Credential")
        .extern_path(".outlast.v1.ReplicationRole", "::outlast_proto::own::ReplicationRole");
    generate(config, PACKAGES)
}
