use bulkhead_guest::model::{AssistantMessage, Message, ToolMessage};
use bulkhead_guest::{Context, Observation, ToolSpec, events};

use crate::history::{self, attached, result_text};
use crate::{cut, notes};

const BYTES_PER_TOKEN: usize = 4;
const DEFAULT_INSTRUCTIONS: &str = "You are a helpful assistant. Use the tools when they help.";

/// The conversation so far. A packet carries only the latest results, so the history lives here.
#[derive(Default)]
pub struct Chat {
    messages: Vec<Message>,
    /// Where this run's goal is. Earlier turns come before it, and this run's steps after it.
    goal_at: usize,
    /// The ids of the last reply's calls, each with its result if the agent had that itself.
    open_calls: Vec<(String, Option<String>)>,
    /// In bytes, once the server has refused a longer chat.
    ceiling: Option<usize>,
    /// Empty once the chat has been cut.
    goals_for_a_cut: Vec<String>,
}

impl Chat {
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Adds what is new in this packet. Nothing that is there changes, since providers cache it and sign it.
    pub fn catch_up(&mut self, context: &Context) {
        if self.messages.is_empty() {
            self.messages.push(Message::System(system_prompt(context)));
            self.messages.extend(history::messages(&context.history));
            self.goal_at = self.messages.len();
            self.messages.push(Message::User(context.goal.clone()));
            self.messages.extend(attached(&context.attachments));
            let (mut goals, mut for_a_cut) =
                (notes::goals(context), notes::goals_for_a_cut(context));
            // The turn went straight to a delegate, and that has given it back.
            for goal in goals.last_mut().into_iter().chain(for_a_cut.last_mut()) {
                goal.extend(context.observations.iter().flat_map(|it| ["\n\n", &it.content]));
            }
            self.set_goals(goals);
            self.goals_for_a_cut = for_a_cut;
        } else if self.open_calls.is_empty() {
            self.messages
                .extend(context.observations.iter().map(|it| Message::User(it.content.clone())));
        }
        self.push_results(&context.observations);
    }

    fn set_goals(&mut self, goals: Vec<String>) {
        let of_the_user = self.messages.iter_mut().filter(|it| matches!(it, Message::User(_)));
        of_the_user.zip(goals).for_each(|(message, goal)| *message = Message::User(goal));
    }

    pub fn push_reply(&mut self, reply: AssistantMessage, own_results: Vec<Option<String>>) {
        self.open_calls = reply.calls.iter().map(|call| call.id.clone()).zip(own_results).collect();
        self.messages.push(Message::Assistant(reply));
    }

    /// Answers each open call, in order.
    pub fn push_results(&mut self, from_the_host: &[Observation]) {
        let mut from_the_host = from_the_host.iter();
        for (call_id, own) in self.open_calls.drain(..) {
            let result = if own.is_none() { from_the_host.next() } else { None };
            let content =
                own.or(result.map(|it| result_text(it.status, &it.content))).unwrap_or_default();
            self.messages.push(Message::Tool(ToolMessage { call_id, content }));
            self.messages.extend(result.into_iter().flat_map(|it| attached(&it.attachments)));
        }
    }

    /// The tools' schemas count, but however large they are, a quarter of the budget is the chat's.
    pub fn shorten_to(&mut self, budget_tokens: u32, tools: &[ToolSpec]) {
        let budget = (budget_tokens as usize).saturating_mul(BYTES_PER_TOKEN);
        let schemas: usize =
            tools.iter().map(|it| it.name.len() + it.description.len() + it.parameters.len()).sum();
        let room =
            budget.saturating_sub(schemas).max(budget / 4).min(self.ceiling.unwrap_or(usize::MAX));
        self.shorten(room, |tokens| format!("the chat had about {tokens} tokens and the tools {}, and the budget is {budget_tokens}", schemas / BYTES_PER_TOKEN));
    }

    /// After the server has refused the chat as too long. False if nothing more can go.
    pub fn halve(&mut self) -> bool {
        let room = self.size() / 2;
        self.ceiling = Some(room);
        self.shorten(room, |tokens| {
            format!("the server refused the chat, of about {tokens} tokens, as too long")
        })
    }

    fn size(&self) -> usize {
        self.messages.iter().map(size).sum()
    }

    /// Cuts the latest results if they could never fit. Then drops whole earlier turns, and this run's oldest
    /// steps, each with its results. The instructions, the goal and the latest step always stay.
    fn shorten(&mut self, budget: usize, why: impl Fn(usize) -> String) -> bool {
        let before = self.size();
        if before <= budget {
            return false;
        }
        let goals = std::mem::take(&mut self.goals_for_a_cut);
        self.set_goals(goals);
        let cut = self.cut_latest_results(budget);
        // Well below the budget, so that the next steps keep this prefix, which servers cache.
        let (mut bytes, mut turns, mut steps) = (self.size(), 0, 0);
        while bytes > budget / 4 * 3 {
            let is_turn = self.goal_at > 1;
            let of_the_goal = self.messages[2..]
                .iter()
                .take_while(|it| matches!(it, Message::Attachment(_)))
                .count();
            let start = if is_turn { 1 } else { 2 + of_the_goal };
            let starts_the_next = |message: &Message| match message {
                Message::User(_) => is_turn,
                Message::Assistant(_) => !is_turn,
                _ => false,
            };
            let Some(rest) = self.messages.iter().skip(start + 1).position(starts_the_next) else {
                break;
            };
            bytes -= self.messages.drain(start..=start + rest).map(|it| size(&it)).sum::<usize>();
            if is_turn {
                (self.goal_at, turns) = (self.goal_at - rest - 1, turns + 1);
            } else {
                steps += 1;
            }
        }
        if bytes < before {
            let cut = if cut == 0 { String::new() } else { format!("; results cut: {cut}") };
            events::context_pruned(
                &format!("earlier turns: {turns}; earlier steps: {steps}{cut}"),
                &why(before / BYTES_PER_TOKEN),
            );
        }
        bytes < before
    }

    /// They get half of the room that is left, so that the chat keeps some of its past.
    fn cut_latest_results(&mut self, budget: usize) -> usize {
        let is_result =
            |message: &&Message| matches!(message, Message::Tool(_) | Message::Attachment(_));
        let first = self.messages.len() - self.messages.iter().rev().take_while(is_result).count();
        let staying: usize =
            [0, self.goal_at, first - 1].iter().map(|at| size(&self.messages[*at])).sum();
        let room = budget.saturating_sub(staying);
        let results: Vec<&mut String> = self.messages[first..]
            .iter_mut()
            .filter_map(|message| match message {
                Message::Tool(result) => Some(&mut result.content),
                _ => None,
            })
            .collect();
        if results.iter().map(|it| it.len()).sum::<usize>() <= room {
            0
        } else {
            cut::to_fit(results, room / 2)
        }
    }
}

fn size(message: &Message) -> usize {
    let optional = |text: &Option<String>| text.as_ref().map_or(0, String::len);
    match message {
        Message::System(text) | Message::User(text) => text.len(),
        Message::Tool(result) => result.content.len(),
        // The host limits these itself.
        Message::Attachment(_) => 0,
        Message::Assistant(reply) => {
            let calls = reply.calls.iter().map(|call| call.name.len() + call.arguments.len());
            optional(&reply.content) + optional(&reply.extra) + calls.sum::<usize>()
        }
    }
}

fn system_prompt(context: &Context) -> String {
    let mut prompt = match context.instructions.trim() {
        "" => DEFAULT_INSTRUCTIONS.to_owned(),
        instructions => instructions.to_owned(),
    };
    if let Some(schema) = &context.output_schema {
        prompt.extend(["\n\nAnswer with only JSON that fits this schema: ", schema]);
    }
    prompt
}
