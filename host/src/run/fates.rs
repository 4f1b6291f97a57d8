//! What became of the calls of an earlier turn, in words for the agent.

use std::collections::HashMap;

use super::claim;
use crate::base::attachment::AttachmentRef;
use crate::base::time;
use crate::base::types::{StopReason, ToolStatus};
use crate::storage::record::{
    Amendment, PastCall, Record, Response, Ruling, Stop, Withheld, reason_in, with_reason,
};

#[derive(Default)]
pub struct Fates {
    calls: HashMap<String, Fate>,
    cancellation: Option<Stop>,
}

#[derive(Default)]
struct Fate {
    ruling: Option<Ruling>,
    /// With the approver's reason.
    approval: Option<(Amendment, Option<String>)>,
    has_begun: bool,
    attachments: Vec<AttachmentRef>,
    result: Option<(ToolStatus, String)>,
}

impl Fates {
    pub fn learn(&mut self, record: Record) {
        match record {
            Record::Ruling(it) => drop(self.of(it.call_id.clone()).ruling.replace(it)),
            Record::ToolStarted(it) => self.of(it.call_id).has_begun = true,
            Record::Delegated(it) => self.of(it.call_id).has_begun = true,
            // What it was told then, that the other call waits, may no longer be so.
            Record::ToolResult(it) if matches!(it.withheld, Some(Withheld::Repeat { .. })) => {
                let text = "This call was not made, since the same call had been made before and was not settled yet.";
                self.of(it.call_id).result = Some((it.status, text.to_owned()));
            }
            Record::ToolResult(it) => {
                let fate = self.of(it.call_id);
                (fate.result, fate.attachments) = (Some((it.status, it.content)), it.attachments);
            }
            Record::WaitEnded(it) => match it.response {
                Response::Approval { approved: true, reason, amendment, .. } => {
                    self.of(it.call_id).approval = Some((amendment, reason));
                }
                other => self.of(it.call_id).result = other.for_agent(),
            },
            Record::Stop(stop) if stop.reason == StopReason::Cancelled => {
                self.cancellation = Some(stop);
            }
            _ => {}
        }
    }

    fn of(&mut self, call_id: String) -> &mut Fate {
        self.calls.entry(call_id).or_default()
    }

    /// A call that still waits is left with no status.
    pub fn tell(&mut self, call_id: &str, call: &mut PastCall) {
        let Fate { ruling, approval, has_begun, attachments, result } =
            self.calls.remove(call_id).unwrap_or_default();
        call.attachments = attachments;
        // No server may have been up to record either.
        let denied = || {
            let ruling = ruling.filter(|_| !has_begun)?;
            let ruling = match ruling.expired(time::now()) {
                Some(at) => claim::expired(ruling, at),
                None => Some(ruling).filter(|it| it.withheld.is_some())?,
            };
            Some((ToolStatus::Refused, claim::refusal(&ruling)))
        };
        let Some((status, content)) =
            result.or_else(|| self.cancelled(call, has_begun)).or_else(denied)
        else {
            return;
        };
        (call.status, call.content) = (Some(status), content);
        call.note =
            approval.filter(|_| status != ToolStatus::Refused).map(|(amendment, reason)| {
                let note = amendment
                    .note(&call.arguments)
                    .unwrap_or_else(|| "A person approved this call.".to_owned());
                with_reason(note, reason.as_deref())
            });
    }

    fn cancelled(&self, call: &PastCall, has_begun: bool) -> Option<(ToolStatus, String)> {
        let reason = self.cancellation.as_ref()?.why.as_deref().and_then(reason_in);
        let (status, rest) = match &call.tool {
            _ if has_begun => {
                (ToolStatus::Error, "after this call began. It may or may not have taken effect")
            }
            Some(_) => (ToolStatus::Refused, "before this call ran, so it never will"),
            None => (ToolStatus::Refused, "before this was answered"),
        };
        Some((status, with_reason(format!("A person cancelled the turn {rest}."), reason)))
    }
}
