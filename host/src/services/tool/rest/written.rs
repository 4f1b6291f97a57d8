//! The one operation of a table with a `request`.

use http::Method;
use serde_json::{Value, json};

use super::shape::{Body, Shape};
use super::style::{Parameter, Style};
use super::template::Template;
use super::{Api, Operation, argument_in};
use crate::base::json::digest_of;
use crate::base::manifest::{BodyKind, RestRequest, ToolSection};
use crate::base::names;
use crate::services::capability::grantable_method;
use crate::services::tool::Schema;

impl Api {
    pub fn of_request(section: &ToolSection, request: &RestRequest) -> Result<Self, String> {
        let (Some(name), Some(method), Some(url)) = (&section.name, &request.method, &request.url)
        else {
            return Err(
                "a table with a `request` needs a `name`, and the request a `method` and a `url`"
                    .to_owned(),
            );
        };
        let (url, method) = (Template::parse(url)?, grantable_method(method)?);
        let body = match (request.body, &method) {
            (Some(_), &Method::GET | &Method::HEAD) => {
                return Err(format!("a {method} has no `body`. Take it out"));
            }
            (None, &Method::POST | &Method::PUT | &Method::PATCH) => Some(BodyKind::Json),
            (kind, _) => kind,
        };
        let header = |(name, value): (&String, &String)| {
            Some(Parameter::new(name, argument_in(value)?, Style::Plain))
        };
        let headers: Vec<_> = request.headers.iter().filter_map(header).collect();
        let in_url = url.parameters().map(|it| (it.argument.as_str(), "url"));
        let placed: Vec<_> =
            in_url.chain(headers.iter().map(|it| (&*it.argument, "headers"))).collect();
        let parameters = parameters(section, &placed)?;
        let shape = Shape {
            declared: Schema::properties(&parameters).map(str::to_owned).collect(),
            bound: section.bind.keys().cloned().collect(),
            binds_at_any_depth: false,
            body: body.map(Body::of_the_rest),
            method,
            url,
            headers,
        };
        Ok(Self {
            label: format!("the request to {}", shape.url.origin),
            origin: shape.url.origin.clone(),
            operations: vec![Operation {
                name: name.clone(),
                description: section.description.clone().unwrap_or_default(),
                version: digest_of(&(request, &parameters)),
                place: None,
                parameters,
                shape,
            }],
            left_out: Vec::new(),
        })
    }
}

/// The table's schema, with the bound arguments that it leaves out. `placed` has each `{name}`, and the key that it is in.
fn parameters(section: &ToolSection, placed: &[(&str, &str)]) -> Result<Value, String> {
    let mut parameters = section.parameters.clone().unwrap_or_else(|| json!({ "type": "object" }));
    let properties =
        parameters.as_object_mut().map(|it| it.entry("properties").or_insert_with(|| json!({})));
    let Some(Value::Object(properties)) = properties else {
        return Err("`parameters` must be the JSON Schema of an object".to_owned());
    };
    let free: Vec<String> =
        properties.keys().filter(|it| !section.bind.contains_key(*it)).cloned().collect();
    for bound in section.bind.keys() {
        let is_known = properties.contains_key(bound) || placed.iter().any(|it| it.0 == bound);
        // A misspelt binding would leave the real argument to the model.
        if let Some(meant) = free.iter().find(|it| !is_known && names::are_near(bound, it)) {
            return Err(format!(
                "`bind` names `{bound}`, which is not in `parameters`. Did you mean `{meant}`? If not, declare it there"
            ));
        }
        properties.entry(bound).or_insert_with(|| json!({}));
    }
    if let Some((unknown, key)) = placed.iter().find(|(name, _)| !properties.contains_key(*name)) {
        let fix = names::suggest(unknown, Schema::properties(&parameters));
        return Err(format!(
            "`{key}` has {{{unknown}}}, which is in neither `parameters` nor `bind`. {fix}"
        ));
    }
    Ok(parameters)
}
