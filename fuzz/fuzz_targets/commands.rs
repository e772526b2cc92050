#![no_main]

use outlast_fuzz::{commands, sow};

libfuzzer_sys::fuzz_target!(init: sow("commands", commands::seeds()), |input: &[u8]| {
    commands::run(input);
});
