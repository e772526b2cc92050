//! The server's log, on standard error.

use std::io::IsTerminal;

use outlast::Settings;
use outlast::settings::LogFormat;
use outlast_frontend::security::AUDIT;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::throttle::Throttle;

pub fn start(settings: &Settings) {
    // Below warnings, libraries log the frames and SQL parameters that they handle, and so payloads and keys.
    let filter = Targets::new()
        .with_default(settings.log_level.min(LevelFilter::WARN))
        .with_target("outlast", settings.log_level)
        .with_target(AUDIT, LevelFilter::INFO);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).with_target(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).with(Throttle::default()).init();
}
