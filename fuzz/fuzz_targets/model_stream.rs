#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| bulkhead::fuzzing::model_stream(input));
