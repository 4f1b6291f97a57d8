//! What a run's journal holds, as types. This is the one place that writes and reads their JSON.
//!
//! A record's JSON is a released format. A field may be added, with a default for the records that lack
//! it. Catching up compares only the facts that `docs/reference/trace.md` lists, so that changes nothing for them.

mod arguments;
mod call;
mod delegation;
mod facts;
mod guest;
mod history;
mod hold;
mod memory;
mod model;
mod packet;
mod plan;
mod start;
mod stop;
mod wait;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

pub use arguments::*;
pub use call::*;
pub use delegation::*;
pub(crate) use facts::{ENCODING, Facts};
pub use guest::*;
pub(crate) use history::*;
pub use hold::*;
pub use memory::*;
pub use model::*;
pub use packet::*;
pub use plan::*;
pub(crate) use start::*;
pub use stop::*;
pub use wait::*;

use crate::base::attachment::Attachment;
use crate::base::error::{Result, bad_input};
use crate::base::types::EventType;

/// The data of one variant of [`Record`].
pub(crate) trait Data: Into<Record> + DeserializeOwned {
    const KINDS: &[EventType];

    fn of(record: Record) -> Option<Self>;
}

macro_rules! records {
    ($($(#[$meta:meta])* $variant:ident($data:ty) = $($kind:ident)|+,)+) => {
        /// The data of an [`Event`](crate::Event), by its type.
        #[derive(Debug, Clone, Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        pub enum Record { $($(#[$meta])* $variant($data),)+ }

        impl Record {
            fn kinds(&self) -> &'static [EventType] {
                match self { $(Self::$variant(_) => <$data>::KINDS,)+ }
            }

            #[allow(unreachable_patterns, reason = "a heading is only ever written")]
            pub(crate) fn parse(kind: EventType, json: &RawValue) -> serde_json::Result<Self> {
                let record = match kind {
                    $($(EventType::$kind)|+ => Self::$variant(serde_json::from_str(json.get())?),)+
                };
                let is_of_its_type = record.kind() == kind;
                is_of_its_type.then_some(record).ok_or_else(|| serde::de::Error::custom("its data is another type's"))
            }
        }

        $(impl From<$data> for Record {
            fn from(data: $data) -> Self { Self::$variant(data) }
        }

        impl Data for $data {
            const KINDS: &[EventType] = &[$(EventType::$kind),+];

            fn of(record: Record) -> Option<Self> {
                if let Record::$variant(data) = record { Some(data) } else { None }
            }
        })+
    };
}

records! {
    #[doc(hidden)]
    RunStarted(Arc<Start>) = RunStarted,
    /// A transcript's first record.
    #[doc(hidden)]
    Heading(Box<Heading>) = RunStarted,
    #[doc(hidden)]
    MemoryRecalled(Recall) = MemoryRecalled,
    #[doc(hidden)]
    HistoryRecalled(History) = HistoryRecalled,
    #[doc(hidden)]
    AttachmentStored(Attachment) = AttachmentStored,
    ContextBuilt(Packet) = ContextBuilt,
    Decision(Decision) = Decision,
    AnswerRejected(AnswerRejected) = AnswerRejected,
    /// `policy_decision`, or with no verdict, `arguments_rejected`.
    Ruling(Ruling) = PolicyDecision | ArgumentsRejected,
    PlanMade(PlanMade) = PlanMade,
    ToolStarted(ToolStarted) = ToolStarted,
    ToolInDoubt(Doubt) = ToolInDoubt,
    ToolResult(ToolResult) = ToolResult,
    Delegated(Delegated) = Delegated,
    ChildStopped(ChildStopped) = ChildStopped,
    Stop(Stop) = Stop,
    MemoryRead(MemoryRead) = MemoryRead,
    MemoryWrite(MemoryWrite) = MemoryWrite,
    ModelCall(ModelCall) = ModelCall,
    HttpSending(HttpSending) = HttpSending,
    HttpRequest(HttpRequest) = HttpRequest,
    OutputCaptured(Output) = OutputCaptured,
    CapabilityStarted(CapabilityRequest) = CapabilityStarted,
    CapabilityCall(CapabilityCall) = CapabilityCall,
    /// `approval_decided`, `question_answered` or `doubt_resolved`.
    WaitEnded(WaitEnded) = ApprovalDecided | QuestionAnswered | DoubtResolved,
    Resumed(Resumed) = Resumed,
    ToolSelected(ToolSelected) = ToolSelected,
    AlternativeRejected(AlternativeRejected) = AlternativeRejected,
    ContextPruned(ContextPruned) = ContextPruned,
    BoundaryCrossing(BoundaryCrossing) = BoundaryCrossing,
    Custom(Custom) = Custom,
    TranscriptMessage(TranscriptMessage) = TranscriptMessage,
    TranscriptCall(TranscriptCall) = TranscriptCall,
}

impl Record {
    pub fn kind(&self) -> EventType {
        match self {
            Self::Ruling(Ruling { verdict: None, .. }) => EventType::ArgumentsRejected,
            Self::WaitEnded(ended) => ended.response.event_type(),
            other => other.kinds()[0],
        }
    }

    /// Whether a guest got untrusted content with it.
    pub fn is_untrusted(&self) -> bool {
        match self {
            Self::RunStarted(start) => start.untrusted,
            Self::MemoryRecalled(Recall { found, .. })
            | Self::MemoryRead(MemoryRead { found, .. }) => found.untrusted,
            Self::HistoryRecalled(History { untrusted, .. })
            | Self::ToolResult(ToolResult { untrusted, .. })
            | Self::ChildStopped(ChildStopped { untrusted, .. })
            | Self::HttpSending(HttpSending { untrusted, .. }) => *untrusted,
            _ => false,
        }
    }

    /// Whether a guest may have got a stranger's text with it that the host could not see. Only `planned` minds that.
    pub(crate) fn is_unvetted(&self) -> bool {
        match self {
            Self::RunStarted(start) => start.unvetted,
            Self::MemoryRecalled(Recall { found, .. })
            | Self::MemoryRead(MemoryRead { found, .. }) => found.unvetted,
            Self::HistoryRecalled(history) => history.unvetted,
            Self::ChildStopped(child) => child.unvetted,
            _ => false,
        }
    }
}

/// A record's place in its run, and its data in whichever form `D` is.
#[derive(Debug, Clone)]
pub(crate) struct Row<D> {
    /// Counts from 0, with no gaps.
    pub seq: u32,
    pub step: u32,
    /// The number of the tool call that this happened in, or 0 for none.
    pub call: u32,
    pub kind: EventType,
    /// For something that took time, when it ended.
    pub at: Timestamp,
    pub duration: Option<Duration>,
    pub data: D,
}

/// A row with its data as JSON text, either masked or original. It may come from a bundle, so it may be anything.
pub(crate) type Line = Row<Arc<RawValue>>;

impl<D> Row<D> {
    pub fn with<E>(&self, data: E) -> Row<E> {
        let Self { seq, step, call, kind, at, duration, .. } = *self;
        Row { seq, step, call, kind, at, duration, data }
    }
}

impl Line {
    pub fn record(&self) -> Result<Record> {
        self.or_damaged(Record::parse(self.kind, &self.data))
    }

    pub fn read<T: Data>(&self) -> Result<T> {
        self.or_damaged(serde_json::from_str(self.data.get()))
    }

    /// For showing, whatever its shape.
    pub fn json(&self) -> Result<Value> {
        self.or_damaged(serde_json::from_str(self.data.get()))
    }

    /// The tokens of a model call or a child. Its outline keeps them when its run is erased.
    pub fn usage(&self) -> Usage {
        #[derive(Deserialize)]
        struct Outline {
            usage: Usage,
        }
        if !matches!(self.kind, EventType::ModelCall | EventType::ChildStopped) {
            return Usage::default();
        }
        serde_json::from_str::<Outline>(self.data.get()).map(|it| it.usage).unwrap_or_default()
    }

    fn or_damaged<T>(&self, parsed: serde_json::Result<T>) -> Result<T> {
        parsed.map_err(|cause| {
            bad_input!("record {} ({}) of the run is damaged: {cause}", self.seq, self.kind)
        })
    }
}

/// For a field that is no text, since a user's own pattern can put a mask in its place.
fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    field: D,
) -> Result<T, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(field)?).unwrap_or_default())
}
