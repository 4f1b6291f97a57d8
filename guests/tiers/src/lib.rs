//! Reads all three tiers, and can write only working memory.

use bulkhead_guest::{
    Agent, Context, Decision, StopReason, export_agent, read_episodic, read_semantic, read_working,
    write_working,
};

#[derive(Default)]
struct Tiers;

impl Agent for Tiers {
    fn decide(&mut self, context: Context) -> Decision {
        let summary = format!(
            "Found {} working, {} episodic and {} semantic entries about: {}",
            read_working::search(&context.goal, 10).len(),
            read_episodic::search(&context.goal, 10).len(),
            read_semantic::search(&context.goal, 10).len(),
            context.goal,
        );
        match write_working::write(&summary) {
            Ok(_) => Decision::Answer(summary),
            Err(error) => {
                Decision::stop(StopReason::AgentFailure, format!("the write failed: {error}"))
            }
        }
    }
}

export_agent!(Tiers);
