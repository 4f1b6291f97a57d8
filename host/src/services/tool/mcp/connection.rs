//! One session with an MCP server, by either handshake and either transport.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rmcp::model::{
    ClientCapabilities, ClientConfig, ClientRequest, Implementation, PingRequest, ProtocolVersion,
};
use rmcp::service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{Peer, RoleClient, ServiceError};

use super::fence::Proxy;
use super::http::{Failure, Http};
use super::process::{Launch, Process};
use super::reply::{MAX_MESSAGE_BYTES, OUTCOME_UNKNOWN};
use super::stdio::Stdio;

/// The SDK's own 16 would have one user's slow calls hold up everybody's.
const MAX_CALLS_AT_ONCE: usize = 4096;
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);
/// After ten seconds with no answer to the newer handshake, the SDK tries the older.
const LONGEST_SILENCE: Duration = Duration::from_secs(10).saturating_add(TIME_TO_ANSWER);
/// How long a server has to end by itself, or to show that it is alive.
const GRACE: Duration = Duration::from_millis(500);

pub enum Address {
    Process(Box<Launch>),
    Http(Http),
}

pub struct Connection {
    session: RunningService<RoleClient, ClientConfig>,
    process: Option<Process>,
    /// Whether the server had to be started again, for the older handshake alone.
    pub dies_of_discovery: bool,
}

pub fn too_slow(to_do: &str, timeout: Duration) -> String {
    let seconds = timeout.as_secs_f64();
    format!(
        "did not {to_do} within {seconds} s. To wait longer, raise tool_timeout_s under [limits]"
    )
}

impl Connection {
    /// An error completes a sentence about the server.
    pub async fn open(
        address: &Address,
        dies_of_discovery: bool,
        timeout: Duration,
    ) -> Result<Self, String> {
        // It declares no capability, so a server can't ask it for roots, sampling or a person's input.
        let mut client = ClientConfig::new(
            ClientCapabilities::default(),
            Implementation::new("bulkhead", env!("CARGO_PKG_VERSION")),
        );
        let handshake = if dies_of_discovery {
            client.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
            ClientLifecycleMode::Initialize
        } else {
            ClientLifecycleMode::Auto {
                preferred_versions: vec![ProtocolVersion::LATEST],
                legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
            }
        };
        let (opened, process) = match address {
            Address::Process(launch) => {
                let (process, output, input) =
                    launch.start().await.map_err(|cause| format!("can't be started: {cause}"))?;
                let transport = Stdio::new(output, input);
                let (has_answered, is_unread) =
                    (transport.has_answered.clone(), transport.is_unread());
                // Servers on older Python SDKs die or hang at a method that they don't know.
                let may_have_died_of_it =
                    || !dies_of_discovery && !has_answered.load(Ordering::Relaxed);
                let mut opening = Box::pin(tokio::time::timeout(
                    timeout,
                    client.serve_with_lifecycle(transport, handshake),
                ));
                let silence = async {
                    tokio::time::sleep(LONGEST_SILENCE).await;
                    let mut is_starting = is_unread();
                    while is_starting {
                        is_starting = is_unread();
                        tokio::time::sleep(TIME_TO_ANSWER).await;
                    }
                };
                let first =
                    tokio::select! { opened = &mut opening => Ok(opened), () = silence => Err(()) };
                let opened = match first {
                    Ok(opened @ Ok(Ok(_))) => opened,
                    _ if may_have_died_of_it() => {
                        drop((opening, process));
                        return Box::pin(Self::open(address, true, timeout)).await;
                    }
                    Ok(failed) => failed,
                    Err(()) => opening.await,
                };
                (opened, Some(process))
            }
            Address::Http(http) => {
                let config = StreamableHttpClientTransportConfig::with_uri(http.url.as_str())
                    .max_concurrent_requests(MAX_CALLS_AT_ONCE)
                    .max_sse_event_size(MAX_MESSAGE_BYTES);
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
            Ok(Ok(session)) => {
                // Or the server would say for how long its tools are not held to the lock.
                session.peer().set_response_cache_config(rmcp::ClientCacheConfig::disabled()).await;
                return Ok(Self { session, process, dies_of_discovery });
            }
            Ok(Err(cause)) => format!("did not complete the handshake: {}", in_words(cause)),
            Err(_) => too_slow("answer", timeout),
        };
        Err(with_last_words(process.as_ref(), &cause).await)
    }

    /// Whether it answers at all, even with an error. What was sent before has then reached it.
    pub async fn is_alive(&self) -> bool {
        let ping = self.peer().send_request(ClientRequest::PingRequest(PingRequest::default()));
        matches!(
            tokio::time::timeout(GRACE, ping).await,
            Ok(Ok(_) | Err(ServiceError::McpError(_)))
        )
    }

    /// Why a request failed, to complete a sentence about the server, and whether it may have acted on it.
    pub async fn explain_failure(&self, error: ServiceError) -> (String, bool) {
        let (cause, may_have_acted) = match error {
            ServiceError::McpError(error) if error.code == OUTCOME_UNKNOWN => {
                return (format!("gave no result: {}", error.message), true);
            }
            ServiceError::McpError(error) => {
                return (format!("answered: {}", error.message), false);
            }
            ServiceError::TransportSend(failure) => match failure.error.downcast_ref::<Failure>() {
                Some(Failure::SessionExpired) => {
                    ("has lost its session, and also the next one".to_owned(), false)
                }
                Some(Failure::ReinitializationFailed(error)) => (
                    format!("has lost its session, and refused a new one: {}", error.message),
                    false,
                ),
                _ if self.process.is_some() => ("went away before the call".to_owned(), false),
                _ => ("broke off its session".to_owned(), true),
            },
            ServiceError::TransportClosed => ("went away during the call".to_owned(), true),
            ServiceError::ListPaginationExceeded { max_pages } => {
                (format!("has more than {max_pages} pages"), false)
            }
            _ => ("gave a reply that is not of the kind that was asked for".to_owned(), true),
        };
        (with_last_words(self.process.as_ref(), &cause).await, may_have_acted)
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.process.as_ref()?.proxy()
    }

    pub fn peer(&self) -> &Peer<RoleClient> {
        self.session.peer()
    }

    /// Closes its input or ends its HTTP session, and then kills whatever is left.
    pub async fn close(self) {
        let Self { session, mut process, .. } = self;
        let ending = async {
            let _ = session.cancel().await;
            if let Some(process) = &mut process {
                process.ended().await;
            }
        };
        let _ = tokio::time::timeout(GRACE, ending).await;
    }
}

/// The SDK's own words for these have the names of its types in them.
fn in_words(error: ClientInitializeError) -> String {
    use ClientInitializeError as E;
    match error {
        E::JsonRpcError(error) => error.message.into_owned(),
        E::LegacyFallbackFailed { fallback, .. } => in_words(*fallback),
        E::ConnectionClosed(_) | E::TransportError { .. } => "it went away".to_owned(),
        E::NoCompatibleProtocolVersion { server_supported, .. } => {
            let versions: Vec<_> = server_supported.iter().map(ToString::to_string).collect();
            format!("it speaks only these versions of the protocol: {}", versions.join(", "))
        }
        _ => "its reply is not one that the protocol has".to_owned(),
    }
}

async fn with_last_words(process: Option<&Process>, cause: &str) -> String {
    let words = match process {
        Some(process) => process.last_words().await,
        None => String::new(),
    };
    if words.is_empty() { cause.to_owned() } else { format!("{cause}. It printed: {words}") }
}
