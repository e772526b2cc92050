//! Runs against the server at `TEST_SERVER_ADDRESS`: `cargo test -p outlast-sdk --test it -- --ignored`.

mod activities;
mod children;
mod client;
mod messages;
mod support;
mod workers;
