//! Picks a tool, and says nothing of why. It has no `event-sink` import.

use bulkhead_guest::{Agent, Context, Decision, export_agent};

#[derive(Default)]
struct Plain;

impl Agent for Plain {
    fn decide(&mut self, context: Context) -> Decision {
        lab::decide(context, |_, _, _| ())
    }
}

export_agent!(Plain);
