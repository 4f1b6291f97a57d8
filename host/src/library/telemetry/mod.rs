//! Exporting runs over OTLP. It happens beside the runs, and no run waits for it or fails by it.

mod spans;
mod transport;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use opentelemetry::{Context, Key};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{BatchSpanProcessor, Config, SpanProcessor};

use crate::base::net::Network;
use crate::base::secret::{Redactor, Scrubber};
use crate::run::Run;
use crate::storage::journal::{Observer, Progress};
use spans::Stretch;
use transport::Transport;

/// A dead collector holds up the exit by this much.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(800);

/// The SDK's default of 128 is spent after a dozen steps.
const EVENTS_PER_SPAN: u32 = 2048;

pub struct Telemetry {
    network: Arc<Network>,
    observer: Observer,
    scrubber: Arc<Scrubber>,
    /// The sampler and the limits, from their variables.
    config: Config,
    with_content: bool,
    /// Set up by the first run, which is sure to be inside a runtime.
    processor: OnceLock<Option<Arc<BatchSpanProcessor>>>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

/// The one for traces, or else the one for all signals.
fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The span that a W3C `traceparent` names, if it is valid.
pub fn parent(traceparent: &str) -> Option<SpanContext> {
    let carrier = HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    Some(context.span().span_context().clone()).filter(SpanContext::is_valid)
}

impl Telemetry {
    /// None unless the variables ask for an export.
    pub fn from_env(
        network: &Arc<Network>,
        observer: &Observer,
        scrubber: &Arc<Scrubber>,
    ) -> Option<Self> {
        let is_wanted = match variable("OTEL_TRACES_EXPORTER") {
            Some(exporters) => exporters.split(',').any(|name| name.trim() == "otlp"),
            None => otlp_variable("ENDPOINT").is_some(),
        };
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|it| it == "true") {
            return None;
        }
        let mut config = Config::default();
        if variable("OTEL_SPAN_EVENT_COUNT_LIMIT").is_none() {
            config.span_limits.max_events_per_span = EVENTS_PER_SPAN;
        }
        let content = variable("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT");
        Some(Self {
            network: network.clone(),
            observer: observer.clone(),
            scrubber: scrubber.clone(),
            config,
            with_content: content
                .is_some_and(|it| ["true", "span_only", "span_and_event"].contains(&it.as_str())),
            processor: OnceLock::new(),
        })
    }

    /// Queues the spans of what the run has done since its previous stop.
    pub fn export(&self, run: &Run, redactor: &Redactor) {
        let start = || {
            let warn = |cause: &String| {
                (self.observer)(Progress::Warning(&format!("no spans are exported: {cause}")));
            };
            self.start().inspect_err(warn).ok().map(Arc::new)
        };
        if let Some(processor) = self.processor.get_or_init(start) {
            let spans = Stretch::last_of(run, &self.config, self.with_content)
                .into_iter()
                .flat_map(|it| it.spans(redactor));
            spans.for_each(|span| processor.on_end(span));
        }
    }

    pub async fn flush(&self) {
        if let Some(processor) = self.processor.get().cloned().flatten() {
            let flushing =
                tokio::task::spawn_blocking(move || processor.shutdown_with_timeout(FLUSH_TIMEOUT));
            if !matches!(tokio::time::timeout(FLUSH_TIMEOUT, flushing).await, Ok(Ok(Ok(())))) {
                (self.observer)(Progress::Warning(
                    "the collector did not take all spans. The runs are stored all the same",
                ));
            }
        }
    }

    fn start(&self) -> Result<BatchSpanProcessor, String> {
        if let Some(other) = otlp_variable("PROTOCOL").filter(|it| it != "http/protobuf") {
            return Err(format!(
                "the protocol is set to {other}. Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf"
            ));
        }
        let transport =
            Transport::new(self.network.clone(), self.observer.clone(), self.scrubber.clone());
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(transport)
            .with_protocol(Protocol::HttpBinary);
        let mut processor =
            BatchSpanProcessor::builder(exporter.build().map_err(|cause| cause.to_string())?)
                .build();
        let name = self.config.resource.get(&Key::new("service.name"));
        let resource = match name.filter(|name| !name.as_str().starts_with("unknown_service")) {
            Some(_) => Resource::builder(),
            None => Resource::builder().with_service_name("bulkhead"),
        };
        processor.set_resource(&resource.build());
        Ok(processor)
    }
}
