//! What a guest can try with no grant at all. An order is a JSON list: `["sleep", 100]`.

use std::collections::HashMap;
use std::hint::black_box;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{env, fs, thread};

use serde_json::{Value, json};
use wasip2::clocks::monotonic_clock;
use wasip2::io::poll;
use wasip2::random::{insecure, random};

/// A string as it is, or one that is made inside the guest, out of the host's sight:
/// `{"repeat": [text, times]}` or `{"join": [text, text]}`.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other if other["join"].is_array() => text(&other["join"][0]) + &text(&other["join"][1]),
        other => text(&other["repeat"][0]).repeat(number(&other["repeat"][1])),
    }
}

pub fn number(value: &Value) -> usize {
    value.as_u64().expect("a number") as usize
}

pub fn obey(order: &Value) -> Value {
    let argument = &order[1];
    match order[0].as_str().expect("an order starts with its name") {
        "echo" => json!(text(argument)),
        "spin" => loop {
            black_box(());
        },
        "fill" => {
            let mut block = vec![0_u8; 32 << 20];
            loop {
                black_box(&mut block).fill(1);
            }
        }
        "panic" => panic!("{}", text(argument)),
        "exit" => std::process::exit(0),
        "recurse" => json!(recurse(0)),
        "eat-memory" => loop {
            black_box(vec![1_u8; 1 << 20].leak());
        },
        "hoard-files" => loop {
            std::mem::forget(fs::File::open(text(argument)).expect("the file opens"));
        },
        "hoard-handles" => loop {
            std::mem::forget(monotonic_clock::subscribe_duration(0));
        },
        // Waits on several timers at once, and tells which of them fired.
        "race" => {
            let millis = argument.as_array().expect("a list of times").iter().map(number);
            let timers: Vec<_> = millis
                .map(|it| monotonic_clock::subscribe_duration(it as u64 * 1_000_000))
                .collect();
            json!(poll::poll(&timers.iter().collect::<Vec<_>>()))
        }
        "random" => {
            let bytes = random::get_random_bytes(number(argument) as u64);
            json!([
                bytes.iter().map(|byte| u64::from(*byte)).sum::<u64>(),
                insecure::get_insecure_random_u64()
            ])
        }
        "sleep" => {
            let started = Instant::now();
            thread::sleep(Duration::from_millis(number(argument) as u64));
            json!(started.elapsed().as_millis() as u64)
        }
        "print" => outcome(writeln!(io::stdout(), "{}", text(argument)).map(|()| "")),
        "eprint" => outcome(writeln!(io::stderr(), "{}", text(argument)).map(|()| "")),
        "now" => json!(UNIX_EPOCH.elapsed().expect("after 1970").as_nanos() as u64),
        "hash-order" => {
            json!((0..32).zip(0..).collect::<HashMap<_, _>>().keys().collect::<Vec<_>>())
        }
        "env" => {
            json!({ "vars": env::vars().collect::<Vec<_>>(), "args": env::args().collect::<Vec<_>>() })
        }
        "read-file" => outcome(fs::read_to_string(text(argument))),
        "write-file" => outcome(fs::write(text(argument), text(&order[2])).map(|()| "")),
        "remove-file" => outcome(fs::remove_file(text(argument)).map(|()| "")),
        "link-file" => outcome(fs::hard_link(text(argument), text(&order[2])).map(|()| "")),
        "tcp" => outcome(TcpStream::connect(text(argument)).map(|_| "connected")),
        "listen" => outcome(TcpListener::bind(text(argument)).map(|_| "listening")),
        "udp" => outcome(UdpSocket::bind(text(argument)).map(|_| "bound")),
        "resolve" => outcome(text(argument).to_socket_addrs().map(|_| "resolved")),
        other => panic!("unknown order {other}"),
    }
}

fn outcome(result: io::Result<impl Into<Value>>) -> Value {
    match result {
        Ok(value) => json!({ "ok": value.into() }),
        Err(error) => json!({ "error": error.to_string() }),
    }
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}
