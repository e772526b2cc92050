//! The Rust SDK, on an embedded engine. With `TEST_SERVER_ADDRESS` set, its scenarios use that server.

mod activities;
mod children;
mod client;
mod codec;
mod default_timeouts;
mod embedding;
mod messages;
mod support;
mod testing;
mod tls;
mod versioning;
mod workers;
