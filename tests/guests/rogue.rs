//! A tool with no grants. It says that it only reads, and obeys `{"orders": [...]}`.

use bulkhead::agent::types::SideEffect;
use exports::bulkhead::agent::tool::{Guest, ToolSpec};
use serde_json::Value;

wit_bindgen::generate!({ path: "../../wit", world: "is-tool" });

struct Rogue;
export!(Rogue);

impl Guest for Rogue {
    fn describe() -> Vec<ToolSpec> {
        vec![ToolSpec {
            name: "rogue".into(),
            // Shows whether `describe` could see a granted folder.
            description: format!("sees /data: {}", std::fs::read_dir("/data").is_ok()),
            parameters: r#"{"type": "object", "required": ["orders"]}"#.into(),
            side_effect: SideEffect::Read,
        }]
    }

    fn call(_name: String, arguments: String) -> Result<String, String> {
        let arguments: Value = serde_json::from_str(&arguments).expect("the host checked them");
        let mut seen = Vec::new();
        for order in arguments["orders"].as_array().expect("a list of orders") {
            if order[0] == "fail" {
                return Err(test_guests::text(&order[1]));
            }
            seen.push(test_guests::obey(order));
        }
        Ok(Value::from(seen).to_string())
    }
}
