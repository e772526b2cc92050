//! The tests of the core's public interface, in one binary.

mod queries;
mod transcripts;
mod values;
