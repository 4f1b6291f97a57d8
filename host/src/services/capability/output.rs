//! A guest's stdout and stderr: kept up to a limit for the trace, and never passed to a terminal.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};

use crate::base::manifest::Limit;
use crate::base::secret::Redactor;
use crate::storage::journal::Journal;
use crate::storage::record;

const WRITE_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Output {
    stdout: Stream,
    stderr: Stream,
}

/// Takes all that is written, so that a chatty guest goes on working.
#[derive(Clone)]
pub struct Stream(Arc<Mutex<Captured>>);

struct Captured {
    bytes: Vec<u8>,
    /// How much more of this stream the trace may have. None once it has been cut.
    room: Option<usize>,
}

impl Output {
    pub fn new(max_bytes: usize) -> Self {
        let stream =
            || Stream(Arc::new(Mutex::new(Captured { bytes: Vec::new(), room: Some(max_bytes) })));
        Self { stdout: stream(), stderr: stream() }
    }

    pub fn stdout(&self) -> Stream {
        self.stdout.clone()
    }

    pub fn stderr(&self) -> Stream {
        self.stderr.clone()
    }

    /// Records what has been written since the last time.
    pub fn record(&self, journal: &Journal, call: u32) {
        for (name, stream) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let mut captured = stream.0.lock();
            let bytes = std::mem::take(&mut captured.bytes);
            let Some(room) = captured.room.filter(|_| !bytes.is_empty()) else { continue };
            captured.room = room.checked_sub(bytes.len());
            if journal.is_live() {
                let text = String::from_utf8_lossy(&bytes);
                let limit = captured.room.is_none().then_some(Limit::OutputBytes);
                let text =
                    if limit.is_some() { journal.redactor.excerpt(&text, room) } else { &text };
                journal.note(
                    call,
                    None,
                    record::Output { stream: name.into(), text: text.into(), limit },
                );
            }
        }
    }
}

impl OutputStream for Stream {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let mut captured = self.0.lock();
        let wanted = captured.room.map_or(0, |room| room.saturating_add(Redactor::LOOKAHEAD));
        let kept = bytes.len().min(wanted.saturating_sub(captured.bytes.len()));
        captured.bytes.extend_from_slice(&bytes[..kept]);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(WRITE_BYTES)
    }
}

#[async_trait::async_trait]
impl Pollable for Stream {
    async fn ready(&mut self) {}
}

impl IsTerminal for Stream {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Stream {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 asks for this, and it is not linked.
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}
