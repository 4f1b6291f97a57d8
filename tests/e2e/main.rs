//! One binary for all end-to-end tests, since each would link the whole of wasmtime.

mod approvals;
mod bad_input;
mod crashes;
mod credentials;
mod deletion;
mod eval_cases;
mod eval_gate;
mod eval_transcripts;
mod example;
mod fault;
mod folders;
mod grants;
mod library;
mod limits;
mod memory;
mod model;
mod network;
mod poisoning;
mod real_model;
mod recall;
mod redaction;
mod replay;
mod run_loop;
mod support;
