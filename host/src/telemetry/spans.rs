//! A run's events as spans, by the `GenAI` conventions. It reads only the masked events.

use std::collections::BTreeMap;
use std::time::SystemTime;

use jiff::Timestamp;
use opentelemetry::trace::{
    self as otel, SpanContext, SpanKind, Status, TraceContextExt, TraceFlags, TraceState,
};
use opentelemetry::{Array, Context, InstrumentationScope, KeyValue, SpanId, TraceId};
use opentelemetry_sdk::trace::{Config, SamplingDecision, SpanData, SpanEvents, SpanLinks};
use serde_json::{Value, json};

use crate::event::{Event, Span, span_id};
use crate::run::Run;
use crate::secret::Redactor;
use crate::vocabulary::{EventType, Source, StopReason};

/// Fields of a host event whose values the host chose from a fixed set, or counted.
const PLAIN_FIELDS: &[&str] = &[
    "callId",
    "kind",
    "verdict",
    "sideEffect",
    "status",
    "stopReason",
    "limit",
    "approved",
    "happened",
    "tier",
    "scope",
    "quarantined",
];
/// The conventions name the API that is spoken, whoever serves it.
const PROVIDER: &str = "openai";
/// Collectors refuse large requests, and with them the whole batch.
const MAX_CONTENT_BYTES: usize = 8 << 10;
const MAX_CALLS_SHOWN: usize = 16;

/// What a run did between two stops. A later stretch goes under the first one's span, so that a run
/// which waited for days is still one tree.
pub struct Stretch<'a> {
    run: &'a Run,
    events: &'a [Event],
    number: usize,
    trace_id: TraceId,
    caller: Option<SpanId>,
    /// A guest can put any text where a tool's name goes, so only these count as names.
    tools: Vec<Value>,
    with_content: bool,
    max_events: usize,
}

impl<'a> Stretch<'a> {
    /// None if the sampler drops the run.
    pub fn last_of(run: &'a Run, config: &Config, with_content: bool) -> Option<Self> {
        let caller = run.traceparent.as_deref().and_then(super::parent);
        let own = || {
            TraceId::from_bytes(std::array::from_fn(|at| {
                blake3::hash(run.run_id.as_bytes()).as_bytes()[at]
            }))
        };
        let trace_id = caller.as_ref().map_or_else(own, SpanContext::trace_id);
        let context = caller.clone().map(|it| Context::new().with_remote_span_context(it));
        let sampled = config.sampler.should_sample(
            context.as_ref(),
            trace_id,
            "invoke_agent",
            &SpanKind::Internal,
            &[],
            &[],
        );
        let (number, events) =
            run.events.split_inclusive(|event| event.kind == EventType::Stop).enumerate().last()?;

        let of_kind =
            |kind| run.events.iter().filter(move |event| event.kind == kind).map(Event::data);
        let offered = of_kind(EventType::ContextBuilt)
            .take(1)
            .filter_map(|data| data["toolsDisclosed"].as_array().cloned());
        let ruled_on =
            of_kind(EventType::PolicyDecision).filter(|data| data["component"].is_string());
        (sampled.decision == SamplingDecision::RecordAndSample).then(|| Self {
            run,
            events,
            number,
            trace_id,
            caller: caller.map(|it| it.span_id()),
            tools: offered.flatten().chain(ruled_on.map(|mut data| data["tool"].take())).collect(),
            with_content,
            max_events: config.span_limits.max_events_per_span as usize,
        })
    }

    pub fn spans(&self, redactor: &Redactor) -> Vec<SpanData> {
        let mut by_span = BTreeMap::<&str, Vec<&Event>>::new();
        for event in self.events {
            by_span.entry(&event.span_id).or_default().push(event);
        }
        let span = |events: Vec<&Event>| match (events[0].kind, &events[0].parent_span_id) {
            (EventType::ModelCall, _) => self.chat(events[0]),
            (_, Some(_)) => self.execute_tool(&events),
            (_, None) => self.invoke_agent(&events, redactor),
        };
        by_span.into_values().map(span).collect()
    }

    fn invoke_agent(&self, events: &[&Event], redactor: &Redactor) -> SpanData {
        let (run, masked) = (self.run, |text: &str| redactor.label(text).get().clone());
        let mut span = self.span("invoke_agent", &masked(&run.agent), events);
        span.attributes.extend([
            KeyValue::new("gen_ai.agent.name", masked(&run.agent)),
            KeyValue::new("gen_ai.provider.name", PROVIDER),
            KeyValue::new("bulkhead.tenant", masked(&run.tenant)),
        ]);
        span.attributes.extend(
            run.thread.iter().map(|id| KeyValue::new("gen_ai.conversation.id", masked(id))),
        );
        span.attributes.extend(
            run.labels.iter().map(|(name, value)| {
                KeyValue::new(format!("bulkhead.label.{name}"), masked(value))
            }),
        );
        span.attributes.extend(self.input(&masked(&run.goal)));
        span.attributes.extend(
            run.answer.iter().filter_map(|text| self.output(&[text_part(&masked(text))], "stop")),
        );
        if let Some(reason) = run.stop_reason {
            span.attributes.push(KeyValue::new("bulkhead.stop_reason", reason.as_str()));
            if !matches!(reason, StopReason::Success | StopReason::Blocked) {
                fail(&mut span, reason.as_str());
            }
        }
        if self.number == 0 {
            (span.start_time, span.parent_span_is_remote) =
                (system_time(run.started_at), self.caller.is_some());
            span.parent_span_id = self.caller.unwrap_or(SpanId::INVALID);
        } else {
            span.parent_span_id =
                SpanId::from_hex(&span_id(&run.run_id, Span::Call, 0)).unwrap_or(SpanId::INVALID);
        }
        span
    }

    fn chat(&self, event: &Event) -> SpanData {
        let data = event.data();
        let model = data["model"].as_str().unwrap_or_default();
        let mut span = SpanData {
            span_kind: SpanKind::Client,
            events: SpanEvents::default(),
            ..self.span("chat", model, &[event])
        };
        let count = |name: &'static str, key: &str| {
            data["usage"][key].as_i64().map(|count| KeyValue::new(name, count))
        };
        span.attributes.push(KeyValue::new("gen_ai.request.model", model.to_owned()));
        span.attributes.push(KeyValue::new("gen_ai.provider.name", PROVIDER));
        if let Some(Ok(server)) = data["server"].as_str().map(url::Url::parse) {
            let address = server.host_str().map(|it| it.trim_matches(['[', ']']).to_owned());
            span.attributes.extend(address.map(|it| KeyValue::new("server.address", it)));
            span.attributes.extend(
                server
                    .port_or_known_default()
                    .map(|it| KeyValue::new("server.port", i64::from(it))),
            );
        }
        span.attributes.extend(count("gen_ai.usage.input_tokens", "inputTokens"));
        span.attributes.extend(count("gen_ai.usage.output_tokens", "outputTokens"));
        if let Some(finish) = data["reply"]["finish"].as_str() {
            let message = &data["reply"]["message"];
            let calls = message["calls"].as_array().map_or(&[][..], Vec::as_slice);
            // The first is the provider's word, and the second the conventions' own.
            let (of_response, of_message) = match finish {
                "length" => ("length", "length"),
                "filtered" => ("content_filter", "content_filter"),
                _ if calls.is_empty() => ("stop", "stop"),
                _ => ("tool_calls", "tool_call"),
            };
            let reasons = opentelemetry::Value::Array(Array::String(vec![of_response.into()]));
            span.attributes.push(KeyValue::new("gen_ai.response.finish_reasons", reasons));
            let call_part = |call: &Value| {
                let text = as_text(&call["arguments"]);
                let arguments = text.parse().unwrap_or(Value::String(text));
                json!({ "type": "tool_call", "id": call["id"], "name": call["name"], "arguments": arguments })
            };
            let text = message["content"].as_str().filter(|it| !it.is_empty()).map(text_part);
            let parts: Vec<Value> =
                text.into_iter().chain(calls.iter().take(MAX_CALLS_SHOWN).map(call_part)).collect();
            span.attributes.extend(self.output(&parts, of_message));
        }
        if let Some(kind) = data["error"]["kind"].as_str() {
            fail(&mut span, kind);
        }
        span
    }

    fn execute_tool(&self, events: &[&Event]) -> SpanData {
        let of_host = events.iter().rev().filter(|event| event.source == Source::Host);
        let last = of_host
            .map(|event| event.data())
            .find(|data| data["callId"].is_string())
            .unwrap_or_default();
        let name = last["tool"]
            .as_str()
            .filter(|_| self.tools.contains(&last["tool"]))
            .unwrap_or("unknown");
        let mut span = self.span("execute_tool", name, events);
        span.attributes.extend([
            KeyValue::new("gen_ai.tool.name", name.to_owned()),
            KeyValue::new("gen_ai.tool.type", "function"),
        ]);
        span.attributes.extend(
            last["callId"].as_str().map(|id| KeyValue::new("gen_ai.tool.call.id", id.to_owned())),
        );
        if self.with_content {
            let decisions = self
                .run
                .events
                .iter()
                .rev()
                .filter(|it| it.kind == EventType::Decision && it.step == events[0].step);
            let mut calls =
                decisions.filter_map(|it| it.data()["calls"].as_array().cloned()).flatten();
            let call = calls.find(|call| call["callId"] == last["callId"]).unwrap_or_default();
            span.attributes
                .push(KeyValue::new("gen_ai.tool.call.arguments", as_text(&call["arguments"])));
            span.attributes
                .push(KeyValue::new("gen_ai.tool.call.result", as_text(&last["content"])));
        }
        if last["status"] != "ok" {
            fail(&mut span, last["status"].as_str().unwrap_or("in_doubt"));
        }
        span
    }

    /// `events` is not empty, and all are of one span.
    fn span(&self, operation: &'static str, subject: &str, events: &[&Event]) -> SpanData {
        let (first, mut span_events) = (events[0], SpanEvents::default());
        // Where not all fit, a guest's chatter must not push out the host's own events.
        let mut kept = events.to_vec();
        kept.sort_by_key(|event| (event.source != Source::Host, event.kind != EventType::Stop));
        kept.truncate(self.max_events);
        kept.sort_by_key(|event| event.seq);
        span_events.dropped_count = (events.len() - kept.len()).try_into().unwrap_or(u32::MAX);
        span_events.events = kept.into_iter().map(|event| self.span_event(event)).collect();
        SpanData {
            span_context: SpanContext::new(
                self.trace_id,
                self.id(&first.span_id),
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent_span_id: first
                .parent_span_id
                .as_deref()
                .map_or(SpanId::INVALID, |id| self.id(id)),
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: format!("{operation} {subject}").into(),
            start_time: system_time(
                events.iter().map(|event| event.began()).fold(first.at, Timestamp::min),
            ),
            end_time: system_time(
                events.iter().map(|event| event.at).fold(first.at, Timestamp::max),
            ),
            attributes: vec![
                KeyValue::new("gen_ai.operation.name", operation),
                KeyValue::new("bulkhead.run.id", first.run_id.clone()),
            ],
            dropped_attributes_count: 0,
            events: span_events,
            links: SpanLinks::default(),
            status: Status::Unset,
            instrumentation_scope: InstrumentationScope::builder("bulkhead")
                .with_version(env!("CARGO_PKG_VERSION"))
                .build(),
        }
    }

    fn span_event(&self, event: &Event) -> otel::Event {
        let data = event.data();
        let is_shown = |(name, value): &(&String, &Value)| {
            let is_plain = event.source == Source::Host && PLAIN_FIELDS.contains(&name.as_str());
            self.with_content || is_plain || (*name == "tool" && self.tools.contains(value))
        };
        let fields = data.as_object().into_iter().flatten().filter(is_shown);
        let fields =
            fields.map(|(name, value)| KeyValue::new(format!("bulkhead.{name}"), as_text(value)));
        let own = [
            KeyValue::new("bulkhead.source", event.source.as_str()),
            KeyValue::new("bulkhead.step", i64::from(event.step)),
        ];
        otel::Event::new(
            event.kind.as_str(),
            system_time(event.at),
            own.into_iter().chain(fields).collect(),
            0,
        )
    }

    /// The trace's own id in the first stretch. A call can span two, and no id may be sent twice.
    fn id(&self, of_event: &str) -> SpanId {
        let id = u64::from_str_radix(of_event, 16).unwrap_or_default();
        SpanId::from(id ^ (self.number as u64) << 40)
    }

    fn input(&self, text: &str) -> Option<KeyValue> {
        let messages = || json!([{ "role": "user", "parts": [text_part(text)] }]).to_string();
        self.with_content.then(|| KeyValue::new("gen_ai.input.messages", messages()))
    }

    fn output(&self, parts: &[Value], finish_reason: &str) -> Option<KeyValue> {
        let messages = || {
            json!([{ "role": "assistant", "parts": parts, "finish_reason": finish_reason }])
                .to_string()
        };
        self.with_content.then(|| KeyValue::new("gen_ai.output.messages", messages()))
    }
}

fn text_part(text: &str) -> Value {
    json!({ "type": "text", "content": cut(text) })
}

fn system_time(time: Timestamp) -> SystemTime {
    time.try_into().unwrap_or(SystemTime::UNIX_EPOCH)
}

fn fail(span: &mut SpanData, kind: &str) {
    span.attributes.push(KeyValue::new("error.type", kind.to_owned()));
    span.status = Status::error(kind.to_owned());
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_CONTENT_BYTES)]
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| cut(&value.to_string()).to_owned(), |text| cut(text).to_owned())
}
