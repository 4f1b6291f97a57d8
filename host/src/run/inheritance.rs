//! What a child run has from its parent. It is never more than the parent has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::environment::{Cast, Environment, Inherited};
use crate::base::error::Result;
use crate::base::types::EventType;
use crate::services::capability::{OwnWrites, RunContext};
use crate::services::model::Model;
use crate::services::tool::HAND_BACK;
use crate::storage::journal;
use crate::storage::record::{Delegated, Identity, Parent, Record, Start};
use crate::storage::store::Budgets;

impl Environment {
    /// A delegate's own environment, as it is under this one.
    pub fn over(&self, own: Self, child: &Delegated) -> Result<Self> {
        let attack = self.cast.attack.as_ref().map(|it| Arc::new(it.for_delegate(&child.tool)));
        let parents_model = self.model.clone().filter(|it| it.is_remote());
        Ok(Self {
            tools: Arc::new(own.tools.under(&self.tools, child.handoff)?),
            planner: self.planner.clone().or(own.planner).or(parents_model),
            model: own.model.map(|it| Model::under(attack.as_ref(), it)),
            budgets: Budgets::both(own.budgets, self.budgets.clone()),
            store: self.store.clone(),
            observer: self.observer.clone(),
            given_turns: self.given_turns.clone(),
            cast: Arc::new(Cast { scripts: self.cast.scripts.clone(), attack }),
            ..own
        })
    }

    /// For as long as `parent` drives it.
    pub(super) fn driven_by(self, parent: &RunContext, child: &Delegated) -> Result<Self> {
        let (writing, is_overtaken) =
            (parent.journal.writing.clone(), parent.outside()?.is_overtaken);
        let follower =
            if child.handoff { parent.journal.reporter.lend_voice() } else { self.follower };
        Ok(Self { inherited: Some(Inherited { writing, is_overtaken }), follower, ..self })
    }

    /// Those of the parent's goal, and of the turns that its caller gave.
    pub(super) fn with_attachments_of(mut self, parent: &RunContext) -> Result<Self> {
        let (journal, mut rows) = (&parent.journal, parent.journal.rows());
        rows.retain(|it| it.kind == EventType::AttachmentStored && it.call == 0);
        for line in journal::originals(&journal.run_id, &rows, &journal.redactor)? {
            if let Record::AttachmentStored(attachment) = line.record()? {
                self.attachments.push(attachment);
            }
        }
        Ok(self)
    }
}

impl Start {
    /// Turns the first record that a delegate would have by itself into a child's. Its `parent` has only the tiers so far.
    pub(super) fn under(
        mut self,
        (run, parent): (&RunContext, &Self),
        child: &Delegated,
        goal: &str,
    ) -> Result<Self> {
        let (journal, id, handoff) = (&run.journal, &run.journal.run_id, child.handoff);
        let with_hand_back = |tools: Vec<_>| {
            tools.into_iter().chain(handoff.then(|| HAND_BACK.to_owned())).collect()
        };
        let only_tools = parent.identity.only_tools.clone().map(with_hand_back);
        self.identity = Identity {
            scopes: self
                .identity
                .scopes
                .into_iter()
                .filter(|it| parent.identity.scopes.contains(it))
                .collect(),
            is_call: false,
            is_chat: parent.identity.is_chat || parent.identity.is_call,
            task_passes: parent.identity.has_passing_task(Some(id)),
            only_tools,
            ..parent.identity.clone()
        };
        self.tools =
            self.tools.iter().filter(|it| self.identity.may_call(&it.name)).cloned().collect();

        let mut tiers = self.parent.take().unwrap_or_default();
        if run.outside()?.own_writes != OwnWrites::Allowed {
            tiers.writes.clear();
        }
        let path =
            parent.parent.iter().flat_map(|it| &it.path).chain([&child.tool]).cloned().collect();
        self.parent = Some(Box::new(Parent {
            run_id: id.clone(),
            root: parent.root(id).to_owned(),
            path,
            handoff,
            converses: handoff && parent.converses(),
            users_words: parent.users_words().map(str::to_owned),
            is_told_by_its_user: parent.is_told_by_its_user(),
            plan_scope: parent.plan_scope(id),
            ..*tiers
        }));
        (self.brief, self.labels, self.eval_case) =
            (parent.brief.clone(), parent.labels.clone(), parent.eval_case.clone());
        self.untrusted = journal.taint.is_set();
        self.unvetted |= journal.taint.is_unvetted();

        goal.clone_into(&mut self.goal);
        if handoff {
            if goal != parent.goal {
                self.goal = format!(
                    "{}\n\nA note from the agent that handed this over: {goal}",
                    parent.goal
                );
            }
            (self.history, self.attachments) = (parent.history.clone(), parent.attachments.clone());
            self.output_schema = parent.output_schema.clone().or(self.output_schema);
        }

        let (limits, budget) = (&mut self.limits, &journal.budget);
        let tokens_left = budget.limits.max_tokens.saturating_sub(budget.used().tokens.total());
        let time_left = budget
            .charge(Duration::ZERO)
            .unwrap_or_else(|_| Instant::now())
            .saturating_duration_since(Instant::now());
        limits.max_tokens = limits.max_tokens.min(tokens_left);
        limits.timeout_s.0 = limits.timeout_s.0.min(time_left.max(Duration::from_millis(1)));
        Ok(self)
    }
}
