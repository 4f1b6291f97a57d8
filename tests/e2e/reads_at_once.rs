//! The reads of one decision go on at once. The server's own barriers show that, and no clock.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::support::server::rest_table;
use crate::support::*;

/// Each request as it comes, and as it is answered. `/N/M` is answered once `M` things have happened, and says `N`.
fn api() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, log) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (url, own) =
        (format!("http://{}/{{name}}/{{after}}", listener.local_addr().unwrap()), log.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let log = own.clone();
            std::thread::spawn(move || {
                let head: Vec<_> = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|it| !it.is_empty())
                    .collect();
                let parts: Vec<_> = head[0].split(['/', ' ']).collect();
                let (name, after) = (parts[2], parts[3].parse().unwrap());
                log.lock().unwrap().push(format!("+{name}"));
                wait_until(|| log.lock().unwrap().len() >= after);
                log.lock().unwrap().push(format!("-{name}"));
                let status = if name == "bad" { 404 } else { 200 };
                write!(
                    stream,
                    "HTTP/1.1 {status} X\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{name}",
                    name.len()
                )
                .unwrap();
            });
        }
    });
    (url, log)
}

fn project(url: &str, rest: &str, calls: &[(&str, &str, u32)]) -> Project {
    let table = |name, method| {
        rest_table(name, method, url)
            .replace("additionalProperties = true", "properties = { name = {}, after = {} }")
    };
    let calls: Vec<_> = calls
        .iter()
        .map(|(tool, name, after)| (*tool, json!({ "name": name, "after": after })))
        .collect();
    Project::scripted(
        &format!("{}{}{ALLOW_WRITES}{rest}", table("read", "GET"), table("write", "DELETE")),
        &[calling(&calls), saying("Done.")],
    )
}

#[test]
fn they_overlap_between_writes_and_are_recorded_in_order() {
    let (url, log) = api();
    // The three end in the order c, b, a.
    let calls =
        [("read", "a", 5), ("read", "b", 4), ("read", "c", 3), ("write", "w", 0), ("read", "d", 0)];
    let project = project(&url, "", &calls);
    let run = project.json(&[]).stops("success");
    assert_eq!(log.lock().unwrap()[3..].join(" "), "-c -b -a +w -w +d -d");
    let shown = |it: &Value| {
        it["data"]["path"]
            .as_str()
            .map(|it| it[1..2].to_owned())
            .or(it["data"]["content"].as_str().map(str::to_owned))
    };
    assert_eq!(run.events().iter().filter_map(shown).collect::<String>(), "aaabbbcccwwwddd");
    project.cli(&["replay", "last"]).exits(0);
}

#[test]
fn no_more_go_on_than_the_cap() {
    let (url, log) = api();
    let calls = ["a", "b", "c", "d", "e"].map(|name| ("read", name, 2));
    project(&url, "[limits]\nmax_reads_at_once = 2\n", &calls).json(&[]).stops("success");
    let log = log.lock().unwrap();
    let open = log.iter().scan(0, |open, it| {
        *open += if it.starts_with('+') { 1 } else { -1 };
        Some(*open)
    });
    assert_eq!(open.max(), Some(2));
}

#[test]
fn one_that_ends_the_run_leaves_the_others_recorded_and_the_run_replays() {
    let project = project(
        &api().0,
        "[limits]\nmax_tool_errors = 0\n",
        &[("read", "bad", 2), ("read", "b", 0)],
    );
    assert_eq!(project.json(&[]).stops("tool_failure").data("tool_result").len(), 2);
    project.cli(&["replay", "last"]).exits(0);
}
