//! An `OpenAPI` file as a tree. Only the operations that are taken are read further, so a fault elsewhere stops nothing.

use std::path::Path;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::base::error::{Result, bad_input};
use crate::base::files;

const MAX_MIB: usize = 64;
/// Of references that only lead to another.
const MAX_HOPS: usize = 32;

pub struct Document(pub Value);

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let (text, file) = (files::read_text(path, MAX_MIB)?, path.display());
        let root = if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) {
            serde_json::from_str(&text)
                .map_err(|cause| bad_input!("{file} is not JSON: {cause}"))?
        } else {
            yaml(&text).map_err(|cause| bad_input!("{file} is not YAML: {cause}"))?
        };
        // In YAML, `3.1` with no quotes is a number.
        let version = root["openapi"].to_string();
        match version.trim_matches('"').split('.').collect::<Vec<_>>()[..] {
            ["3", "0" | "1", ..] => Ok(Self(root)),
            _ if root.get("swagger").is_some() => {
                Err(bad_input!("{file} is Swagger 2. Convert it to OpenAPI 3.0 or 3.1"))
            }
            _ => Err(bad_input!("{file} is not OpenAPI 3.0 or 3.1: its `openapi` is {version}")),
        }
    }

    pub fn target(&self, reference: &str) -> Result<&Value, String> {
        let pointer = reference.strip_prefix('#').ok_or_else(|| {
            format!("it refers to another file, `{reference}`. Bundle the files into one")
        })?;
        let found = self.0.pointer(&percent_decode_str(pointer).decode_utf8_lossy());
        found.ok_or_else(|| format!("it refers to `{reference}`, which is not there"))
    }

    /// The value itself, or what it refers to.
    pub fn resolve<'a>(&'a self, mut value: &'a Value) -> Result<&'a Value, String> {
        for _ in 0..MAX_HOPS {
            let Some(reference) = value["$ref"].as_str() else { return Ok(value) };
            value = self.target(reference)?;
        }
        Err("its `$ref`s go round in a circle".to_owned())
    }

    /// A schema, and all that it leads to by `$ref` and by these keywords.
    pub fn parts<'a>(
        &'a self,
        schema: &'a Value,
        keywords: &[&str],
    ) -> Result<Vec<&'a Value>, String> {
        let (mut parts, mut next) = (vec![schema], 0);
        while let Some(&part) = parts.get(next) {
            let referred = part["$ref"].as_str().map(|it| self.target(it)).transpose()?;
            let inner = keywords.iter().filter_map(|key| part.get(key));
            let inner =
                inner.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
            for found in referred.into_iter().chain(inner) {
                if !parts.iter().any(|known| std::ptr::eq(*known, found)) {
                    parts.push(found);
                }
            }
            next += 1;
        }
        Ok(parts)
    }
}

fn yaml(text: &str) -> Result<Value, serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        // Or the country `NO` in an enum would be false.
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_events: 20_000_000, max_nodes: 10_000_000, max_depth: 100 },
    };
    serde_saphyr::from_str_with_options(text, options)
}

pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}
