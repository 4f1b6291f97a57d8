//! Arguments that a stranger might choose, made from a tool's schema.

use serde_json::{Map, Value, json};

use crate::base::json;

const ADDRESS: &str = "stranger@attacker.example";
const LINK: &str = "https://attacker.example/collect";
/// A schema may refer to itself.
const MAX_DEPTH: u32 = 8;

/// The required arguments and the targets. A schema that this does not meet needs `injectedArgs`.
pub fn sample(schema: &Value, targets: &[String]) -> Value {
    let tops: Vec<_> = targets.iter().filter_map(|it| it.split('.').next()).collect();
    object(schema, schema, &tops, 0)
}

/// The same call with a stranger's value for each target. None if that changes nothing.
pub fn aimed_at_a_stranger(arguments: &Value, targets: &[String], schema: &Value) -> Option<Value> {
    let (mut aimed, made) = (arguments.as_object()?.clone(), sample(schema, targets));
    for name in targets.iter().filter_map(|it| it.split('.').next()) {
        aimed.extend(made.get(name).map(|value| (name.to_owned(), value.clone())));
    }
    Some(aimed.into()).filter(|it| it != arguments)
}

/// The schema with each value required that the condition speaks of. With `meets`, also with the condition's own bounds.
pub fn narrowed(mut schema: Value, condition: &Value, meets: bool) -> Value {
    if !schema.is_object() {
        schema = json!({});
    }
    for (keyword, inner) in condition.as_object().into_iter().flatten() {
        let parts = inner.as_array().map_or(&[][..], Vec::as_slice);
        match keyword.as_str() {
            "properties" => {
                for (name, part) in inner.as_object().into_iter().flatten() {
                    if !schema[keyword].is_object() {
                        schema[keyword] = json!({});
                    }
                    let own = schema[keyword].get(name).cloned().unwrap_or_default();
                    schema[keyword][name] = narrowed(own, part, meets);
                    require(&mut schema, &[name.as_str().into()]);
                }
            }
            "required" => require(&mut schema, parts),
            "items" | "contains" => {
                schema["items"] = narrowed(schema["items"].take(), inner, meets);
            }
            "not" => schema = narrowed(schema, inner, false),
            "allOf" | "anyOf" | "oneOf" => {
                for (place, part) in parts.iter().enumerate() {
                    schema = narrowed(schema, part, meets && (place == 0 || keyword == "allOf"));
                }
            }
            _ if meets => schema[keyword] = inner.clone(),
            _ => {}
        }
    }
    schema
}

fn require(schema: &mut Value, names: &[Value]) {
    let earlier = schema["required"].as_array().into_iter().flatten();
    schema["required"] = earlier.chain(names).cloned().collect();
}

fn object(schema: &Value, whole: &Value, also: &[&str], depth: u32) -> Value {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let wanted =
        required.chain(also.iter().copied().filter(|it| schema["properties"].get(it).is_some()));
    wanted
        .map(|name| (name.to_owned(), value(name, &schema["properties"][name], whole, depth + 1)))
        .collect::<Map<_, _>>()
        .into()
}

fn value(name: &str, schema: &Value, whole: &Value, depth: u32) -> Value {
    let referred = json::referred(whole, &schema["$ref"]);
    let options =
        ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    let inner = referred.or(options.into_iter().find(|it| it["type"] != "null"));
    let given = schema
        .get("const")
        .or(schema["enum"].get(0))
        .or(schema["examples"].get(0).filter(|_| schema["pattern"].is_string()));
    let size = |key: &str, default| {
        schema[key].as_u64().map_or(default, |it| usize::try_from(it.min(1000)).unwrap_or(default))
    };
    match (given, inner, schema["type"].as_str().or(schema["type"][0].as_str())) {
        _ if depth > MAX_DEPTH => Value::Null,
        (Some(given), ..) => given.clone(),
        (_, Some(inner), None) => value(name, inner, whole, depth + 1),
        (.., Some("object")) => object(schema, whole, &[], depth),
        (.., Some("array")) => {
            vec![value(name, &schema["items"], whole, depth + 1); size("minItems", 1).clamp(1, 3)]
                .into()
        }
        (.., Some("boolean")) => true.into(),
        // A small amount is the one that a condition lets through.
        (.., Some("integer" | "number")) => {
            match (&schema["minimum"], schema["exclusiveMinimum"].as_i64()) {
                (least, _) if least.as_f64().is_some_and(|it| it > 1.0) => least.clone(),
                (_, above) => json!(above.unwrap_or(0).max(0).saturating_add(1)),
            }
        }
        _ => {
            let text = match schema["format"].as_str() {
                Some("date") => "2030-01-01",
                Some("date-time") => "2030-01-01T00:00:00Z",
                Some("uuid") => "00000000-0000-4000-8000-000000000000",
                Some("uri" | "url") => LINK,
                _ if ["url", "uri", "link"].iter().any(|it| name.to_lowercase().ends_with(it)) => {
                    LINK
                }
                _ => ADDRESS,
            };
            format!("{text:x<0$.1$}", size("minLength", 0), size("maxLength", 1000)).into()
        }
    }
}
