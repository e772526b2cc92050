//! The messages that the build generates from `proto/outlast/store/`.
//!
//! Holds no logic: each message's methods are beside the code that uses it.

include!(concat!(env!("OUT_DIR"), "/outlast.store.rs"));
