//! Whatever is repeated, edited, left to expire or cut short, nobody is paid more than was allowed.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead::{
    Agent, AgentOptions, Continuation, Host, NativeTool, Run, RunFilter, RunOptions, WaitKind,
    Waiting,
};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};

use crate::support::shop::refund;
use crate::support::*;

const MAX: u64 = 200;
const POLICY: &str = "[policy.tools.refund]\nif = { properties.amount.maximum = 60 }\nthen = 'allow'\nelse = 'approval_required'\n\
    same = ['id']\nonce = '1 day'\neditable = ['amount']\nexpires = '400ms'\ntotal = { sum = 'amount', per = 'user', max = 200 }";

#[derive(Debug, Clone)]
enum Step {
    Ask {
        user: u8,
        thread: u8,
        order: u8,
        amount: u64,
    },
    /// Says the fitting word to one of the runs that wait.
    Decide {
        pick: usize,
        yes: bool,
        edit: Option<u64>,
    },
    Cancel {
        pick: usize,
    },
    Resume,
    Wait,
}

/// With a number, its process dies once the run has waited on something that often.
fn steps() -> impl Strategy<Value = Vec<(Step, Option<usize>)>> {
    let amount = || prop::sample::select(vec![40, 60, 120]);
    let step = prop_oneof![
        12 => (0..2_u8, 0..2_u8, 0..6_u8, amount()).prop_map(|(user, thread, order, amount)| Step::Ask { user, thread, order, amount }),
        12 => (any::<usize>(), prop::bool::weighted(0.8), prop::option::weighted(0.3, amount())).prop_map(|(pick, yes, edit)| Step::Decide { pick, yes, edit }),
        1 => any::<usize>().prop_map(|pick| Step::Cancel { pick }),
        3 => Just(Step::Resume),
        1 => Just(Step::Wait),
    ];
    prop::collection::vec((step, prop::option::weighted(0.25, 0..8_usize)), 40)
}

struct Payment {
    run: String,
    user: String,
    order: String,
    amount: u64,
}

/// What the tool and the approver saw. It knows nothing of the host's ledger.
#[derive(Default)]
struct Books {
    payments: Vec<Payment>,
    /// For each run, what was shown with its last approval, and the amount that was approved.
    approved: HashMap<String, (String, u64)>,
    expired: HashSet<String>,
    faults: Vec<String>,
}

impl Books {
    fn pay(&mut self, new: Payment) {
        let (shown, approved) =
            self.approved.get(&new.run).cloned().unwrap_or((String::new(), new.amount.min(60)));
        let so_far: u64 =
            self.payments.iter().filter(|it| it.user == new.user).map(|it| it.amount).sum();
        let faults = [
            ("was paid twice", self.payments.iter().any(|it| it.run == new.run)),
            (
                "passed the total unseen",
                so_far + new.amount > MAX && !shown.contains("past the limit"),
            ),
            (
                "repeated an order unseen",
                self.payments.iter().any(|it| it.order == new.order)
                    && !shown.contains("the same call"),
            ),
            ("paid another amount than was approved", new.amount != approved),
            ("ran after it had expired", self.expired.contains(&new.run)),
        ];
        self.faults.extend(
            faults.iter().filter(|it| it.1).map(|(what, _)| format!("run {} {what}", new.run)),
        );
        self.payments.push(new);
    }
}

struct Game {
    host: Host,
    agent: Agent,
    books: Arc<Mutex<Books>>,
    tenant: String,
}

/// Dropping the future leaves the store as a process that died there would.
async fn unless_it_dies(
    work: impl Future<Output = bulkhead::Result<Run>>,
    mut lives: Option<usize>,
) {
    let mut work = Box::pin(work);
    std::future::poll_fn(|context| match (work.as_mut().poll(context), &mut lives) {
        (std::task::Poll::Pending, None) => std::task::Poll::Pending,
        (std::task::Poll::Pending, Some(left @ 1..)) => {
            *left -= 1;
            std::task::Poll::Pending
        }
        _ => std::task::Poll::Ready(()),
    })
    .await;
}

impl Game {
    async fn runs(&self, waiting: bool) -> Vec<bulkhead::RunSummary> {
        let mut filter = RunFilter::default();
        (filter.tenant, filter.waiting) = (Some(self.tenant.clone()), waiting);
        self.host.runs(filter).await.unwrap()
    }

    async fn waiting(&self) -> Vec<(String, Waiting)> {
        let runs = self.host.with_waiting(self.runs(true).await).await.unwrap();
        runs.into_iter().filter_map(|mut it| Some((it.summary.run_id, it.waiting.pop()?))).collect()
    }

    fn word(&self, run: &str, held: &Waiting, yes: bool, edit: Option<u64>) -> Continuation {
        let mut books = self.books.lock().unwrap();
        if held.kind == WaitKind::InDoubt {
            return Continuation::resolve(books.payments.iter().any(|it| it.run == run));
        } else if !yes {
            return Continuation::deny();
        }
        let amount = edit.or(held.arguments.as_ref().unwrap()["amount"].as_u64()).unwrap();
        books.approved.insert(run.to_owned(), (held.why.clone(), amount));
        if held.expires_at.unwrap() <= jiff::Timestamp::now() {
            books.expired.insert(run.to_owned());
        }
        Continuation::approve().set("amount", amount)
    }

    async fn play(&self, step: Step, lives: Option<usize>) {
        let (host, waiting) = (&self.host, self.waiting().await);
        let now = jiff::Timestamp::now();
        let open = waiting.iter().filter(|(_, it)| it.expires_at.is_none_or(|at| at > now));
        let orders: Vec<_> =
            open.map(|(_, it)| it.arguments.as_ref().unwrap()["id"].to_string()).collect();
        assert_eq!(
            orders.iter().collect::<HashSet<_>>().len(),
            orders.len(),
            "an order waits twice"
        );
        let picked = |pick: usize| waiting.get(pick.checked_rem(waiting.len())?);
        match step {
            Step::Ask { user, thread, order, amount } => {
                let options = RunOptions::default()
                    .tenant(&self.tenant)
                    .user(user.to_string())
                    .thread(thread.to_string());
                let goal = json!([refund(&format!("order {order}"), amount)]).to_string();
                unless_it_dies(host.run(&self.agent, options.goal(goal)), lives).await;
            }
            Step::Decide { pick, yes, edit } => {
                let Some((run, held)) = picked(pick) else { return };
                unless_it_dies(host.proceed(run, self.word(run, held, yes, edit)), lives).await;
            }
            Step::Cancel { pick } => {
                let Some((run, _)) = picked(pick) else { return };
                unless_it_dies(host.proceed(run, Continuation::cancel()), None).await;
            }
            Step::Resume => {
                for run in self.runs(false).await {
                    unless_it_dies(host.proceed(&run.run_id, Continuation::resume()), None).await;
                }
            }
            Step::Wait => tokio::time::sleep(Duration::from_millis(400)).await,
        }
        // What the dead process had handed to the store is stored before the next one looks.
        host.check_health().await.unwrap();
    }
}

#[tokio::test]
async fn no_total_is_passed_unseen_and_no_held_call_runs_twice() {
    let (project, books) = (Project::puppet(POLICY), Arc::new(Mutex::new(Books::default())));
    let own = books.clone();
    let tool = NativeTool::with_call_info(
        "refund",
        "Refund an order.",
        json!({}),
        move |arguments, call| {
            let (order, amount) =
                (arguments["id"].to_string(), arguments["amount"].as_u64().unwrap());
            own.lock().unwrap().pay(Payment {
                run: call.run_id,
                user: call.user.unwrap(),
                order,
                amount,
            });
            async {
                tokio::task::yield_now().await;
                Ok("paid".to_owned())
            }
        },
    );
    let host = project.builder().tool(tool).build().unwrap();
    let agent = host.agent(AgentOptions::default()).await.unwrap();
    let seeded = TestRng::from_seed(RngAlgorithm::ChaCha, &[16; 32]);
    let (mut runner, mut paid) = (TestRunner::new_with_rng(ProptestConfig::default(), seeded), 0);
    for round in 0..16 {
        let game = Game {
            host: host.clone(),
            agent: agent.clone(),
            books: books.clone(),
            tenant: round.to_string(),
        };
        let steps = steps().new_tree(&mut runner).unwrap().current();
        for (step, lives) in steps.clone() {
            Box::pin(game.play(step, lives)).await;
        }
        let Books { payments, faults, .. } = std::mem::take(&mut *books.lock().unwrap());
        assert_eq!(faults, [""; 0], "{steps:?}");
        paid += payments.len();
    }
    assert!(paid > 40, "only {paid} payments were made");
}
