//! One binary for all end-to-end tests, since each would link the whole of wasmtime.

mod bad_input;
mod example;
mod grants;
mod library;
mod memory;
mod model;
mod real_model;
mod run_loop;
mod support;
