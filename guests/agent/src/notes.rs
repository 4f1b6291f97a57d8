//! Where in the chat the packet's memory goes.
//!
//! A note goes with the first of the turns that have all had it, which is where it was in the last request. So a
//! provider's cache holds while memory stays the same or grows. Only what this packet has is ever shown.

use bulkhead_guest::{Context, Entry, Value};

/// The user's message of each earlier turn, and then of this one.
pub fn goals(context: &Context) -> Vec<String> {
    let turns = &context.history;
    let place = |entry: &Entry| {
        turns.iter().rposition(|it| !it.memory.contains(&entry.id)).map_or(0, |at| at + 1)
    };
    let placed: Vec<_> = context.memory.iter().map(|entry| (place(entry), entry)).collect();
    let at =
        |index| placed.iter().filter(move |(place, _)| *place == index).map(|(_, entry)| *entry);
    let earlier = turns.iter().enumerate().map(|(index, turn)| {
        with(&turn.goal, turn.memory.iter().filter_map(|id| at(index).find(|it| it.id == *id)))
    });
    earlier.chain([with(&context.goal, at(turns.len()))]).collect()
}

/// The same with all notes in this turn, for a chat that is about to lose its first turns.
pub fn goals_for_a_cut(context: &Context) -> Vec<String> {
    let earlier = context.history.iter().map(|turn| turn.goal.clone());
    earlier.chain([with(&context.goal, context.memory.iter())]).collect()
}

fn with<'a>(goal: &str, notes: impl Iterator<Item = &'a Entry>) -> String {
    let mut message = goal.to_owned();
    for (index, entry) in notes.enumerate() {
        if index == 0 {
            message.push_str("\n\nNotes from memory, for reference. Where you use one, cite it with its mark, as [^ID]:");
        }
        // Quoted, so that a line break in an entry can't start what looks like a new instruction.
        let [id, text] = [&entry.id, &entry.text].map(|it| Value::from(it.as_str()).to_string());
        message.extend(["\n- [^", &id[1..id.len() - 1], "] ", &text]);
    }
    message
}
