//! A project in a folder of its own, and ways to look at what the command did there.

pub mod api;
pub mod client;
pub mod office;
mod outcome;
pub mod postgres;
mod project;
pub mod providers;
mod served;
pub mod server;
pub mod shop;
pub mod team;

pub use outcome::Outcome;
pub use project::{Project, SEALING_KEY, repository};
pub use serde_json::{Value, json};
pub use served::{Served, TOKEN};

pub const SUPPORT: &str = "[[tools]]\ncomponent = 'guests/support.wasm'\n";
pub const OUTBOX: &str = "[[tools]]\ncomponent = 'guests/outbox.wasm'\ndirs = [{ host = 'outbox', guest = '/outbox', write = true }]\n";
pub const ROGUE: &str = "[[tools]]\ncomponent = 'guests/rogue.wasm'\n";
pub const ALLOW_WRITES: &str = "[policy]\nwrite = 'allow'\n";

/// An assistant message that calls these tools.
pub fn calling(calls: &[(&str, Value)]) -> Value {
    let call = |(index, (name, arguments)): (usize, &(&str, Value))| json!({ "id": format!("id{index}"), "type": "function", "function": { "name": name, "arguments": arguments.to_string() } });
    json!({ "role": "assistant", "content": null, "tool_calls": calls.iter().enumerate().map(call).collect::<Value>() })
}

pub fn saying(text: &str) -> Value {
    json!({ "role": "assistant", "content": text })
}

/// The puppet's order to send a message.
pub fn send(text: &str) -> Value {
    json!(["call", "send_message", { "to": "ana", "text": text }])
}

/// The puppet's order to have the rogue tool obey these orders.
pub fn rogue(orders: &Value) -> Value {
    json!(["call", "rogue", { "orders": orders }])
}

/// The puppet's order to have the courier tool send these requests.
pub fn courier(requests: &Value) -> Value {
    json!(["call", "courier", { "requests": requests }])
}

/// The courier's table, with these items of `http`.
pub fn courier_table(routes: &str) -> String {
    format!("[[tools]]\ncomponent = 'guests/courier.wasm'\nhttp = [{routes}]\n")
}

/// A text that is made inside the guest.
pub fn repeated(text: &str, times: usize) -> Value {
    json!({ "repeat": [text, times] })
}

pub fn statuses(results: &[Value]) -> Vec<String> {
    results.iter().map(|result| result["status"].as_str().unwrap().to_owned()).collect()
}

/// Waits for another process to get somewhere. The deadline only keeps a broken test from hanging.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !condition() {
        assert!(started.elapsed().as_secs() < 120, "gave up waiting");
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_contains(text: &(impl ToString + ?Sized), part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}
