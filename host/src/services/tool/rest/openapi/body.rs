//! An operation's `requestBody`.

use serde_json::Value;

use super::arguments::Arguments;
use super::document::{Document, entries, list};
use super::parameters::styled;
use super::schema::read_only;
use crate::base::manifest::BodyKind;
use crate::base::names::are_alike;
use crate::base::net::FORM;
use crate::services::tool::rest::shape::Body;
use crate::services::tool::rest::style::{Parameter, Style};

const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

fn kind_of(media_type: &str) -> Option<BodyKind> {
    match media_type.split(';').next()?.trim().to_lowercase().as_str() {
        FORM => Some(BodyKind::Form),
        "application/json" | "text/json" | "*/*" | "application/*" => Some(BodyKind::Json),
        other => other.ends_with("+json").then_some(BodyKind::Json),
    }
}

/// None where the operation takes nothing.
pub fn read<'a>(
    document: &'a Document,
    about: &'a Value,
    preferred: BodyKind,
    arguments: &mut Arguments<'a>,
) -> Result<Option<Body>, String> {
    let about = document.resolve(about)?;
    let offered = || entries(&about["content"]);
    let known = offered().filter_map(|(name, content)| Some((kind_of(name)?, name, content)));
    let chosen =
        known.min_by_key(|(kind, name, _)| (*kind != preferred, *name != "application/json"));
    let Some((kind, media_type, content)) = chosen else {
        let why = |(name, _)| Err(format!("its body is {name}, and neither JSON nor a form"));
        return offered().next().map_or(Ok(None), why);
    };
    let mut body = Body { is_needed: about["required"] == true, ..Body::of_the_rest(kind) };
    if !media_type.contains('*') {
        body.media_type.clone_from(media_type);
    }
    let schema = &content["schema"];
    let parts = document.parts(schema, &["allOf"])?;
    if !has_fixed_fields(&parts) {
        let inside = document.parts(schema, &["allOf", "anyOf", "oneOf", "items"])?;
        let mut fields = inside.into_iter().flat_map(|it| entries(&it["properties"]));
        if let Some((name, _)) =
            fields.find(|(name, _)| arguments.bound.iter().any(|it| are_alike(it, name)))
        {
            return Err(format!(
                "`{name}` is bound, but is inside its `body`, where the model could set it"
            ));
        }
        body.whole = Some(arguments.add(("body", "request"), vec![schema], about, body.is_needed));
        return Ok(Some(body));
    }

    let unsent = read_only(document, schema)?;
    let required: Vec<_> =
        parts.iter().flat_map(|it| list(&it["required"])).filter_map(Value::as_str).collect();
    let declared =
        parts.iter().flat_map(|it| entries(&it["properties"])).map(|(name, _)| name.as_str());
    for name in declared.chain(required.iter().copied()) {
        if unsent.iter().any(|it| *it == name) || body.fields.iter().any(|it| it.name == name) {
            continue;
        }
        let mut schemas: Vec<_> =
            parts.iter().filter_map(|it| it["properties"].get(name)).collect();
        schemas.extend(schemas.is_empty().then_some(&Value::Null));
        let (first, encoding) = (schemas[0], &content["encoding"][name]);
        let argument =
            arguments.add((name, "body"), schemas, &Value::Null, required.contains(&name));
        let plainly = |style| Parameter::new(name, &argument, style);
        body.fields.push(match encoding["contentType"].as_str() {
            _ if kind == BodyKind::Json => plainly(Style::Json),
            _ if encoding.get("style").or(encoding.get("explode")).is_some() => {
                styled(name, &argument, encoding, "body")?
            }
            Some(kind) if kind.contains("json") => plainly(Style::Json),
            _ if has_objects(document, first)? => plainly(Style::DeepObject),
            _ => plainly(Style::Plain),
        });
    }
    Ok(Some(body))
}

fn has_fixed_fields(parts: &[&Value]) -> bool {
    let has_branches =
        parts.iter().any(|it| COMBINATIONS[1..].iter().any(|key| it.get(key).is_some()));
    let names_them = |it: &&Value| {
        entries(&it["properties"]).next().is_some() || it["additionalProperties"] == false
    };
    !has_branches && parts.iter().any(names_them)
}

fn has_objects(document: &Document, schema: &Value) -> Result<bool, String> {
    let is_one = |it: &&Value| {
        it["type"] == "object"
            || list(&it["type"]).any(|it| it == "object")
            || it.get("properties").is_some()
    };
    Ok(document.parts(schema, &[&COMBINATIONS[..], &["items"]].concat())?.iter().any(is_one))
}
