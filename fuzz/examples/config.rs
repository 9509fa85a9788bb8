#![no_main]

millrace_fuzz::fuzz!(config, with_extreme_numbers);
