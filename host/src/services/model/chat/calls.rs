//! Puts a reply's tool calls together from the pieces of a stream, however the server numbers them.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::merge::merge;
use crate::services::model::protocol::Object;

#[derive(Default)]
pub struct Calls(Vec<PartialCall>);

/// A piece, or the sum of some.
#[derive(Default)]
struct PartialCall {
    index: Option<String>,
    id: String,
    name: String,
    arguments: String,
    /// The last piece of `arguments` that was not empty.
    last_piece: String,
    rest: Object,
}

fn is_whole(arguments: &str) -> bool {
    arguments.trim_end().ends_with('}') && serde_json::from_str::<IgnoredAny>(arguments).is_ok()
}

impl PartialCall {
    fn read(mut rest: Object) -> Self {
        let text = |value: Option<Value>| match value? {
            Value::Null => None,
            Value::String(text) => Some(text),
            other => Some(other.to_string()),
        };
        let mut of_function =
            |key| text(rest.get_mut("function")?.as_object_mut()?.shift_remove(key));
        let [name, arguments] =
            ["name", "arguments"].map(|key| of_function(key).unwrap_or_default());
        let (index, id) =
            (text(rest.shift_remove("index")), text(rest.shift_remove("id")).unwrap_or_default());
        Self { index, id, name, last_piece: arguments.clone(), arguments, rest }
    }

    /// Whether a piece that has a name, and that this is the best match for, belongs to another call.
    fn is_followed_by(&self, piece: &Self) -> bool {
        let (has_ids, same_id) = (!self.id.is_empty() && !piece.id.is_empty(), self.id == piece.id);
        let has_other_index =
            self.index.is_some() && piece.index.is_some() && self.index != piece.index;
        let starts_afresh =
            piece.arguments.trim().is_empty() || piece.arguments.trim_start().starts_with('{');
        let has_first_arguments = piece.name == self.name
            && self.arguments.is_empty()
            && !piece.arguments.is_empty()
            && !is_whole(&piece.arguments);
        if self.name.is_empty() || has_first_arguments {
            has_other_index
        } else if has_other_index || (has_ids && !same_id) {
            starts_afresh
        } else if has_ids || !self.id.is_empty() {
            // A server may repeat the name, or the whole call, in a last piece.
            let is_another = piece.name != self.name
                || (is_whole(&piece.arguments)
                    && piece.arguments != self.arguments
                    && self.arguments != "{}");
            is_whole(&self.arguments) && starts_afresh && is_another
        } else {
            let repeats_the_name =
                self.index.is_some() && piece.name == self.name && piece.arguments.is_empty();
            is_whole(&self.arguments) && starts_afresh && !repeats_the_name
        }
    }

    fn add(&mut self, piece: Self) {
        if self.id.is_empty() {
            self.id = piece.id;
        }
        self.index = self.index.take().or(piece.index);
        // A name comes once, again and again, or in pieces.
        if piece.name.starts_with(&self.name) {
            self.name = piece.name;
        } else {
            self.name.push_str(&piece.name);
        }
        if !piece.arguments.is_empty() {
            // Some servers send `{}` before the real ones, all of them so far in each piece, or all again at the end.
            let is_all_so_far = self.last_piece == self.arguments
                && piece.arguments.starts_with(&self.arguments)
                && (self.arguments.len() > 2 || piece.arguments.len() > self.arguments.len())
                && !self.arguments.trim_end().ends_with([':', '[']);
            let starts_afresh = piece.arguments.trim_start().starts_with('{');
            if starts_afresh && is_whole(&self.arguments) {
                if piece.arguments == "{}" {
                    return merge(&mut self.rest, piece.rest);
                }
                self.arguments.clear();
            } else if is_all_so_far {
                self.arguments.clear();
            }
            self.arguments.push_str(&piece.arguments);
            self.last_piece = piece.arguments;
        }
        merge(&mut self.rest, piece.rest);
    }
}

impl Calls {
    pub fn add(&mut self, piece: Object) {
        let piece = PartialCall::read(piece);
        let last_with = |fits: &dyn Fn(&PartialCall) -> bool| self.0.iter().rposition(fits);
        let same_id = |call: &PartialCall| !piece.id.is_empty() && call.id == piece.id;
        let same_index = |call: &PartialCall| piece.index.is_some() && call.index == piece.index;
        // A new index starts a call only with an id or a name. Some servers count the pieces.
        let is_new = piece.index.is_some() && !(piece.id.is_empty() && piece.name.is_empty());
        let open = last_with(&|call| same_id(call) && same_index(call))
            .or_else(|| last_with(&same_id))
            .or_else(|| last_with(&same_index))
            .or_else(|| self.0.len().checked_sub(1).filter(|_| !is_new));
        match open.map(|place| &mut self.0[place]) {
            Some(call) if piece.name.is_empty() && !call.ends_before(&piece) => {
                if call.would_lose_its_arguments_to(&piece) {
                    let (name, index) = (call.name.clone(), call.index.clone());
                    self.0.push(PartialCall { index, name, ..piece });
                } else {
                    call.add(piece);
                }
            }
            Some(call) if !piece.name.is_empty() && !call.is_followed_by(&piece) => call.add(piece),
            _ => self.0.push(piece),
        }
    }

    pub fn into_json(self) -> Value {
        let calls =
            self.0.into_iter().filter(|call| !(call.name.is_empty() && call.arguments.is_empty()));
        calls.map(|PartialCall { id, name, arguments, mut rest, .. }| {
            let own = serde_json::json!({ "id": id, "function": { "name": name, "arguments": arguments } });
            merge(&mut rest, own.as_object().cloned().unwrap_or_default());
            rest
        })
        .collect()
    }
}

impl PartialCall {
    fn would_lose_its_arguments_to(&self, piece: &Self) -> bool {
        let parsed = |call: &Self| call.arguments.parse::<Value>().ok();
        piece.arguments.trim_start().starts_with('{')
            && is_whole(&self.arguments)
            && ![self, piece]
                .iter()
                .any(|it| parsed(it).is_some_and(|it| it == Value::Object(Object::new())))
            && parsed(self) != parsed(piece)
    }

    /// Whether a piece with no name starts another call, whose name is yet to come.
    fn ends_before(&self, piece: &Self) -> bool {
        let has_other_id = !piece.id.is_empty() && !self.id.is_empty() && piece.id != self.id;
        let has_other_index =
            piece.index.is_some() && self.index.is_some() && piece.index != self.index;
        (has_other_id || has_other_index)
            && is_whole(&self.arguments)
            && self.arguments != "{}"
            && (has_other_id && piece.arguments.is_empty()
                || piece.arguments.trim_start().starts_with('{'))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// Each piece is its index, id, name and arguments, with `|` between them. An empty one is left out.
    fn assembled<S: AsRef<str>>(pieces: impl IntoIterator<Item = S>) -> Vec<String> {
        let mut calls = Calls::default();
        for piece in pieces {
            let parts: Vec<_> =
                piece.as_ref().splitn(4, '|').map(|it| (!it.is_empty()).then_some(it)).collect();
            let index = parts[0].map(|it| it.parse::<u32>().unwrap());
            let piece = json!({ "index": index, "id": parts[1], "function": { "name": parts[2], "arguments": parts[3] } });
            calls.add(piece.as_object().unwrap().clone());
        }
        let show = |call: &Value| {
            ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap()).concat()
        };
        calls.into_json().as_array().unwrap().iter().map(show).collect()
    }

    #[test]
    fn pieces_of_one_call_are_joined() {
        for pieces in [
            &[r"0|x|look|", r#"0|y||{"a":"#, "0|z||1}"][..],
            &[r#"0|x|look|{"a":"#, "|||1}"],
            &[r#"0|x|look|{"a":"#, "1|||1}"],
            &[r#"0|x|look|{"a":"#, "1|x||1}"],
            &["0|x|lo|", "0||ok|", r#"0|||{"a":1}"#],
            &["0|x||", r#"0||look|{"a":1}"#],
            &[r#"0|x|look|{"a":"#, "0|x|look|1}", "0|x|look|"],
            &[r#"0|x|look|{"a":"#, "0|y|look|1}"],
            &["0|x|look|{}", r#"0|||{"a""#, "0|||:1}"],
            &[r#"0|x|look|{"a":1}"#, "0|||{}"],
            &[r#"0|x|look|{"a""#, r#"0|||{"a":1"#, r#"0|||{"a":1}"#],
            &[r#"0|x|look|{"a":"#, "0|||1}", r#"0|x|look|{"a":1}"#],
            &[r#"0|x|look|{"a":1}"#, "1|||"],
            &["0|x|look|", r#"0|y|look|{"a":"#, "0|z|look|1}"],
            &[r#"0|x|look|{"a":1}"#, r#"0|||{"a":1}"#],
        ] {
            assert_eq!(assembled(pieces), [r#"look{"a":1}"#], "{pieces:?}");
        }
    }

    #[test]
    fn calls_are_told_apart_by_index_by_id_or_by_name() {
        for pieces in [
            ["0|x|a|{", "1|y|b|{", "0|||}", "1|||}"],
            ["0|x|a|{", "1|x|b|{", "0|x||}", "1|x||}"],
            ["0|x|a|{", "0|||}", "0|y|b|{", "0|||}"],
            ["0||a|{", "0|||}", "0||b|{", "0|||}"],
            ["0|x|a|{", "0|||}", "0|x|b|{", "0|||}"],
            ["||a|{", "|||}", "||b|{", "|||}"],
            ["|x|a|{", "|y|b|{", "|x||}", "|y||}"],
            ["0|x|a|{", "0|y|b|{", "0|x||}", "0|y||}"],
        ] {
            assert_eq!(assembled(pieces), ["a{}", "b{}"], "{pieces:?}");
        }
        for pieces in [
            &[r#"0||a|{"n":1}"#, r#"0||a|{"n":2}"#][..],
            &[r#"0||a|{"n":1}"#, r#"0|||{"n":2}"#],
            &["0|x|a|", r#"0|||{"n":1}"#, "0|x|a|", r#"0|||{"n""#, "0|||:2}"],
        ] {
            assert_eq!(assembled(pieces), [r#"a{"n":1}"#, r#"a{"n":2}"#], "{pieces:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_stream_that_keeps_to_the_protocol_comes_out_whole_however_it_is_cut(
            arguments in r#"\{"a": ?(\{\}|\{"a":\{"a":\{\}\}\}|\[\{"a":\[\{\},\{\}\]\}\]|"\{\}\{")\}"#,
            sizes in prop::collection::vec(1_usize..8, 32),
        ) {
            let (mut rest, mut pieces) = (arguments.as_str(), vec!["0|x|look|".to_owned()]);
            for size in sizes {
                let piece;
                (piece, rest) = rest.split_at(size.min(rest.len()));
                pieces.push(format!("0|||{piece}"));
            }
            prop_assert_eq!(assembled(pieces), [format!("look{arguments}")]);
        }
    }
}
