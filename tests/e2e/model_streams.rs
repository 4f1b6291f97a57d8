//! Streams as real servers send them.

use std::io::{Read, Write};

use wiremock::{MockServer, ResponseTemplate};

use crate::support::server::{self, bodies, model_table};
use crate::support::*;

fn delta(fields: &Value) -> String {
    json!({ "choices": [{ "index": 0, "delta": fields }] }).to_string()
}

fn end(reason: &str) -> String {
    json!({ "choices": [{ "delta": {}, "finish_reason": reason }] }).to_string()
}

fn stream(chunks: &[String]) -> ResponseTemplate {
    let body = chunks.iter().map(|chunk| ["data: ", chunk, "\n\n"].concat()).collect::<String>();
    ResponseTemplate::new(200).set_body_raw(body, "text/event-stream")
}

fn done() -> ResponseTemplate {
    stream(&[delta(&json!({ "content": "done" })), end("stop")])
}

/// What `chat` printed, and the run.
fn chat(url: &str, model_keys: &str) -> (String, Outcome) {
    let project = Project::new(&format!("{}{model_keys}\n{SUPPORT}", model_table(url)));
    (project.in_shell(r#"echo Hello | "$@""#, &["chat"]).stdout, project.json(&["trace", "last"]))
}

async fn chat_on(first: ResponseTemplate) -> (String, Outcome, MockServer) {
    let server = server::in_turn(vec![first, done()]).await;
    let (printed, run) = chat(&server.uri(), "");
    (printed, run, server)
}

#[tokio::test]
async fn an_error_in_a_stream_is_retried_unless_it_is_the_requests_fault() {
    let error = |error: Value| {
        stream(&[delta(&json!({ "content": "Half" })), json!({ "error": error }).to_string()])
    };
    let named = "event: error\ndata: {\"type\": \"overloaded_error\"}\n\n";
    for (first, stop) in [
        (error(json!({ "type": "server_error", "code": null })), "success"),
        (error(json!("something broke")), "success"),
        (ResponseTemplate::new(200).set_body_raw(named, "text/event-stream"), "success"),
        (stream(&[delta(&json!({ "content": "Half" })), end("")]), "success"),
        (error(json!({ "type": "invalid_request_error" })), "agent_failure"),
    ] {
        let (_, run, server) = chat_on(first).await;
        assert_eq!(run.text("stopReason"), stop);
        assert_eq!(bodies(&server).await.len(), if stop == "success" { 2 } else { 1 });
    }
}

#[tokio::test]
async fn text_is_put_together_from_halves_parts_and_only_the_first_choice() {
    let raw = |text: &str| format!(r#"{{"choices": [{{"delta": {{"content": "{text}"}}}}]}}"#);
    let (printed, run, _) = chat_on(stream(&[
        raw(r"Hi \ud83d"),
        raw(r"\ude00"),
        json!({ "choices": [{ "index": 1, "delta": { "content": "other" } }] }).to_string(),
        delta(&json!({ "content": [{ "type": "reasoning", "text": "hm" }, { "type": "text", "text": "!" }] })),
        end("stop"),
    ]))
    .await;
    assert_eq!((run.text("answer").as_str(), printed.trim()), ("Hi 😀!", "agent> Hi 😀!"));
}

#[tokio::test]
async fn streamed_fields_go_back_as_a_whole_reply_would_have_had_them() {
    let block = |index: u32, key: &str, text: &str| {
        delta(
            &json!({ "channel": "analysis", "reasoning_details": [{ "type": "reasoning.text", "index": index, key: text }] }),
        )
    };
    let call = |piece: Value| delta(&json!({ "tool_calls": [piece] }));
    let (_, run, server) = chat_on(stream(&[
        block(0, "text", "Let"),
        block(0, "text", " me."),
        block(0, "signature", "one"),
        block(1, "text", "More."),
        call(json!({ "index": 0, "id": "a", "function": { "name": "lookup_policy" } })),
        call(
            json!({ "index": 0, "id": "b", "function": { "arguments": r#"{"topic":"refund"}"# } }),
        ),
        end("tool_calls"),
    ]))
    .await;
    assert_eq!(statuses(&run.data("tool_result")), ["ok"]);
    assert_eq!(
        bodies(&server).await[1]["messages"][2],
        json!({
            "role": "assistant",
            "content": null,
            "reasoning_details": [
                { "type": "reasoning.text", "index": 0, "text": "Let me.", "signature": "one" },
                { "type": "reasoning.text", "index": 1, "text": "More." },
            ],
            "tool_calls": [{ "id": "a", "type": "function", "function": { "name": "lookup_policy", "arguments": r#"{"topic":"refund"}"# } }],
        })
    );
}

#[test]
fn the_timeout_bounds_a_streams_silences_and_not_its_length() {
    for (ends, stop) in [(true, "success"), (false, "agent_failure")] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let serving = std::thread::spawn(move || {
            let mut client = listener.accept().unwrap().0;
            assert!(client.read(&mut [0; 512]).unwrap() > 0);
            write!(client, "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n").unwrap();
            for _ in 0..if ends { 40 } else { 1 } {
                write!(client, "data: {}\n\n", delta(&json!({ "content": "word " }))).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            if ends {
                write!(client, "data: {}\n\ndata: [DONE]\n\n", end("stop")).unwrap();
            }
            client
        });
        assert_eq!(chat(&url, "timeout_s = 3").1.text("stopReason"), stop);
        serving.join().unwrap();
    }
}
