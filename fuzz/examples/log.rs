#![no_main]

use millrace_fuzz::log::TARGET;

libfuzzer_sys::fuzz_target!(init: millrace_fuzz::write_seeds(&TARGET), |input: &[u8]| {
    (TARGET.check)(input);
});

libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
    millrace_fuzz::numbers::mutate(buffer, length, most, seed)
        .unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(buffer, length, most))
});
