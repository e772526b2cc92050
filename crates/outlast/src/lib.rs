//! Outlast, a durable workflow engine that speaks Temporal's API, as a library.
//!
//! [`Embedded`] runs it inside your program, [`Server`] runs it on a port, and [`testing`] runs it on a
//! clock that skips. Workflows are written with the [`sdk`].

mod embedded;
#[doc(hidden)]
pub mod import;
mod link;
mod node;
mod pages;
mod raw;
#[doc(hidden)]
pub mod remote;
pub mod security;
mod server;
pub mod settings;
pub mod testing;

pub use embedded::Embedded;
pub use outlast_sdk as sdk;
pub use server::{Server, register};
pub use settings::Settings;
