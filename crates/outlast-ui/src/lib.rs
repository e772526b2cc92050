//! What workflows wait for, in plain words, and the web pages that show it.
//!
//! Knows the server only through its public API, so it can show no more than its caller may see.

mod client;
pub mod explain;
mod pages;
mod run_summary;
mod words;

pub use client::{Api, Client};
pub use pages::{CodecServer, router};
pub use words::visible;

type Result<T, E = tonic::Status> = std::result::Result<T, E>;

fn default<T: Default>() -> T {
    T::default()
}
