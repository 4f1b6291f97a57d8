//! An operation's parameters: what goes in its path, its query and its headers.

use serde_json::Value;

use super::arguments::Arguments;
use super::document::{Document, entries, list};
use crate::base::manifest::RestRequest;
use crate::base::names::are_alike;
use crate::base::net;
use crate::services::tool::rest::shape::{IDEMPOTENCY_KEY, Shape};
use crate::services::tool::rest::style::{Parameter, Style};
use crate::services::tool::rest::template::{Piece, QueryItem};

/// The specification says to ignore the first three.
const HOSTS_OWN: [&str; 4] = ["accept", "content-type", "authorization", IDEMPOTENCY_KEY];

/// The path's own, unless the operation has one of the same name and place.
pub fn of<'a>(
    document: &'a Document,
    path: &'a Value,
    operation: &'a Value,
) -> Result<Vec<&'a Value>, String> {
    let mut all: Vec<&Value> = Vec::new();
    for parameter in list(&path["parameters"]).chain(list(&operation["parameters"])) {
        let parameter = document.resolve(parameter)?;
        all.retain(|it| (&it["name"], &it["in"]) != (&parameter["name"], &parameter["in"]));
        all.push(parameter);
    }
    Ok(all)
}

/// `about` is a parameter, or a form's `encoding` of a field.
pub fn styled(name: &str, argument: &str, about: &Value, place: &str) -> Result<Parameter, String> {
    let style = match (about["style"].as_str(), place) {
        (None | Some("simple"), "path" | "header") => Style::Simple,
        (Some("label"), "path") => Style::Label,
        (Some("matrix"), "path") => Style::Matrix,
        (None | Some("form"), "query" | "body") => Style::Form,
        (Some("spaceDelimited"), "query" | "body") => Style::SpaceDelimited,
        (Some("pipeDelimited"), "query" | "body") => Style::PipeDelimited,
        (Some("deepObject"), "query" | "body") => Style::DeepObject,
        (style, _) => {
            return Err(format!(
                "`{name}` has the style `{}`, which is none for the {place}",
                style.unwrap_or_default()
            ));
        }
    };
    let explode = about["explode"].as_bool().unwrap_or(style == Style::Form);
    Ok(Parameter { explode, ..Parameter::new(name, argument, style) })
}

impl Shape {
    pub(super) fn add_parameters<'a>(
        &mut self,
        parameters: &[&'a Value],
        request: &RestRequest,
        arguments: &mut Arguments<'a>,
    ) -> Result<(), String> {
        let mut add = |name: &str, place: &str, about: &'a Value| {
            let content = entries(&about["content"]).next();
            let schema = content.map_or(&about["schema"], |(_, it)| &it["schema"]);
            let is_required = place == "path" || about["required"] == true;
            let argument = arguments.add((name, place), vec![schema], about, is_required);
            match content {
                Some((kind, _)) if kind.contains("json") => {
                    Ok(Parameter::new(name, &argument, Style::Json))
                }
                _ => styled(name, &argument, about, place),
            }
        };
        for piece in &mut self.url.path {
            if let Piece::Argument(it) = piece {
                let about = parameters
                    .iter()
                    .find(|about| about["in"] == "path" && about["name"] == it.name);
                *it = add(&it.name, "path", about.copied().unwrap_or(&Value::Null))?;
            }
        }
        for about in parameters {
            let name = about["name"].as_str().ok_or("one of its parameters has no name")?;
            let is_it = |set: &str| are_alike(set, name);
            let mut set_headers = request
                .headers
                .keys()
                .chain(request.headers_env.keys())
                .map(String::as_str)
                .chain(HOSTS_OWN);
            match about["in"].as_str().unwrap_or_default() {
                "path" => {}
                "query"
                    if self
                        .url
                        .keys()
                        .chain(request.query_env.keys().cloned())
                        .any(|it| it == name) => {}
                "query" => self.url.query.push(QueryItem::Optional(add(name, "query", about)?)),
                "header" if set_headers.any(is_it) || net::settable_header(name).is_none() => {}
                "header" => self.headers.push(add(name, "header", about)?),
                "cookie"
                    if about["required"] != true
                        || set_headers.any(|it| are_alike(it, "cookie")) => {}
                "cookie" => return Err(format!("it needs the cookie `{name}`")),
                other => {
                    return Err(format!(
                        "`{name}` goes in `{other}`, which is no place for a parameter"
                    ));
                }
            }
        }
        Ok(())
    }
}
