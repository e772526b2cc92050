//! Generates the shard map, and the calls between nodes.

use outlast_proto_build::{Config, Result, generate};

fn main() -> Result<()> {
    let mut config = Config::new();
    config
        .bytes([".outlast.cluster.Answer.body", ".outlast.cluster.Call.body", ".outlast.cluster.Chunk.bytes"])
        .boxed(".outlast.cluster.WireError.QueryFailed.failure")
        // These hold the key with which the nodes authenticate each other.
        .skip_debug([".outlast.cluster.Credentials", ".outlast.cluster.ShardMap"])
        .extern_path(".outlast.common.Role", "::outlast_core::Role");
    generate(config, &["cluster"])
}
