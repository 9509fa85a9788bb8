#![no_main]

millrace_fuzz::fuzz!(log, with_extreme_numbers);
