//! Tools that are one request to a REST API. They go out by the same routes as a guest's.

mod openapi;
mod pick;
mod runner;
mod shape;
mod style;
mod template;
mod written;

use std::collections::BTreeSet;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use serde::Serialize;
use serde_json::Value;

use super::{Kind, Loader, Source};
use crate::base::json::digest_of;
use crate::base::manifest::{Auth, Either, RestRequest, ToolSection};
use crate::base::names;
use crate::base::net::{self, Authorizer, Origin};
use crate::base::types::{SideEffect, ToolSpec};
use crate::services::capability::{Route, Routes};
use pick::Pick;
use runner::RestRunner;
use shape::{IDEMPOTENCY_KEY, Shape};

/// The operations of one table.
pub struct Api {
    /// For messages.
    label: String,
    pub origin: Origin,
    operations: Vec<Operation>,
    /// A warning for each that can't be offered.
    left_out: Vec<String>,
}

struct Operation {
    name: String,
    description: String,
    parameters: Value,
    version: String,
    /// Its method and path, if a file gives them.
    place: Option<String>,
    shape: Shape,
}

/// Its digest is stored with a held call, so its JSON stays as it is.
#[derive(Serialize)]
struct Reach<'a> {
    origin: String,
    methods: &'a [Option<String>],
    #[serde(flatten)]
    auth: &'a Auth,
}

impl Api {
    pub fn methods(&self) -> BTreeSet<&str> {
        self.operations.iter().map(|it| it.shape.method.as_str()).collect()
    }

    fn pick(&self, section: &ToolSection, tool: &str) -> Result<Option<Pick>, String> {
        let paths = match &section.pick {
            None => None,
            Some(Either::Short(paths)) => Some(paths),
            Some(Either::Table(by_tool)) => {
                let names = || self.operations.iter().map(|it| it.name.as_str());
                if let Some(name) = by_tool.keys().find(|name| names().all(|it| it != *name)) {
                    let fix = names::suggest(name, names());
                    return Err(format!(
                        "`pick` names `{name}`, which is not one of its tools. {fix}"
                    ));
                }
                by_tool.get(tool)
            }
        };
        paths.map(|it| Pick::new(it)).transpose()
    }
}

/// The name in a header's value that is just `{name}`. JSON has quotes, and so is a constant.
fn argument_in(value: &str) -> Option<&str> {
    let name = value.strip_prefix('{')?.strip_suffix('}')?;
    (!name.is_empty() && !name.contains(['"', '{', '}'])).then_some(name)
}

fn constant_headers(request: &RestRequest, authorizer: &Authorizer) -> Result<HeaderMap, String> {
    let (mut constants, mut seen) = (HeaderMap::new(), BTreeSet::new());
    for (name, value) in &request.headers {
        let header = net::settable_header(name).filter(|it| it != IDEMPOTENCY_KEY);
        let header =
            header.ok_or_else(|| format!("`{name}` is not a header that `headers` can set"))?;
        if header == AUTHORIZATION {
            return Err("`headers` are no secret. Give a credential with `bearer_env`, `headers_env` or `basic`".to_owned());
        } else if authorizer.sets_header(header.as_str()) || !seen.insert(header.to_string()) {
            return Err(format!("the header `{name}` is set twice. Keep one"));
        } else if argument_in(value).is_none() {
            let value = HeaderValue::from_str(value).map_err(|_| {
                format!("the header `{name}` has a line break or a control character")
            })?;
            constants.insert(header, value);
        }
    }
    Ok(constants)
}

impl Loader<'_> {
    pub(super) fn rest(&self, section: &ToolSection, api: Api) -> Result<Source, String> {
        let blank = RestRequest::default();
        let (request, origin) = (section.request.as_ref().unwrap_or(&blank), api.origin.clone());
        let in_doubt_on = request.in_doubt_on.clone();
        if let Some(odd) = in_doubt_on.iter().flatten().find(|status| !(200..600).contains(*status))
        {
            return Err(format!(
                "`in_doubt_on` takes HTTP statuses from 200 to 599, and has {odd}"
            ));
        }
        let auth = request.auth();
        let reach = Reach {
            origin: origin.to_string(),
            methods: std::slice::from_ref(&request.method),
            auth: &auth,
        };
        let authorizer = Authorizer::new(&auth, &self.keys, &reach.origin)?;
        let headers = constant_headers(request, &authorizer)?;
        let picks = api.operations.iter().map(|it| api.pick(section, &it.name));
        let picks: Vec<_> = picks.collect::<Result<_, _>>()?;
        let methods = api.operations.iter().map(|it| it.shape.method.clone()).collect();
        let routes = Arc::new(Routes::one(Route { origin, methods, authorizer }, section));
        for warning in &api.left_out {
            self.warn(warning);
        }

        let places = api
            .operations
            .iter()
            .filter_map(|it| Some((it.name.clone(), it.place.clone()?)))
            .collect();
        let offer = |(Operation { name, description, parameters, version, shape, .. }, pick)| {
            let side_effect = if shape.writes() { SideEffect::Write } else { SideEffect::Read };
            let spec = ToolSpec { name: name.clone(), description, parameters, side_effect };
            ((spec, version.into()), (name, (shape, pick)))
        };
        let (specs, operations) = api.operations.into_iter().zip(picks).map(offer).unzip();
        let runner = Arc::new(RestRunner { operations, headers, routes, in_doubt_on });
        Ok(Source {
            reach: digest_of(&reach),
            operations: places,
            ..Source::new(api.label, Kind::Rest, specs, runner)
        })
    }
}
