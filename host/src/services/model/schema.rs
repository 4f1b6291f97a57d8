//! A tool's schema in a form that model servers take. The host still checks arguments against the real one.

use serde_json::{Map, Value, json};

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
    give_items(&mut schema);
    schema
}

/// Offers the properties of all parts together. Only those that every part must have stay required.
fn flatten(root: &Value, top: &mut Map<String, Value>) {
    let (mut parts, mut next) = (vec![(root, true)], 0);
    while let Some(&(part, always_holds)) = parts.get(next).filter(|_| next < MAX_PARTS) {
        parts.extend(
            part["$ref"]
                .as_str()
                .and_then(|it| root.pointer(it.get(1..)?))
                .map(|it| (it, always_holds)),
        );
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

fn give_items(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    let array = Value::from("array");
    if keywords
        .get("type")
        .is_some_and(|it| *it == array || it.as_array().is_some_and(|all| all.contains(&array)))
    {
        keywords.entry("items").or_insert_with(|| json!({}));
    }
    for (keyword, inner) in keywords {
        match (keyword.as_str(), inner) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(give_items);
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(parts)) => {
                parts.iter_mut().for_each(give_items);
            }
            ("items" | "additionalProperties", inner) => give_items(inner),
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
