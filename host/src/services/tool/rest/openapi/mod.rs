//! The operations of an `OpenAPI` file, each as a REST tool.

mod arguments;
mod body;
mod document;
mod parameters;
mod schema;

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::shape::Shape;
use super::template::Template;
use super::{Api, Operation, argument_in};
use crate::base::error::{Error, Result, bad_input};
use crate::base::json::digest_of;
use crate::base::manifest::{BodyKind, Manifest, RestRequest, ToolSection};
use crate::base::names;
use crate::services::capability::grantable_method;
use crate::services::tool::Schema;
use arguments::Arguments;
use document::{Document, entries};

const METHODS: [&str; 8] = ["get", "put", "post", "delete", "options", "head", "patch", "trace"];
/// Some providers take no longer one.
const MAX_DESCRIPTION_CHARS: usize = 1024;

/// An operation that has not been read yet.
struct Listed<'a> {
    path: &'a str,
    method: &'a str,
    of_path: &'a Value,
    about: &'a Value,
}

impl Listed<'_> {
    fn id(&self) -> Option<&str> {
        self.about["operationId"].as_str().filter(|it| !it.is_empty())
    }
}

struct Reader<'a> {
    manifest: &'a Manifest,
    document: &'a Document,
    section: &'a ToolSection,
    request: &'a RestRequest,
    base: String,
    bound: Vec<String>,
}

impl Api {
    pub async fn of_file(manifest: &Manifest, section: &ToolSection, file: &Path) -> Result<Self> {
        let (path, blank) = (manifest.resolve(file), RestRequest::default());
        let request = section.request.as_ref().unwrap_or(&blank);
        if request.method.is_some() {
            return Err(bad_input!(
                "each operation of an `openapi` file has its own `method`. Take it out"
            ));
        } else if let Some((name, _)) =
            request.headers.iter().find(|it| argument_in(it.1).is_some())
        {
            return Err(bad_input!(
                "with `openapi`, the header `{name}` must be a constant. The file's own parameters are arguments, and can be bound"
            ));
        }
        let reading = tokio::task::spawn_blocking(move || Document::read(&path)).await;
        let document = reading.map_err(|cause| Error::host("read an OpenAPI file", cause))??;
        let base = request.url.clone().or_else(|| server(&document.0)).unwrap_or_default();
        let Some(origin) =
            Template::parse(&base).ok().filter(|_| !base.contains(['?', '{'])).map(|it| it.origin)
        else {
            return Err(bad_input!(
                "{} needs `request = {{ url = \"https://api.example.com/v1\" }}`, with no query and no braces, or such a URL in its `servers`",
                file.display()
            ));
        };
        let bound = section.bind.keys().cloned().collect();
        let reader = Reader { manifest, document: &document, section, request, base, bound };
        let mut api = Self {
            label: file.display().to_string(),
            origin,
            operations: Vec::new(),
            left_out: Vec::new(),
        };
        reader.fill(&mut api).map_err(Error::Input)?;
        Ok(api)
    }
}

/// The first of its `servers`, with each variable's default.
fn server(of: &Value) -> Option<String> {
    let first = &of["servers"][0];
    let with_default = |url: String, (name, variable): (&String, &Value)| {
        url.replace(&format!("{{{name}}}"), &super::style::as_text(&variable["default"]))
    };
    Some(entries(&first["variables"]).fold(first["url"].as_str()?.to_owned(), with_default))
}

impl Reader<'_> {
    fn fill(&self, api: &mut Api) -> Result<(), String> {
        let (file, only, mut listed) = (&api.label, &self.section.only, Vec::new());
        for (path, item) in entries(&self.document.0["paths"]).filter(|it| !it.0.starts_with("x-"))
        {
            match self.document.resolve(item) {
                Ok(of_path) => listed.extend(
                    entries(of_path)
                        .filter(|(method, _)| METHODS.contains(&method.as_str()))
                        .map(|(method, about)| Listed { path, method, of_path, about }),
                ),
                Err(why) => {
                    api.left_out.push(format!("the path {path} of {file} is left out: {why}"));
                }
            }
        }
        if let Some(only) = only {
            let ids = || listed.iter().filter_map(Listed::id);
            if let Some(name) = only.iter().find(|name| ids().all(|id| id != *name)) {
                return Err(format!(
                    "{file} has no operation `{name}`. {}",
                    hint(name, ids().collect())
                ));
            }
            listed.retain(|it| only.iter().any(|name| it.id() == Some(name)));
            api.left_out.clear();
        }
        let mut taken = HashMap::new();
        for it in &listed {
            let place = format!("{} {}", it.method.to_uppercase(), it.path);
            let read = self.operation(it).and_then(|new| match taken.get(&new.name) {
                Some(first) => Err(format!("{first} has the name `{}` already", new.name)),
                None => Ok(new),
            });
            let name = it.id().map_or_else(|| place.clone(), |id| format!("`{id}`"));
            match read {
                Ok(operation) => {
                    taken.insert(operation.name.clone(), place);
                    api.operations.push(operation);
                }
                Err(why) if only.is_some() => {
                    return Err(format!(
                        "the operation {name} of {file} can't be offered: {why}. Take it out of `only`"
                    ));
                }
                Err(why) => {
                    api.left_out.push(format!("the operation {name} of {file} is left out: {why}"));
                }
            }
        }
        Ok(())
    }

    /// A limit on `amount` would be none if the API took `body_amount` in its place.
    fn check_rules_cover(&self, tool: &str, renamed: &[(String, String)]) -> Result<(), String> {
        let (rule, flow) = (self.manifest.policy.tools.get(tool), self.manifest.flow.get(tool));
        let rules = serde_json::json!([
            rule.map(|it| it.get_ref().to_table()),
            flow.map(|it| it.get_ref().targets())
        ])
        .to_string();
        let names = |name: &str| {
            rules.contains(&format!("\"{name}\"")) || rules.contains(&format!("\"{name}."))
        };
        match renamed.iter().find(|(first, second)| names(first) && !names(second)) {
            Some((first, second)) => Err(format!(
                "it has `{first}` twice, and its rules don't cover the second, `{second}`"
            )),
            None => Ok(()),
        }
    }

    fn operation(&self, listed: &Listed) -> Result<Operation, String> {
        let (id, about) = (listed.id().ok_or("it has no `operationId`")?, listed.about);
        let own_server =
            server(about).or_else(|| server(listed.of_path)).filter(|it| *it != self.base);
        if let (Some(url), None) = (own_server, &self.request.url) {
            return Err(format!(
                "it has a server of its own, {url}. Give it a table with a `request.url`"
            ));
        }
        let (base, path) = (self.base.trim_end_matches('/'), listed.path.trim_start_matches('/'));
        let url = Template::parse(&format!("{base}/{path}"));
        let url = url.ok().filter(|it| {
            it.parameters().count()
                == path.split('?').next().unwrap_or_default().matches('{').count()
        });
        let mut shape = Shape {
            method: grantable_method(listed.method).map_err(|_| "TRACE would echo a credential")?,
            url: url.ok_or("its path has a `#`, or a brace that is not a parameter of the path")?,
            headers: Vec::new(),
            body: None,
            declared: Vec::new(),
            bound: self.bound.clone(),
            binds_at_any_depth: true,
        };
        let mut arguments = Arguments::new(&self.bound);
        shape.add_parameters(
            &parameters::of(self.document, listed.of_path, about)?,
            self.request,
            &mut arguments,
        )?;
        if shape.writes() {
            let preferred = self.request.body.unwrap_or(BodyKind::Json);
            shape.body =
                body::read(self.document, &about["requestBody"], preferred, &mut arguments)?;
        }
        let name = self.section.tool_name(id);
        self.check_rules_cover(&name, &arguments.renamed)?;
        let parameters = arguments.into_schema(self.document)?;
        shape.declared = Schema::properties(&parameters).map(str::to_owned).collect();

        let mut words: Vec<_> = ["summary", "description"]
            .iter()
            .filter_map(|key| Some(about[key].as_str()?.trim()))
            .collect();
        words.dedup();
        Ok(Operation {
            name,
            // A `request.url` is the manifest's own word, and may differ from one place to the next.
            place: Some(format!(
                "{} {}/{path}",
                shape.method,
                if self.request.url.is_some() { "" } else { base }
            )),
            description: words.join("\n").chars().take(MAX_DESCRIPTION_CHARS).collect(),
            version: digest_of(&(self.request, &shape, &parameters)),
            parameters,
            shape,
        })
    }
}

/// A large file has too many to list.
fn hint(typed: &str, mut ids: Vec<&str>) -> String {
    const MOST_LISTED: usize = 30;
    match names::suggest(typed, ids.iter().copied()) {
        all if ids.len() > MOST_LISTED && !all.ends_with('?') => {
            ids.truncate(MOST_LISTED);
            format!("Its first are: {}", ids.join(", "))
        }
        hint => hint,
    }
}
