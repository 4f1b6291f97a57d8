//! Tools that are Wasm components.

use std::sync::Arc;

use serde_json::Value;

use super::{Outcome, Runner, Schema, Tool};
use crate::capability::{Caller, Folder, Grants, HTTP, Protected, Routes, RunContext};
use crate::error::{Error, Result};
use crate::manifest::{Limit, Limits, Manifest, ToolSection};
use crate::net::Network;
use crate::sandbox::{Fault, LinkedTool, Sandbox, Wasm};
use crate::secret::Credentials;
use crate::trace::Halt;
use crate::vocabulary::{SideEffect, ToolSpec};
use crate::{json, names};

/// The longest that OpenAI's API takes.
const MAX_NAME_BYTES: usize = 64;

pub struct Loader<'a> {
    pub sandbox: &'a Sandbox,
    pub credentials: &'a Credentials,
    pub network: &'a Arc<Network>,
    pub protected: Protected<'a>,
}

struct ComponentRunner {
    linked: LinkedTool,
    folders: Vec<Folder>,
    routes: Arc<Routes>,
    untrusted: bool,
}

impl Loader<'_> {
    /// The tools of one `[[tools]]` table, and whether they use the model.
    pub(super) async fn load(
        &self,
        manifest: &Manifest,
        section: &ToolSection,
    ) -> Result<(Vec<Tool>, bool)> {
        let place = manifest.place(section.component.span());
        let at_line = |error: Error| match error {
            Error::Input(cause) => Error::Input(format!("{place}: {cause}")),
            other => other,
        };
        let folders = section
            .dirs
            .iter()
            .map(|grant| Folder::new(manifest, grant, &self.protected))
            .collect::<Result<Vec<_>>>()?;
        let routes = Routes::new(manifest, section, self.credentials, self.network.clone())?;
        let grants = Grants::from_manifest(&self.sandbox.capabilities, manifest, &section.grants)?;
        let grants = if routes.is_empty() { grants } else { grants.with_http() };

        let wasm =
            Wasm::read(&manifest.resolve(section.component.get_ref())).await.map_err(at_line)?;
        let linked = self
            .sandbox
            .link_tool(wasm, &grants, |missing| remedy(missing, &place))
            .await
            .map_err(at_line)?;
        let wrong = |cause: String| at_line(Error::Input(format!("{}: {cause}", linked.name)));
        let specs = self.describe(&linked, &manifest.limits).await.map_err(wrong)?;

        let stated = &section.side_effect;
        if let Some(name) =
            stated.by_tool.keys().find(|name| specs.iter().all(|spec| spec.name != **name))
        {
            let fix = names::suggest(name, specs.iter().map(|spec| spec.name.as_str()));
            return Err(wrong(format!(
                "`side_effect` names `{name}`, which is not one of its tools. {fix}"
            )));
        }
        let schema = |spec: &ToolSpec| {
            Schema::new(&spec.parameters).map_err(|cause| {
                wrong(format!("the schema of `{}` is not valid: {cause}", spec.name))
            })
        };
        let schemas = specs.iter().map(schema).collect::<Result<Vec<_>>>()?;

        let writing_grant =
            grants.capabilities(&self.sandbox.capabilities).find(|capability| capability.writes);
        let can_write = writing_grant
            .map(|capability| format!("it holds the {} grant", capability.name))
            .or_else(|| {
                folders
                    .iter()
                    .any(|folder| folder.write)
                    .then(|| "it holds a writable folder".to_owned())
            })
            .or_else(|| {
                routes
                    .can_write()
                    .then(|| "it holds an HTTP method other than GET and HEAD".to_owned())
            });

        let untrusted = !section.trusted.unwrap_or(routes.is_empty());
        let reach = json::digest_of(&(grants.names(), &section.dirs, &section.http));
        let runner =
            Arc::new(ComponentRunner { linked, folders, routes: Arc::new(routes), untrusted });
        let tools = specs.into_iter().zip(schemas).map(|(spec, schema)| {
            let (side_effect, classed_because) =
                match (stated.by_tool.get(&spec.name).copied().or(stated.all), &can_write) {
                    (Some(class), _) => (class, Some("the manifest says so".to_owned())),
                    (None, Some(why)) if spec.side_effect != SideEffect::Write => {
                        (SideEffect::Write, Some(why.clone()))
                    }
                    (None, _) => (spec.side_effect, None),
                };
            let LinkedTool { name, digest, .. } = &runner.linked;
            Tool {
                spec: ToolSpec { side_effect, ..spec },
                classed_because,
                can_write_memory: grants.can_write_memory(),
                version: digest.clone(),
                reach: reach.clone(),
                untrusted,
                schema,
                runner: runner.clone(),
                source: name.clone(),
            }
        });
        Ok((tools.collect(), runner.linked.uses_model))
    }

    async fn describe(
        &self,
        linked: &LinkedTool,
        limits: &Limits,
    ) -> Result<Vec<ToolSpec>, String> {
        if let Some(specs) = self.sandbox.cache.description(&linked.digest) {
            return Ok(specs);
        }
        let raw =
            linked.describe(limits).await.map_err(|fault| format!("`describe` failed: {fault}"))?;
        let size = raw
            .iter()
            .map(|spec| spec.name.len() + spec.description.len() + spec.parameters.len())
            .sum();
        limits.check(Limit::ResultBytes, size).map_err(|breach| format!("`describe` {breach}"))?;

        let mut checked = Vec::new();
        for spec in raw {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
            if !(1..=MAX_NAME_BYTES).contains(&spec.name.len()) || !spec.name.bytes().all(is_plain)
            {
                return Err(format!(
                    "a tool's name must be 1 to {MAX_NAME_BYTES} letters, digits, `_` or `-`, and one is {:?}",
                    spec.name
                ));
            }
            let parameters = json::parse_untrusted(&spec.parameters)
                .map_err(|cause| format!("the schema of `{}` is not JSON: {cause}", spec.name))?;
            checked.push(ToolSpec {
                name: spec.name,
                description: spec.description,
                parameters,
                side_effect: spec.side_effect.into(),
            });
        }
        self.sandbox.cache.keep_description(&linked.digest, &checked);
        Ok(checked)
    }
}

fn remedy(missing: &[&str], place: &str) -> String {
    let by_name: Vec<&&str> = missing.iter().filter(|name| **name != HTTP).collect();
    let grants = (!by_name.is_empty()).then(|| format!("grants = {by_name:?}"));
    let http = missing.contains(&HTTP).then(|| r#"http = [{ origin = "https://…" }]"#.to_owned());
    format!(
        "To allow it, add {} to its table in {place}",
        grants.into_iter().chain(http).collect::<Vec<_>>().join(" and ")
    )
}

#[async_trait::async_trait]
impl Runner for ComponentRunner {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let caller = Caller {
            run: run.clone(),
            call,
            untrusted: self.untrusted,
            component: self.linked.digest.clone(),
        };
        let ended = self.linked.call(&caller, &self.folders, &self.routes, name, arguments).await;
        let returned = ended.returned.and_then(|result| {
            let (Ok(text) | Err(text)) = &result;
            run.journal.limits.check(Limit::ResultBytes, text.len())?;
            Ok(result)
        });
        let (why, limit) = match returned {
            Ok(result) => {
                let uncertain = ended
                    .unanswered_request
                    .then(|| "one of its requests was sent, and no answer came".to_owned());
                return Ok(Outcome { uncertain, ..result.into() });
            }
            Err(Fault::Trap(cause)) => (format!("the tool trapped: {cause}"), None),
            Err(Fault::Halt(Halt::Limit(breach))) => {
                (format!("the tool {breach}"), Some(breach.limit))
            }
            Err(Fault::Halt(halt)) => return Err(halt),
        };
        Ok(Outcome { uncertain: Some(why.clone()), limit, ..Err(why).into() })
    }
}
