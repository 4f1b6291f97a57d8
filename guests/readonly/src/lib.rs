//! Answers a policy question. It never calls a write, so its binary has no write import.

use bulkhead_guest::{Agent, Context, Decision, export_agent};

#[derive(Default)]
struct ReadOnly;

impl Agent for ReadOnly {
    fn decide(&mut self, context: Context) -> Decision {
        policy_lookup::decide(context)
    }
}

export_agent!(ReadOnly);
