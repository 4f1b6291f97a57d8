//! The attachments that a run's guests may name, and fetching them for a model.

use std::collections::{HashMap, HashSet};

use super::RunContext;
use crate::base::attachment::{Attachment, AttachmentRef};
use crate::base::error::{Error, Result};
use crate::base::files::MIB;
use crate::base::types::EventType;
use crate::services::model::{Chat, Message};
use crate::storage::journal;

/// What one run stores, with all that its tools return.
const MAX_STORED_MIB: usize = 64;

/// It is built anew on each pass through the run, from what the agent was given.
#[derive(Default)]
pub struct Shelf {
    /// False for an agent that could not see one, or that runs elsewhere.
    pub takes_any: bool,
    /// Each by its id, with the earlier run that stores it, unless this one does.
    known: HashMap<String, (AttachmentRef, Option<String>)>,
    opened: HashMap<String, Attachment>,
}

impl Shelf {
    pub fn add(&mut self, references: &[AttachmentRef], earlier_run: Option<&String>) {
        for reference in references {
            let place = (reference.clone(), earlier_run.cloned());
            self.known.entry(reference.id.clone()).or_insert(place);
        }
    }

    /// Leaves in the chat the ids of the files that the model is to get, and blanks the others: any that the agent was
    /// not given, and those past what one request may have. The user's come first, and then the latest.
    pub fn choose(&self, chat: &mut Chat) {
        let (mut named, mut is_a_tools) = (Vec::new(), false);
        for message in &chat.messages {
            match message.attachment() {
                Some(id) => named.extend(self.known.get(id).map(|(it, _)| (is_a_tools, it))),
                None => is_a_tools = matches!(message, Message::Tool { .. }),
            }
        }
        named.reverse();
        named.sort_by_key(|(is_a_tools, _)| *is_a_tools);
        let (mut chosen, mut room) = (HashSet::new(), Attachment::MAX_REQUEST_MIB * MIB);
        for (_, AttachmentRef { id, bytes, .. }) in named {
            if let Some(left) = room.checked_sub(*bytes as usize)
                && chosen.len() < Attachment::MAX_IN_A_REQUEST
                && chosen.insert(id)
            {
                room = left;
            }
        }
        for message in &mut chat.messages {
            if let Message::Attachment(id) = message
                && !chosen.contains(id)
            {
                id.clear();
            }
        }
    }

    fn own_bytes(&self) -> usize {
        self.known.values().filter(|(_, run)| run.is_none()).map(|(it, _)| it.bytes as usize).sum()
    }
}

impl RunContext {
    /// Stores what a tool returned, as far as the run has room. Returns those that it has.
    pub fn keep_attachments(&self, call: u32, attachments: Vec<Attachment>) -> Vec<AttachmentRef> {
        let (mut kept, takes_any) = (Vec::new(), self.attachments.lock().takes_any);
        for attachment in
            attachments.into_iter().filter(|_| takes_any).take(Attachment::MAX_IN_A_REQUEST)
        {
            let (reference, mut at_hand) = (attachment.reference.clone(), self.attachments.lock());
            if !at_hand.known.get(&reference.id).is_some_and(|(_, run)| run.is_none()) {
                if at_hand.own_bytes() + attachment.size() > MAX_STORED_MIB * MIB {
                    continue;
                }
                at_hand.known.insert(reference.id.clone(), (reference.clone(), None));
                self.journal.note(call, None, attachment);
            }
            kept.push(reference);
        }
        kept
    }

    /// Gives the chat the files that it still names once they are [chosen](Shelf::choose).
    pub(super) async fn open_attachments(&self, chat: &mut Chat) -> Result<()> {
        let wanted: HashSet<&String> =
            chat.messages.iter().filter_map(Message::attachment).collect();
        let unread: HashSet<_> = {
            let Shelf { known, opened, .. } = &mut *self.attachments.lock();
            opened.retain(|id, _| wanted.contains(id));
            let missing = wanted.iter().filter(|id| !opened.contains_key(**id));
            missing.filter_map(|id| known.get(*id)).map(|(_, run)| run.clone()).collect()
        };
        for run in unread {
            let stored = self.stored_attachments(run.as_deref()).await?.into_iter();
            let stored = stored.filter(|it| it.is_whole() && wanted.contains(&it.reference.id));
            self.attachments.lock().opened.extend(stored.map(|it| (it.reference.id.clone(), it)));
        }
        chat.files.clone_from(&self.attachments.lock().opened);
        Ok(())
    }

    /// None of a run that has been erased or deleted since.
    async fn stored_attachments(&self, earlier_run: Option<&str>) -> Result<Vec<Attachment>> {
        let mut rows = match earlier_run {
            None => self.journal.rows(),
            Some(id) => match self.outside()?.store.run(id).await {
                Ok(stored) => stored.records,
                Err(Error::NotFound(_)) => Vec::new(),
                Err(other) => return Err(other),
            },
        };
        rows.retain(|row| row.kind == EventType::AttachmentStored);
        let id = earlier_run.unwrap_or(&self.journal.run_id);
        Ok(journal::originals(id, &rows, &self.journal.redactor)?
            .iter()
            .flat_map(crate::storage::record::Row::read)
            .collect())
    }
}
