//! Durable workflows as plain async functions, for Outlast and for Temporal.
//!
//! A *workflow* takes a [`Context`] and survives any crash, because the server records each of its
//! steps and a worker can replay them. An *activity* takes an [`ActivityContext`], does the real
//! work, and is retried until it succeeds.
//!
//! ```no_run
//! use outlast_sdk::{ActivityContext, Client, Context, Result};
//! use std::time::Duration;
//!
//! async fn remind(ctx: Context, name: String) -> Result<()> {
//!     ctx.sleep(Duration::from_hours(30 * 24)).await?;
//!     ctx.activity(send_email, name).await
//! }
//!
//! async fn send_email(_: ActivityContext, name: String) -> Result<()> {
//!     println!("Hello again, {name}");
//!     Ok(())
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     let queue = Client::connect("127.0.0.1:7233").await?.task_queue("reminders");
//!     let worker = queue.worker().workflow(remind).activity(send_email).spawn();
//!     queue.start(remind, "remind-ada", "Ada".to_owned()).await?.result().await?;
//!     worker.shutdown().await
//! }
//! ```
//!
//! An argument of the wrong type does not compile:
//!
//! ```compile_fail,E0277
//! # use outlast_sdk::{ActivityContext, Context, Result};
//! # async fn send_email(_: ActivityContext, name: String) -> Result<()> { Ok(()) }
//! async fn remind(ctx: Context, (): ()) -> Result<()> {
//!     ctx.activity(send_email, 7).await
//! }
//! ```

#![warn(missing_docs)]

mod activity;
mod api;
pub mod client;
pub mod codec;
mod data;
mod definition;
mod error;
mod replay;
mod retry;
pub mod versioning;
pub mod worker;
pub mod workflow;

pub use activity::{ActivityContext, ActivityInfo};
pub use client::{Client, TaskQueue, WorkflowHandle};
pub use data::{Binary, Data};
pub use definition::{Activity, Definition, Query, Signal, Update, Workflow};
pub use error::{Error, ErrorKind, Result};
pub use replay::{ReplayReport, Replayer};
pub use retry::Retry;
/// The messages of the wire protocol, which a few methods expose.
pub use temporalio_protos::temporal::api as protos;
pub use worker::Worker;
pub use workflow::{Context, Either, State, join, join_all, race, try_join, try_join_all};
