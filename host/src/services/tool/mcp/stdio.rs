//! Messages to and from a server's process, one on a line.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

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
    /// The lines so far of what may be one message.
    begun: String,
    sent_bytes: Arc<AtomicU64>,
    unanswered: HashSet<RequestId>,
    last_answered: Option<RequestId>,
    /// Those sent since the last reply. Some servers answer each with an error.
    notifications: usize,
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
            begun: String::new(),
            sent_bytes: Arc::default(),
            unanswered: HashSet::new(),
            last_answered: None,
            notifications: 0,
            ready: VecDeque::new(),
            has_answered: Arc::default(),
        }
    }

    /// Says whether the server has read none of what it was sent, as when it is still starting.
    pub fn is_unread(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let (input, sent) = (self.input.clone(), self.sent_bytes.clone());
        let has_all =
            move |pipe: &ChildStdin| unread_bytes(pipe) >= sent.load(Ordering::SeqCst).max(1);
        move || input.try_lock().is_ok_and(|pipe| pipe.as_ref().is_some_and(&has_all))
    }

    /// The protocol has no line break in a message, but a server may print one all the same.
    fn read_line(&mut self, line: &str) -> Reading {
        let reading = reply::read(line);
        let is_noise = matches!(reading, Reading::Noise);
        if !is_noise || line.starts_with('{') || self.begun.len() > MAX_MESSAGE_BYTES {
            self.begun.clear();
        }
        let is_last = !self.begun.is_empty()
            && !line.starts_with([' ', '\t'])
            && line.trim_end().ends_with('}');
        if is_noise
            && (!self.begun.is_empty()
                || (line.starts_with('{') && !line.trim_end().ends_with('}')))
        {
            self.begun.extend([line, "\n"]);
        }
        if is_last { reply::read(&std::mem::take(&mut self.begun)) } else { reading }
    }

    fn take_in(&mut self, reading: Reading) {
        match reading {
            Reading::Message(message) => {
                let id = match &*message {
                    JsonRpcMessage::Response(response) => Some(&response.id),
                    JsonRpcMessage::Error(error) => error.id.as_ref(),
                    _ => None,
                };
                // A second reply would be taken for the next request's.
                if id.is_some() && id == self.last_answered.as_ref() {
                    return;
                }
                if id.is_some_and(|id| self.unanswered.remove(id)) {
                    self.last_answered = id.cloned();
                    self.has_answered.store(true, Ordering::Relaxed);
                    self.notifications = 0;
                }
                self.ready.push_back(*message);
            }
            // One that names no open request could be the answer to any.
            Reading::Unreadable(id, why) => {
                let named = id.filter(|id| self.unanswered.contains(id));
                let failed =
                    self.unanswered.extract_if(|open| named.as_ref().is_none_or(|id| id == open));
                self.ready.extend(failed.map(|id| reply::unreadable(id, &why)));
            }
            Reading::Nameless(_) if self.notifications > 0 => self.notifications -= 1,
            Reading::Nameless(why) => self.take_in(Reading::Unreadable(None, why)),
            Reading::Noise => {}
        }
    }
}

#[cfg(unix)]
fn unread_bytes(pipe: &ChildStdin) -> u64 {
    rustix::io::ioctl_fionread(pipe).unwrap_or(0)
}

#[cfg(not(unix))]
fn unread_bytes(_: &ChildStdin) -> u64 {
    0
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
                self.notifications += 1;
                if let ClientNotification::CancelledNotification(cancelled) = &it.notification {
                    self.unanswered.retain(|id| Some(id) != cancelled.params.request_id.as_ref());
                }
            }
            _ => {}
        }
        let (input, sent) = (self.input.clone(), self.sent_bytes.clone());
        async move {
            let mut line = serde_json::to_vec(&message)?;
            line.push(b'\n');
            let mut input = input.lock().await;
            sent.fetch_add(line.len() as u64, Ordering::SeqCst);
            input.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(&line).await
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        /// Of messages that wait to be written. A server could otherwise ask without end, and read no reply.
        const MAX_UNSENT: usize = 4096;
        if Arc::strong_count(&self.input) > MAX_UNSENT {
            return None;
        }
        while self.ready.is_empty() {
            match self.lines.next().await {
                Some(Ok(line)) => {
                    let reading = self.read_line(&String::from_utf8_lossy(&line));
                    self.take_in(reading);
                }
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
