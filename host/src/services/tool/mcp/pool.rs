//! A server's children, and which of them takes a call.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::connection::Connection;
use crate::base::manifest::{ChildFor, ToolSection};
use crate::storage::record::Identity;

const DEFAULT_MAX_CHILDREN: usize = 32;
const DEFAULT_IDLE: Duration = Duration::from_mins(5);

/// A tenant and a user, as far as `per` tells them apart.
type Owner = (Option<String>, Option<String>);

/// It is started by its first call, and again after it has died.
#[derive(Default)]
pub struct Child {
    pub connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// Set by a call that got no answer. The next one first looks whether the server is alive.
    pub may_hang: AtomicBool,
}

struct Member {
    owner: Owner,
    child: Arc<Child>,
    calls: usize,
    last_used: Instant,
}

pub struct Pool {
    per: Option<ChildFor>,
    for_each: usize,
    in_all: usize,
    one_call_at_a_time: bool,
    members: Mutex<Vec<Member>>,
    has_room: Notify,
    /// Each waits until the cancellation of a call, or the end of a session, has reached a server.
    pub ending: TaskTracker,
}

/// A call's hold on a child.
pub struct Place<'a> {
    pool: &'a Pool,
    pub child: Arc<Child>,
}

impl Pool {
    /// `first` has listed the tools. It is kept only where all share their children.
    pub fn new(section: &ToolSection, one_call_at_a_time: bool, first: Connection) -> Arc<Self> {
        let for_each = section.processes.map_or(1, |it| it.get().into());
        let in_all = section.max_children.map_or(DEFAULT_MAX_CHILDREN, |it| it.get().into());
        let child =
            Arc::new(Child { connection: Some(Arc::new(first)).into(), may_hang: false.into() });
        let first = Member { owner: Owner::default(), child, calls: 0, last_used: Instant::now() };
        let pool = Arc::new(Self {
            per: section.per,
            for_each,
            in_all: if section.per.is_some() { in_all } else { for_each },
            one_call_at_a_time,
            members: vec![first].into(),
            has_room: Notify::new(),
            ending: TaskTracker::new(),
        });
        if pool.per.is_some() {
            pool.end_each(|_| true);
            tokio::spawn(end_the_idle(
                Arc::downgrade(&pool),
                section.idle_s.map_or(DEFAULT_IDLE, |it| it.0),
            ));
        }
        pool
    }

    pub async fn take(&self, run: &Identity) -> Place<'_> {
        let user = run.user.clone().filter(|_| self.per == Some(ChildFor::User));
        let owner = (self.per.map(|_| run.tenant.clone()), user);
        loop {
            let room = self.has_room.notified();
            if let Some(child) = self.try_take(&owner) {
                return Place { pool: self, child };
            }
            room.await;
        }
    }

    fn try_take(&self, owner: &Owner) -> Option<Arc<Child>> {
        let mut members = self.members.lock();
        let calls: Vec<_> =
            members.iter().filter(|it| it.owner == *owner).map(|it| it.calls).collect();
        if !calls.contains(&0) && calls.len() < self.for_each {
            let idle = members
                .iter()
                .enumerate()
                .filter(|(_, it)| it.calls == 0)
                .min_by_key(|(_, it)| it.last_used);
            if let Some((index, _)) = idle.filter(|_| members.len() >= self.in_all) {
                // Killed at once, so that there are never more than the most.
                members.swap_remove(index);
            }
            if members.len() < self.in_all {
                members.push(Member {
                    owner: owner.clone(),
                    child: Arc::default(),
                    calls: 0,
                    last_used: Instant::now(),
                });
            }
        }
        let least_busy =
            members.iter_mut().filter(|it| it.owner == *owner).min_by_key(|it| it.calls);
        let member = least_busy.filter(|it| it.calls == 0 || !self.one_call_at_a_time)?;
        member.calls += 1;
        Some(member.child.clone())
    }

    fn end_each(&self, is_due: impl Fn(&Member) -> bool) {
        for Member { child, .. } in self.members.lock().extract_if(.., |it| is_due(it)) {
            self.ending.spawn(async move {
                let connection = child.connection.lock().await.take();
                if let Some(connection) = connection.and_then(Arc::into_inner) {
                    connection.close().await;
                }
            });
        }
    }

    pub async fn close(&self) {
        self.ending.close();
        self.ending.wait().await;
        self.end_each(|_| true);
        self.ending.wait().await;
    }
}

async fn end_the_idle(pool: Weak<Pool>, idle: Duration) {
    loop {
        tokio::time::sleep((idle / 4).max(Duration::from_millis(50))).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.end_each(|it| it.calls == 0 && it.last_used.elapsed() >= idle);
    }
}

impl Place<'_> {
    /// For a call that got no answer. A child with a proxy may still be at it, and the next call's gate would be
    /// open to that. So it goes.
    pub fn distrust(&self) {
        self.child.may_hang.store(true, Ordering::SeqCst);
        if self.pool.one_call_at_a_time {
            self.pool.members.lock().retain(|it| !Arc::ptr_eq(&it.child, &self.child));
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(member) =
            self.pool.members.lock().iter_mut().find(|it| Arc::ptr_eq(&it.child, &self.child))
        {
            (member.calls, member.last_used) = (member.calls - 1, Instant::now());
        }
        self.pool.has_room.notify_waiters();
    }
}
