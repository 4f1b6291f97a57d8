//! Arguments that the host fills from the run. An agent neither sees them nor can set them.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::base::manifest::Binding;
use crate::storage::record::{Bound, Identity};

/// Each bound name, with the tool's own schema for it. A tool that has no such argument gets none.
#[derive(Clone)]
pub struct Bindings(Vec<(String, Binding, Option<Value>)>);

impl Bindings {
    pub(super) fn new(bind: &BTreeMap<String, Binding>, parameters: &Value) -> Self {
        let declared = |name: &String| parameters["properties"].get(name).cloned();
        Self(bind.iter().map(|(name, binding)| (name.clone(), *binding, declared(name))).collect())
    }

    /// The schema as an agent is told of it.
    pub(super) fn hide_in(&self, parameters: &Value) -> Value {
        let (mut shown, is_free) =
            (parameters.clone(), |name: &str| self.0.iter().all(|it| it.0 != name));
        if let Some(Value::Object(properties)) = shown.get_mut("properties") {
            properties.retain(|name, _| is_free(name));
        }
        if let Some(Value::Array(required)) = shown.get_mut("required") {
            required.retain(|name| name.as_str().is_none_or(is_free));
        }
        shown
    }

    /// Each bound name, with what fills it.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Binding)> {
        self.0.iter().map(|(name, binding, _)| (name.as_str(), *binding))
    }

    pub fn fill(&self, run_id: &str, identity: &Identity) -> Result<Bound, String> {
        let fill = |(name, binding, schema): &(String, Binding, Option<Value>)| {
            let Some(schema) = schema else { return Ok((name.clone(), Value::Null)) };
            let text = match binding {
                Binding::User => identity.user.as_deref(),
                Binding::Tenant => identity.bound_tenant.as_deref().or(Some(&identity.tenant)),
                Binding::Thread => identity.thread.as_deref(),
                Binding::Task => Some(identity.task.as_str()),
                Binding::RunId => Some(run_id),
                Binding::Context(name) => identity.context.get(name.as_str()).map(String::as_str),
            };
            let text = text.ok_or_else(|| {
                format!("its `{name}` is bound to {binding}, and this run has none")
            })?;
            // Only as it would be printed, or the users `7` and `07` would be one customer.
            let typed = text.parse::<Value>().ok().filter(|it| it.to_string().as_str() == text);
            let typed = typed.filter(|it| {
                let is_typed = matches!(binding, Binding::Context(_));
                let fits = (it.is_i64() && takes(schema, "integer"))
                    || ((it.is_i64() || (is_typed && it.is_number())) && takes(schema, "number"))
                    || (is_typed && it.is_boolean() && takes(schema, "boolean"));
                fits && !takes(schema, "string")
            });
            Ok((name.clone(), typed.unwrap_or_else(|| text.into())))
        };
        self.0.iter().map(fill).collect::<Result<_, _>>().map(Bound)
    }
}

/// Whether the schema names this type, alone or as one of several.
fn takes(schema: &Value, name: &str) -> bool {
    let each = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == name
        || each("type").any(|it| it == name)
        || each("anyOf").chain(each("oneOf")).chain(each("allOf")).any(|it| takes(it, name))
}

impl Bound {
    /// Only an object has a place for the bound values.
    pub(crate) fn check(&self, arguments: &Value) -> Result<(), String> {
        let has_a_place = self.is_empty() || arguments.is_object();
        has_a_place.then_some(()).ok_or_else(|| "they must be an object".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn bound(user: &str, parameters: &Value) -> Bound {
        let bindings = Bindings::new(&[("customer".to_owned(), Binding::User)].into(), parameters);
        let identity = Identity { user: Some(user.to_owned()), ..Identity::default() };
        bindings.fill("", &identity).unwrap()
    }

    #[test]
    fn no_spelling_of_a_bound_name_gets_through() {
        let given = json!({ "customer": "bob", "CUSTOMER": "bob", "cuſtomer": "bob", "id": 1 });
        let declared = json!({ "properties": { "customer": {} } });
        assert_eq!(*bound("ana", &declared).apply(&given), json!({ "id": 1, "customer": "ana" }));
        assert_eq!(*bound("ana", &json!({})).apply(&given), json!({ "id": 1 }));
        assert!(bound("ana", &declared).check(&json!([{ "customer": "bob" }])).is_err());
    }

    #[test]
    fn an_id_becomes_a_number_only_where_that_loses_nothing() {
        let schema = json!({ "properties": { "customer": { "type": "integer" } } });
        assert_eq!(bound("7", &schema).0["customer"], 7);
        assert_eq!(bound("07", &schema).0["customer"], "07");
        for (customer, expected) in [
            (json!({ "anyOf": [{ "type": "integer" }, { "type": "null" }] }), json!(7)),
            (json!({ "type": ["null", "integer"] }), json!(7)),
            (json!({ "type": ["string", "integer"] }), json!("7")),
        ] {
            assert_eq!(
                bound("7", &json!({ "properties": { "customer": customer } })).0["customer"],
                expected
            );
        }
    }
}
