//! Generates Outlast's own API and its tokens, and passes on where `temporalio-protos` put its descriptors.

use outlast_proto_build::{Config, Result, generate};

fn main() -> Result<()> {
    println!("cargo::rustc-env=DESCRIPTOR_PATH={}", std::env::var("DEP_TEMPORALIO_PROTOS_DESCRIPTOR_PATH")?);
    let mut config = Config::new();
    config.bytes([".outlast.token.PageToken.unwritten"]);
    generate(config, &["token", "v1"])
}
