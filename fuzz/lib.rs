//! Joins the harness to libFuzzer.

mod harness;

pub use harness::*;

/// Makes a program of the target in this module.
#[macro_export]
macro_rules! fuzz {
    ($module:ident) => {
        libfuzzer_sys::fuzz_target!(init: $crate::write_seeds(&$crate::$module::TARGET), |input: &[u8]| {
            ($crate::$module::TARGET.check)(input);
        });
    };
    ($module:ident, with_extreme_numbers) => {
        $crate::fuzz!($module);
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
            $crate::numbers::mutate(buffer, length, most, seed)
                .unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(buffer, length, most))
        });
    };
}
