//! The small types that every part shares.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::names::named_enum;

named_enum! {
    /// Who a memory entry is for.
    #[non_exhaustive]
    pub enum Scope as "scope" {
        Project = "project",
        Task = "task",
        User = "user",
    }
}

named_enum! {
    /// How long a memory entry is meant to last.
    #[derive(Default)]
    #[non_exhaustive]
    pub enum Tier as "tier" {
        Working = "working",
        Episodic = "episodic",
        #[default]
        Semantic = "semantic",
    }
}

named_enum! {
    /// What a tool call changes.
    #[non_exhaustive]
    pub enum SideEffect as "side effect" {
        Read = "read",
        Draft = "draft",
        Write = "write",
    }
}

named_enum! {
    /// What policy says of a call, from the most lenient to the strictest.
    #[non_exhaustive]
    pub enum Verdict as "policy" {
        Allow = "allow",
        /// Allowed until the run has read untrusted content. From then on, held unless the user's request calls for it.
        Planned = "planned",
        ApprovalRequired = "approval_required",
        Deny = "deny",
    }
}

named_enum! {
    /// How a tool call ended.
    #[non_exhaustive]
    pub enum ToolStatus as "tool status" {
        Ok = "ok",
        Refused = "refused",
        Error = "error",
    }
}

named_enum! {
    /// Why a run stopped.
    #[non_exhaustive]
    pub enum StopReason as "stop reason" {
        Success = "success",
        /// Waits for a person.
        Blocked = "blocked",
        /// Policy denied a call, or the tool is unknown.
        Refused = "refused",
        InvalidDecision = "invalid_decision",
        ToolFailure = "tool_failure",
        /// A limit was reached.
        BudgetExhausted = "budget_exhausted",
        /// The agent trapped, or could not reach its model.
        AgentFailure = "agent_failure",
        /// The host was stopped, died or could not store the run.
        Interrupted = "interrupted",
        /// Someone ended it for good.
        Cancelled = "cancelled",
    }
}

impl StopReason {
    /// Whether the run has come to an end. A blocked or interrupted one has not, and one that its model's
    /// outage ended is [`resumable`](crate::Run::resumable).
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Blocked | Self::Interrupted)
    }
}

named_enum! {
    /// What a blocked run needs from a person.
    #[non_exhaustive]
    pub enum WaitKind as "kind of wait" {
        /// Approve or deny a call.
        Approval = "approval",
        /// Answer a question.
        Question = "question",
        /// Say whether a write that was cut short took effect.
        InDoubt = "in_doubt",
    }
}

named_enum! {
    /// Who an event comes from. Only the host can write a `host` event.
    #[non_exhaustive]
    pub enum Source as "source" {
        Host = "host",
        Guest = "guest",
        /// Worked out from what the host saw, or read from a transcript. Nobody reported it.
        Inferred = "inferred",
    }
}

named_enum! {
    /// What happened. `docs/reference/trace.md` gives the data of each.
    #[non_exhaustive]
    pub enum EventType as "event type" {
        /// What the run was started with. Kept for replay, and not listed among a run's events.
        RunStarted = "run_started",
        /// The entries chosen for the packets. Kept for replay, and not listed among a run's events.
        MemoryRecalled = "memory_recalled",
        /// The earlier turns chosen for the packets. Kept for replay, and not listed among a run's events.
        HistoryRecalled = "history_recalled",
        ContextBuilt = "context_built",
        Decision = "decision",
        ArgumentsRejected = "arguments_rejected",
        PolicyDecision = "policy_decision",
        ToolStarted = "tool_started",
        ToolInDoubt = "tool_in_doubt",
        ToolResult = "tool_result",
        Stop = "stop",
        MemoryRead = "memory_read",
        MemoryWrite = "memory_write",
        ModelCall = "model_call",
        HttpSending = "http_sending",
        HttpRequest = "http_request",
        OutputCaptured = "output_captured",
        ApprovalDecided = "approval_decided",
        QuestionAnswered = "question_answered",
        DoubtResolved = "doubt_resolved",
        Resumed = "resumed",
        ToolSelected = "tool_selected",
        AlternativeRejected = "alternative_rejected",
        ContextPruned = "context_pruned",
        BoundaryCrossing = "boundary_crossing",
        Custom = "custom",
        TranscriptMessage = "transcript_message",
        TranscriptCall = "transcript_call",
        CapabilityStarted = "capability_started",
        CapabilityCall = "capability_call",
        PlanMade = "plan_made",
        AnswerRejected = "answer_rejected",
        /// An image or a PDF. It is sealed, and not listed among a run's events.
        AttachmentStored = "attachment_stored",
        Delegated = "delegated",
        ChildStopped = "child_stopped",
    }
}

impl EventType {
    /// Whether it is kept only for replay.
    pub(crate) fn is_hidden(self) -> bool {
        matches!(
            self,
            Self::RunStarted
                | Self::MemoryRecalled
                | Self::HistoryRecalled
                | Self::AttachmentStored
        )
    }

    /// A record's source follows from its type, so a guest has no way to name another.
    pub(crate) fn source(self) -> Source {
        match self {
            Self::ToolSelected
            | Self::AlternativeRejected
            | Self::ContextPruned
            | Self::BoundaryCrossing
            | Self::Custom => Source::Guest,
            Self::TranscriptMessage | Self::TranscriptCall => Source::Inferred,
            _ => Source::Host,
        }
    }
}

/// A tool as an agent is told of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
    pub side_effect: SideEffect,
}

impl ToolSpec {
    /// The longest that OpenAI's API takes.
    pub(crate) const MAX_NAME_BYTES: usize = 64;

    /// The nearest name that models' APIs take.
    pub(crate) fn valid_name(name: &str) -> String {
        let valid = |it: char| if it.is_ascii_alphanumeric() || it == '-' { it } else { '_' };
        if name.is_empty() {
            "_".to_owned()
        } else {
            name.chars().map(valid).take(Self::MAX_NAME_BYTES).collect()
        }
    }
}
