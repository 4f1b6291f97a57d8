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

use crate::base::manifest::ModelApi;
use crate::base::secret::Redactor;
use crate::base::types::{EventType, Source, StopReason, ToolStatus};
use crate::run::Run;
use crate::storage::journal::{Event, Span, span_id};
use crate::storage::record::{
    Decision, Doubt, Finish, ModelCall, ModelOutcome, Packet, Record, RequestedCall, Ruling,
    ToolStarted,
};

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
    tools: Vec<String>,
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

        let offered =
            run.events.iter().find_map(Event::read::<Packet>).map(|it| it.tools_disclosed);
        let ruled_on =
            run.events.iter().filter_map(Event::read::<Ruling>).filter(|it| it.component.is_some());
        (sampled.decision == SamplingDecision::RecordAndSample).then(|| Self {
            run,
            events,
            number,
            trace_id,
            caller: caller.map(|it| it.span_id()),
            tools: offered.into_iter().flatten().chain(ruled_on.map(|it| it.tool)).collect(),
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
            provider(
                run.events.iter().find_map(Event::read::<ModelCall>).map(|it| it.completion.api),
            ),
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
        let completion = event.read::<ModelCall>().map(|it| it.completion);
        let model = completion.as_ref().map_or("", |it| &it.model);
        let mut span = SpanData {
            span_kind: SpanKind::Client,
            events: SpanEvents::default(),
            ..self.span("chat", model, &[event])
        };
        span.attributes.push(KeyValue::new("gen_ai.request.model", model.to_owned()));
        span.attributes.push(provider(completion.as_ref().map(|it| it.api)));
        let Some(completion) = completion else { return span };
        if let Some(Ok(server)) = completion.server.as_deref().map(url::Url::parse) {
            let address = server.host_str().map(|it| it.trim_matches(['[', ']']).to_owned());
            span.attributes.extend(address.map(|it| KeyValue::new("server.address", it)));
            span.attributes.extend(
                server
                    .port_or_known_default()
                    .map(|it| KeyValue::new("server.port", i64::from(it))),
            );
        }
        let count =
            |name, count: usize| KeyValue::new(name, i64::try_from(count).unwrap_or(i64::MAX));
        span.attributes.push(count("gen_ai.usage.input_tokens", completion.usage.input_tokens));
        span.attributes.push(count("gen_ai.usage.output_tokens", completion.usage.output_tokens));
        let parts = [
            ("gen_ai.usage.cache_read.input_tokens", completion.usage.cached_tokens),
            ("gen_ai.usage.cache_creation.input_tokens", completion.usage.cache_write_tokens),
            ("gen_ai.usage.reasoning.output_tokens", completion.usage.reasoning_tokens),
        ];
        span.attributes.extend(
            parts.into_iter().filter(|it| it.1 > 0).map(|(name, tokens)| count(name, tokens)),
        );
        let (finish, message) = match completion.outcome {
            ModelOutcome::Reply(reply) => (reply.finish, reply.message),
            ModelOutcome::Error(error) => {
                fail(&mut span, error.parts().0);
                return span;
            }
        };
        // The first is the provider's word, and the second the conventions' own.
        let (of_response, of_message) = match finish {
            Finish::Length => ("length", "length"),
            Finish::Filtered => ("content_filter", "content_filter"),
            Finish::Complete if message.calls.is_empty() => ("stop", "stop"),
            Finish::Complete => ("tool_calls", "tool_call"),
        };
        let reasons = opentelemetry::Value::Array(Array::String(vec![of_response.into()]));
        span.attributes.push(KeyValue::new("gen_ai.response.finish_reasons", reasons));
        let call_part = |RequestedCall { id, name, arguments, .. }: &RequestedCall| {
            let arguments = cut(arguments).parse().unwrap_or(Value::from(cut(arguments)));
            json!({ "type": "tool_call", "id": id, "name": name, "arguments": arguments })
        };
        let text = message.content.as_deref().filter(|it| !it.is_empty()).map(text_part);
        let calls = message.calls.iter().take(MAX_CALLS_SHOWN).map(call_part);
        span.attributes
            .extend(self.output(&text.into_iter().chain(calls).collect::<Vec<_>>(), of_message));
        span
    }

    fn execute_tool(&self, events: &[&Event]) -> SpanData {
        let last = events.iter().rev().find_map(|event| match event.record()? {
            Record::ToolResult(it) => Some((it.call_id, it.tool, Some((it.status, it.content)))),
            Record::ToolStarted(ToolStarted { call_id, tool })
            | Record::ToolInDoubt(Doubt { call_id, tool, .. }) => Some((call_id, tool, None)),
            _ => None,
        });
        let (call_id, tool, result) = last.unwrap_or_default();
        let name = if self.tools.contains(&tool) { &tool } else { "unknown" };
        let mut span = self.span("execute_tool", name, events);
        span.attributes.extend([
            KeyValue::new("gen_ai.tool.name", name.to_owned()),
            KeyValue::new("gen_ai.tool.type", "function"),
        ]);
        if !call_id.is_empty() {
            span.attributes.push(KeyValue::new("gen_ai.tool.call.id", call_id.clone()));
        }
        let (status, content) = result.unzip();
        if self.with_content {
            let of_step = self.run.events.iter().filter(|it| it.step == events[0].step);
            let call = of_step.rev().find_map(|event| match event.read()? {
                Decision::Call { calls } => calls.into_iter().find(|call| call.id == call_id),
                _ => None,
            });
            let arguments = as_text(&call.map(|it| it.arguments).unwrap_or_default());
            span.attributes.push(KeyValue::new("gen_ai.tool.call.arguments", arguments));
            span.attributes
                .push(KeyValue::new("gen_ai.tool.call.result", as_text(&content.into())));
        }
        if status != Some(ToolStatus::Ok) {
            fail(&mut span, status.map_or("in_doubt", ToolStatus::as_str));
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
            self.with_content
                || is_plain
                || (*name == "tool" && self.tools.iter().any(|it| *value == it))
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

/// The conventions name the API that is spoken, whoever serves it.
fn provider(api: Option<ModelApi>) -> KeyValue {
    let name = match api.unwrap_or_default() {
        ModelApi::Chat | ModelApi::Responses => "openai",
        ModelApi::Anthropic => "anthropic",
        ModelApi::Gemini => "gcp.gemini",
    };
    KeyValue::new("gen_ai.provider.name", name)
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
