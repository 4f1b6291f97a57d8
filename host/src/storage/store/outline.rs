//! Erasing a run down to its outline.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::runs::{IS_OPEN, THE_RUN};
use crate::storage::sql::{Db, Done, values};

/// What the host chose from a fixed set.
const KEPT: [&str; 6] = ["callId", "kind", "verdict", "status", "stopReason", "usage"];

pub(super) fn erase_run(tx: &dyn Db, id: &str) -> Done {
    let sql = format!("SELECT seq, type, data FROM records WHERE run = {THE_RUN}");
    let outlines = tx.all(&sql, values![id], |row| {
        Ok((row.get::<u32>(0)?, outline(&row.get::<String>(1)?, &row.get::<String>(2)?)))
    })?;
    let sql =
        format!("UPDATE records SET sealed = NULL, data = ?3 WHERE run = {THE_RUN} AND seq = ?2");
    outlines.iter().try_for_each(|(seq, data)| tx.run(&sql, values![id, seq, data]))?;
    // Taking the lease away stops a process that is driving the run, before it stores any more.
    let end = format!(
        r#"UPDATE runs SET erased = true, goal = '', task = NULL, "user" = NULL, thread = NULL, labels = NULL, holder = NULL,
         expires_us = NULL, credentials = NULL, setup = NULL, records = records + 1, stop_reason = iif({IS_OPEN}, 'refused', stop_reason) WHERE id = ?1"#
    );
    let quotes = "UPDATE eval_results SET reasons = NULL WHERE run_id = ?1 AND reasons IS NOT NULL";
    let notices = format!("DELETE FROM notices WHERE run = {THE_RUN}");
    let plans = format!("DELETE FROM shared_plans WHERE run = {THE_RUN}");
    [&end, quotes, &notices, &plans].into_iter().try_for_each(|sql| tx.run(sql, values![id]))
}

fn outline(kind: &str, data: &str) -> String {
    let mut fields: HashMap<String, &RawValue> = serde_json::from_str(data).unwrap_or_default();
    fields.retain(|_, value| value.get() != "null");
    // A tool's name counts once it is known to be a tool's.
    let names_a_tool =
        kind == "tool_started" || (kind == "policy_decision" && fields.contains_key("component"));
    let kept = KEPT.into_iter().chain(names_a_tool.then_some("tool"));
    let kept = kept.filter_map(|name| Some(format!(r#","{name}":{}"#, fields.get(name)?)));
    format!(r#"{{"erased":true{}}}"#, kept.collect::<String>())
}
