//! Choosing the entries that a context packet carries.

use std::collections::{BTreeMap, HashSet};

use super::Reader;
use super::rank::Ranked;
use crate::base::error::Result;
use crate::base::types::Scope;
use crate::storage::record::{Because, PacketSize, Reason, Recall, Usage};
use crate::storage::store::{Entry, EntryState, Expiry, Selection};

const MAX_OMISSIONS: usize = 20;
/// What an entry costs in a prompt besides its text.
const TOKENS_PER_ENTRY: usize = 4;
/// A folder always has some passage that is a little like the goal. So one needs this share of the best one's score.
const PASSAGE_FLOOR: f64 = 0.4;

impl Reader<'_> {
    /// Another owner's or tenant's entry is no candidate, so it is neither listed nor counted.
    pub async fn recall(&self, goal: &str, budget: PacketSize) -> Result<Recall> {
        let own = || self.selection.clone();
        let other_scopes = Scope::ALL
            .iter()
            .copied()
            .filter(|scope| !self.selection.scopes.contains(scope))
            .collect();
        let in_state = |state| Selection { states: vec![state], expiry: Expiry::Either, ..own() };
        let (reasons, selections): (Vec<Reason>, Vec<Selection>) = [
            (Reason::OverBudget, own()),
            (Reason::OutOfScope, Selection { scopes: other_scopes, ..own() }),
            (Reason::Expired, Selection { expiry: Expiry::Expired, ..own() }),
            (Reason::Quarantined, in_state(EntryState::Quarantined)),
            (Reason::Superseded, in_state(EntryState::Superseded)),
        ]
        .into_iter()
        .unzip();
        let candidates = usize::from(budget.entries) + MAX_OMISSIONS;
        let (mut groups, Ranked { entries: mut relevant, lacking }) = tokio::try_join!(
            self.store.newest(selections, candidates),
            self.rank(goal, candidates)
        )?;

        let (mut recall, mut taken, mut seen, mut room) =
            (Recall::default(), Vec::new(), HashSet::new(), budget.tokens);
        let best = relevant.iter().find(|it| it.0.folder().is_some()).map_or(0.0, |it| it.1);
        relevant
            .retain(|(entry, score)| entry.folder().is_none() || *score >= PASSAGE_FLOOR * best);
        let newest =
            std::mem::take(&mut groups[0].0).into_iter().filter(|_| self.retrieval.pads_packets);
        for (entry, reason) in relevant
            .into_iter()
            .map(|(entry, _)| (entry, Reason::Relevant))
            .chain(newest.map(|entry| (entry, Reason::Recent)))
            .filter(|(entry, _)| seen.insert(entry.id.clone()))
        {
            let tokens = Usage::estimate(entry.text.len(), 0).total() + TOKENS_PER_ENTRY;
            if taken.len() < budget.entries.into() && tokens <= room {
                room -= tokens;
                recall.included.push(Because { id: entry.id.clone(), reason });
                taken.push(entry);
            } else {
                groups[0].0.push(entry);
            }
        }
        // Where the newest are candidates, all of the tenant's entries are.
        let own = |entries: &[Entry]| entries.iter().filter(|it| it.folder().is_none()).count();
        let unlisted = groups[0].1.saturating_sub(own(&taken) + own(&groups[0].0));
        groups[0].1 = groups[0].0.len() + if self.retrieval.pads_packets { unlisted } else { 0 };

        // In turns, so that no one reason crowds the others out of the list.
        let in_turn = (0..MAX_OMISSIONS).flat_map(|turn| {
            reasons
                .iter()
                .zip(&groups)
                .filter_map(move |(reason, (entries, _))| Some((entries.get(turn)?, *reason)))
        });
        recall.omitted = in_turn
            .take(MAX_OMISSIONS)
            .map(|(entry, reason): (&Entry, _)| Because { id: entry.id.clone(), reason })
            .collect();
        recall.omitted.sort_by(|a, b| a.id.cmp(&b.id));
        let counts: BTreeMap<Reason, usize> = reasons
            .into_iter()
            .zip(groups.iter().map(|(_, count)| *count))
            .filter(|(_, count)| *count > 0)
            .collect();
        recall.omitted_counts =
            (counts.values().sum::<usize>() > recall.omitted.len()).then_some(counts);
        Ok(Recall { found: self.found(taken, lacking), ..recall })
    }
}
