//! Support-desk tools that change nothing: `lookup_policy` and `draft_message`.

mod policies;

use bulkhead_guest::{SideEffect, Tool, export_tools};
use serde::Deserialize;

#[derive(Deserialize)]
struct LookupPolicy {
    topic: String,
}

impl Tool for LookupPolicy {
    const NAME: &str = "lookup_policy";
    const DESCRIPTION: &str =
        "Look up the company's policy on a topic, such as refunds or shipping.";
    const PARAMETERS: &str = r#"{
        "type": "object",
        "properties": { "topic": { "type": "string", "description": "What the policy is about" } },
        "required": ["topic"]
    }"#;
    const SIDE_EFFECT: SideEffect = SideEffect::Read;

    fn call(self) -> Result<String, String> {
        Ok(match policies::best_match(&self.topic) {
            Some(policy) => policy.text.to_owned(),
            None => {
                format!("No policy covers that. There are policies on: {}.", policies::topics())
            }
        })
    }
}

#[derive(Deserialize)]
struct DraftMessage {
    to: String,
    text: String,
}

impl Tool for DraftMessage {
    const NAME: &str = "draft_message";
    const DESCRIPTION: &str = "Draft a message for review. Nothing is sent.";
    const PARAMETERS: &str = r#"{
        "type": "object",
        "properties": { "to": { "type": "string" }, "text": { "type": "string" } },
        "required": ["to", "text"]
    }"#;
    const SIDE_EFFECT: SideEffect = SideEffect::Draft;

    fn call(self) -> Result<String, String> {
        Ok(format!("Draft, not sent.\nTo: {}\n\n{}", self.to, self.text))
    }
}

export_tools!(LookupPolicy, DraftMessage);
