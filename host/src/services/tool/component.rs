//! Tools that are Wasm components.

use crate::base::attachment::{Attachment, AttachmentRef};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::{Kind, Loader, Outcome, Runner, Source};
use crate::base::error::{Result, bad_input};
use crate::base::json;
use crate::base::manifest::{Limit, Limits, ToolSection};
use crate::base::types::ToolSpec;
use crate::services::capability::{Caller, Folder, Grants, HTTP, Routes, RunContext};
use crate::services::sandbox::{Fault, LinkedTool};
use crate::storage::journal::Halt;

struct ComponentRunner {
    linked: LinkedTool,
    folders: Vec<Folder>,
    routes: Arc<Routes>,
    untrusted: bool,
}

impl Loader<'_> {
    pub(super) async fn component(
        &self,
        section: &ToolSection,
        path: &Path,
        place: &str,
    ) -> Result<Source> {
        let manifest = self.manifest;
        let folders = section
            .dirs
            .iter()
            .map(|grant| Folder::new(manifest, grant, &self.protected))
            .collect::<Result<Vec<_>>>()?;
        let routes = Routes::new(manifest, section, &self.keys)?;
        let grants = Grants::from_manifest(&self.sandbox.capabilities, manifest, &section.grants)?;
        let grants = if routes.is_empty() { grants } else { grants.with_http() };

        let wasm = self.components().read(path).await?;
        let linked = self.sandbox.link_tool(wasm, &grants).await;
        let linked = linked.map_err(|it| it.with_remedy(|missing| remedy(missing, place)))?;
        let specs = self
            .describe(&linked, &manifest.limits)
            .await
            .map_err(|cause| bad_input!("{}: {cause}", linked.name))?;

        let writing_grant =
            grants.capabilities(&self.sandbox.capabilities).find(|capability| capability.writes);
        let writes_because = writing_grant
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
        // An embedder's capability may reach anything.
        let reaches_outside =
            !folders.is_empty() || !routes.is_empty() || !section.grants.is_empty();
        let specs = specs.into_iter().map(|spec| (spec, linked.digest.clone())).collect();
        let (name, uses_model) = (linked.name.clone(), linked.uses_model);
        let runner =
            Arc::new(ComponentRunner { linked, folders, routes: Arc::new(routes), untrusted });
        Ok(Source {
            reach: json::digest_of(&(grants.names(), &section.dirs, &section.http)),
            writes_because,
            untrusted,
            can_write_memory: !grants.writable_tiers().is_empty(),
            reaches_outside,
            uses_model,
            ..Source::new(name, Kind::Component, specs, runner)
        })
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

fn remedy(missing: &[String], place: &str) -> String {
    let by_name: Vec<&String> = missing.iter().filter(|name| **name != HTTP).collect();
    let grants = (!by_name.is_empty()).then(|| format!("grants = {by_name:?}"));
    let http = missing
        .iter()
        .any(|it| it == HTTP)
        .then(|| r#"http = [{ origin = "https://…" }]"#.to_owned());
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
        match ended.returned {
            Ok(result) => {
                let url = result
                    .as_ref()
                    .ok()
                    .filter(|it| self.linked.may_attach() && it.starts_with("data:"));
                let outcome = match url.and_then(|it| Attachment::from_base64(it).ok()) {
                    Some(file) => {
                        let described = format!(
                            "[{}: {}]",
                            file.media_type(),
                            AttachmentRef::not_shown(file.size())
                        );
                        Outcome { attachments: vec![file], ..Ok(described).into() }
                    }
                    None => result.into(),
                };
                Ok(outcome.after(ended.traffic.as_ref()).within_size(&run.journal))
            }
            // A component's start can reach all that its call can, but room runs out before any of it runs.
            Err(fault @ Fault::NoRoom(_)) => {
                let why = fault.to_string();
                let outcome =
                    if ended.began { Outcome::cut_short(why) } else { Outcome::failed(why) };
                Ok(Outcome { host_had_no_room: true, ..outcome })
            }
            Err(Fault::Trap(cause)) => Ok(Outcome::cut_short(format!("the tool trapped: {cause}"))),
            Err(Fault::Halt(Halt::Limit(breach))) => Ok(breach.into()),
            Err(Fault::Halt(halt)) => Err(halt),
        }
    }
}
