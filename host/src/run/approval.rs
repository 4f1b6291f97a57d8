//! An approver's edits, and whether an approval could be acted on.

use jiff::Timestamp;
use serde_json::Value;

use super::gate::{Asked, Obstacle, changed_settings, what_changed};
use super::guards::canonical;
use super::tools::Tools;
use super::view::{Recording, Waiting};
use crate::base::error::Error;
use crate::base::run_error::RunError;
use crate::base::time::Age;
use crate::base::types::Verdict;
use crate::base::{json, time};
use crate::services::tool::Tool;
use crate::storage::record::{
    AcceptedTool, Amendment, Record, Response, Ruling, TotalSoFar, WaitEnded,
};
use crate::storage::store::{Inquiry, LedgerCall, LedgerEntry, Stage, Store, SumOf};

/// The settings whose new value an approver is shown. The others are long, or may hold a password.
const SHOWN_SETTINGS: &[&str] = &[
    "grants",
    "dirs",
    "http",
    "sandbox",
    "tcp",
    "openapi",
    "request.method",
    "request.url",
    "request.bearer_env",
    "request.headers_env",
    "request.bearer_run",
    "request.body",
    "bind",
];

/// A new value for an argument.
#[derive(Debug, Clone)]
pub enum Edit {
    Json(String),
    /// As a person typed it: text where the argument is text, and else JSON.
    Typed(String),
}

impl Edit {
    fn value(&self, was: Option<&Value>, schema: &Value) -> Result<Value, String> {
        let is_text =
            was.filter(|it| !it.is_null()).map_or(schema["type"] == "string", Value::is_string);
        let text = match self {
            Self::Typed(text)
                if is_text || serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() =>
            {
                return Ok(text.as_str().into());
            }
            Self::Json(text) | Self::Typed(text) => text,
        };
        match json::first_inexact_number(text) {
            Some(number) => {
                Err(format!("the number {number} has more digits than can be kept exactly"))
            }
            None => json::parse_arguments(text),
        }
    }
}

impl Recording {
    /// The edits of the call's earlier approvals, and then these. To give an argument the value that it has is no edit.
    pub(super) fn amended(
        &self,
        call_id: &str,
        edits: &[(String, Edit)],
    ) -> Result<Amendment, RunError> {
        let mut arguments = self.amendment(call_id).arguments;
        let bad = |why| RunError::BadEdit { call_id: call_id.to_owned(), why };
        if let (Some(call), Some(Ruling { bound, .. })) =
            (self.held_call(call_id), self.ruling(call_id))
        {
            let (asked, tools) = (bound.apply(&call.arguments), self.start()?.tools.clone());
            let schema = tools
                .iter()
                .find(|it| it.name == call.tool)
                .map_or(&Value::Null, |it| &it.parameters);
            for (name, edit) in edits {
                let value = edit.value(asked.get(name), &schema["properties"][name]);
                let value =
                    value.map_err(|cause| bad(format!("`{name}` is not valid: {cause}")))?;
                if asked.get(name).is_some_and(|was| canonical(was) == canonical(&value)) {
                    arguments.shift_remove(name);
                } else if bound.has(name) {
                    return Err(bad(format!("`{name}` is bound, and only the host sets it")));
                } else if asked.is_object() {
                    arguments.insert(name.clone(), value);
                } else {
                    return Err(bad("its arguments are not an object".to_owned()));
                }
            }
        }
        Ok(Amendment { arguments, accepted: None })
    }
}

impl Waiting {
    /// Other calls may have been paid since this one was held.
    pub(crate) async fn bring_totals_up_to_date(
        &mut self,
        store: &Store,
        run: &Recording,
    ) -> Result<(), Error> {
        let (identity, run_id) = (&run.start()?.identity, Some(run.id.as_str()));
        let sum_of = |total: &TotalSoFar| {
            let window = total.window.clone().and_then(|it| Age::try_from(it).ok());
            SumOf {
                argument: total.sum.clone(),
                per: total.per,
                since: window.map_or(Timestamp::MIN, Age::ago),
            }
        };
        let call = LedgerCall::bare(
            self.tool.as_deref().unwrap_or_default(),
            (run_id, &self.call_id),
            identity,
        );
        let inquiry =
            Inquiry { sums: self.totals.iter().map(sum_of).collect(), ..Inquiry::about(call) };
        for (total, now) in self.totals.iter_mut().zip(store.standing(inquiry).await?.sums) {
            if total.so_far != now.clone().into() {
                self.why =
                    format!("{}. Since it was held, {} has come to {now}", self.why, total.name());
                total.so_far = now.into();
            }
        }
        Ok(())
    }
}

impl Tools {
    /// Turns down an approval that could not be acted on, so that the run stays as it is. The call is checked
    /// again when it starts. With `accepts_changes`, the approval is made out for the tool as it is now.
    ///
    /// Returns what to store with the approval, so that an edited call counts under its new values from then on.
    pub async fn check_approval(
        &self,
        store: &Store,
        run: &Recording,
        said: &mut Record,
        accepts_changes: bool,
    ) -> Result<Option<LedgerEntry>, RunError> {
        let Record::WaitEnded(WaitEnded {
            call_id,
            response: Response::Approval { approved: true, amendment, .. },
            ..
        }) = said
        else {
            return Ok(None);
        };
        let (Some(call), Some(ruling)) = (run.held_call(call_id), run.ruling(call_id)) else {
            return Ok(None);
        };
        let (start, call_id, tool) = (run.start()?, call_id.clone(), self.toolbox.get(&call.tool));
        let denied = |why| RunError::NowDenied { call_id: call_id.clone(), why };

        let editable = &self.policy.guards(&call.tool).editable;
        if let Some(name) = amendment.arguments.keys().find(|name| !editable.contains(name)) {
            let why = match &editable[..] {
                [] => format!(
                    "`{name}` is not editable. The policy for {} has no `editable`",
                    call.tool
                ),
                _ => format!("`{name}` is not editable. Only these are: {}", editable.join(", ")),
            };
            return Err(RunError::BadEdit { call_id, why });
        }
        if let Some((tool, why)) =
            tool.filter(|_| accepts_changes).and_then(|it| Some((it, what_changed(&ruling, it)?)))
        {
            let bound = tool.bindings.fill(&run.id, &start.identity).map_err(denied)?;
            let (component, reach) = (tool.version.to_string(), tool.reach.clone());
            amendment.accepted = Some(AcceptedTool { component, reach, bound, why }.into());
        }

        let asked =
            Asked { run_id: &run.id, identity: &start.identity, call: &call, is_overtaken: false };
        let claim = match self.review(asked, &ruling, Some(amendment)) {
            Ok((_, claim)) => claim,
            Err(Obstacle::ToolChanged(why)) => {
                let why = why + &tool.map(|it| new_values(&ruling, it)).unwrap_or_default();
                return Err(RunError::ToolChanged { call_id, why });
            }
            Err(Obstacle::Unfit(why)) if !amendment.arguments.is_empty() => {
                return Err(RunError::BadEdit { call_id, why });
            }
            Err(other) => return Err(denied(other.into_why())),
        };
        let Some(inquiry) = claim.inquiry() else { return Ok(None) };
        match claim.rule(&store.standing(inquiry).await?) {
            Ruling { verdict: Some(Verdict::Deny), why, .. } => Err(denied(why)),
            _ => Ok(claim.entry(Stage::Held, time::now(), ruling.expires_at())),
        }
    }
}

fn new_values(then: &Ruling, tool: &Tool) -> String {
    let shown = changed_settings(then, tool).into_iter().filter(|key| SHOWN_SETTINGS.contains(key));
    let now = |key| match tool.settings.get(key) {
        Some(value) => format!(". `{key}` is now {value}"),
        None => format!(". `{key}` is now unset"),
    };
    shown.map(now).collect()
}
