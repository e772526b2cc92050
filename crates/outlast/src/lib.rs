//! Outlast, a durable workflow engine that speaks Temporal's API: the server, as a library.

mod server;
pub mod settings;

pub use server::{Server, register, store_file};
pub use settings::Settings;
