//! The parsers that are written here, each behind one function for `fuzz/`. It panics where a rule is broken.
#![allow(clippy::missing_panics_doc)]

use std::sync::LazyLock;

use serde_json::Value;

use super::eval;
use crate::base::secret::{Scrubber, StreamScrubber};
use crate::base::{json, time};
use crate::run::Bundle;
use crate::services::model;
use crate::storage::journal::Cursor;
use crate::storage::record::Line;

const SECRETS: [&str; 3] = ["sk-test-4711", "Basic dXNlcjpwYXNz", "pä\"ss/wö rd+1"];
static SCRUBBER: LazyLock<Scrubber> =
    LazyLock::new(|| Scrubber::new(SECRETS).expect("the secrets are short"));

/// The body of a streamed reply. No text that is passed on has a secret.
pub fn model_stream(body: &[u8]) {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        tokio::runtime::Builder::new_current_thread().enable_time().build().expect("it starts")
    });
    let told = parking_lot::Mutex::new(String::new());
    RUNTIME.block_on(model::read_stream(body, &SCRUBBER, &|text| told.lock().push_str(text)));
    assert!(SECRETS.iter().all(|secret| !told.lock().contains(secret)));
}

/// A bundle's text. One that is taken can be shown and caught up with, or says why not.
pub fn bundle(text: &str) {
    let Ok(bundle) = Bundle::parse("bundle", text) else { return };
    for recording in bundle.original.iter().chain([&bundle.masked]) {
        drop((recording.start(), Cursor::new(recording.lines.clone(), false)));
        for record in recording.lines.iter().flat_map(Line::record) {
            json::to_raw(&record.facts());
        }
        if let Ok(run) = recording.to_run(&recording.lines) {
            json::to_raw(&(run.compare(), run));
        }
    }
}

/// A list of chat messages. Its events come in the order of their steps.
pub fn transcript(text: &str) {
    let Ok(Value::Array(messages)) = serde_json::from_str(text) else { return };
    if let Ok(transcript) = eval::Transcript::read(&messages, None) {
        assert!(transcript.events().is_sorted_by_key(|(step, _)| *step));
    }
}

/// A date or an age. A date that is read is the same date once it is printed and read again.
pub fn dates(text: &str) {
    drop(time::parse_moment(text));
    for value in serde_json::from_str(text).into_iter().chain([Value::from(text)]) {
        if let Ok(date) = time::parse(&value) {
            assert_eq!(time::parse(&date.to_string().into()), Ok(date));
        }
    }
}

/// A text in pieces, which NUL parts. It comes out as it would have whole, and with no secret.
pub fn scrubber(text: &str) {
    let (whole, mut stream) = (text.replace('\0', ""), StreamScrubber::new(&SCRUBBER));
    let streamed: String = text.split('\0').map(|piece| stream.push(piece)).collect();
    let scrubbed = SCRUBBER.text(&whole);
    assert_eq!(streamed + &stream.finish(), scrubbed);
    assert!(SECRETS.iter().all(|secret| !scrubbed.contains(secret)));
    assert_eq!(SCRUBBER.clean(&whole).text().get(), json::to_raw(&scrubbed).get());
}
