//! Giving a tool its numbers in the form that its schema means.
//!
//! To JSON Schema, `5.0` and `1e3` are integers. Many an API refuses them, or takes `/orders/5.0` for
//! another order.

use std::borrow::Cow;

use serde_json::{Number, Value};

use super::Schema;
use crate::base::json;

/// Far past any real schema's. Work that multiplies was refused when the arguments were checked.
const MAX_REFERENCES: usize = 32;

impl Schema {
    pub fn with_whole_numbers<'a>(&self, mut arguments: Cow<'a, Value>) -> Cow<'a, Value> {
        if has_a_whole_float(&arguments) {
            make_whole(&self.source, vec![&self.source], arguments.to_mut());
        }
        arguments
    }
}

fn as_whole(number: &Number) -> Option<Number> {
    let float = number.as_f64().filter(|it| number.is_f64() && it.fract() == 0.0)?;
    // Adding zero takes the sign off a negative one.
    let digits = (float + 0.0).to_string();
    digits
        .parse::<i64>()
        .map(Number::from)
        .or_else(|_| digits.parse::<u64>().map(Number::from))
        .ok()
}

fn has_a_whole_float(value: &Value) -> bool {
    match value {
        Value::Number(number) => as_whole(number).is_some(),
        Value::Array(items) => items.iter().any(has_a_whole_float),
        Value::Object(fields) => fields.values().any(has_a_whole_float),
        _ => false,
    }
}

/// `schemas` are all that may speak of the value.
fn make_whole<'a>(root: &'a Value, mut schemas: Vec<&'a Value>, value: &mut Value) {
    let mut next = 0;
    while let Some(&schema) = schemas.get(next).filter(|_| next < MAX_REFERENCES) {
        let referred = json::referred(root, &schema["$ref"]);
        let branches = ["allOf", "anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array());
        schemas.extend(branches.flatten().chain(referred));
        next += 1;
    }
    let inner = |find: &dyn Fn(&'a Value) -> Option<&'a Value>| {
        schemas.iter().filter_map(|it| find(it)).collect()
    };
    match value {
        Value::Number(number) => {
            let lists_it = |list: &Value, wanted: &Value| {
                list == wanted || list.as_array().is_some_and(|it| it.contains(wanted))
            };
            let means = |whole: &Number| {
                let (integer, whole) = ("integer".into(), whole.clone().into());
                schemas.iter().any(|it| {
                    lists_it(&it["type"], &integer)
                        || lists_it(&it["enum"], &whole)
                        || it["const"] == whole
                })
            };
            if let Some(whole) = as_whole(number).filter(means) {
                *number = whole;
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                let of_item = inner(&|it| {
                    it["prefixItems"].get(index).or(it["items"].get(index)).or(it.get("items"))
                });
                make_whole(root, of_item, item);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                make_whole(
                    root,
                    inner(&|it| it["properties"].get(name).or(it.get("additionalProperties"))),
                    field,
                );
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_whole_number_loses_its_fraction_just_where_the_schema_takes_an_integer() {
        let schema = json!({
            "$defs": { "line": { "properties": { "count": { "anyOf": [{ "type": "integer" }, { "type": "null" }] } } } },
            "properties": {
                "id": { "type": "integer" }, "price": { "type": "number" }, "size": { "enum": [1, 2] },
                "lines": { "items": { "$ref": "#/$defs/line" } },
            },
        });
        let given = r#"{"id":1e3,"price":20.0,"size":2.0,"lines":[{"count":-0.0},{"count":12.0,"other":1.0}]}"#;
        let sent =
            Schema::new(&schema).unwrap().with_whole_numbers(Cow::Owned(given.parse().unwrap()));
        assert_eq!(
            sent.to_string(),
            r#"{"id":1000,"price":20.0,"size":2,"lines":[{"count":0},{"count":12,"other":1.0}]}"#
        );
    }
}
