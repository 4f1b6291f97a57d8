//! A tool's rules besides its verdict, and how they read a call: which calls are the same, and what each adds to a total.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Number, Value, json};

use crate::base::decimal::Decimal;
use crate::base::manifest::{Binding, Per, RuleTable, Total};
use crate::base::time::Age;
use crate::base::{json, names};
use crate::services::tool::{Schema, Tool};
use crate::storage::record::Identity;
use crate::storage::store::LedgerCall;

#[derive(Clone, Default)]
pub struct Guards {
    /// One list for each policy that has one.
    same: Vec<Vec<Argument>>,
    pub once: Option<Age>,
    /// Each with the argument that it adds up.
    pub totals: Vec<(Total, Option<Argument>)>,
    pub editable: Vec<String>,
    pub expires: Option<Age>,
}

/// An argument that a rule names. Dots lead into objects.
#[derive(Clone)]
pub struct Argument {
    pub name: String,
    path: Vec<String>,
}

/// What a call adds to a total.
pub struct Addend {
    pub amount: Decimal,
    /// False unless it is a number, 0 or more. Only a person can let such a call run.
    pub is_proper: bool,
}

impl Guards {
    /// A manifest may have a rule for a tool that is not at hand.
    pub fn new(table: &RuleTable, tool: Option<&Tool>) -> Result<Self, String> {
        let schema = tool.map_or(&Value::Null, |it| &it.schema.source);
        let editable = table.editable.clone().unwrap_or_default();
        for name in &editable {
            check_declared("editable", name, schema)?;
            if tool.is_some_and(|it| {
                it.bindings.iter().any(|(bound, _)| names::are_alike(bound, name))
            }) {
                return Err(format!(
                    "`editable` names `{name}`, which is bound. Only the host sets that"
                ));
            }
        }
        if table.same.as_ref().is_some_and(Vec::is_empty)
            && tool.is_some_and(|it| it.bindings.iter().next().is_none())
        {
            return Err(
                "`same` is empty, so all calls would be the same. Name arguments, or leave it out"
                    .to_owned(),
            );
        }
        let with_argument = |total: &Total| {
            let summed = total.sum.as_ref().map(|name| Argument::new("sum", name, schema));
            Ok::<_, String>((total.clone(), summed.transpose()?))
        };
        let same = |names: &Vec<String>| {
            names.iter().map(|name| Argument::new("same", name, schema)).collect()
        };
        Ok(Self {
            same: table.same.iter().map(same).collect::<Result<_, String>>()?,
            totals: table.totals().iter().map(with_argument).collect::<Result<_, _>>()?,
            once: table.once,
            expires: table.expires,
            editable,
        })
    }

    /// These and a parent's together. Only its own say what an approver may edit.
    pub fn and(mut self, other: &Self) -> Self {
        self.same.extend(other.same.iter().cloned());
        self.totals.extend(other.totals.iter().cloned());
        self.once = self.once.into_iter().chain(other.once).min_by_key(|it| it.ago());
        self.expires = self.expires.into_iter().chain(other.expires).max_by_key(|it| it.ago());
        self
    }

    /// Whether any of them goes by other calls.
    pub fn use_the_ledger(&self) -> bool {
        !self.same.is_empty() || self.look_back()
    }

    /// Whether any of them goes by calls that have run.
    pub fn look_back(&self) -> bool {
        self.once.is_some() || !self.totals.is_empty()
    }

    /// How long a call counts that starts now. A run's own total needs it only while the run is kept.
    pub fn count_until(&self, now: Timestamp) -> Option<Timestamp> {
        let of_totals = self.totals.iter().map(|(total, _)| match total.window {
            Some(window) => window.after(now),
            None if total.per == Per::Run => now,
            None => Timestamp::MAX,
        });
        of_totals.chain(self.once.map(|once| once.after(now))).max()
    }

    /// A tool that ignores letter case could take `ID` for `id`, while the rule took it for another call.
    pub fn check(&self, arguments: &Value) -> Result<(), String> {
        match self.same.iter().flatten().find(|it| it.find(arguments).is_err()) {
            Some(Argument { name, .. }) => {
                Err(format!("`{name}` must be given once, and spelt just so"))
            }
            None => Ok(()),
        }
    }

    /// `arguments` are those that the tool gets.
    pub fn ledger_call(
        &self,
        tool: &Tool,
        ids: (Option<&str>, &str),
        identity: &Identity,
        arguments: &Value,
    ) -> LedgerCall {
        let (name, Identity { tenant, user, .. }) = (&tool.spec.name, identity);
        let thread = identity.conversation(ids.0);
        // Every turn has another of these, so with one no call would be the same as any other. Context may be
        // such a value too, and only the operator knows.
        let passes = |name: &str, binding| match binding {
            Binding::Task => identity.has_passing_task(ids.0),
            Binding::Context(_) => self.same.iter().flatten().all(|it| it.name != name),
            other => other == Binding::RunId,
        };
        let is_bound_to = |name: &str, fits: &dyn Fn(&str, Binding) -> bool| {
            tool.bindings.iter().any(|it| it.0 == name && fits(name, it.1))
        };
        let all_but = |left_out: &dyn Fn(&str, Binding) -> bool| match arguments {
            Value::Object(fields) => {
                canonical_object(fields.iter().filter(|(key, _)| !is_bound_to(key, left_out)))
            }
            other => canonical(other),
        };
        // The other bindings say nothing within a thread, so to add one while a call waits changes nothing.
        let in_thread = all_but(&|name, binding| {
            !matches!(binding, Binding::Task | Binding::Context(_)) || passes(name, binding)
        });
        let mut fingerprints = vec![json::to_bytes(&(name, tenant, user, thread, in_thread))];
        // Also beside `same`, so that a change of that frees no call that is the same in all.
        if !self.same.is_empty() || self.once.is_some() {
            fingerprints.push(json::to_bytes(&(name, tenant, all_but(&passes))));
        }
        for same in &self.same {
            let named = same.iter().map(|it| (it.name.as_str(), it.find(arguments).ok().flatten()));
            let values =
                named.chain(tool.bindings.iter().map(|(name, _)| (name, arguments.get(name))));
            let values = values.filter(|(name, _)| !is_bound_to(name, &passes));
            let values: BTreeMap<_, _> = values
                .map(|(name, value)| (name, value.map_or(Value::Null, canonical_id)))
                .collect();
            fingerprints.push(json::to_bytes(&(name, tenant, "same", values)));
        }
        let summed = self.totals.iter().filter_map(|(_, argument)| argument.as_ref());
        LedgerCall {
            fingerprints: fingerprints.iter().map(|it| blake3::hash(it).into()).collect(),
            amounts: summed.map(|it| (it.name.clone(), it.addend(arguments).amount)).collect(),
            ..LedgerCall::bare(name, ids, identity)
        }
    }
}

struct SpeltOtherwise;

impl Argument {
    fn new(key: &str, name: &str, schema: &Value) -> Result<Self, String> {
        let is_one_name = schema["properties"].get(name).is_some();
        let path: Vec<_> = name.split(|it| it == '.' && !is_one_name).map(str::to_owned).collect();
        path.iter().try_fold(schema, |schema, step| {
            check_declared(key, step, schema).map(|()| &schema["properties"][step])
        })?;
        Ok(Self { name: name.to_owned(), path })
    }

    fn find<'a>(&self, arguments: &'a Value) -> Result<Option<&'a Value>, SpeltOtherwise> {
        let mut value = arguments;
        for step in &self.path {
            let mut keys = value.as_object().into_iter().flat_map(serde_json::Map::keys);
            if keys.any(|key| key != step && names::are_alike(key, step)) {
                return Err(SpeltOtherwise);
            }
            let Some(inner) = value.get(step) else { return Ok(None) };
            value = inner;
        }
        Ok(Some(value))
    }

    /// A number in quotes is not proper, but it counts once a person has let it through.
    pub fn addend(&self, arguments: &Value) -> Addend {
        let value = self.find(arguments).ok().flatten();
        let number = value
            .and_then(|it| it.as_number().cloned().or_else(|| it.as_str()?.trim().parse().ok()));
        let amount = number.and_then(|it| Decimal::try_from(it).ok());
        Addend {
            is_proper: amount.is_some() && value.is_some_and(Value::is_number),
            amount: amount.unwrap_or_default(),
        }
    }
}

fn check_declared(key: &str, name: &str, schema: &Value) -> Result<(), String> {
    if Schema::may_take(schema, name) {
        return Ok(());
    }
    Err(format!(
        "`{key}` names `{name}`, which is not an argument of the tool. {}",
        names::suggest(name, Schema::properties(schema))
    ))
}

/// Equal for values that differ only in the order of their keys, or in how a number is written.
pub fn canonical(value: &Value) -> Value {
    match value {
        Value::Number(number) => json!({ "number": Decimal::spelling(number) }),
        Value::Array(items) => items.iter().map(canonical).collect(),
        Value::Object(fields) => canonical_object(fields.iter()),
        other => other.clone(),
    }
}

fn canonical_object<'a>(fields: impl Iterator<Item = (&'a String, &'a Value)>) -> Value {
    let sorted: BTreeMap<_, _> = fields.collect();
    let fields = sorted.into_iter().map(|(key, value)| (key.clone(), canonical(value)));
    Value::from_iter([("object", fields.collect::<Value>())])
}

/// In a URL, `17` and `"17"` are one order.
fn canonical_id(value: &Value) -> Value {
    let whole =
        value.as_str().and_then(|text| text.parse::<Number>().ok().filter(|it| !it.is_f64()));
    whole.map_or_else(|| canonical(value), |number| canonical(&number.into()))
}
