//! Messages to and from a server's process, one on a line.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::StreamExt;
use rmcp::RoleClient;
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, JsonRpcMessage, RequestId, ServerJsonRpcMessage,
};
use rmcp::transport::Transport;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::Mutex;
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

use super::reply::{self, MAX_MESSAGE_BYTES, Reading};

pub struct Stdio {
    input: Arc<Mutex<Option<ChildStdin>>>,
    lines: FramedRead<ChildStdout, AnyDelimiterCodec>,
    /// The stream reports an end after each line that is too long, and then goes on.
    was_too_long: bool,
    unanswered: HashSet<RequestId>,
    ready: VecDeque<ServerJsonRpcMessage>,
    pub has_answered: Arc<AtomicBool>,
}

impl Stdio {
    pub fn new(output: ChildStdout, input: ChildStdin) -> Self {
        let codec =
            AnyDelimiterCodec::new_with_max_length(b"\n".to_vec(), Vec::new(), MAX_MESSAGE_BYTES);
        Self {
            input: Arc::new(Mutex::new(Some(input))),
            lines: FramedRead::new(output, codec),
            was_too_long: false,
            unanswered: HashSet::new(),
            ready: VecDeque::new(),
            has_answered: Arc::default(),
        }
    }

    fn take_in(&mut self, reading: Reading) {
        match reading {
            Reading::Message(message) => {
                let id = match &*message {
                    JsonRpcMessage::Response(response) => Some(&response.id),
                    JsonRpcMessage::Error(error) => error.id.as_ref(),
                    _ => None,
                };
                self.has_answered
                    .fetch_or(id.is_some_and(|id| self.unanswered.remove(id)), Ordering::Relaxed);
                self.ready.push_back(*message);
            }
            // One that names no open request could be the answer to any.
            Reading::Unreadable(id, why) => {
                let named = id.filter(|id| self.unanswered.contains(id));
                let failed =
                    self.unanswered.extract_if(|open| named.as_ref().is_none_or(|id| id == open));
                self.ready.extend(failed.map(|id| reply::unreadable(id, &why)));
            }
            Reading::Noise => {}
        }
    }
}

impl Transport<RoleClient> for Stdio {
    type Error = io::Error;

    /// After an error the server lacks the line's end, and so has not acted on it.
    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        match &message {
            JsonRpcMessage::Request(request) => drop(self.unanswered.insert(request.id.clone())),
            JsonRpcMessage::Notification(it) => {
                if let ClientNotification::CancelledNotification(cancelled) = &it.notification {
                    self.unanswered.retain(|id| Some(id) != cancelled.params.request_id.as_ref());
                }
            }
            _ => {}
        }
        let input = self.input.clone();
        async move {
            let mut line = serde_json::to_vec(&message)?;
            line.push(b'\n');
            input.lock().await.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(&line).await
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        while self.ready.is_empty() {
            match self.lines.next().await {
                Some(Ok(line)) => self.take_in(reply::read(&String::from_utf8_lossy(&line))),
                Some(Err(AnyDelimiterCodecError::MaxChunkLengthExceeded)) => {
                    self.was_too_long = true;
                    self.take_in(Reading::Unreadable(
                        None,
                        format!("it is over {} MiB", MAX_MESSAGE_BYTES >> 20),
                    ));
                }
                None if std::mem::take(&mut self.was_too_long) => {}
                Some(Err(_)) | None => return None,
            }
        }
        self.ready.pop_front()
    }

    async fn close(&mut self) -> io::Result<()> {
        self.input.lock().await.take();
        Ok(())
    }
}
