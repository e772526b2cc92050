//! Generates the messages that replication and batches send to other nodes and clusters.

use outlast_proto_build::{Config, Result, generate};

fn main() -> Result<()> {
    let mut config = Config::new();
    config
        .bytes([".outlast.system.EventBatch.bytes"])
        .boxed(".outlast.system.AmendReplication.amendment.apply_heartbeat")
        // It holds a secret, so its `Debug` is written by hand.
        .skip_debug([".outlast.system.Heartbeat"])
        .extern_path(".outlast.batch.Order", "::outlast_core::batch::Order")
        .extern_path(".outlast.batch.Target", "::outlast_core::batch::Target")
        .extern_path(".outlast.history.RelayRequest", "::outlast_history::RelayRequest")
        .extern_path(".outlast.namespace.Namespace", "::outlast_core::namespace::Namespace")
        .extern_path(".outlast.replication.Catalog", "::outlast_core::replication::Catalog")
        .extern_path(".outlast.replication.Handover", "::outlast_core::replication::Handover")
        .extern_path(".outlast.store.ReplicationTask", "::outlast_store::ReplicationTask");
    generate(config, &["system"])
}
