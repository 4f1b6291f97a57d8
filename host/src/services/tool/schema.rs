//! Checks a call's arguments against its tool's JSON Schema.
//!
//! The schema is a guest's, and the validator can't be stopped. With `$ref`, a few lines can take
//! exponential time. So the work is counted first, and a check that would take too much is not made.

use jsonschema::{PatternOptions, ValidationOptions, Validator};
use serde_json::Value;

use crate::base::json;

const MAX_ERRORS_SHOWN: usize = 5;
/// In steps of about one keyword on one value.
const MAX_WORK: usize = 2_000_000;
/// Past this, listing the errors could take much memory.
const MAX_WORK_EXPLAINED: usize = 20_000;
const MAX_DEPTH: usize = 200;
const MAX_PATTERNS: usize = 200;
const PATTERN_WORK: usize = 100;
const PATTERN_BYTES: usize = 1 << 20;

pub struct Schema {
    pub source: Value,
    validator: Validator,
}

impl Schema {
    pub fn new(source: &Value) -> Result<Self, String> {
        let patterns =
            PatternOptions::fancy_regex().backtrack_limit(10_000).size_limit(PATTERN_BYTES);
        Self::build(source, jsonschema::options().with_pattern_options(patterns))
    }

    /// Compiles the schema of schemas, which the first one would have to wait for.
    pub fn warm_up() {
        drop(Self::new(&serde_json::json!({ "type": "object" })));
    }

    /// Without lookaround and backreferences. A pattern with those gives up on a long text, which
    /// counts as no match.
    pub fn that_never_gives_up(source: &Value) -> Result<Self, String> {
        let patterns = PatternOptions::regex().size_limit(PATTERN_BYTES);
        Self::build(source, jsonschema::options().with_pattern_options(patterns))
    }

    fn build(source: &Value, options: ValidationOptions) -> Result<Self, String> {
        if !source.is_object() {
            return Err("it must be a JSON object".to_owned());
        }
        check_keywords(source)?;
        Work::of(source, &Value::Null)
            .ok_or("its `$ref`s go round in a circle, or multiply past the limit")?;
        let validator = options.offline().build(source);
        Ok(Self {
            source: source.clone(),
            validator: validator.map_err(|cause| cause.to_string())?,
        })
    }

    /// The names of the arguments that a schema declares.
    pub fn properties(schema: &Value) -> impl Iterator<Item = &str> {
        schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str())
    }

    /// Whether an argument of this name may be declared through a reference or a combination, and not
    /// in the schema's own `properties`.
    pub fn hides(schema: &Value, name: &str) -> bool {
        fn declares(node: &Value, name: &str) -> bool {
            node["properties"].get(name).is_some() || children(node).any(|it| declares(it, name))
        }
        let is_composed =
            ["$ref", "allOf", "anyOf", "oneOf", "if"].iter().any(|key| schema.get(key).is_some());
        is_composed && schema["properties"].get(name).is_none() && declares(schema, name)
    }

    /// A schema that declares no arguments may take any.
    pub fn may_take(schema: &Value, name: &str) -> bool {
        let declared = || Self::properties(schema);
        declared().next().is_none() || declared().any(|it| it == name) || Self::hides(schema, name)
    }

    /// None where the check would take too much work.
    pub fn fits(&self, arguments: &Value) -> Option<bool> {
        Work::of(&self.source, arguments).map(|_| self.validator.is_valid(arguments))
    }

    /// Says what is wrong, so that a model can put it right.
    pub fn check(&self, arguments: &Value) -> Result<(), String> {
        let work = Work::of(&self.source, arguments)
            .ok_or("they are too large or too deep to check against it")?;
        if self.validator.is_valid(arguments) {
            return Ok(());
        }
        if work > MAX_WORK_EXPLAINED {
            return Err("they are too large to say where".to_owned());
        }
        // Masked, because the value may be large, and the agent has it already.
        let describe = |error: jsonschema::ValidationError| match error.instance_path().as_str() {
            "" => error.masked().to_string(),
            path => format!("at {path}: {}", error.masked()),
        };
        let errors = self.validator.iter_errors(arguments).take(MAX_ERRORS_SHOWN);
        Err(errors.map(describe).collect::<Vec<_>>().join("; "))
    }
}

/// Refuses the references that [`Work`] could not follow, and more patterns than are quick to compile.
fn check_keywords(root: &Value) -> Result<(), String> {
    let id = if root["$schema"].as_str().is_some_and(|draft| draft.contains("draft-04")) {
        "id"
    } else {
        "$id"
    };
    let (mut has_ref, mut has_inner_id, mut patterns, mut rest) = (false, false, 0, vec![root]);
    while let Some(node) = rest.pop() {
        let is_pointer = |target: &str| target == "#" || target.starts_with("#/");
        if node["$dynamicRef"].is_string()
            || node["$recursiveRef"].is_string()
            || node["$ref"].as_str().is_some_and(|it| !is_pointer(it))
        {
            return Err(
                "a reference must be a `$ref` to a place in the same schema, such as #/$defs/name"
                    .to_owned(),
            );
        }
        has_ref |= node["$ref"].is_string();
        has_inner_id |= node[id].is_string() && !std::ptr::eq(node, root);
        patterns +=
            usize::from(node["pattern"].is_string()) + children(&node["patternProperties"]).count();
        rest.extend(children(node));
    }
    if has_ref && has_inner_id {
        return Err(format!("with `$ref`, it may have `{id}` only at the top"));
    }
    if patterns > MAX_PATTERNS {
        return Err(format!("it has more than {MAX_PATTERNS} patterns"));
    }
    Ok(())
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|it| it.values()))
}

/// Walks the schema over the value as a validator would if no branch ever cut the walk short.
struct Work<'a> {
    root: &'a Value,
    done: usize,
}

impl<'a> Work<'a> {
    fn of(root: &'a Value, value: &Value) -> Option<usize> {
        let mut work = Self { root, done: 0 };
        work.visit(root, value, 0).map(|()| work.done)
    }

    fn add(&mut self, steps: usize) -> Option<()> {
        self.done += steps;
        (self.done <= MAX_WORK).then_some(())
    }

    fn visit(&mut self, schema: &Value, value: &Value, depth: usize) -> Option<()> {
        let (before, depth) = (self.done, depth + 1);
        self.add(1).filter(|()| depth <= MAX_DEPTH)?;
        for (keyword, inner) in schema.as_object().into_iter().flatten() {
            self.keyword(keyword, inner, value, depth)?;
        }
        // These check their siblings again, to see what those covered.
        let repeats =
            schema.get("unevaluatedProperties").or(schema.get("unevaluatedItems")).is_some();
        self.add(if repeats { 2 * (self.done - before) } else { 0 })
    }

    fn keyword(&mut self, keyword: &str, inner: &Value, value: &Value, depth: usize) -> Option<()> {
        let keys = || value.as_object().into_iter().flat_map(|it| it.keys());
        match keyword {
            "$ref" => {
                self.visit(json::referred(self.root, inner).unwrap_or(&Value::Null), value, depth)
            }
            "not" | "if" | "then" | "else" => self.visit(inner, value, depth),
            "allOf" | "anyOf" | "oneOf" | "dependentSchemas" | "dependencies" => {
                children(inner).try_for_each(|it| self.visit(it, value, depth))
            }
            "properties" => keys().try_for_each(|key| self.visit(&inner[key], &value[key], depth)),
            "propertyNames" => {
                keys().try_for_each(|key| self.visit(inner, &key.as_str().into(), depth))
            }
            "patternProperties" => children(inner).try_for_each(|schema| {
                keys().try_for_each(|key| {
                    self.add(PATTERN_WORK + key.len() / 16).and(self.visit(
                        schema,
                        &value[key],
                        depth,
                    ))
                })
            }),
            "prefixItems" | "items" if inner.is_array() => children(inner)
                .zip(children(value))
                .try_for_each(|(schema, item)| self.visit(schema, item, depth)),
            "items"
            | "additionalItems"
            | "contains"
            | "unevaluatedItems"
            | "additionalProperties"
            | "unevaluatedProperties" => {
                children(value).try_for_each(|item| self.visit(inner, item, depth))
            }
            "pattern" | "format" | "minLength" | "maxLength" | "contentEncoding"
            | "contentMediaType" => {
                let fixed = if keyword == "pattern" { PATTERN_WORK } else { 1 };
                self.add(fixed + value.as_str().map_or(0, str::len) / 16)
            }
            "uniqueItems" => self.count_all(value),
            "enum" | "const" | "required" | "dependentRequired" => self.count_all(inner),
            _ => self.add(1),
        }
    }

    fn count_all(&mut self, value: &Value) -> Option<()> {
        self.add(1 + value.as_str().map_or(0, str::len) / 256)?;
        children(value).try_for_each(|child| self.count_all(child))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn nested(depth: usize) -> Value {
        (0..depth).fold(json!(1), |inner, _| json!([inner]))
    }

    #[test]
    fn a_schema_may_refer_to_itself_and_take_large_arguments() {
        let node = json!({ "anyOf": [{ "type": "integer" }, { "type": "array", "items": { "$ref": "#/$defs/a%20node" } }] });
        let tree = Schema::new(&json!({ "$defs": { "a node": node }, "$ref": "#/$defs/a%20node" }))
            .unwrap();
        tree.check(&nested(60)).unwrap();
        tree.check(&json!(vec![1; 100_000])).unwrap();
        assert!(tree.check(&json!([["x"]])).is_err());
    }

    #[test]
    fn work_that_multiplies_is_refused_before_it_is_done() {
        let doubling =
            json!({ "type": "array", "items": { "allOf": [{ "$ref": "#" }, { "$ref": "#" }] } });
        let doubling = Schema::new(&doubling).unwrap();
        assert!(doubling.check(&nested(3)).unwrap_err().contains("not of type"));
        assert!(doubling.check(&nested(40)).unwrap_err().contains("too deep to check"));

        let level = |number: u32| {
            let next = json!({ "$ref": format!("#/$defs/{}", number + 1) });
            (number.to_string(), json!({ "allOf": [next, next] }))
        };
        let ladder: Value = (0..40).map(level).chain([("40".to_owned(), json!({}))]).collect();
        for schema in [json!({ "$ref": "#" }), json!({ "$defs": ladder, "$ref": "#/$defs/0" })] {
            assert!(Schema::new(&schema).is_err_and(|why| why.contains("circle")));
        }
    }

    #[test]
    fn a_reference_that_can_not_be_followed_is_refused() {
        for schema in [
            json!({ "$ref": "other.json" }),
            json!({ "$defs": { "a": { "$anchor": "a" } }, "$ref": "#a" }),
            json!({ "$dynamicAnchor": "a", "items": { "$dynamicRef": "#a" } }),
            json!({ "items": { "$id": "urn:x", "items": { "$ref": "#" } } }),
        ] {
            assert!(Schema::new(&schema).is_err_and(|why| why.contains("`$ref`")), "{schema}");
        }
    }
}
