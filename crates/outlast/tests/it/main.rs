//! Tests of the whole server, over real sockets and files.

mod bad_input;
mod caps;
mod commands;
mod compatibility;
mod dispatch;
mod sdk;
mod support;
