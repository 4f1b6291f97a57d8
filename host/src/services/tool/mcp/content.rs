//! An MCP result as the text that an agent gets.

use serde_json::{Value, json};

use crate::base::attachment::{Attachment, AttachmentRef};

/// Base64 shorter than this, outside a block, may as well be an id.
const SHORTEST_BLOB: usize = 1024;

/// What is not text is described, so that the agent knows that it is there.
pub fn as_text(result: &Value) -> Result<String, String> {
    let content = &result["content"];
    let blocks = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    let mut parts: Vec<String> = blocks.iter().filter(|it| !it.is_null()).map(block).collect();
    // The protocol has a text repeat the structured content, but many servers only sum it up there.
    let structured = &result["structuredContent"];
    if !structured.is_null() && !is_repeated(structured, content, &parts) {
        let blobs: Vec<&str> = blocks.iter().filter_map(base64).collect();
        parts.push(without_blobs(structured.clone(), &blobs).to_string());
    }
    let text = parts.join("\n");
    if result["isError"] == true { Err(text) } else { Ok(text) }
}

/// The same as a result that any client can read: one text, and then each file as an image, whatever it is.
pub fn simplified(result: &Value) -> Value {
    let said = as_text(result);
    let (Ok(text) | Err(text)) = &said;
    let files = result["content"].as_array().into_iter().flatten().filter_map(base64);
    let files = files.map(|data| json!({ "type": "image", "mimeType": "", "data": data }));
    let content: Value =
        [json!({ "type": "text", "text": text })].into_iter().chain(files).collect();
    json!({ "content": content, "isError": said.is_err() })
}

/// Takes the files out of a [simplified] result. Returns those that a model can be given.
pub fn take_attachments(result: &mut Value) -> Vec<Attachment> {
    let Value::Array(blocks) = &mut result["content"] else { return Vec::new() };
    let files: Vec<_> = blocks.extract_if(.., |it| it["mimeType"] == "").collect();
    files.iter().filter_map(|it| Attachment::from_base64(base64(it)?).ok()).collect()
}

/// Also where an SDK has wrapped what a function returned, as in `{"result": 5}`.
fn is_repeated(structured: &Value, content: &Value, parts: &[String]) -> bool {
    let says = |part: &String, value: &Value| {
        value == part.as_str() || part.parse().is_ok_and(|it: Value| it == *value)
    };
    let is_said = |value: &Value| {
        let is_said_in_turn = |items: &Vec<Value>| {
            items.len() == parts.len()
                && parts.iter().zip(items).all(|(part, item)| says(part, item))
        };
        value == content
            || parts.iter().any(|part| says(part, value))
            || value.as_array().is_some_and(|it| !it.is_empty() && is_said_in_turn(it))
    };
    let wrapped =
        structured.as_object().filter(|it| it.len() == 1).and_then(|it| it.values().next());
    is_said(structured) || wrapped.is_some_and(|it| !parts.is_empty() && is_said(it))
}

fn base64(block: &Value) -> Option<&str> {
    let inner = block.get("resource").unwrap_or(block);
    inner["data"].as_str().or(inner["blob"].as_str())
}

fn size(base64: &str) -> String {
    AttachmentRef::not_shown(base64.trim_end_matches('=').len() * 3 / 4)
}

/// Hex, a DNA sequence and a list of words each lack one of the three kinds of character.
fn looks_like_base64(text: &str) -> bool {
    let kinds = [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];
    let (full_lines, _) = text.trim_end().rsplit_once('\n').unwrap_or_default();
    text.bytes().all(|it| it.is_ascii_alphanumeric() || b"+/=-_\r\n".contains(&it))
        && kinds.iter().all(|is_of_kind| text.as_bytes().iter().any(is_of_kind))
        && !text.trim_start_matches("0x").bytes().all(|it| it.is_ascii_hexdigit())
        && full_lines.lines().all(|line| matches!(line.trim_end().len(), 60 | 64 | 76))
}

fn without_blobs(value: Value, known: &[&str]) -> Value {
    match value {
        Value::String(text) => {
            let data = text
                .strip_prefix("data:")
                .and_then(|it| it.split_once(";base64,"))
                .map_or(&*text, |it| it.1);
            let is_blob = known.contains(&data)
                || (data.len() >= SHORTEST_BLOB
                    && (data.len() < text.len() || looks_like_base64(data)));
            if is_blob && !data.is_empty() {
                format!("[{}]", size(data)).into()
            } else {
                text.into()
            }
        }
        Value::Array(items) => items.into_iter().map(|it| without_blobs(it, known)).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, it)| (key, without_blobs(it, known))).collect()
        }
        other => other,
    }
}

fn block(block: &Value) -> String {
    let inner = block.get("resource").unwrap_or(block);
    if let Some(text) = inner["text"].as_str().or(block.as_str()) {
        return text.to_owned();
    }
    let size = base64(block).map(size);
    let facts = ["uri", "title", "name", "description", "mimeType"].map(|key| inner[key].as_str());
    let facts: Vec<&str> = facts.into_iter().chain([size.as_deref()]).flatten().collect();
    format!("[{}: {}]", block["type"].as_str().unwrap_or("content"), facts.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base64_is_told_from_other_long_text_with_no_spaces() {
        let wrapped = format!("{}\n", "iVB0".repeat(19));
        for (piece, is_base64) in [
            ("iVB0+/", true),
            ("iVB0-_", true),
            (&wrapped, true),
            ("GATTACA", false),
            ("0aF3", false),
            ("Order-17\n", false),
        ] {
            assert_eq!(looks_like_base64(&piece.repeat(300)), is_base64, "{piece}");
        }
    }

    #[test]
    fn structured_content_arrives_once_and_without_blobs() {
        let text = |text: &str| json!({ "type": "text", "text": text });
        let image = json!({ "type": "image", "mimeType": "image/png", "data": "QUJD" });
        let link = json!({ "type": "resource_link", "uri": "doc://7", "name": "Refunds" });
        for (content, structured, expected) in [
            (json!([text("Found 1.")]), json!({ "id": "A-7" }), "Found 1.\n{\"id\":\"A-7\"}"),
            (json!([text("{ \"id\": 7 }")]), json!({ "id": 7 }), "{ \"id\": 7 }"),
            (json!([text("5")]), json!({ "result": 5 }), "5"),
            (json!([text("a"), text("b")]), json!({ "result": ["a", "b"] }), "a\nb"),
            (json!([]), json!({ "result": [] }), "{\"result\":[]}"),
            (
                json!([image]),
                json!({ "content": [image] }),
                "[image: image/png, 3 bytes, not shown]",
            ),
            (
                json!([image]),
                json!({ "shot": "QUJD", "width": 1 }),
                "[image: image/png, 3 bytes, not shown]\n{\"shot\":\"[3 bytes, not shown]\",\"width\":1}",
            ),
            (
                json!(null),
                json!({ "url": format!("data:image/png;base64,{}", "QUJD".repeat(500)) }),
                "{\"url\":\"[1500 bytes, not shown]\"}",
            ),
            (json!([link]), json!(null), "[resource_link: doc://7, Refunds]"),
        ] {
            assert_eq!(
                as_text(&json!({ "content": content, "structuredContent": structured })).unwrap(),
                expected
            );
        }
    }
}
