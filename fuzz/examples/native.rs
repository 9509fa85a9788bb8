#![no_main]

use millrace_fuzz::native::TARGET;

libfuzzer_sys::fuzz_target!(init: millrace_fuzz::write_seeds(&TARGET), |input: &[u8]| {
    (TARGET.check)(input);
});
