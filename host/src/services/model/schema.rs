//! A schema in a form that model servers take. The host still checks arguments and answers against the real one.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::base::json;

const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Far past any real schema's. It ends a `$ref` that goes round in a circle.
const MAX_PARTS: usize = 64;

/// OpenAI wants an object with `properties` and no combination at the top, and `items` in each array.
pub fn as_servers_want(mut schema: Value) -> Value {
    let mut top = schema.as_object().cloned().unwrap_or_default();
    let is_an_object = match &schema["type"] {
        Value::Array(types) => types.contains(&"object".into()),
        other => other.is_null() || other == "object",
    };
    if is_an_object {
        flatten(&schema, &mut top);
        top.insert("type".to_owned(), "object".into());
        top.entry("properties").or_insert_with(|| json!({}));
        schema = top.into();
    }
    each_part(&mut schema, &mut give_items);
    schema
}

/// Offers the properties of all parts together. Only those that every part must have stay required.
fn flatten(root: &Value, top: &mut Map<String, Value>) {
    let (mut parts, mut next) = (vec![(root, true)], 0);
    while let Some(&(part, always_holds)) = parts.get(next).filter(|_| next < MAX_PARTS) {
        parts.extend(json::referred(root, &part["$ref"]).map(|it| (it, always_holds)));
        for key in COMBINATIONS {
            let branches = part[key].as_array().into_iter().flatten();
            parts.extend(branches.map(|it| (it, always_holds && key == "allOf")));
        }
        next += 1;
    }
    for (part, always_holds) in parts.into_iter().take(MAX_PARTS).skip(1) {
        if let Value::Object(all) = top.entry("properties").or_insert_with(|| json!({})) {
            for (name, own) in part["properties"].as_object().into_iter().flatten() {
                let known = all.entry(name).or_insert_with(|| own.clone());
                if known != own {
                    *known = json!({ if always_holds { "allOf" } else { "anyOf" }: [known.take(), own] });
                }
            }
        }
        for name in part["required"].as_array().into_iter().flatten().filter(|_| always_holds) {
            if let Value::Array(all) = top.entry("required").or_insert_with(|| json!([]))
                && !all.contains(name)
            {
                all.push(name.clone());
            }
        }
    }
    top.retain(|key, _| {
        !COMBINATIONS.contains(&key.as_str()) && !["$ref", "not", "enum"].contains(&key.as_str())
    });
}

fn has_type(keywords: &Map<String, Value>, name: &str) -> bool {
    keywords
        .get("type")
        .is_some_and(|it| it == name || it.as_array().is_some_and(|all| all.contains(&name.into())))
}

fn give_items(keywords: &mut Map<String, Value>) {
    if has_type(keywords, "array") {
        keywords.entry("items").or_insert_with(|| json!({}));
    }
}

/// Whether `OpenAI` can hold a model to it: an object, where each object is closed and requires all of its properties.
pub fn is_strict(schema: &Value) -> bool {
    let mut is_strict = schema["type"] == "object";
    each_part(&mut schema.clone(), &mut |keywords| {
        let required = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        let required: HashSet<_> = required.filter_map(Value::as_str).collect();
        let properties = keywords.get("properties").and_then(Value::as_object);
        let is_closed = keywords.get("additionalProperties") == Some(&false.into())
            && properties.is_some_and(|it| it.keys().all(|name| required.contains(&**name)));
        is_strict &= is_closed || !has_type(keywords, "object");
    });
    is_strict
}

/// Anthropic wants each object closed, and takes few keywords. The others go in the description, where the model
/// still reads them.
pub fn for_a_grammar(mut schema: Value) -> Value {
    const TAKEN: [&str; 15] = [
        "type",
        "title",
        "description",
        "enum",
        "const",
        "properties",
        "required",
        "additionalProperties",
        "items",
        "anyOf",
        "allOf",
        "$ref",
        "$defs",
        "definitions",
        "default",
    ];
    each_part(&mut schema, &mut |keywords| {
        keywords.shift_remove("$schema");
        if let Some(choices) = keywords.shift_remove("oneOf") {
            keywords.entry("anyOf").or_insert(choices);
        }
        // An object that is meant to be open stays so. It is refused, and the host then asks without a schema.
        if keywords.contains_key("properties") {
            keywords.entry("additionalProperties").or_insert(false.into());
        }
        let others: Map<_, _>;
        (*keywords, others) = std::mem::take(keywords)
            .into_iter()
            .partition(|(key, _)| TAKEN.contains(&key.as_str()));
        if !others.is_empty() {
            let said = keywords.get("description").and_then(Value::as_str).unwrap_or_default();
            keywords.insert(
                "description".to_owned(),
                format!("{said} {}", Value::from(others)).trim().into(),
            );
        }
    });
    schema
}

fn each_part(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    let Value::Object(keywords) = schema else { return };
    visit(keywords);
    for (keyword, inner) in keywords {
        match (keyword.as_str(), inner) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(|it| each_part(it, visit));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(parts)) => {
                for part in parts {
                    each_part(part, visit);
                }
            }
            ("items" | "additionalProperties", inner) => each_part(inner, visit),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shape_that_servers_refuse_is_mended_and_a_plain_one_is_left_alone() {
        let (text, empty) =
            (json!({ "type": "string" }), json!({ "type": "object", "properties": {} }));
        let plain = json!({ "type": "object", "properties": { "id": text }, "required": ["id"] });
        let by = |name: &str| json!({ "properties": { name: text }, "required": [name] });
        for (given, sent) in [
            (json!({}), empty.clone()),
            (json!({ "type": ["object", "null"] }), empty),
            (plain.clone(), plain.clone()),
            (by("id"), plain.clone()),
            (json!({ "allOf": [by("id")] }), plain),
            (
                json!({ "anyOf": [by("a"), by("b")] }),
                json!({ "type": "object", "properties": { "a": text, "b": text } }),
            ),
            (
                json!({ "properties": { "tags": { "type": "array" } } }),
                json!({ "type": "object", "properties": { "tags": { "type": "array", "items": {} } } }),
            ),
        ] {
            assert_eq!(as_servers_want(given), sent);
        }
        let referring =
            as_servers_want(json!({ "$ref": "#/$defs/query", "$defs": { "query": by("id") } }));
        assert_eq!((&referring["properties"]["id"], referring.get("$ref")), (&text, None));
    }
}
