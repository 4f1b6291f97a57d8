//! A tool component. Each call gets a fresh instance.

use bulkhead_guest::{SideEffect, Tool, events, export_tools, json};
use serde::Deserialize;

#[derive(Deserialize)]
struct CountWords {
    text: String,
}

impl Tool for CountWords {
    const NAME: &str = "count_words";
    const DESCRIPTION: &str = "Count the words in a text.";
    const PARAMETERS: &str = r#"{
        "type": "object",
        "properties": { "text": { "type": "string" } },
        "required": ["text"],
        "additionalProperties": false
    }"#;
    const SIDE_EFFECT: SideEffect = SideEffect::Read;

    fn call(self) -> Result<String, String> {
        let words = self.text.split_whitespace().count();
        if words == 0 {
            return Err("the text is blank".into());
        }
        events::custom("counted", &json!({ "words": words }), "white space separates words");
        Ok(words.to_string())
    }
}

export_tools!(CountWords);
