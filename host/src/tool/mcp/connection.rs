//! One session with an MCP server, by either handshake and either transport.

use std::time::Duration;

use http::HeaderMap;
use rmcp::model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{Peer, RoleClient};
use url::Url;

use super::process::{Launch, Process};
use crate::files::MIB;

/// Well above `max_result_bytes`, since an image in a result is only described.
const MAX_MESSAGE_BYTES: usize = 32 * MIB;
/// How long a server has to end by itself.
const GRACE: Duration = Duration::from_millis(500);

pub enum Address {
    Process(Launch),
    Http { url: Url, headers: HeaderMap, client: reqwest::Client },
}

pub struct Connection {
    session: RunningService<RoleClient, ClientConfig>,
    process: Option<Process>,
}

pub fn too_slow(to_do: &str, timeout: Duration) -> String {
    let seconds = timeout.as_secs_f64();
    format!(
        "did not {to_do} within {seconds} s. To wait longer, raise tool_timeout_s under [limits]"
    )
}

impl Connection {
    /// An error completes a sentence about the server.
    pub async fn open(address: &Address, timeout: Duration) -> Result<Self, String> {
        // It declares no capability, so a server can't ask it for roots, sampling or a person's input.
        let client = ClientConfig::new(
            ClientCapabilities::default(),
            Implementation::new("bulkhead", env!("CARGO_PKG_VERSION")),
        );
        let handshake = ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::LATEST],
            legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
        };
        let (opened, process) = match address {
            Address::Process(launch) => {
                let (process, output, input) =
                    launch.start().map_err(|cause| format!("can't be started: {cause}"))?;
                let transport = AsyncRwTransport::new_client(output, input)
                    .with_max_line_length(MAX_MESSAGE_BYTES);
                (
                    tokio::time::timeout(
                        timeout,
                        client.serve_with_lifecycle(transport, handshake),
                    )
                    .await,
                    Some(process),
                )
            }
            Address::Http { url, headers, client: http } => {
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
                    .custom_headers(
                        headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect(),
                    )
                    .max_sse_event_size(MAX_MESSAGE_BYTES)
                    .max_json_response_size(MAX_MESSAGE_BYTES);
                let transport = StreamableHttpClientTransport::with_client(http.clone(), config);
                (
                    tokio::time::timeout(
                        timeout,
                        client.serve_with_lifecycle(transport, handshake),
                    )
                    .await,
                    None,
                )
            }
        };
        let cause = match opened {
            Ok(Ok(session)) => return Ok(Self { session, process }),
            Ok(Err(cause)) => format!("did not complete the handshake: {}", root_cause(&cause)),
            Err(_) => too_slow("answer", timeout),
        };
        Err(with_last_words(process.as_ref(), &cause).await)
    }

    pub fn peer(&self) -> &Peer<RoleClient> {
        self.session.peer()
    }

    /// Adds what the server's process last printed.
    pub async fn explain(&self, cause: &str) -> String {
        with_last_words(self.process.as_ref(), cause).await
    }

    /// Closes its input or ends its HTTP session, and then kills whatever is left.
    pub async fn close(self) {
        let Self { session, mut process } = self;
        let ending = async {
            let _ = session.cancel().await;
            if let Some(process) = &mut process {
                process.ended().await;
            }
        };
        let _ = tokio::time::timeout(GRACE, ending).await;
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |cause| (*cause).source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

async fn with_last_words(process: Option<&Process>, cause: &str) -> String {
    let words = match process {
        Some(process) => process.last_words().await,
        None => String::new(),
    };
    if words.is_empty() { cause.to_owned() } else { format!("{cause}. It printed: {words}") }
}
