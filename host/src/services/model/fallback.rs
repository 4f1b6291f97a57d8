//! A model, and those that stand in for it while it is down.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toml::Spanned;

use super::endpoint::Endpoint;
use super::refusal::TOO_LONG;
use super::{Chat, Conversation};
use crate::base::error::Result;
use crate::base::manifest::{Manifest, ModelSection};
use crate::base::net::Network;
use crate::base::secret::Credentials;
use crate::storage::journal::Journal;
use crate::storage::record::{Completion, ModelError, ModelOutcome, PassedOver, Usage};

/// For how long one that was down is skipped, unless it asked for longer.
const REST: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_mins(10);

pub struct Chain {
    first: Link,
    fallbacks: Vec<Link>,
}

struct Link {
    endpoint: Endpoint,
    skipped_until: Mutex<Option<Instant>>,
}

impl Chain {
    pub fn new(
        manifest: &Manifest,
        table: &Spanned<ModelSection>,
        credentials: &Credentials,
        network: &Arc<Network>,
    ) -> Result<Self> {
        let link = |table| {
            let endpoint = Endpoint::new(manifest, table, credentials, network.clone())?;
            Result::<_>::Ok(Link { endpoint, skipped_until: Mutex::default() })
        };
        let fallbacks = table.get_ref().fallback.iter().map(link);
        Ok(Self { first: link(table)?, fallbacks: fallbacks.collect::<Result<_>>()? })
    }

    pub fn first(&self) -> &Endpoint {
        &self.first.endpoint
    }

    pub fn fallbacks(&self) -> impl Iterator<Item = &Endpoint> {
        self.fallbacks.iter().map(|it| &it.endpoint)
    }

    /// Those that were down lately are asked last, so that none is given up on while all others fail.
    pub async fn complete(
        &self,
        chat: &Chat,
        conversation: &Mutex<Conversation>,
        journal: &Journal,
        call: u32,
    ) -> Result<Completion> {
        let all = || std::iter::once(&self.first).chain(&self.fallbacks).enumerate();
        let (mut order, now): (Vec<_>, _) = (all().collect(), Instant::now());
        order
            .sort_by_cached_key(|(_, it)| it.skipped_until.lock().is_some_and(|until| until > now));
        let (mut usage, mut attempts, mut failures) = (Usage::default(), 0, Vec::new());
        loop {
            let ((place, Link { endpoint, skipped_until }), is_last) =
                (order.remove(0), order.is_empty());
            let prepared = conversation.lock().prepare(chat, &endpoint.provider);
            let (mut completion, seen) =
                endpoint.complete(&prepared, journal, call, is_last).await?;
            usage.add(completion.usage);
            attempts += completion.attempts;
            let outage = match &completion.outcome {
                ModelOutcome::Error(ModelError::Unavailable(why)) => Some(why.clone()),
                _ => None,
            };
            let rest = seen.last_asked.unwrap_or_default().clamp(REST, LONGEST_REST);
            if !seen.was_rushed {
                *skipped_until.lock() = outage.is_some().then(|| Instant::now() + rest);
            }
            if let Some(why) = outage.filter(|_| !is_last) {
                failures.push(PassedOver { model: completion.model, why });
                continue;
            }
            // A stand-in's refusal is not the last word while a model before it may only be down.
            if let ModelOutcome::Error(ModelError::Rejected(why) | ModelError::Malformed(why)) =
                &completion.outcome
                && place > 0
                && !why.starts_with(TOO_LONG)
            {
                order.retain(|(other, _)| *other < place);
                if !order.is_empty() {
                    failures.push(PassedOver { why: why.clone(), model: completion.model });
                    continue;
                }
                let why = format!(
                    "{} is down, and its fallback failed: {why}",
                    self.first().provider.model
                );
                completion.outcome = ModelOutcome::Error(ModelError::Unavailable(why));
            }
            let skipped =
                order.iter().filter(|(other, _)| *other < place).map(|(_, it)| PassedOver {
                    model: it.endpoint.provider.model.clone(),
                    why: "it was down a moment ago, so it was not asked".to_owned(),
                });
            let passed_over = skipped.chain(failures).collect();
            return Ok(Completion { passed_over, usage, attempts, ..completion });
        }
    }
}
