//! Answers a policy question and remembers the answer, so it imports `write-memory`.

use bulkhead_guest::{
    Agent, Context, Decision, Scope, StopReason, Tier, events, export_agent, write_memory,
};

#[derive(Default)]
struct ReadWrite;

impl Agent for ReadWrite {
    fn decide(&mut self, context: Context) -> Decision {
        let goal = context.goal.clone();
        let decision = policy_lookup::decide(context);
        if let Decision::Answer(answer) = &decision {
            events::boundary_crossing("write-memory", "a later run may be asked the same");
            let note = format!("Asked: {goal} Answered: {answer}");
            if let Err(error) = write_memory::write(Tier::Episodic, Scope::Project, &note) {
                return Decision::stop(
                    StopReason::AgentFailure,
                    format!("the write failed: {error}"),
                );
            }
        }
        decision
    }
}

export_agent!(ReadWrite);
