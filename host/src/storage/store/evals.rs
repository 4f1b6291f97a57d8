//! The results of past evals.

use jiff::Timestamp;

use super::Store;
use crate::base::error::Result;
use crate::base::secret::Redacted;
use crate::storage::sql::{Done, Row, Weight, values};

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
    /// Whether it broke the gate. Store format 1 kept neither this nor the rest.
    pub blocking: Option<bool>,
    /// How many of its tries passed, and how many there were.
    pub passes: Option<(u32, u32)>,
    pub severity: Option<String>,
    pub owner: Option<Text>,
}

fn outcome(row: Row) -> Done<EvalOutcome> {
    Ok(EvalOutcome {
        case_id: row.get("case_id")?,
        status: row.get("status")?,
        run_id: row.get("run_id")?,
        reasons: row.get("reasons")?,
        blocking: row.get("blocking")?,
        passes: row.get::<Option<u32>>("passes")?.zip(row.get("tries")?),
        severity: row.get("severity")?,
        owner: row.get("owner")?,
    })
}

impl Store {
    pub async fn add_eval(&self, eval: NewEval) -> Result<()> {
        self.write(Weight::Large, move |tx| {
            let sql = "INSERT INTO evals (ended_us, paths, passed, failed, blocking) VALUES (?1, ?2, ?3, ?4, ?5)";
            let key = tx.add(sql, values![Timestamp::now(), eval.paths.get(), eval.passed, eval.failed, eval.blocking])?;
            // The reasons may quote a run that has been erased since it was judged.
            let sql = "INSERT INTO eval_results VALUES (?1, ?2, ?3, ?4, ?5,
                iif(?5 IS NULL OR EXISTS (SELECT 1 FROM runs WHERE id = ?5 AND NOT erased /* FOR KEY SHARE */), ?6, NULL), ?7, ?8, ?9, ?10, ?11)";
            eval.outcomes.iter().enumerate().try_for_each(|(place, it)| {
                let [reasons, owner] = [&it.reasons, &it.owner].map(|it| it.as_ref().map(Redacted::get));
                let (passes, tries) = it.passes.unzip();
                tx.run(sql, values![key, place, it.case_id.get(), it.status, it.run_id, reasons, it.blocking, passes, tries, it.severity, owner])
            })
        })
        .await
    }

    /// The newest first, from the one with this number on.
    pub async fn evals(&self, from: i64, limit: usize) -> Result<Vec<EvalSummary>> {
        self.read(move |db| {
            db.all(
                "SELECT * FROM evals WHERE key <= ?1 ORDER BY key DESC LIMIT ?2",
                values![from, limit],
                |row| {
                    Ok(EvalSummary {
                        number: row.get(0)?,
                        ended_at: row.get(1)?,
                        paths: row.get(2)?,
                        passed: row.get(3)?,
                        failed: row.get(4)?,
                        blocking: row.get(5)?,
                    })
                },
            )
        })
        .await
    }

    pub async fn eval_outcomes(
        &self,
        eval: i64,
        from: usize,
        limit: usize,
    ) -> Result<Vec<EvalOutcome>> {
        let sql =
            "SELECT * FROM eval_results WHERE eval = ?1 AND place >= ?2 ORDER BY place LIMIT ?3";
        self.read(move |db| db.all(sql, values![eval, from, limit], outcome)).await
    }

    /// The latest eval that judged this run, and how its case came out.
    pub async fn eval_of_run(&self, run: &str) -> Result<Option<(i64, EvalOutcome)>> {
        let (sql, run) = (
            "SELECT * FROM eval_results WHERE run_id = ?1 ORDER BY eval DESC LIMIT 1",
            run.to_owned(),
        );
        self.read(move |db| {
            db.first(sql, values![run], |row| Ok((row.get("eval")?, outcome(row)?)))
        })
        .await
    }
}
