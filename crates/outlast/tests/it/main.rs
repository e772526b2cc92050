//! Tests of the whole server, over real sockets and files.

mod access;
mod bad_input;
mod caps;
mod commands;
mod compatibility;
mod dispatch;
mod fuzz;
mod jwt;
mod sdk;
mod support;
mod web;
