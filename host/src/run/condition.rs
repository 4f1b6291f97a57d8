//! A policy rule's condition: a JSON Schema over a call's arguments.
//!
//! JSON Schema passes what it does not apply to: `maximum` holds for a text, and for a value that is
//! not there. Here, each value that the condition speaks of must be there, and of a fitting type.

use std::mem::discriminant;

use serde_json::Value;

use crate::base::names;
use crate::services::tool::Schema;

/// Each keyword that a condition may have, and the type of value that it applies to. An unknown one
/// is an error, since a misspelt `maximum` would hold for every amount.
const KEYWORDS: &[(&str, Option<&str>)] = &[
    ("properties", Some("object")),
    ("required", Some("object")),
    ("items", Some("array")),
    ("contains", Some("array")),
    ("minItems", Some("array")),
    ("maxItems", Some("array")),
    ("minimum", Some("number")),
    ("maximum", Some("number")),
    ("exclusiveMinimum", Some("number")),
    ("exclusiveMaximum", Some("number")),
    ("multipleOf", Some("number")),
    ("pattern", Some("string")),
    ("minLength", Some("string")),
    ("maxLength", Some("string")),
    ("type", None),
    ("const", None),
    ("enum", None),
    ("allOf", None),
    ("anyOf", None),
    ("oneOf", None),
    ("not", None),
    ("description", None),
];

pub struct Condition {
    pub source: Value,
    schema: Schema,
}

impl Condition {
    /// `parameters` is the tool's own schema.
    pub fn new(source: &Value, parameters: &Value) -> Result<Self, String> {
        if !source.is_object() {
            return Err(
                "it must be a JSON Schema, such as `{ properties = { amount = { maximum = 50 } } }`".to_owned()
            );
        }
        let schema = Schema::that_never_gives_up(source)?;
        check(source, parameters)?;
        Ok(Self { source: source.clone(), schema })
    }

    /// None where a value that it speaks of is missing or ill-typed.
    pub fn holds(&self, arguments: &Value) -> Option<bool> {
        applies(&self.source, arguments).then(|| self.schema.fits(arguments))?
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn check(condition: &Value, parameters: &Value) -> Result<(), String> {
    let keywords = condition.as_object().filter(|it| !it.is_empty());
    for (keyword, inner) in keywords.ok_or("each part of it must be a table with a keyword")? {
        match keyword.as_str() {
            "properties" => {
                for (name, inner) in inner.as_object().into_iter().flatten() {
                    check(inner, declared(name, parameters)?)?;
                }
            }
            "required" => {
                let mut names = list(inner).iter().filter_map(Value::as_str);
                names.try_for_each(|name| declared(name, parameters).map(drop))?;
            }
            "items" | "contains" => check(inner, &parameters["items"])?,
            "allOf" | "anyOf" | "oneOf" | "not" => {
                list(inner).iter().try_for_each(|it| check(it, parameters))?;
            }
            _ if KEYWORDS.iter().any(|(known, _)| known == keyword) => {}
            _ if parameters["properties"].get(keyword).is_some() => {
                return Err(format!("`{keyword}` is an argument, so put it under `properties`"));
            }
            _ => {
                let fix = names::suggest(keyword, KEYWORDS.iter().map(|(known, _)| *known));
                return Err(format!(
                    "`{keyword}` is not a keyword that a condition can have. {fix}"
                ));
            }
        }
    }
    Ok(())
}

fn declared<'a>(name: &str, parameters: &'a Value) -> Result<&'a Value, String> {
    let properties = &parameters["properties"];
    if properties.is_object() && properties.get(name).is_none() {
        let fix = names::suggest(name, Schema::properties(parameters));
        return Err(format!("`{name}` is not an argument of the tool. {fix}"));
    }
    Ok(&properties[name])
}

/// None also where another spelling of the name could be taken in its place.
fn field<'a>(value: &'a Value, name: &str) -> Option<&'a Value> {
    let spellings = value.as_object()?.keys().filter(|key| names::are_alike(key, name));
    value.get(name).filter(|_| spellings.count() == 1)
}

fn is_of_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number"
                || (name == "integer" && number.as_f64().is_some_and(|it| it.fract() == 0.0))
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn applies(condition: &Value, value: &Value) -> bool {
    condition.as_object().into_iter().flatten().all(|(keyword, inner)| {
        let needed =
            KEYWORDS.iter().find(|(known, _)| known == keyword).and_then(|(_, needed)| *needed);
        needed.is_none_or(|name| is_of_type(value, name))
            && match keyword.as_str() {
                "properties" => inner.as_object().into_iter().flatten().all(|(name, inner)| {
                    field(value, name).is_some_and(|value| applies(inner, value))
                }),
                "required" => list(inner)
                    .iter()
                    .filter_map(Value::as_str)
                    .all(|name| field(value, name).is_some()),
                "items" | "contains" => list(value).iter().all(|item| applies(inner, item)),
                "allOf" | "anyOf" | "oneOf" | "not" => {
                    list(inner).iter().all(|it| applies(it, value))
                }
                "type" => {
                    list(inner).iter().filter_map(Value::as_str).any(|name| is_of_type(value, name))
                }
                "const" => discriminant(inner) == discriminant(value),
                "enum" => list(inner).iter().any(|it| discriminant(it) == discriminant(value)),
                _ => true,
            }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_missing_or_ill_typed_value_gets_no_answer_however_the_condition_is_put() {
        let of_amount = |rule: Value| json!({ "properties": { "amount": rule } });
        for (source, holds_for_ten) in [
            (of_amount(json!({ "maximum": 50 })), true),
            (of_amount(json!({ "exclusiveMinimum": 50 })), false),
            (of_amount(json!({ "not": { "minimum": 51 } })), true),
            (of_amount(json!({ "enum": [10, 20] })), true),
            (json!({ "not": of_amount(json!({ "type": "integer", "minimum": 51 })) }), true),
        ] {
            let condition = Condition::new(&source, &json!({})).unwrap();
            assert_eq!(condition.holds(&json!({ "amount": 10 })), Some(holds_for_ten), "{source}");
            assert_eq!(
                condition.holds(&json!({ "amount": 500 })),
                Some(!holds_for_ten),
                "{source}"
            );
            for odd in [
                json!({}),
                json!({ "amount": "500" }),
                json!({ "amount": null }),
                json!({ "amount": 10, "Amount": 500 }),
                json!({ "amount": [500] }),
                json!([]),
            ] {
                assert_eq!(condition.holds(&odd), None, "{source} of {odd}");
            }
        }
    }

    #[test]
    fn a_condition_that_could_fail_to_hold_by_mistake_is_refused() {
        let parameters = json!({ "properties": { "to": {} } });
        let with_pattern = |pattern| json!({ "properties": { "to": { "pattern": pattern } } });
        assert!(Condition::new(&with_pattern(r"^\w+@example\.com$"), &parameters).is_ok());
        for source in
            [with_pattern("@(?!example)"), with_pattern(r"(.)\1"), json!({ "required": ["too"] })]
        {
            assert!(Condition::new(&source, &parameters).is_err(), "{source}");
        }
    }
}
