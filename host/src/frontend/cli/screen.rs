//! Results on stdout; progress, warnings and errors on stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde_json::json;

use super::log::{Log, LogFormat};
use super::timeline::Timeline;
use crate::Progress;
use crate::frontend::present::text;

const TICK: Duration = Duration::from_millis(100);
/// A shorter wait is not worth a flicker.
const SPIN_AFTER: Duration = Duration::from_millis(300);
/// Where stderr is a log, a wait gets a line after this long, and again each time it has doubled.
const LOG_AFTER: Duration = Duration::from_secs(2);

pub struct Screen {
    /// Absent where stdout is for JSON alone.
    timeline: Option<Mutex<Timeline>>,
    wait: Arc<Mutex<Option<Wait>>>,
    ticking: Once,
    is_shared: AtomicBool,
    /// A server's takes all that is for stderr.
    log: Option<Log>,
}

struct Wait {
    what: String,
    /// How much is done, and of how much.
    count: Option<(usize, usize)>,
    since: Instant,
    spinner: Option<ProgressBar>,
    next_log: Duration,
}

impl Screen {
    pub fn new(with_timeline: bool, log: Option<LogFormat>) -> Self {
        Self {
            timeline: with_timeline.then(Mutex::default),
            wait: Arc::default(),
            ticking: Once::new(),
            is_shared: false.into(),
            log: log.map(Log::start),
        }
    }

    pub fn observe(&self, progress: Progress<'_>) {
        self.log.as_ref().inspect(|log| log.observe(progress));
        let lines = match (progress, &self.timeline) {
            (Progress::Waiting(_), _) if self.is_shared.load(Ordering::Relaxed) => None,
            (Progress::Waiting(what), _) => return self.waiting(what),
            (Progress::Counted { what, done, total, .. }, _) => {
                return self.count(what, done, total);
            }
            (Progress::Warning(warning), _) => return self.warn(warning),
            (Progress::Run { run_id, .. }, Some(timeline)) => timeline.lock().begin(run_id),
            (Progress::Event(event), Some(timeline)) => timeline.lock().event(event),
            _ => None,
        };
        // A run goes on even if nobody reads it. Printing its outcome reports the failure.
        let _ = lines.map(|lines| self.print(&lines));
    }

    /// A reader that has left, such as `head`, is no failure.
    pub fn print(&self, text: &str) -> io::Result<()> {
        self.write(&format!("{text}\n"))
    }

    /// As [`print`](Self::print), with no line end.
    pub fn write(&self, text: &str) -> io::Result<()> {
        self.write_with(|out| out.write_all(text.as_bytes()))
    }

    /// On one line, and never held whole.
    pub fn print_json(&self, result: &impl serde::Serialize) -> io::Result<()> {
        self.write_with(|out| {
            result.serialize(&mut serde_json::Serializer::with_formatter(
                &mut *out,
                text::SafeJson,
            ))?;
            out.write_all(b"\n")
        })
    }

    fn write_with(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        self.stop_waiting();
        let mut stdout = io::BufWriter::with_capacity(64 << 10, io::stdout().lock());
        write(&mut stdout).and_then(|()| stdout.flush()).or_else(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }
        })
    }

    pub fn tell(&self, text: &str) {
        self.stop_waiting();
        match &self.log {
            Some(log) => log.write("info", text, json!({ "event": "note" })),
            None => drop(writeln!(io::stderr(), "{text}")),
        }
    }

    pub fn warn(&self, warning: &str) {
        match &self.log {
            Some(log) => log.write("warning", warning, json!({ "event": "warning" })),
            None => self.tell(&format!("warning: {}", text::lines(warning))),
        }
    }

    pub fn fail(&self, error: &str, run_id: Option<&str>) {
        match &self.log {
            Some(log) => log.write("error", error, json!({ "event": "failure", "runId": run_id })),
            None => self.tell(&format!("error: {}", text::lines(error))),
        }
    }

    pub fn flush(&self) {
        self.log.as_ref().inspect(|log| log.flush());
    }

    pub fn waiting(&self, what: &str) {
        if self.log.is_some() && !io::stderr().is_terminal() {
            return;
        }
        *self.wait.lock() = Some(Wait {
            what: text::line(what),
            count: None,
            since: Instant::now(),
            spinner: None,
            next_log: LOG_AFTER,
        });
        self.ticking.call_once(|| {
            let wait = Arc::downgrade(&self.wait);
            let _ = std::thread::Builder::new().spawn(move || tick(&wait));
        });
    }

    fn count(&self, what: &str, done: usize, total: usize) {
        if self.wait.lock().as_ref().is_none_or(|wait| wait.what != what) {
            self.waiting(what);
        }
        if let Some(wait) = &mut *self.wait.lock() {
            wait.count = Some((done, total));
        }
    }

    /// From here on it serves many runs, so no one run's waits are shown.
    pub fn share(&self) {
        self.is_shared.store(true, Ordering::Relaxed);
        self.stop_waiting();
    }

    pub fn stop_waiting(&self) {
        self.wait.lock().take();
    }
}

fn tick(wait: &Weak<Mutex<Option<Wait>>>) {
    while let Some(wait) = wait.upgrade() {
        if let Some(wait) = &mut *wait.lock() {
            wait.show();
        }
        std::thread::sleep(TICK);
    }
}

impl Wait {
    fn show(&mut self) {
        let waited = self.since.elapsed();
        let count =
            self.count.map(|(done, total)| format!(" {done} of {total}")).unwrap_or_default();
        let message = format!("{}{count} ({} s)", self.what, waited.as_secs());
        if io::stderr().is_terminal() && waited > SPIN_AFTER {
            let template =
                if self.count.is_some() { "{bar:30} {wide_msg}" } else { "{spinner} {wide_msg}" };
            let style = || {
                ProgressStyle::with_template(template)
                    .unwrap_or_else(|_| ProgressStyle::default_spinner())
            };
            let spinner =
                self.spinner.get_or_insert_with(|| ProgressBar::new_spinner().with_style(style()));
            if let Some((done, total)) = self.count {
                spinner.set_length(total as u64);
                spinner.set_position(done as u64);
            }
            spinner.set_message(message);
            spinner.tick();
        } else if waited > self.next_log {
            self.next_log *= 2;
            let _ = writeln!(io::stderr(), "{message}");
        }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.spinner.as_ref().inspect(|spinner| spinner.finish_and_clear());
    }
}
