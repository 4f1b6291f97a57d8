//! The export over OTLP.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value::IntValue;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use wiremock::{MockServer, ResponseTemplate};

use crate::support::server::{Mute, completion, model_table};
use crate::support::*;

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

async fn spans(collector: &MockServer) -> Vec<Span> {
    let mut spans = Vec::new();
    for request in server::requests(collector).await {
        assert_eq!(request.url.path(), "/v1/traces");
        assert_eq!(request.headers["content-type"], "application/x-protobuf");
        let export = ExportTraceServiceRequest::decode(&*request.body).unwrap();
        spans.extend(
            export.resource_spans.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans),
        );
    }
    spans.sort_by_key(|span| span.start_time_unix_nano);
    spans
}

#[tokio::test]
async fn a_run_is_one_tree_under_its_caller_even_across_an_approval() {
    let collector = server::responding(ResponseTemplate::new(200)).await;
    let sending = calling(&[("send_message", json!({ "to": "ana", "text": "hi" }))]);
    let model = server::in_turn(vec![
        completion(&sending, "tool_calls"),
        completion(&saying("Sent."), "stop"),
    ])
    .await;
    let project = Project::new(&format!("goal = 'x'\n{}{OUTBOX}", model_table(&model.uri())))
        .with_variable(ENDPOINT, &collector.uri());
    let caller = format!(r#"TRACEPARENT=00-{}-{}-01 "$@""#, "11".repeat(16), "22".repeat(8));
    project.in_shell(&caller, &["--json"]).stops("blocked");
    project.json(&["approve", "last"]).stops("success");
    project.cli(&["replay", "last"]).exits(0);

    let spans = spans(&collector).await;
    let (root, rest) = spans.split_first().unwrap();
    assert!(root.name.starts_with("invoke_agent ") && root.parent_span_id == [0x22; 8]);
    assert!(root.events.iter().any(|event| event.name == "tool_selected"));
    for span in rest {
        let parents: Vec<_> = spans.iter().filter(|it| it.span_id == span.parent_span_id).collect();
        assert!(parents.len() == 1 && parents[0].name == root.name, "{}", span.name);
        assert_eq!(span.trace_id, [0x11; 16]);
    }
    assert!(rest.iter().any(|span| span.name == "execute_tool send_message"));
    let tokens =
        rest.iter().filter(|span| span.name == "chat mock").flat_map(|span| &span.attributes);
    let tokens = tokens
        .filter(|it| it.key.starts_with("gen_ai.usage."))
        .map(|it| it.value.clone().unwrap().value.unwrap());
    assert_eq!(tokens.collect::<Vec<_>>(), [11, 7, 11, 7].map(IntValue));
}

#[tokio::test]
async fn content_is_off_by_default_and_masked_when_on() {
    let words = "quokka, ana@example.com";
    let orders = json!([["emit", "note", json!(words).to_string()], ["call", "lookup_policy", { "topic": words }], ["call", words, {}]]);
    for is_on in [false, true] {
        let collector = server::responding(ResponseTemplate::new(200)).await;
        let project =
            Project::puppet(SUPPORT).with_variable(ENDPOINT, &collector.uri()).with_variable(
                "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
                if is_on { "true" } else { "" },
            );
        project.order(&orders).stops("refused");
        project.order(&json!([["answer", words]])).stops("success");
        let sent = format!("{:?}", spans(&collector).await);
        assert_contains(&sent, "execute_tool lookup_policy");
        assert_eq!((sent.contains("quokka"), sent.contains("ana@example.com")), (is_on, false));
    }
}

#[test]
fn a_dead_collector_fails_no_run() {
    for collector in [Mute::holding_on(), Mute::hanging_up()] {
        let project = Project::example().with_variable(ENDPOINT, &collector.url());
        let warnings = project.json(&[]).stops("success").stderr;
        assert!(warnings.contains("collector") && !warnings.contains("task"), "{warnings}");
        assert!(collector.requests() > 0);
    }
}

#[tokio::test]
async fn a_long_run_keeps_its_native_events_and_a_cancellation_is_exported() {
    let collector = server::responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(OUTBOX).with_variable(ENDPOINT, &collector.uri());
    project.order(&json!([["times", 300, ["emit", "note", "1"]], send("hi")])).stops("blocked");
    project.cli(&["cancel", "last"]).exits(0);

    let spans = spans(&collector).await;
    let count = |name| spans.iter().flat_map(|it| &it.events).filter(|it| it.name == name).count();
    assert_eq!((count("custom"), count("stop")), (300, 2));
}

#[tokio::test]
async fn a_chat_span_keeps_to_the_conventions_and_a_timeout_of_zero_is_none() {
    let slow = ResponseTemplate::new(200).set_delay(std::time::Duration::from_millis(20));
    let collector = server::responding(slow).await;
    let lookup = calling(&[("lookup_policy", json!({ "topic": "x" }))]);
    let model = server::in_turn(vec![
        completion(&lookup, "tool_calls"),
        completion(&saying("Hi."), "stop"),
    ])
    .await;
    let project = Project::new(&format!("goal = 'x'\n{}{SUPPORT}", model_table(&model.uri())))
        .with_variable(ENDPOINT, &collector.uri())
        .with_variable("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
        .with_variable("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
    assert!(!project.json(&[]).stops("success").stderr.contains("can't send"));

    let chats: Vec<_> =
        spans(&collector).await.into_iter().filter(|it| it.name == "chat mock").collect();
    let attribute = |chat: usize, key: &str| {
        format!("{:?}", chats[chat].attributes.iter().find(|it| it.key == key).unwrap())
    };
    assert_contains(&attribute(0, "gen_ai.response.finish_reasons"), "\"tool_calls\"");
    assert_contains(&attribute(0, "gen_ai.output.messages"), r#"\"name\":\"lookup_policy\""#);
    assert_contains(&attribute(1, "gen_ai.response.finish_reasons"), "\"stop\"");
    assert_contains(&attribute(1, "gen_ai.output.messages"), r#"\"finish_reason\":\"stop\""#);
    assert_contains(&attribute(1, "server.address"), "127.0.0.1");
    assert_contains(&attribute(1, "server.port"), &model.address().port().to_string());
}

#[tokio::test]
async fn a_collector_that_takes_only_some_spans_gives_a_warning() {
    let partly = ResponseTemplate::new(200)
        .set_body_raw(&b"\x0a\x09\x08\x02\x12\x05quota"[..], "application/x-protobuf");
    let collector = server::responding(partly).await;
    let run = Project::puppet("").with_variable(ENDPOINT, &collector.uri()).order(&json!([]));
    assert_contains(&run.stops("success").stderr, "it rejected 2 of them, and said: quota");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_call_is_under_its_callers_span() {
    let collector = server::responding(ResponseTemplate::new(200)).await;
    let project = Project::new(SUPPORT).with_variable(ENDPOINT, &collector.uri());
    let served = Served::api(&project, &[]);
    let call = served
        .post("/v1/tools/lookup_policy/calls", &json!({ "arguments": { "topic": "refunds" } }));
    api::ask(
        call.header("traceparent", format!("00-{}-{}-01", "11".repeat(16), "22".repeat(8))),
        200,
    )
    .await;
    served.terminate();
    served.exit_code();
    let spans = spans(&collector).await;
    assert!(
        spans[0].parent_span_id == [0x22; 8] && spans.iter().all(|it| it.trace_id == [0x11; 16])
    );
    assert!(spans.iter().any(|span| span.name == "execute_tool lookup_policy"));
}

#[tokio::test]
async fn a_childs_spans_are_under_the_call_that_started_it() {
    let collector = server::responding(ResponseTemplate::new(200)).await;
    team::scripted("", "", &[])
        .with_variable(ENDPOINT, &collector.uri())
        .json(&[])
        .stops("success");
    let spans = spans(&collector).await;
    let call = spans.iter().find(|it| it.name == "execute_tool helper").unwrap();
    let under_it: Vec<_> = spans.iter().filter(|it| it.parent_span_id == call.span_id).collect();
    assert!(under_it.len() == 1 && under_it[0].name.starts_with("invoke_agent"), "{spans:?}");
    assert!(spans.iter().all(|it| it.trace_id == call.trace_id));
}

#[tokio::test]
async fn a_span_names_the_api_that_was_spoken() {
    let collector = server::responding(ResponseTemplate::new(200)).await;
    let model = server::responding(providers::says("anthropic", "Hi.")).await;
    let manifest = format!("goal = 'x'\n[model]\n{}", providers::keys("anthropic", &model));
    Project::new(&manifest).with_variable(ENDPOINT, &collector.uri()).json(&[]).stops("success");
    let spans = spans(&collector).await;
    let providers =
        spans.iter().flat_map(|it| &it.attributes).filter(|it| it.key == "gen_ai.provider.name");
    assert_eq!(providers.filter(|it| format!("{it:?}").contains("anthropic")).count(), 2);
}
