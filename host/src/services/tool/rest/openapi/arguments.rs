//! An operation's parameters and fields, as one flat set of arguments.

use serde_json::{Map, Value, json};

use super::document::Document;
use super::schema::Converter;
use crate::base::json;
use crate::base::names::are_alike;
use crate::services::tool::Schema;

const MAX_SCHEMA_KIB: usize = 256;

pub struct Arguments<'a> {
    pub bound: &'a [String],
    /// Each name that was taken, with the one that its second use got.
    pub renamed: Vec<(String, String)>,
    all: Vec<Argument<'a>>,
}

struct Argument<'a> {
    name: String,
    /// It must fit each.
    schemas: Vec<&'a Value>,
    description: Option<&'a str>,
    is_required: bool,
}

impl<'a> Arguments<'a> {
    pub fn new(bound: &'a [String]) -> Self {
        Self { bound, renamed: Vec::new(), all: Vec::new() }
    }

    /// Returns the name that the agent knows it by. `about` may have its description.
    pub fn add(
        &mut self,
        (name, place): (&str, &str),
        schemas: Vec<&'a Value>,
        about: &'a Value,
        is_required: bool,
    ) -> String {
        let is_taken = |name: &str| self.all.iter().any(|it| are_alike(&it.name, name));
        // Under another name, the model could set what the host is meant to.
        let bound = self.bound.iter().find(|it| are_alike(it, name));
        let first = bound.map_or(name, String::as_str);
        let mut name = first.to_owned();
        while bound.is_none() && is_taken(&name) {
            name = format!("{place}_{name}");
        }
        if !is_taken(&name) {
            self.renamed.extend((name != first).then(|| (first.to_owned(), name.clone())));
            let description = about["description"].as_str();
            self.all.push(Argument { name: name.clone(), schemas, description, is_required });
        }
        name
    }

    pub fn into_schema(self, document: &'a Document) -> Result<Value, String> {
        let schemas: Vec<_> = self.all.iter().flat_map(|it| it.schemas.clone()).collect();
        let (converted, definitions) = Converter::all(document, &schemas)?;
        let (mut converted, mut properties) = (converted.into_iter(), Map::new());
        for Argument { name, schemas, description, .. } in &self.all {
            let mut parts: Vec<_> = converted.by_ref().take(schemas.len()).collect();
            let mut schema =
                if parts.len() == 1 { parts.remove(0) } else { json!({ "allOf": parts }) };
            if let (Some(description), Some(schema)) = (description, schema.as_object_mut()) {
                schema.insert("description".to_owned(), (*description).into());
            }
            properties.insert(name.clone(), schema);
        }
        let required: Vec<_> =
            self.all.iter().filter(|it| it.is_required).map(|it| &it.name).collect();
        let mut schema =
            json!({ "type": "object", "properties": properties, "required": required });
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        let text = schema.to_string();
        if text.len() > MAX_SCHEMA_KIB << 10 {
            return Err(format!("its schema comes to more than {MAX_SCHEMA_KIB} KiB"));
        }
        let checked = json::parse_untrusted(&text).and_then(|it| Schema::new(&it));
        checked.map(|_| schema).map_err(|cause| format!("its schema is not valid: {cause}"))
    }
}
