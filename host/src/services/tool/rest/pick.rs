//! Keeping only some fields of a JSON result. What is kept stays as it was written, so no number is rounded.

use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

/// Each list in a list is read once more.
const MAX_DEPTH: usize = 16;

/// Each key with what to keep of its value. One with no keys keeps all.
#[derive(Default)]
pub struct Pick(Vec<(String, Self)>);

impl Pick {
    pub fn new(paths: &[String]) -> Result<Self, String> {
        if paths.is_empty() || paths.iter().any(|it| it.split('.').any(str::is_empty)) {
            return Err(
                "`pick` takes a list of fields, such as [\"id\", \"lines.amount\"]".to_owned()
            );
        }
        let mut pick = Self::default();
        for path in paths {
            pick.add(path);
        }
        Ok(pick)
    }

    fn add(&mut self, path: &str) {
        let (key, rest) = path.split_once('.').unzip();
        let key = key.unwrap_or(path);
        let known = self.0.iter().position(|it| it.0 == key);
        let index = known.unwrap_or_else(|| {
            self.0.push((key.to_owned(), Self::default()));
            self.0.len() - 1
        });
        let inner = &mut self.0[index].1;
        match rest {
            Some(_) if known.is_some() && inner.0.is_empty() => {}
            Some(rest) => inner.add(rest),
            None => inner.0.clear(),
        }
    }

    /// A text that is not JSON stays whole.
    pub fn apply(&self, text: String) -> String {
        serde_json::from_str(&text).map(|json| self.of(json, 0)).unwrap_or(text)
    }

    fn of(&self, json: &RawValue, depth: usize) -> String {
        let (text, depth) = (json.get(), depth + 1);
        if self.0.is_empty() || !text.starts_with(['[', '{']) {
            text.to_owned()
        } else if let Ok(fields) = serde_json::from_str::<HashMap<String, &RawValue>>(text) {
            let field = |(key, inner): &(String, Self)| {
                Some(format!("{}:{}", Value::from(key.as_str()), inner.of(fields.get(key)?, depth)))
            };
            format!("{{{}}}", self.0.iter().filter_map(field).collect::<Vec<_>>().join(","))
        } else if let (Ok(items), ..MAX_DEPTH) =
            (serde_json::from_str::<Vec<&RawValue>>(text), depth)
        {
            format!("[{}]", items.iter().map(|it| self.of(it, depth)).collect::<Vec<_>>().join(","))
        } else {
            "null".to_owned()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_named_fields_stay_as_they_were_written() {
        let body = r#"{"id": 12345678901234567890123, "secret": 1, "owner": {"a": 1, "b": 2},
            "lines": [{"amount": 1.10, "note": "x"}, "l_2", [{"amount": 2}]]}"#;
        for (paths, expected) in [
            (&["id", "gone"][..], r#"{"id":12345678901234567890123}"#),
            (&["lines.amount"], r#"{"lines":[{"amount":1.10},"l_2",[{"amount":2}]]}"#),
            (&["owner.a", "owner"], r#"{"owner":{"a": 1, "b": 2}}"#),
            (&["owner", "owner.a"], r#"{"owner":{"a": 1, "b": 2}}"#),
        ] {
            let pick =
                Pick::new(&paths.iter().map(|it| (*it).to_owned()).collect::<Vec<_>>()).unwrap();
            assert_eq!(pick.apply(body.to_owned()), expected);
            assert_eq!(pick.apply("plain".to_owned()), "plain");
            assert!(pick.apply("[".repeat(100_000) + &"]".repeat(100_000)).contains("null"));
        }
    }
}
