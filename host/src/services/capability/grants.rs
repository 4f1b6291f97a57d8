use std::collections::BTreeSet;

use toml::Spanned;

use super::{Capabilities, Capability, HTTP};
use crate::base::error::{Result, bad_input};
use crate::base::manifest::Manifest;
use crate::base::types::Tier;

/// Names from the table of capabilities, with all that they imply. Only parsing makes one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Grants(BTreeSet<String>);

impl Grants {
    pub fn parse(table: &Capabilities, names: &[impl AsRef<str>]) -> Result<Self> {
        let mut grants = Self::default();
        for name in names {
            grants.insert(table.named(name.as_ref())?);
        }
        Ok(grants)
    }

    pub fn from_manifest(
        table: &Capabilities,
        manifest: &Manifest,
        names: &[Spanned<String>],
    ) -> Result<Self> {
        let mut grants = Self::default();
        for name in names {
            grants.insert(
                table
                    .named(name.get_ref())
                    .map_err(|cause| manifest.error_at(name.span(), cause))?,
            );
        }
        Ok(grants)
    }

    pub fn with_http(mut self) -> Self {
        self.0.insert(HTTP.to_owned());
        self
    }

    /// Adds and then takes away. To revoke a tier also takes the all-tier interface, which would
    /// reach it. To revoke an all-tier interface also takes its tiers, but for those added by name.
    pub fn changed(
        mut self,
        table: &Capabilities,
        added: &[String],
        revoked: &[String],
    ) -> Result<Self> {
        let added = added.iter().map(|name| table.named(name)).collect::<Result<Vec<_>>>()?;
        for capability in &added {
            self.insert(capability);
        }
        let before = self.clone();
        for name in revoked {
            let capability = table.named(name)?;
            let wider =
                table.iter().filter(|it| it.implies.contains(&capability.name)).map(|it| &it.name);
            let narrower =
                capability.implies.iter().filter(|name| added.iter().all(|it| it.name != **name));
            let gone: Vec<&String> = wider.chain(narrower).chain([&capability.name]).collect();
            if !gone.iter().any(|name| before.contains(name)) {
                let held = if before.0.is_empty() {
                    "nothing".to_owned()
                } else {
                    before.names().join(", ")
                };
                return Err(bad_input!(
                    "--revoke {name} removes nothing: the agent is granted {held}. Leave the flag out, or name one of those"
                ));
            }
            self.0.retain(|name| !gone.contains(&name));
        }
        Ok(self)
    }

    /// Without the grants of memory that `other` lacks.
    pub fn within(mut self, other: &Self) -> Self {
        let is_of_memory = |name: &str| {
            let kind = name.strip_prefix("read-").or(name.strip_prefix("write-"));
            kind.is_some_and(|it| it == "memory" || it.parse::<Tier>().is_ok())
        };
        self.0.retain(|name| !is_of_memory(name) || other.contains(name));
        self
    }

    fn insert(&mut self, capability: &Capability) {
        self.0.insert(capability.name.clone());
        self.0.extend(capability.implies.iter().cloned());
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().cloned().collect()
    }

    pub fn capabilities<'a>(
        &self,
        table: &'a Capabilities,
    ) -> impl Iterator<Item = &'a Capability> {
        table.iter().filter(|capability| self.contains(&capability.name))
    }

    pub fn writable_tiers(&self) -> Vec<Tier> {
        Tier::ALL.iter().copied().filter(|tier| self.contains(&format!("write-{tier}"))).collect()
    }

    pub fn readable_tiers(&self, table: &Capabilities) -> Vec<Tier> {
        self.capabilities(table).filter_map(|capability| capability.reads).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};
    use proptest::test_runner::RngSeed;

    use super::*;

    fn memory_grants() -> Vec<String> {
        let tiers = ["memory", "working", "episodic", "semantic"];
        ["read", "write"]
            .iter()
            .flat_map(|verb| tiers.map(|tier| format!("{verb}-{tier}")))
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn nothing_that_is_left_reaches_what_was_revoked(
            base in subsequence(memory_grants(), 0..=8),
            added in subsequence(memory_grants(), 0..=8),
            revoked in select(memory_grants()),
        ) {
            let table = Capabilities::default();
            let base = Grants::parse(&table, &base).unwrap();
            let before = base.clone().changed(&table, &added, &[]).unwrap();
            if let Ok(after) = base.changed(&table, &added, std::slice::from_ref(&revoked)) {
                prop_assert!(after.0.is_subset(&before.0) && after != before);
                prop_assert!(after.capabilities(&table).all(|it| it.name != revoked && !it.implies.contains(&revoked)));
            } else {
                prop_assert!(!before.contains(&revoked));
            }
        }
    }
}
