#![no_main]

use outlast_fuzz::{calendar, sow};

libfuzzer_sys::fuzz_target!(init: sow("calendar", calendar::seeds()), |input: &[u8]| {
    calendar::run(input);
});
