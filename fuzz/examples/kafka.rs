#![no_main]

millrace_fuzz::fuzz!(kafka);
