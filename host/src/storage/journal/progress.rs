//! What a host tells its front end while it works.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::event::Event;
use super::said::Said;
use crate::base::secret::Scrubber;
use crate::base::types::StopReason;
use crate::storage::record::{Line, Record};

/// One thing that has just happened, or is about to take time.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A run has started or is being continued, and the store knows it.
    #[non_exhaustive]
    Run { run_id: &'a str },
    /// This process has taken up a run that another had left with no stop. Only the host's observer gets this.
    #[non_exhaustive]
    TakenOver { run_id: &'a str },
    /// A run has come to a stop in this process. `why` is masked. Only the host's observer gets this.
    #[non_exhaustive]
    Stopped { run_id: &'a str, stop_reason: StopReason, why: Option<&'a str> },
    /// A run has recorded this event. Its data is masked.
    Event(&'a Event),
    /// A piece of the model's text, without known secrets. Only a run's own observer gets these. A
    /// new `reply` starts the text afresh, and the last reply of a run is its answer.
    #[non_exhaustive]
    Text { run_id: &'a str, reply: u32, text: &'a str },
    /// That reply was broken off or was wrong, so its text is to be dropped. Only a run's own observer gets these.
    #[non_exhaustive]
    TextDropped { run_id: &'a str, reply: u32 },
    /// What the record with this number shows in a chat. Only a follower that [asks](Follower::with_said) gets these.
    #[non_exhaustive]
    Said { run_id: &'a str, seq: u32, said: &'a [Said] },
    /// A wait has begun, such as "compiling agent.wasm". It lasts until the next report.
    Waiting(&'a str),
    /// This much of a long piece of work is done, such as "evaluating".
    #[non_exhaustive]
    Counted { what: &'a str, done: usize, total: usize },
    /// The operator should know this, though the work goes on.
    Warning(&'a str),
}

/// Called on the thread that is doing the work, so it should return quickly.
pub type Observer = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

pub fn nobody() -> Observer {
    Arc::new(|_| ())
}

/// One run's own observer. The default is nobody.
#[derive(Clone, Default)]
pub struct Follower {
    pub(crate) observer: Option<Observer>,
    wants_text: bool,
    wants_said: bool,
    /// Set for a child that speaks in its parent's place.
    voice: Option<Arc<Voice>>,
}

/// Where a run's text goes as it comes.
struct Voice {
    run_id: String,
    tell: Observer,
    replies: AtomicU32,
    /// Whether the last of them has had any text that stands.
    has_told_text: AtomicBool,
}

impl Follower {
    pub fn new(observer: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self {
            observer: Some(Arc::new(observer)),
            wants_text: true,
            wants_said: false,
            voice: None,
        }
    }

    /// Whether it takes the model's text as it comes, for which the model is asked for a stream. Default: yes.
    pub fn with_text(self, wants_text: bool) -> Self {
        Self { wants_text, ..self }
    }

    /// Whether it is told what a chat shows, which is not masked. Default: no.
    pub fn with_said(self, wants_said: bool) -> Self {
        Self { wants_said, ..self }
    }
}

impl std::fmt::Debug for Follower {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.observer.is_some() { "an observer" } else { "none" })
    }
}

/// Tells the host's observer, and a run's own, of that run.
pub struct Reporter {
    pub(super) run_id: String,
    of_host: Option<Observer>,
    own: Follower,
    scrubber: Arc<Scrubber>,
    voice: Option<Arc<Voice>>,
}

impl Reporter {
    pub fn new(
        run_id: &str,
        of_host: Option<Observer>,
        own: Follower,
        scrubber: Arc<Scrubber>,
    ) -> Self {
        let own_voice = || {
            let tell = own.observer.clone().filter(|_| own.wants_text)?;
            Some(Arc::new(Voice {
                run_id: run_id.to_owned(),
                tell,
                replies: 0.into(),
                has_told_text: false.into(),
            }))
        };
        Self {
            run_id: run_id.to_owned(),
            voice: own.voice.clone().or_else(own_voice),
            of_host,
            own,
            scrubber,
        }
    }

    /// For a child whose text is to come as this run's.
    pub fn lend_voice(&self) -> Follower {
        Follower { voice: self.voice.clone(), ..Follower::default() }
    }

    fn observers(&self) -> impl Iterator<Item = &Observer> {
        self.of_host.iter().chain(&self.own.observer)
    }

    pub fn accepted(&self) {
        self.observers().for_each(|tell| tell(Progress::Run { run_id: &self.run_id }));
    }

    pub fn event(&self, shown: &Line) {
        if let Some(event) = self.observers().next().and_then(|_| Event::of(&self.run_id, shown)) {
            self.observers().for_each(|tell| tell(Progress::Event(&event)));
        }
    }

    /// `record` gives it without known secrets.
    pub fn said(&self, seq: u32, record: impl FnOnce() -> Option<Record>) {
        if let Some(tell) = self.own.observer.as_ref().filter(|_| self.own.wants_said)
            && let said @ [_, ..] = &record().map(Said::of).unwrap_or_default()[..]
        {
            tell(Progress::Said { run_id: &self.run_id, seq, said });
        }
    }

    pub fn waiting_for(&self, what: &str) {
        self.observers().for_each(|tell| tell(Progress::Waiting(&self.scrubber.text(what))));
    }

    /// Whether anyone takes the text of this caller's model as it comes.
    pub fn wants_text(&self, call: u32) -> bool {
        self.voice.is_some() && call == 0
    }

    pub fn drop_text(&self, call: u32) {
        if let Some(Voice { run_id, tell, replies, has_told_text }) =
            self.voice.as_deref().filter(|_| call == 0)
            && has_told_text.swap(false, Ordering::SeqCst)
        {
            tell(Progress::TextDropped { run_id, reply: replies.load(Ordering::SeqCst) });
        }
    }

    /// Where to send the text of the agent's next model reply, if anyone wants it as it comes.
    pub fn text_sink(&self, call: u32) -> Option<impl Fn(&str) + Send + Sync> {
        let Voice { run_id, tell, replies, has_told_text } =
            self.voice.as_deref().filter(|_| call == 0)?;
        has_told_text.store(false, Ordering::SeqCst);
        let reply = replies.fetch_add(1, Ordering::SeqCst) + 1;
        Some(move |text: &str| {
            if !text.is_empty() {
                has_told_text.store(true, Ordering::SeqCst);
                tell(Progress::Text { run_id, reply, text });
            }
        })
    }
}
