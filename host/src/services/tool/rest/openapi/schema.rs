//! Turning a file's schemas into plain JSON Schema that stands alone.

use serde_json::{Map, Value, json};

use super::document::{Document, entries, list};
use crate::base::types::ToolSpec;

/// Past either, what is referred to goes in `$defs`, where it is written once.
const MAX_INLINED: usize = 2000;
const MAX_DEPTH: usize = 24;
const MAX_DEFINITIONS: usize = 2000;

const ONE: &[&str] =
    &["items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"];
const SEVERAL: &[&str] = &["allOf", "anyOf", "oneOf", "prefixItems"];
const BY_NAME: &[&str] = &["properties", "patternProperties", "dependentSchemas"];
/// The rest, such as examples and extensions, would only cost tokens.
const PLAIN: &[&str] = &[
    "type",
    "enum",
    "const",
    "format",
    "default",
    "minimum",
    "maximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "minItems",
    "maxItems",
    "uniqueItems",
    "minProperties",
    "maxProperties",
    "dependentRequired",
];

pub struct Converter<'a> {
    document: &'a Document,
    /// Whether what is referred to is written in its place, which models read best.
    inlines: bool,
    inlined: usize,
    /// The references that are being written in place.
    open: Vec<&'a str>,
    defined: Vec<&'a str>,
}

impl<'a> Converter<'a> {
    /// Gives each schema, and the `$defs` that they share.
    pub fn all(
        document: &'a Document,
        schemas: &[&'a Value],
    ) -> Result<(Vec<Value>, Map<String, Value>), String> {
        let new =
            |inlines| Self { document, inlines, inlined: 0, open: Vec::new(), defined: Vec::new() };
        new(true).convert_all(schemas).or_else(|_| new(false).convert_all(schemas))
    }

    fn convert_all(
        mut self,
        schemas: &[&'a Value],
    ) -> Result<(Vec<Value>, Map<String, Value>), String> {
        let converted =
            schemas.iter().map(|it| self.convert(it, 0, &[])).collect::<Result<_, _>>()?;
        let mut definitions = Map::new();
        self.inlines = false;
        while let Some(&reference) = self.defined.get(definitions.len()) {
            if definitions.len() == MAX_DEFINITIONS {
                return Err(format!("it refers to more than {MAX_DEFINITIONS} schemas"));
            }
            let schema = self.convert(self.document.target(reference)?, 1, &[])?;
            definitions.insert(name_of(reference, definitions.len()), schema);
        }
        Ok((converted, definitions))
    }

    fn reference(
        &mut self,
        reference: &'a str,
        depth: usize,
        unsent: &[&'a String],
    ) -> Result<Value, String> {
        if (self.inlines || depth == 0) && !self.open.contains(&reference) {
            self.open.push(reference);
            let schema = self.convert(self.document.target(reference)?, depth + 1, unsent);
            self.open.pop();
            return schema;
        }
        let number = self.defined.iter().position(|it| *it == reference).unwrap_or_else(|| {
            self.defined.push(reference);
            self.defined.len() - 1
        });
        Ok(json!({ "$ref": format!("#/$defs/{}", name_of(reference, number)) }))
    }

    /// `unsent` has the fields that another part of the same object says are read-only.
    fn convert(
        &mut self,
        schema: &'a Value,
        depth: usize,
        unsent: &[&'a String],
    ) -> Result<Value, String> {
        self.inlined += usize::from(self.inlines);
        if depth > MAX_DEPTH || self.inlined > MAX_INLINED {
            return Err(format!("its schema is nested more than {MAX_DEPTH} deep"));
        } else if !schema.is_object() {
            return Ok(if schema.is_boolean() { schema.clone() } else { json!({}) });
        }
        let unsent = [unsent, &read_only(self.document, schema)?].concat();
        let is_sent = |name: &str| unsent.iter().all(|it| *it != name);
        let mut converted = Map::new();
        for (key, value) in entries(schema) {
            let value = match key.as_str() {
                "description" if value.is_string() => value.clone(),
                "required" if value.is_array() => {
                    list(value).filter(|it| it.as_str().is_some_and(is_sent)).cloned().collect()
                }
                "exclusiveMinimum" | "exclusiveMaximum" if value.is_number() => value.clone(),
                key if PLAIN.contains(&key) => value.clone(),
                key if ONE.contains(&key) => self.convert(value, depth + 1, &[])?,
                key if SEVERAL.contains(&key) => {
                    let unsent = if key == "prefixItems" { &[] } else { &unsent[..] };
                    list(value)
                        .map(|it| self.convert(it, depth + 1, unsent))
                        .collect::<Result<_, _>>()?
                }
                key if BY_NAME.contains(&key) => entries(value)
                    .filter(|(name, _)| is_sent(name))
                    .map(|(name, it)| Ok((name, self.convert(it, depth + 1, &[])?)))
                    .collect::<Result<_, String>>()?,
                _ => continue,
            };
            converted.insert(key.clone(), value);
        }
        if let Some(reference) = schema["$ref"].as_str() {
            let referred = self.reference(reference, depth, &unsent)?;
            if let Value::Array(parts) = converted.entry("allOf").or_insert(json!([])) {
                parts.push(referred);
            }
        }
        Ok(with_what_3_0_means(schema, without_a_lone_part(converted)))
    }
}

fn name_of(reference: &str, number: usize) -> String {
    format!("{}_{number}", ToolSpec::valid_name(reference.rsplit('/').next().unwrap_or_default()))
}

/// The fields that only a response has.
pub fn read_only<'a>(document: &'a Document, schema: &'a Value) -> Result<Vec<&'a String>, String> {
    let fields =
        document.parts(schema, &["allOf"])?.into_iter().flat_map(|it| entries(&it["properties"]));
    let is_read_only = |field| {
        document.parts(field, &["allOf"]).is_ok_and(|it| it.iter().any(|it| it["readOnly"] == true))
    };
    Ok(fields.filter(|(_, field)| is_read_only(field)).map(|(name, _)| name).collect())
}

/// An `allOf` of one is that one, unless both check something that depends on its neighbours.
fn without_a_lone_part(mut schema: Map<String, Value>) -> Map<String, Value> {
    let only_describes =
        schema.keys().all(|key| ["allOf", "description", "default"].contains(&key.as_str()));
    if let (true, Some([Value::Object(part)])) =
        (only_describes, schema.get("allOf").and_then(Value::as_array).map(Vec::as_slice))
    {
        let part = part.clone();
        schema.shift_remove("allOf");
        return part.into_iter().chain(schema).collect();
    }
    schema
}

/// Many files of 3.1 have these too.
fn with_what_3_0_means(original: &Value, mut schema: Map<String, Value>) -> Value {
    for (flag, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if original[flag] == true
            && let Some(limit) = schema.shift_remove(bound)
        {
            schema.insert(flag.to_owned(), limit);
        }
    }
    // It is then a field's value that tells the branches apart, and their schemas may overlap.
    if original["discriminator"].is_object()
        && !schema.contains_key("anyOf")
        && let Some(branches) = schema.shift_remove("oneOf")
    {
        schema.insert("anyOf".to_owned(), branches);
    }
    let is_combined = SEVERAL.iter().chain(&["$ref", "const"]).any(|key| schema.contains_key(*key));
    match schema.get_mut("type") {
        _ if original["nullable"] != true => return schema.into(),
        _ if is_combined => return json!({ "anyOf": [schema, { "type": "null" }] }),
        Some(kind @ Value::String(_)) if *kind != "null" => *kind = json!([kind, "null"]),
        _ => {}
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum")
        && !values.contains(&Value::Null)
    {
        values.push(Value::Null);
    }
    schema.into()
}
