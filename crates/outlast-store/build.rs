//! Generates the messages that a store hands out.

use outlast_proto_build::{Config, Result, generate};

fn main() -> Result<()> {
    let mut config = Config::new();
    config
        .type_attribute(".outlast.store.Position", "#[derive(PartialOrd, Ord)]")
        .extern_path(".outlast.common.Time", "::outlast_core::Time");
    generate(config, &["store"])
}
