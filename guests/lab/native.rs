//! Picks a tool as `plain` does, and says why.

use bulkhead_guest::{Agent, Context, Decision, events, export_agent};

#[derive(Default)]
struct Native;

impl Agent for Native {
    fn decide(&mut self, context: Context) -> Decision {
        lab::decide(context, |tool, verb, is_chosen| {
            if is_chosen {
                events::tool_selected(&tool.name, &format!("the task is to {verb}, and this does"));
                events::boundary_crossing(&tool.name, "the files are outside this component");
            } else {
                let why = format!("the task is to {verb}, and this would {}", tool.description);
                events::alternative_rejected(&tool.name, &why);
            }
        })
    }
}

export_agent!(Native);
