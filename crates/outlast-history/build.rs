//! Generates the messages that the host sends to other nodes and clusters.

use outlast_proto_build::{Config, Result, generate};

fn main() -> Result<()> {
    let mut config = Config::new();
    config
        .bytes([".outlast.history.EncodedTask.response"])
        .boxed(".outlast.history.RelayRequest.content.callback")
        .boxed(".outlast.history.RelayRequest.content.message")
        .boxed(".outlast.history.RelayRequest.content.nexus_call")
        .extern_path(".outlast.common.Time", "::outlast_core::Time")
        .extern_path(".outlast.nexus.OperationRef", "::outlast_core::nexus::OperationRef")
        .extern_path(".outlast.nexus.Outcome", "::outlast_core::nexus::Outcome")
        .extern_path(".outlast.run.OutboxMessage", "::outlast_core::run::OutboxMessage")
        .extern_path(".outlast.schedule.ScheduleCommand", "::outlast_core::schedule::ScheduleCommand")
        .extern_path(".outlast.store.Cursor", "::outlast_store::Cursor")
        .extern_path(".outlast.token.TaskToken", "::outlast_proto::token::TaskToken");
    generate(config, &["history"])
}
