//! One call of a model.

use serde::{Deserialize, Serialize};

use super::or_default;
use crate::base::manifest::{ModelApi, Price};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelCall {
    /// A digest of the chat. A chat grows with each step, and its parts are in the journal already.
    pub request: String,
    /// How many the chat had.
    #[serde(deserialize_with = "or_default")]
    pub messages: usize,
    /// Whether the host made it, to get the run's plan.
    #[serde(rename = "forPlan", default, skip_serializing_if = "std::ops::Not::not")]
    pub for_plan: bool,
    #[serde(flatten)]
    pub completion: Completion,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    pub model: String,
    /// The origin that was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// Tells apart the paths and keys by which one server is asked. It is a digest of their names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub api: ModelApi,
    /// The models that were down, so that this one was asked.
    #[serde(rename = "passedOver", default, skip_serializing_if = "Vec::is_empty")]
    pub passed_over: Vec<PassedOver>,
    #[serde(flatten)]
    pub outcome: ModelOutcome,
    #[serde(deserialize_with = "or_default")]
    pub usage: Usage,
    /// The requests that were made, so none for a script.
    #[serde(deserialize_with = "or_default")]
    pub attempts: u32,
    /// Whether the server asked for a wait that ends after the run's time does.
    #[serde(skip)]
    pub(crate) outlasts_the_run: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PassedOver {
    pub model: String,
    pub why: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModelOutcome {
    Reply(Reply),
    Error(ModelError),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    pub message: Assistant,
    #[serde(deserialize_with = "or_default")]
    pub finish: Finish,
    /// As the provider sent them, in JSON text. They go back to it, and to no guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Assistant {
    pub content: Option<String>,
    pub calls: Vec<RequestedCall>,
    /// The fields that we don't know, as JSON text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
}

/// A call that a model asks for. Its agent decides whether to make it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestedCall {
    pub id: String,
    pub name: String,
    /// As the model wrote them.
    pub arguments: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    #[default]
    Complete,
    Length,
    Filtered,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", content = "message", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ModelError {
    Unavailable(String),
    Rejected(String),
    Malformed(String),
}

impl ModelError {
    /// Its kind, as its JSON has it, and its message.
    pub fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Unavailable(message) => ("unavailable", message),
            Self::Rejected(message) => ("rejected", message),
            Self::Malformed(message) => ("malformed", message),
        }
    }
}

/// Tokens, as the model's server counted them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Usage {
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// Those of the input that were read from the provider's cache.
    #[serde(skip_serializing_if = "is_default")]
    pub cached_tokens: usize,
    /// Those of the input that were written to it.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_tokens: usize,
    /// Those of the output that were reasoning.
    #[serde(skip_serializing_if = "is_default")]
    pub reasoning_tokens: usize,
    /// At the prices that its model had then, if it had any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
    /// Whether a server gave no count, so that four bytes were taken for a token.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
}

impl Usage {
    pub(crate) const BYTES_PER_TOKEN: usize = 4;

    pub(crate) fn estimate(input_bytes: usize, output_bytes: usize) -> Self {
        Self {
            input_tokens: input_bytes / Self::BYTES_PER_TOKEN,
            output_tokens: output_bytes / Self::BYTES_PER_TOKEN,
            estimated: true,
            ..Self::default()
        }
    }

    pub(crate) fn add(&mut self, more: Self) {
        for (count, more) in [
            (&mut self.input_tokens, more.input_tokens),
            (&mut self.output_tokens, more.output_tokens),
            (&mut self.cached_tokens, more.cached_tokens),
            (&mut self.cache_write_tokens, more.cache_write_tokens),
            (&mut self.reasoning_tokens, more.reasoning_tokens),
        ] {
            *count = count.saturating_add(more);
        }
        self.cost = Cost::sum(self.cost, more.cost);
        self.estimated |= more.estimated;
    }

    #[allow(clippy::cast_precision_loss, reason = "exact far beyond any store's tokens")]
    fn at(self, Price { input, output, cached, cache_write }: Price) -> f64 {
        let read = self.cached_tokens.min(self.input_tokens);
        let written = self.cache_write_tokens.min(self.input_tokens - read);
        let each = [
            (self.input_tokens - read - written, input),
            (read, cached.unwrap_or(input)),
            (written, cache_write.unwrap_or(input)),
            (self.output_tokens, output),
        ];
        each.iter().map(|(tokens, price)| *tokens as f64 * price.0).sum::<f64>() / 1e6
    }

    pub(crate) fn priced(self, price: Price) -> Self {
        Self { cost: Some(self.at(price).into()), ..self }
    }

    /// As it was recorded, or else at today's prices.
    pub(crate) fn cost_at(self, price: Option<Price>) -> Option<f64> {
        self.cost.map(f64::from).or(price.map(|price| self.at(price)))
    }

    pub fn total(self) -> usize {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

/// A sum of money, to a millionth of a millionth. `f64::from` gives its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Cost(u64);

impl Cost {
    const PARTS: f64 = 1e12;

    pub(crate) fn sum(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        one.into_iter().chain(other).reduce(|a, b| Self(a.0.saturating_add(b.0)))
    }
}

impl From<f64> for Cost {
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn from(amount: f64) -> Self {
        Self((amount * Self::PARTS).round() as u64)
    }
}

impl From<Cost> for f64 {
    #[allow(clippy::cast_precision_loss, reason = "far below a cent")]
    fn from(cost: Cost) -> Self {
        cost.0 as Self / Cost::PARTS
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
