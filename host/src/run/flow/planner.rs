//! Getting a run's plan: from its caller, or from a model call that sees nothing of a stranger's.

use std::collections::HashSet;
use std::time::Instant;

use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::manifest::Limit;
use crate::base::types::{SideEffect, ToolSpec};
use crate::base::{json, names};
use crate::run::tools::Tools;
use crate::services::capability::RunContext;
use crate::services::model::{Chat, Message, Model};
use crate::services::tool::Schema;
use crate::storage::journal::Halt;
use crate::storage::record::{ModelCall, ModelOutcome, Plan, PlanMade, Planner, Start};
use crate::storage::store::Sealed;

/// How much of the user's earlier turns the planner sees, the latest first.
const EARLIER_BYTES: usize = 16 << 10;
/// Enough names of a stranger's arguments could spell out an instruction.
const MAX_STRANGERS_NAMES: usize = 20;

pub struct Planning<'a> {
    pub run: &'a RunContext,
    pub start: &'a Start,
    pub tools: &'a Tools,
    /// What the user asked in earlier turns, the oldest first.
    pub earlier: &'a [String],
    /// The number of the call that needs the plan.
    pub call: u32,
}

fn empty(why: impl Into<String>) -> PlanMade {
    PlanMade { by: Planner::Nobody, plan: Plan::default(), why: Some(why.into()) }
}

impl Planning<'_> {
    /// Records the plan, and the model call that made it.
    pub async fn plan(&self) -> Result<PlanMade, Halt> {
        let (journal, outside) = (&self.run.journal, self.run.outside()?);
        let model =
            outside.planner.as_deref().or(outside.model.as_deref()).filter(|it| it.is_remote());
        let made = match (&self.start.brief.plan, self.start.users_words(), model) {
            (Some(plan), ..) => PlanMade { by: Planner::Caller, plan: plan.clone(), why: None },
            (None, None, _) => empty("the backend gave neither a goal nor a plan"),
            (None, _, None) => {
                empty("no plan was given, and there is no model with a `base_url` to make one")
            }
            (None, Some(goal), Some(model))
                if self.start.is_told_by_its_user()
                    && !self.of_the_root().toolbox.has_delegates() =>
            {
                self.ask(model, goal).await?
            }
            (None, Some(goal), Some(model)) => self.shared(model, goal).await?,
        };
        Ok(journal.record(0, None, made)?)
    }

    fn of_the_root(&self) -> &Tools {
        self.tools.of_the_root.as_deref().unwrap_or(self.tools)
    }

    /// Each call through the gateway is a run, and so is each child. With a plan for each, one goal would allow its writes many times over.
    async fn shared(&self, model: &Model, goal: &str) -> Result<PlanMade, Halt> {
        let (journal, store) = (&self.run.journal, &self.run.outside()?.store);
        // A user may say the same words in a later turn, and mean something else.
        let turn = self.start.is_told_by_its_user().then(|| self.start.root(&journal.run_id));
        let request =
            blake3::hash(&json::to_bytes(&(self.start.plan_scope(&journal.run_id), goal, turn)));
        let (redactor, place) =
            (&journal.redactor, || Sealed::Plan(&store.plan_digest(request.into())).place());
        let mut stored = store.shared_plan(request.into()).await?;
        if stored.is_none() {
            let made = self.ask(model, goal).await?;
            if made.by == Planner::Nobody {
                return Ok(made);
            }
            let plan = redactor.payload(&redactor.scrubber().clean(&made), place);
            stored = store
                .share_plan(request.into(), &journal.run_id, self.start.brief.token_digest(), plan)
                .await?;
        }
        let stored = stored
            .ok_or_else(|| Error::Host("the run was deleted while it was planned".to_owned()))?;
        let original = redactor.original(&stored, &place())?;
        Ok(serde_json::from_str(original.get())
            .map_err(|cause| Error::host("read a stored plan", cause))?)
    }

    async fn ask(&self, model: &Model, goal: &str) -> Result<PlanMade, Halt> {
        let (journal, chat) = (&self.run.journal, self.chat(goal));
        if let Err(breach) =
            journal.budget.check(Limit::ModelCalls, journal.budget.used().model_calls + 1)
        {
            return Ok(empty(format!("the run {breach}")));
        }
        journal.commit().await?;
        self.run.check_budgets().await?;
        let (started, (request, bytes)) = (Instant::now(), chat.digest());
        let asking = async {
            Ok(model.complete(&chat, bytes, &self.run.conversation, journal, self.call).await?)
        };
        let completion = journal.budget.before_deadline(Box::pin(asking)).await?;
        let call = ModelCall { request, messages: chat.messages.len(), for_plan: true, completion };
        let outcome = journal.record(0, Some(started.elapsed()), call)?.completion.outcome;
        if let Err(breach) =
            journal.budget.check(Limit::Tokens, journal.budget.used().tokens.total())
        {
            return Ok(empty(format!("the run {breach}")));
        }
        Ok(match outcome {
            ModelOutcome::Error(error) => {
                empty(format!("the planner's model failed: {}", error.parts().1))
            }
            ModelOutcome::Reply(reply) => self
                .read(reply.message.content.as_deref().unwrap_or_default())
                .unwrap_or_else(|cause| empty(format!("the planner's reply is no plan: {cause}"))),
        })
    }

    fn chat(&self, goal: &str) -> Chat {
        let (Tools { toolbox, disclosed, .. }, mut seen) = (self.of_the_root(), HashSet::new());
        let of_delegates =
            toolbox.of_the_tree().into_iter().skip(toolbox.names().count()).map(|it| &it.spec);
        let offered = disclosed
            .iter()
            .chain(of_delegates)
            .filter(|it| self.start.identity.may_call(&it.name) && seen.insert(&it.name));
        let tools: Vec<_> = offered.map(|it| self.describe(it).to_string()).collect();
        let (rules, instructions) = (include_str!("planner.txt"), &self.start.instructions);
        let system = format!(
            "{rules}\nThe assistant's instructions:\n{instructions}\n\nIts tools:\n{}",
            tools.join("\n")
        );
        let mut room = EARLIER_BYTES;
        let before = self
            .earlier
            .iter()
            .rev()
            .skip_while(|it| !self.start.is_told_by_its_user() && *it == goal);
        let mut earlier: Vec<_> = before
            .take_while(|it| room.checked_sub(it.len()).inspect(|left| room = *left).is_some())
            .collect();
        earlier.reverse();
        let user = json!({ "earlierMessages": earlier, "latestMessage": goal }).to_string();
        Chat { messages: vec![Message::System(system), Message::User(user)], ..Chat::default() }
    }

    /// Of a tool that a stranger describes, only the plain names of its arguments.
    fn describe(&self, spec: &ToolSpec) -> Value {
        let (name, tool) = (&spec.name, self.of_the_root().toolbox.get_in_tree(&spec.name));
        let writes = tool.is_some_and(|it| self.tools.policy.class_of(it) == SideEffect::Write);
        if tool.is_some_and(|it| !it.is_described_by_a_stranger()) {
            return json!({ "name": name, "write": writes, "description": spec.description, "parameters": spec.parameters });
        }
        let names =
            Schema::properties(&spec.parameters).filter(|it| ToolSpec::valid_name(it) == *it);
        json!({ "name": name, "write": writes, "arguments": names.take(MAX_STRANGERS_NAMES).collect::<Vec<_>>() })
    }

    /// Models put a fence or a sentence round their JSON. An entry that could never be used is left out.
    fn read(&self, reply: &str) -> Result<PlanMade, String> {
        let reply = reply.rsplit("</think>").next().unwrap_or(reply);
        let object =
            reply.find('{').zip(reply.rfind('}')).and_then(|(first, last)| reply.get(first..=last));
        let object = json::parse_untrusted(object.ok_or("it has no JSON object")?)?;
        let mut plan: Plan =
            serde_json::from_value(object).map_err(|cause| names::explain_json(&cause))?;
        plan.check_size()?;
        let (toolbox, mut why) = (&self.of_the_root().toolbox, None);
        let mut keeps = |checked: Result<(), String>| {
            checked
                .map_err(|cause| why = Some(format!("an entry was left out, since it {cause}")))
                .is_ok()
        };
        plan.writes.retain(|it| keeps(it.check(toolbox)));
        plan.lookups.retain(|it| keeps(it.check(toolbox)));
        Ok(PlanMade { by: Planner::Model, plan, why })
    }
}
