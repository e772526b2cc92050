#![no_main]

use outlast_fuzz::{tokens, sow};

libfuzzer_sys::fuzz_target!(init: sow("tokens", tokens::seeds()), |input: &[u8]| {
    tokens::run(input);
});
