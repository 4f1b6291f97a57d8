//! Which calls may run.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::condition::Condition;
use super::guards::Guards;
use crate::base::error::Result;
use crate::base::manifest::{Either, FlowSection, Manifest, RuleTable, Unknown, WrittenRule};
use crate::base::time::Age;
use crate::base::types::{SideEffect, Verdict};
use crate::base::{json, names};
use crate::services::tool::{Kind, MEMORY_TOOLS, MEMORY_WRITE, Tool, Toolbox};

#[derive(Clone)]
pub struct Policy {
    read: Verdict,
    draft: Verdict,
    write: Verdict,
    pub unknown: Unknown,
    pub expires: Option<Age>,
    pub flows: Arc<BTreeMap<String, FlowSection>>,
    tools: BTreeMap<String, Rule>,
    /// For a tool that has no rule.
    no_guards: Arc<Guards>,
    /// For a child: the policy of each run above it, fitted to the child's tools.
    above: Vec<Self>,
    /// In one of those: the classes of its own tools, which a delegate's of the same name can't be below.
    classes: BTreeMap<String, SideEffect>,
}

#[derive(Clone, Default)]
struct Rule {
    written: RuleTable,
    /// Absent: the tool's class decides.
    verdict: Option<VerdictRule>,
    guards: Arc<Guards>,
}

#[derive(Clone)]
enum VerdictRule {
    Always(Verdict),
    Depends { condition: Arc<Condition>, then: Verdict, otherwise: Verdict },
}

/// Rules that an eval case lays over the project's.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a policy")]
pub struct PolicyChanges {
    read: Option<Verdict>,
    draft: Option<Verdict>,
    write: Option<Verdict>,
    pub tools: BTreeMap<String, WrittenRule>,
}

impl Policy {
    /// A rule for a tool that does not exist is an error: a misspelt `deny` would deny nothing.
    pub fn new(manifest: &Manifest, toolbox: &Toolbox) -> Result<Self> {
        let is_a_tool = |name: &str| toolbox.may_have(name) || MEMORY_TOOLS.contains(&name);
        let of_policy =
            manifest.policy.tools.iter().map(|(name, it)| ("the policy", name, it.span()));
        let mut named =
            of_policy.chain(manifest.flow.iter().map(|(name, it)| ("[flow]", name, it.span())));
        if let Some((table, name, span)) = named.find(|(_, name, _)| !is_a_tool(name)) {
            let fix =
                names::suggest(name, toolbox.of_the_tree().into_iter().map(|it| &*it.spec.name));
            return Err(manifest
                .error_at(span, format!("{table} names `{name}`, which is not a tool. {fix}")));
        }
        Self::of_any_tools(manifest, toolbox)
    }

    /// For a manifest that may have more tools than `toolbox`.
    pub fn of_any_tools(manifest: &Manifest, toolbox: &Toolbox) -> Result<Self> {
        let (section, mut tools) = (&manifest.policy, BTreeMap::new());
        for (name, written) in &section.tools {
            let rule = Rule::new(name, written.get_ref().to_table(), toolbox);
            tools.insert(
                name.clone(),
                rule.map_err(|cause| manifest.error_at(written.span(), cause))?,
            );
        }
        for (name, flow) in &manifest.flow {
            let checked = flow
                .get_ref()
                .check(toolbox.get(name).map_or(&Value::Null, |it| &it.schema.source));
            checked.map_err(|cause| {
                manifest.error_at(flow.span(), format!("[flow.{name}] is not valid: {cause}"))
            })?;
        }
        Ok(Self {
            flows: Arc::new(
                manifest
                    .flow
                    .iter()
                    .map(|(name, it)| (name.clone(), it.get_ref().clone()))
                    .collect(),
            ),
            read: section.read,
            draft: section.draft,
            write: section.write,
            unknown: section.unknown,
            expires: section.expires,
            no_guards: Arc::default(),
            above: Vec::new(),
            classes: BTreeMap::new(),
            tools,
        })
    }

    /// For a child that has `toolbox`. Each call then gets the strictest that any policy above it says.
    pub fn under(
        &self,
        parent: &Self,
        parents_tools: &Toolbox,
        toolbox: &Toolbox,
    ) -> Result<Self, String> {
        let classes =
            parents_tools.iter().map(|it| (it.spec.name.clone(), it.spec.side_effect)).collect();
        let mut above = parent.above.clone();
        above.push(Self { above: Vec::new(), classes, ..parent.clone() });
        for (name, rule) in above.iter_mut().flat_map(|it| &mut it.tools) {
            *rule = Rule::new(name, RuleTable { editable: None, ..rule.written.clone() }, toolbox)?;
        }
        let (mut own, mut flows) = (self.clone(), BTreeMap::clone(&self.flows));
        // What a plan above relies on is not the child's to vouch for.
        for (name, flow) in flows.iter_mut().filter(|_| parent.uses_planned()) {
            flow.vouches.retain(|_| parent.flows.contains_key(name));
        }
        for (name, theirs) in parent.flows.iter() {
            flows
                .entry(name.clone())
                .and_modify(|it| *it = it.and(theirs))
                .or_insert_with(|| theirs.clone());
        }
        let all = || above.iter().chain([self]);
        for name in toolbox.names().filter(|name| all().any(|it| it.tools.contains_key(*name))) {
            let guards_of = |policy: &Self| {
                let mut guards = Guards::clone(policy.guards(name));
                guards.expires = guards.expires.or(policy.expires);
                guards
            };
            let guards =
                above.iter().fold(guards_of(self), |so_far, it| so_far.and(&guards_of(it)));
            own.tools.entry(name.to_owned()).or_default().guards = guards.into();
        }
        let expires = all().filter_map(|it| it.expires).max_by_key(|it| it.ago());
        Ok(Self { flows: flows.into(), expires, above, ..own })
    }

    /// Whether a rule could hold or deny a call of one of the host's memory tools.
    pub fn restricts_memory(manifest: &Manifest) -> bool {
        let rules = MEMORY_TOOLS.iter().filter_map(|name| manifest.policy.tools.get(*name));
        rules.map(toml::Spanned::get_ref).any(|rule| !matches!(rule, Either::Short(Verdict::Allow)))
    }

    pub fn denies_memory_writes(&self) -> bool {
        matches!(self.verdict_rule(MEMORY_WRITE), Some(VerdictRule::Always(Verdict::Deny)))
            || self.above.iter().any(Self::denies_memory_writes)
    }

    fn verdict_rule(&self, tool: &str) -> Option<&VerdictRule> {
        self.tools.get(tool)?.verdict.as_ref()
    }

    pub fn uses_planned(&self) -> bool {
        let of_rules = self
            .tools
            .values()
            .flat_map(|it| [it.written.verdict, it.written.then, it.written.otherwise])
            .flatten();
        of_rules.chain([self.read, self.draft, self.write]).any(|it| it == Verdict::Planned)
            || self.above.iter().any(Self::uses_planned)
    }

    /// A read whose destination the model picks can carry data out, so with `targets` it is ruled like a write.
    pub fn class_of(&self, tool: &Tool) -> SideEffect {
        self.class_by_name(&tool.spec.name, tool.spec.side_effect)
    }

    fn class_by_name(&self, tool: &str, declared: SideEffect) -> SideEffect {
        let has_targets = self.flows.get(tool).is_some_and(|it| !it.targets().is_empty());
        let class = if has_targets { SideEffect::Write } else { declared };
        self.classes.get(tool).map_or(class, |own| class.max(*own))
    }

    pub fn guards(&self, tool: &str) -> &Arc<Guards> {
        self.tools.get(tool).map_or(&self.no_guards, |rule| &rule.guards)
    }

    /// What a change leaves unsaid of a tool's rule stays.
    pub fn changed(&self, changes: &PolicyChanges, toolbox: &Toolbox) -> Result<Self, String> {
        let mut tools = self.tools.clone();
        for (name, change) in &changes.tools {
            let below = tools.remove(name).map(|rule| rule.written).unwrap_or_default();
            tools.insert(name.clone(), Rule::new(name, change.to_table().over(below), toolbox)?);
        }
        Ok(Self {
            read: changes.read.unwrap_or(self.read),
            draft: changes.draft.unwrap_or(self.draft),
            write: changes.write.unwrap_or(self.write),
            tools,
            ..self.clone()
        })
    }

    pub fn digest(&self) -> String {
        let describe = |(name, rule): (&String, &Rule)| match &rule.verdict {
            Some(VerdictRule::Always(verdict)) if !rule.written.has_guards() => {
                json!([name, verdict])
            }
            Some(VerdictRule::Depends { condition, then, otherwise })
                if !rule.written.has_guards() =>
            {
                json!([name, condition.source, then, otherwise])
            }
            _ => json!([name, rule.written]),
        };
        let rules = self.tools.iter().map(describe);
        // A default leaves the digest as it was before there was a choice.
        let unknown = (self.unknown != Unknown::Deny).then(|| json!(self.unknown));
        json::digest_of(&(
            self.read,
            self.draft,
            self.write,
            rules
                .chain(unknown)
                .chain(self.expires.map(|it| json!(it)))
                .chain((!self.flows.is_empty()).then(|| json!(self.flows)))
                .chain(self.above.iter().map(|it| it.digest().into()))
                .collect::<Value>(),
        ))
    }

    /// Whether any call of the tool could run.
    pub fn discloses(&self, tool: &Tool) -> bool {
        self.above.iter().chain([self]).all(|policy| match policy.verdict_rule(&tool.spec.name) {
            Some(VerdictRule::Depends { then, otherwise, .. }) => {
                then.min(otherwise) != &Verdict::Deny
            }
            _ => policy.own_verdict(tool, &Value::Null).0 != Verdict::Deny,
        })
    }

    /// Whether a call's verdict may turn on its arguments.
    pub fn has_a_condition_for(&self, tool: &str) -> bool {
        self.conditions_for(tool).next().is_some()
    }

    /// As they are written, with those of the policies above.
    pub fn conditions_for(&self, tool: &str) -> impl Iterator<Item = &Value> {
        self.above.iter().chain([self]).filter_map(move |it| match it.verdict_rule(tool)? {
            VerdictRule::Depends { condition, .. } => Some(&condition.source),
            VerdictRule::Always(_) => None,
        })
    }

    /// For a tool that only its server can tell of. None where that depends on what is not known.
    pub fn of_unseen(&self, tool: &str, class: Option<SideEffect>) -> Option<Verdict> {
        let own = |policy: &Self| match policy.verdict_rule(tool) {
            Some(VerdictRule::Always(verdict)) => Some(*verdict),
            _ => class
                .map(|it| policy.of_class(it).max(policy.of_class(policy.class_by_name(tool, it)))),
        };
        self.above.iter().try_fold(own(self)?, |so_far, it| Some(so_far.max(own(it)?)))
    }

    fn of_class(&self, class: SideEffect) -> Verdict {
        match class {
            SideEffect::Read => self.read,
            SideEffect::Draft => self.draft,
            SideEffect::Write => self.write,
        }
    }

    /// The verdict, and the rule that gave it.
    pub fn judge(&self, tool: &Tool, arguments: &Value) -> (Verdict, String) {
        let stricter = |so_far: (Verdict, String), (verdict, why)| {
            if verdict > so_far.0 {
                (verdict, format!("for an agent that delegated this, {why}"))
            } else {
                so_far
            }
        };
        self.above
            .iter()
            .map(|it| it.own_verdict(tool, arguments))
            .fold(self.own_verdict(tool, arguments), stricter)
    }

    fn own_verdict(&self, tool: &Tool, arguments: &Value) -> (Verdict, String) {
        let (name, class) = (&tool.spec.name, self.class_of(tool));
        if let Some(rule) = self.verdict_rule(name) {
            let (verdict, when) = rule.judge(arguments);
            let condition = match rule {
                // The approver needs to know what it asks.
                VerdictRule::Depends { condition, .. } if verdict == Verdict::ApprovalRequired => {
                    format!(": {}", condition.source)
                }
                _ => String::new(),
            };
            return (verdict, format!("the policy for {name} is {verdict}{when}{condition}"));
        }
        match tool.kind {
            Kind::Agent { .. } => {
                return (
                    Verdict::Allow,
                    format!("{name} is an agent, whose own calls are ruled on"),
                );
            }
            Kind::Dialogue => return (Verdict::Allow, format!("{name} only passes words on")),
            _ => {}
        }
        let verdict = self.of_class(class);
        // A guest that is granted a write needs no approval for it either.
        if (tool.kind, tool.spec.side_effect) == (Kind::Memory, SideEffect::Write)
            && matches!(verdict, Verdict::Planned | Verdict::ApprovalRequired)
        {
            return (
                Verdict::Allow,
                format!("{name} was granted, and the policy has no rule for it"),
            );
        }
        if class != tool.spec.side_effect {
            // A denial of its own class stands.
            let verdict = verdict.max(self.of_class(tool.spec.side_effect));
            let is_its_own = self.classes.get(name) == Some(&class);
            let because = if is_its_own { "is also a tool of its own" } else { "has targets" };
            return (
                verdict,
                format!(
                    "{name} {because}, so it is ruled like a {class}, and the policy for it is {verdict}"
                ),
            );
        }
        let because =
            tool.classed_because.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        (
            verdict,
            format!("{name} is a {class} tool{because}, and the policy for those is {verdict}"),
        )
    }
}

impl Rule {
    fn new(name: &str, written: RuleTable, toolbox: &Toolbox) -> Result<Self, String> {
        let (tool, wrong) = (toolbox.get(name), |cause: &str| {
            format!("the rule for `{name}` is not valid: {cause}")
        });
        let verdict = match (written.verdict, &written.condition, written.then, written.otherwise) {
            (verdict, None, None, None) => verdict.map(VerdictRule::Always),
            (None, Some(condition), Some(then), Some(otherwise)) => {
                let condition =
                    Condition::new(condition, tool.map_or(&Value::Null, |it| &it.schema.source))
                        .map_err(|cause| {
                            format!("the condition for `{name}` is not valid: {cause}")
                        })?;
                Some(VerdictRule::Depends { condition: Arc::new(condition), then, otherwise })
            }
            (Some(_), ..) => {
                return Err(wrong("it has `verdict`, and also `if`, `then` or `else`. Keep one"));
            }
            _ => return Err(wrong("`if`, `then` and `else` go together. Give all three")),
        };
        let guards = Guards::new(&written, tool).map_err(|cause| wrong(&cause))?.into();
        Ok(Self { written, verdict, guards })
    }
}

impl VerdictRule {
    fn judge(&self, arguments: &Value) -> (Verdict, &'static str) {
        match self {
            Self::Always(verdict) => (*verdict, ""),
            Self::Depends { condition, then, otherwise } => match condition.holds(arguments) {
                Some(true) => (*then, " when its arguments meet the condition"),
                Some(false) => (*otherwise, " when its arguments don't meet the condition"),
                None => {
                    (*then.max(otherwise), " when a value in the condition is missing or ill-typed")
                }
            },
        }
    }
}
