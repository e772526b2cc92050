//! Generates the messages that the frontend sends to other nodes and clusters.

use outlast_proto_build::{Config, Result, generate};

fn main() -> Result<()> {
    let mut config = Config::new();
    config
        .bytes([".outlast.frontend.ForwardCall.body"])
        .extern_path(".outlast.access.Revocations", "::outlast_core::access::Revocations")
        .extern_path(".outlast.v1.SurveyedQueue", "::outlast_proto::own::SurveyedQueue");
    generate(config, &["frontend"])
}
