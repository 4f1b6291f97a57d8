//! An MCP result as the text that an agent gets.

use serde_json::Value;

/// What is not text is described, so that the agent knows that it is there.
pub fn as_text(result: &Value) -> Result<String, String> {
    let blocks = result["content"].as_array().map_or(&[][..], Vec::as_slice);
    let mut parts: Vec<String> = blocks.iter().map(block).collect();
    // Where there is text, the protocol has it repeat the structured content.
    if blocks.iter().all(|block| block["type"] != "text") {
        parts.extend(result.get("structuredContent").map(Value::to_string));
    }
    let text = parts.join("\n");
    if result["isError"] == true { Err(text) } else { Ok(text) }
}

fn block(block: &Value) -> String {
    let inner = block.get("resource").unwrap_or(block);
    if let Some(text) = inner["text"].as_str() {
        return text.to_owned();
    }
    let base64 = inner["data"].as_str().or(inner["blob"].as_str());
    let size =
        base64.map(|data| format!("{} bytes, not shown", data.trim_end_matches('=').len() * 3 / 4));
    let facts = [inner["uri"].as_str(), inner["mimeType"].as_str(), size.as_deref()];
    let facts: Vec<&str> = facts.into_iter().flatten().collect();
    format!("[{}: {}]", block["type"].as_str().unwrap_or("content"), facts.join(", "))
}
