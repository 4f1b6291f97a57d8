//! A user's conversations.

use std::sync::Arc;

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::parts;
use crate::frontend::bad_input;
use crate::frontend::web::api::Api;
use crate::frontend::web::api::request::{Answer, Segments, Whose, segments};
use crate::frontend::web::api::tokens::Anyone;
use crate::frontend::web::driver::bytes_of;
use crate::frontend::web::{Refusal, filter};
use crate::{Host, Run, RunOptions, Turn, input};

const PAGING: &[&str] = &["before", "limit"];
const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 200;
const MAX_PAGE_BYTES: usize = 4 << 20;
const TURNS_READ_AT_ONCE: usize = 10;

#[derive(Default)]
pub(super) struct Query {
    tenant: Option<String>,
    user: Option<String>,
    before: Option<String>,
    limit: usize,
}

impl Query {
    /// `more` has the keys that the route takes besides `tenant` and `user`.
    pub fn read(query: Option<&str>, more: &[&str]) -> Answer<Self> {
        let (keys, mut read) = (
            [&["tenant", "user"], more].concat(),
            Self { limit: DEFAULT_LIMIT, ..Self::default() },
        );
        for (key, value) in filter::pairs(query) {
            match key.as_str() {
                key if !keys.contains(&key) => {
                    return Err(bad_input!(
                        "unknown parameter `{key}`. {}",
                        input::suggest(key, keys)
                    )
                    .into());
                }
                "tenant" => read.tenant = Some(value),
                "user" => read.user = Some(value),
                "before" if Run::is_whole_id(&value) => read.before = Some(value.to_lowercase()),
                "before" => {
                    return Err(bad_input!("`before` must be the last page's `next`").into());
                }
                _ => {
                    let limit = value.parse().ok().filter(|it| (1..=MAX_LIMIT).contains(it));
                    read.limit =
                        limit.ok_or_else(|| bad_input!("`limit` must be from 1 to {MAX_LIMIT}"))?;
                }
            }
        }
        Ok(read)
    }

    /// An approver sees what waits, and not all that a user has said.
    pub fn whose(&self, caller: &Anyone, thread: Option<String>) -> Answer<RunOptions> {
        caller.check_may_act()?;
        let whose = Whose {
            tenant: self.tenant.clone(),
            user: self.user.clone(),
            thread,
            ..Whose::default()
        };
        Ok(whose.into_options(&HeaderMap::new(), caller.scope()))
    }

    /// The latest turns that fit a page, and whether there are more.
    async fn turns(&self, host: &Host, whose: &RunOptions) -> Answer<(Vec<Turn>, bool)> {
        let (mut page, mut bytes) = (Vec::<Turn>::new(), 0);
        loop {
            let before = page.last().map(|it| &it.run_id).or(self.before.as_ref());
            let more = host.turns(whose, before.map(String::as_str), TURNS_READ_AT_ONCE).await?;
            let is_the_end = more.len() < TURNS_READ_AT_ONCE;
            for turn in more {
                if page.len() == self.limit || bytes > MAX_PAGE_BYTES {
                    return Ok((page, true));
                }
                bytes += turn.said.iter().map(|it| bytes_of(&it.1)).sum::<usize>();
                page.push(turn);
            }
            if is_the_end {
                return Ok((page, false));
            }
        }
    }
}

pub async fn list(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    RawQuery(query): RawQuery,
) -> Response {
    let answering = async {
        let query = Query::read(query.as_deref(), PAGING)?;
        let whose = query.whose(&caller, None)?;
        let mut threads =
            api.host.threads(&whose, query.before.as_deref(), query.limit + 1).await?;
        let has_more = threads.drain(query.limit.min(threads.len())..).next().is_some();
        let next = threads.last().filter(|_| has_more).map(|it| &it.last_run);
        Ok(Json(json!({ "threads": threads, "next": next })).into_response())
    };
    caller.answer(answering.await)
}

pub async fn one(
    State(api): State<Arc<Api>>,
    caller: Anyone,
    id: Segments<String>,
    RawQuery(query): RawQuery,
) -> Response {
    let answering = async {
        let (id, query) = (segments(id)?, Query::read(query.as_deref(), PAGING)?);
        let whose = query.whose(&caller, Some(id.clone()))?;
        let (turns, has_more) = query.turns(&api.host, &whose).await?;
        let is_another =
            caller.scope().and_then(|it| it.thread.as_ref()).is_some_and(|own| *own != id);
        if is_another || (turns.is_empty() && query.before.is_none()) {
            return Err(Refusal::new(StatusCode::NOT_FOUND, "this user has no such thread"));
        }
        let next = turns.last().filter(|_| has_more).map(|it| it.run_id.clone());
        let messages: Vec<_> = turns.into_iter().rev().flat_map(parts::messages).collect();
        Ok(Json(json!({ "id": id, "messages": messages, "next": next })).into_response())
    };
    caller.answer(answering.await)
}
