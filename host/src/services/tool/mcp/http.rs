//! The requests of streamable HTTP. Whatever becomes of one, its call gets an answer, which says whether
//! the server may have acted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use rmcp::model::{
    ClientJsonRpcMessage, ClientRequest, ErrorCode, JsonRpcMessage, RequestId, ServerJsonRpcMessage,
};
use rmcp::transport::streamable_http_client::{
    StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
};
use sse_stream::Sse;
use url::Url;

use super::reply::{self, MAX_MESSAGE_BYTES, OUTCOME_UNKNOWN, Reading};
use crate::base::json;
use crate::base::net::{self, Authorizer, Complaint, NetError, Request, Response};
use crate::base::secret::{RunCredentials, Scrubber};

const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
/// A longer message is left out and not cut, since half of a secret is no longer scrubbed.
const MAX_QUOTED_BYTES: usize = 1000;

pub type Failure = StreamableHttpError<reqwest::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;
type Events = BoxStream<'static, Result<Sse, sse_stream::Error>>;

#[derive(Clone)]
pub struct Http {
    pub url: Url,
    pub authorizer: Arc<Authorizer>,
    /// Set where calls are made with their users' credentials.
    pub of_users: Option<Arc<Authorizer>>,
    pub credentials: RunCredentials,
    /// For what is no call: the server's own stream, and the end of a session.
    pub client: reqwest::Client,
}

impl Http {
    /// None unless each user has a session of their own.
    pub fn for_user(&self, credentials: &RunCredentials) -> Option<Self> {
        Some(Self {
            authorizer: self.of_users.clone()?,
            credentials: credentials.clone(),
            ..self.clone()
        })
    }

    /// The URL and the headers for a request that the SDK makes.
    async fn signed(&self, headers: Headers) -> Result<(Arc<str>, Headers), Failure> {
        let (url, headers) = (self.url.clone(), HeaderMap::from_iter(headers));
        let request = Request { method: Method::GET, url, headers, body: Vec::new() };
        let signed = self.authorizer.sign(request, &self.credentials).await;
        let Request { url, headers, .. } = signed.map_err(std::io::Error::other)?.request;
        Ok((
            url.as_str().into(),
            headers.iter().map(|(name, it)| (name.clone(), it.clone())).collect(),
        ))
    }
}

impl StreamableHttpClient for Http {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        own_headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Failure> {
        let mut headers = HeaderMap::from_iter(own_headers);
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(session.as_deref().and_then(|id| Some((SESSION, id.parse().ok()?))));
        let request = Request {
            method: Method::POST,
            url: self.url.clone(),
            headers,
            body: json::to_bytes(&message),
        };
        let opened = match self.authorizer.sign(request, &self.credentials).await {
            Ok(signed) => signed.open().await,
            Err(why) => Err(NetError::Connect(why)),
        };
        let JsonRpcMessage::Request(asked) = message else {
            return Ok(StreamableHttpPostResponse::Accepted);
        };
        let arriving = match opened {
            Ok(arriving) => arriving,
            Err(cause) => {
                return Ok(StreamableHttpPostResponse::Json(failed(asked.id, &cause), None));
            }
        };
        let new_session =
            arriving.headers().get(SESSION).and_then(|it| it.to_str().ok()).map(str::to_owned);
        if arriving.is_event_stream() {
            let events = arriving.events(Duration::MAX, net::up_to(2 * MAX_MESSAGE_BYTES));
            return Ok(StreamableHttpPostResponse::Sse(answering(asked.id, events), new_session));
        }
        let answer = match arriving.whole(&Scrubber::default(), net::up_to(MAX_MESSAGE_BYTES)).await
        {
            Ok(response) if session.is_some() && has_no_session(&response) => {
                return Err(Failure::SessionExpired);
            }
            Ok(response) => answer(
                asked.id,
                matches!(asked.request, ClientRequest::DiscoverRequest(_)),
                &response,
            ),
            Err(cause) => failed(asked.id, &cause),
        };
        Ok(StreamableHttpPostResponse::Json(answer, new_session))
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<(), Failure> {
        let (uri, headers) = self.signed(headers).await?;
        self.client.delete_session(uri, session, token, headers).await
    }

    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<Events, Failure> {
        let (uri, headers) = self.signed(headers).await?;
        let events = self
            .client
            .get_stream_with_max_sse_event_size(
                uri,
                session,
                last_event,
                token,
                headers,
                MAX_MESSAGE_BYTES,
            )
            .await?;
        Ok(events.map(|event| event.map(|it| mended(it, None).0)).boxed())
    }
}

fn failed(id: RequestId, cause: &NetError) -> ServerJsonRpcMessage {
    let was_sent = !matches!(cause, NetError::Connect(_) | NetError::NoRoom(_));
    reply::error(
        id,
        if was_sent { OUTCOME_UNKNOWN } else { ErrorCode::INTERNAL_ERROR },
        cause.to_string(),
    )
}

/// The protocol has a server that has lost the session answer 404. Many answer 400, and say so in words.
fn has_no_session(response: &Response) -> bool {
    let said = String::from_utf8_lossy(&response.body).to_lowercase();
    // Those are for a wrong method, wrong arguments and a fault in the tool, which may speak of sessions of its own.
    let code = said.parse::<serde_json::Value>().ok().and_then(|it| it["error"]["code"].as_i64());
    if matches!(code, Some(-32603..=-32601)) {
        return false;
    }
    let says = |word: &str| said.contains(word);
    match response.status {
        StatusCode::NOT_FOUND => true,
        StatusCode::BAD_REQUEST => says("session") || says("not initialized"),
        _ => false,
    }
}

fn answer(
    id: RequestId,
    is_discovery: bool,
    Response { status, headers, body }: &Response,
) -> ServerJsonRpcMessage {
    let text = String::from_utf8_lossy(body);
    match reply::read(&text) {
        // An error's own code takes part in choosing the protocol's version.
        Reading::Message(message) if status.is_success() || is_discovery => match *message {
            JsonRpcMessage::Response(response) => {
                return ServerJsonRpcMessage::response(response.result, id);
            }
            JsonRpcMessage::Error(error) => {
                return ServerJsonRpcMessage::error(error.error, Some(id));
            }
            _ => {}
        },
        Reading::Unreadable(_, why) | Reading::Nameless(why) if status.is_success() => {
            return reply::unreadable(id, &why);
        }
        _ => {}
    }
    let said = Complaint::read(*status, headers, &text).message;
    let said = if (1..=MAX_QUOTED_BYTES).contains(&said.len()) {
        format!(": {said}")
    } else {
        String::new()
    };
    if status.is_success() {
        return reply::unreadable(id, &format!("it is {status}, with no result{said}"));
    }
    let may_have_acted = net::may_have_acted(*status);
    reply::error(
        id,
        if may_have_acted { OUTCOME_UNKNOWN } else { ErrorCode::INTERNAL_ERROR },
        format!("{status}{said}"),
    )
}

/// Also says whether the event is an answer. `asked` is the request that the stream is for.
fn mended(mut event: Sse, asked: Option<&RequestId>) -> (Sse, bool) {
    let message = match (event.data.as_deref().map(reply::read), asked.cloned()) {
        (Some(Reading::Message(message)), asked) => match *message {
            JsonRpcMessage::Error(error) => {
                ServerJsonRpcMessage::error(error.error, asked.or(error.id))
            }
            other => other,
        },
        (Some(Reading::Unreadable(_, why) | Reading::Nameless(why)), Some(id))
        | (Some(Reading::Unreadable(Some(id), why)), None) => reply::unreadable(id, &why),
        _ => return (event, false),
    };
    event.data = Some(json::to_raw(&message).get().to_owned());
    (event, matches!(message, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_)))
}

/// A stream that ends with no answer gets one, unless its events have ids by which it can be taken up again.
fn answering(
    id: RequestId,
    events: impl Stream<Item = Result<Sse, NetError>> + Send + 'static,
) -> Events {
    let next =
        move |(mut events, is_settled): (BoxStream<'static, Result<Sse, NetError>>, bool)| {
            let id = id.clone();
            async move {
                let why = match events.next().await {
                    Some(Ok(event)) => {
                        let (event, is_answer) = mended(event, Some(&id));
                        let is_settled = is_settled || is_answer || event.id.is_some();
                        return Some((Ok(event), (events, is_settled)));
                    }
                    Some(Err(cause @ NetError::TooLarge)) => cause.to_string(),
                    _ if is_settled => return None,
                    Some(Err(cause)) => cause.to_string(),
                    None => "the stream ended before it did".to_owned(),
                };
                let last = Sse::default().data(json::to_raw(&reply::unreadable(id, &why)).get());
                Some((Ok(last), (stream::empty().boxed(), true)))
            }
        };
    stream::unfold((events.boxed(), false), next).boxed()
}
