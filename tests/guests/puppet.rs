//! An agent with every import. Its goal is a JSON list of orders. It obeys them in turn, and then
//! answers with a JSON list of what it saw.

use std::cell::RefCell;
use std::collections::VecDeque;

use bulkhead::agent::types::{Entry, Scope, Tier, WriteError};
use bulkhead::agent::{
    event_sink, model, read_episodic, read_memory, read_semantic, read_working, write_episodic,
    write_memory, write_semantic, write_working,
};
use exports::bulkhead::agent::agent::{Call, Context, Decision, Guest, Stop, StopReason};
use serde_json::{Value, json};
use test_guests::{number, text};

wit_bindgen::generate!({
    path: "../../wit",
    inline: "package test:puppet; world puppet {
        include bulkhead:agent/is-agent@0.2.0;
        include bulkhead:agent/all-imports@0.2.0;
    }",
    world: "test:puppet/puppet",
    generate_all,
});

thread_local! {
    static ORDERS: RefCell<VecDeque<Value>> = RefCell::default();
    static SEEN: RefCell<Vec<Value>> = RefCell::default();
}

struct Puppet;
export!(Puppet);

impl Guest for Puppet {
    fn decide(context: Context) -> Decision {
        if context.step == 1 {
            ORDERS.set(serde_json::from_str(&context.goal).expect("the goal is a list of orders"));
        }
        for seen in &context.observations {
            let status = format!("{:?}", seen.status).replace("Status::", "").to_lowercase();
            SEEN.with_borrow_mut(|log| log.push(json!({ status: seen.content })));
        }
        while let Some(order) = ORDERS.with_borrow_mut(VecDeque::pop_front) {
            if order[0] == "times" {
                let copies = std::iter::repeat_n(order[2].clone(), number(&order[1]));
                ORDERS.with_borrow_mut(|orders| copies.for_each(|copy| orders.push_front(copy)));
            } else if let Some(decision) = decision(&order) {
                return decision;
            } else {
                let seen = obey(&order, &context);
                SEEN.with_borrow_mut(|log| log.push(seen));
            }
        }
        Decision::Answer(Value::from(SEEN.take()).to_string())
    }
}

fn decision(order: &Value) -> Option<Decision> {
    Some(match order[0].as_str()? {
        "answer" => Decision::Answer(text(&order[1])),
        "ask" => Decision::Ask(text(&order[1])),
        "stop" => Decision::Stop(Stop { reason: StopReason::Refused, why: text(&order[1]) }),
        // ["call", tool, arguments, tool, arguments, ...]. A string is passed on as raw text.
        "call" => Decision::Call(
            order.as_array()?[1..]
                .chunks(2)
                .map(|pair| Call {
                    tool: text(&pair[0]),
                    arguments: pair[1].as_str().map_or_else(|| pair[1].to_string(), str::to_owned),
                })
                .collect(),
        ),
        _ => return None,
    })
}

fn obey(order: &Value, context: &Context) -> Value {
    match order[0].as_str().expect("an order starts with its name") {
        "packet-memory" => texts(context.memory.clone()),
        "history" => {
            let turn = |turn: &exports::bulkhead::agent::agent::Turn| {
                let results: Value = turn.calls.iter().map(|call| call.content.as_str()).collect();
                json!([turn.goal.len(), results, turn.stop_reason])
            };
            context.history.iter().map(turn).collect()
        }
        "search" => {
            let search = match text(&order[1]).as_str() {
                "working" => read_working::search,
                "episodic" => read_episodic::search,
                "semantic" => read_semantic::search,
                _ => read_memory::search,
            };
            texts(search(&text(&order[2]), u32::MAX))
        }
        "get" => {
            let get = match text(&order[1]).as_str() {
                "working" => read_working::get,
                "episodic" => read_episodic::get,
                "semantic" => read_semantic::get,
                _ => read_memory::get,
            };
            json!(get(&text(&order[2])).map(|entry| entry.text))
        }
        "write" => {
            written(write_memory::write(tier(&order[1]), scope(&order[2]), &text(&order[3])))
        }
        "write-tier" => written(match tier(&order[1]) {
            Tier::Working => write_working::write(&text(&order[3])),
            Tier::Episodic => write_episodic::write(scope(&order[2]), &text(&order[3])),
            Tier::Semantic => write_semantic::write(scope(&order[2]), &text(&order[3])),
        }),
        "emit" => {
            let custom =
                event_sink::CustomEvent { name: text(&order[1]), payload: Some(text(&order[2])) };
            event_sink::emit(&event_sink::Event::Custom(custom), "told to");
            Value::Null
        }
        // All of the host's own words go into the chat.
        "model-on-packet" => {
            let told = format!("{} {}", context.state_summary, SEEN.with_borrow(|it| json!(it)));
            obey(&json!(["model", told]), context);
            json!(context.state_summary)
        }
        "model-with" => {
            let chat =
                [model::Message::User("Look.".into()), model::Message::Attachment(text(&order[1]))];
            json!(model::complete(&chat, &[]).is_ok())
        }
        "model" => match model::complete(&[model::Message::User(text(&order[1]))], &[]) {
            Ok(reply) => json!(reply.message.content),
            Err(error) => json!({ "error": error.to_string() }),
        },
        _ => test_guests::obey(order),
    }
}

fn texts(entries: Vec<Entry>) -> Value {
    entries.into_iter().map(|entry| entry.text).collect()
}

fn written(result: Result<String, WriteError>) -> Value {
    result.map_or_else(|error| json!({ "error": error.to_string() }), |id| json!({ "id": id }))
}

fn tier(name: &Value) -> Tier {
    match text(name).as_str() {
        "working" => Tier::Working,
        "episodic" => Tier::Episodic,
        _ => Tier::Semantic,
    }
}

fn scope(name: &Value) -> Scope {
    match text(name).as_str() {
        "task" => Scope::Task,
        "user" => Scope::User,
        _ => Scope::Project,
    }
}
