//! Making an operation's request, and saying what came of it.

use crate::base::attachment::{Attachment, AttachmentRef};
use std::collections::HashMap;
use std::sync::Arc;

use http::header::LOCATION;
use http::{HeaderMap, StatusCode};
use serde_json::Value;

use super::pick::Pick;
use super::shape::Shape;
use crate::base::net;
use crate::services::capability::{Caller, HttpGate, Routes, RunContext, Traffic};
use crate::services::tool::{Outcome, Runner};
use crate::storage::journal::Halt;

pub struct RestRunner {
    /// By the tool's name.
    pub operations: HashMap<String, (Shape, Option<Pick>)>,
    pub headers: HeaderMap,
    pub routes: Arc<Routes>,
    pub in_doubt_on: Option<Vec<u16>>,
}

#[async_trait::async_trait]
impl Runner for RestRunner {
    async fn call(
        &self,
        name: &str,
        arguments: &Value,
        run: &Arc<RunContext>,
        call: u32,
    ) -> Result<Outcome, Halt> {
        let (shape, pick) = &self.operations[name];
        let request = match shape.request(arguments, &self.headers, &run.idempotency_key(call)) {
            Ok(request) => request,
            Err(why) => return Ok(Err(why).into()),
        };
        let caller = Caller { run: run.clone(), call, component: "".into(), untrusted: true };
        let gate = HttpGate::open(caller, self.routes.clone());
        let calling = async {
            let response = gate.fetch(request).await;
            let traffic = gate.traffic();
            let was_sent = traffic.as_ref().is_some_and(Traffic::has_unanswered);
            match (traffic.as_ref().map_or(Ok(()), Traffic::check), response) {
                (Err(breach), Err(_)) if !was_sent => Outcome { uncertain: None, ..breach.into() },
                (Err(breach), _) => breach.into(),
                (Ok(()), Err(why)) if was_sent => Outcome::cut_short(why),
                (Ok(()), Err(why)) => Outcome {
                    host_had_no_room: traffic.is_some_and(|it| it.had_no_room()),
                    ..Outcome::failed(why)
                },
                (Ok(()), Ok(response)) => self.outcome(&response, shape, pick.as_ref()),
            }
        };
        let outcome = Outcome::within_limits(&run.journal, calling).await?;
        // Its time may have run out while it waited for a token.
        let has_sent = gate.traffic().is_some_and(|it| it.has_sent());
        Ok(Outcome { uncertain: outcome.uncertain.filter(|_| has_sent), ..outcome })
    }
}

impl RestRunner {
    fn outcome(
        &self,
        response: &http::Response<Vec<u8>>,
        shape: &Shape,
        pick: Option<&Pick>,
    ) -> Outcome {
        let (status, body) = (response.status(), net::as_text(response.headers(), response.body()));
        let body =
            pick.filter(|_| status.is_success()).into_iter().fold(body, |all, it| it.apply(all));
        let with_status = || {
            format!("the API answered {status}{}{body}", if body.is_empty() { "" } else { ": " })
        };
        let is_in_doubt = self
            .in_doubt_on
            .as_ref()
            .map_or(net::leaves_in_doubt(status), |list| list.contains(&status.as_u16()));
        match status {
            _ if is_in_doubt && status.is_success() => {
                Outcome { uncertain: Some(with_status()), ..Ok(body).into() }
            }
            _ if is_in_doubt => Outcome { plain: None, ..Outcome::cut_short(with_status()) },
            // The API has acted, and says where the result is.
            StatusCode::SEE_OTHER if shape.writes() => {
                let place = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
                let place =
                    place.map(|it| format!(", and its result is at {it}")).unwrap_or_default();
                Ok(format!("it is done{place}: {}", with_status())).into()
            }
            _ if !status.is_success() => Err(with_status()).into(),
            _ if body.trim().is_empty() => Ok(with_status()).into(),
            _ => {
                let is_described = body
                    .ends_with(&format!("{}]", AttachmentRef::not_shown(response.body().len())));
                let file = is_described.then(|| Attachment::new(response.body()).ok()).flatten();
                Outcome { attachments: file.into_iter().collect(), ..Ok(body).into() }
            }
        }
    }
}
