#![no_main]

use outlast_fuzz::{query, sow};

libfuzzer_sys::fuzz_target!(init: sow("query", query::seeds()), |input: &[u8]| {
    query::run(input);
});
