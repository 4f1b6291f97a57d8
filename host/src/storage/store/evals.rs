//! The results of past evals.

use jiff::Timestamp;
use rusqlite::params;

use super::Store;
use super::columns::{Micros, count};
use super::jobs::Weight;
use crate::base::error::Result;
use crate::base::secret::Redacted;

pub struct NewEval {
    pub paths: Redacted<String>,
    pub passed: usize,
    pub failed: usize,
    pub blocking: usize,
    pub outcomes: Vec<EvalOutcome<Redacted<String>>>,
}

/// A past eval, as the store keeps it. Its text is masked.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EvalSummary {
    pub number: i64,
    pub ended_at: Timestamp,
    pub paths: String,
    pub passed: u32,
    pub failed: u32,
    pub blocking: u32,
}

/// How one case came out.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EvalOutcome<Text = String> {
    pub case_id: Text,
    pub status: String,
    pub run_id: Option<String>,
    /// One on each line.
    pub reasons: Option<Text>,
}

impl Store {
    pub async fn add_eval(&self, eval: NewEval) -> Result<()> {
        self.write(Weight::Large, move |tx| {
            let totals = [eval.passed, eval.failed, eval.blocking].map(count);
            let key = tx.prepare("INSERT INTO evals VALUES (NULL, ?1, ?2, ?3, ?4, ?5)")?.insert(
                params![
                    Timestamp::now().as_microsecond(),
                    eval.paths.get(),
                    totals[0],
                    totals[1],
                    totals[2]
                ],
            )?;
            // The reasons may quote a run that has been erased since it was judged.
let mut insert = tx.prepare("INSERT INTO eval_results VALUES (?1, ?2, ?3, ?4, ?5,
                iif(?5 IS NULL OR EXISTS (SELECT 1 FROM runs WHERE id = ?5 AND NOT erased), ?6, NULL))")?;
            for (place, it) in (0_u32..).zip(&eval.outcomes) {
                let reasons = it.reasons.as_ref().map(Redacted::get);
                insert.execute((key, place, it.case_id.get(), &it.status, &it.run_id, reasons))?;
            }
            Ok(())
        })
        .await
    }

    /// The newest first, from the one with this number on.
    pub async fn evals(&self, from: i64, limit: usize) -> Result<Vec<EvalSummary>> {
        self.read(move |db| {
            let mut query = db
                .prepare_cached("SELECT * FROM evals WHERE key <= ?1 ORDER BY key DESC LIMIT ?2")?;
            let evals = query.query_map((from, count(limit)), |row| {
                Ok(EvalSummary {
                    number: row.get(0)?,
                    ended_at: row.get::<_, Micros<_>>(1)?.0,
                    paths: row.get(2)?,
                    passed: row.get(3)?,
                    failed: row.get(4)?,
                    blocking: row.get(5)?,
                })
            })?;
            Ok(evals.collect::<Result<_, _>>()?)
        })
        .await
    }

    pub async fn eval_outcomes(
        &self,
        eval: i64,
        from: usize,
        limit: usize,
    ) -> Result<Vec<EvalOutcome>> {
        self.read(move |db| {
            let mut query = db.prepare_cached(
                "SELECT case_id, status, run_id, reasons FROM eval_results WHERE eval = ?1 AND place >= ?2 ORDER BY place LIMIT ?3",
            )?;
            let outcomes = query.query_map((eval, count(from), count(limit)), |row| {
                let (case_id, status, run_id, reasons) = row.try_into()?;
                Ok(EvalOutcome { case_id, status, run_id, reasons })
            })?;
            Ok(outcomes.collect::<Result<_, _>>()?)
        })
        .await
    }
}
