//! Checking a `[flow]` table against its tool.

use serde_json::Value;

use crate::base::json;
use crate::base::manifest::FlowSection;
use crate::base::names;
use crate::services::tool::Schema;

/// Far past any real schema's.
const MAX_BRANCHES: usize = 64;

impl FlowSection {
    /// A misspelt target would leave the real argument to a stranger.
    pub(super) fn check(&self, schema: &Value) -> Result<(), String> {
        if let Some(path) = self
            .targets()
            .iter()
            .chain(&self.vouches)
            .find(|it| *it != "." && it.split('.').any(str::is_empty))
        {
            return Err(format!("`{path}` is not a name or a dotted path"));
        }
        if self.irreversible && self.targets.is_none() {
            return Err("`irreversible` is about the tool's `targets`, so name those".to_owned());
        }
        self.targets().iter().try_for_each(|path| check_path(path, schema))
    }
}

fn check_path(path: &str, root: &Value) -> Result<(), String> {
    let (mut schemas, is_one_name) = (vec![root], root["properties"].get(path).is_some());
    for (depth, step) in path.split(|it| it == '.' && !is_one_name).enumerate() {
        let branches = branches(schemas, root);
        schemas = branches.iter().filter_map(|it| it["properties"].get(step)).collect();
        let declared = || branches.iter().flat_map(|it| Schema::properties(it));
        let takes_any = |it: &&Value| {
            it["additionalProperties"] == true || (it["type"] == "object" && depth > 0)
        };
        if schemas.is_empty()
            && declared().next().is_none()
            && (branches.iter().any(takes_any)
                || branches.iter().all(|it| it.get("type").is_none()))
        {
            return Ok(());
        } else if schemas.is_empty() {
            return Err(format!(
                "`targets` names `{path}`, and the tool's schema has no `{step}` there. {}",
                names::suggest(step, declared())
            ));
        }
    }
    Ok(())
}

/// Each schema that may speak of a value, or of its items.
fn branches<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let mut next = 0;
    while let Some(&schema) = schemas.get(next).filter(|_| next < MAX_BRANCHES) {
        let referred = json::referred(root, &schema["$ref"]);
        let combined =
            ["allOf", "anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
        schemas.extend(combined.chain(referred).chain(schema.get("items")));
        next += 1;
    }
    schemas
}
