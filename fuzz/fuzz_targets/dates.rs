#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| bulkhead::fuzzing::dates(input));
