//! `send_message`: one new JSON file for each message, in the folder granted as `/outbox`.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use bulkhead_guest::{SideEffect, Tool, export_tools, json};
use serde::Deserialize;

const FOLDER: &str = "/outbox";

#[derive(Deserialize)]
struct SendMessage {
    to: String,
    text: String,
}

impl Tool for SendMessage {
    const NAME: &str = "send_message";
    const DESCRIPTION: &str = "Send a message. This can't be undone.";
    const PARAMETERS: &str = r#"{
        "type": "object",
        "properties": { "to": { "type": "string", "minLength": 1 }, "text": { "type": "string" } },
        "required": ["to", "text"]
    }"#;
    const SIDE_EFFECT: SideEffect = SideEffect::Write;

    fn call(self) -> Result<String, String> {
        let message = json!({ "to": self.to, "text": self.text });
        match deliver(&format!("{message}\n")) {
            Ok(name) => Ok(format!("Sent to {} as {name}.", self.to)),
            Err(error) => Err(format!("can't write to {FOLDER}: {error}")),
        }
    }
}

/// Writes under a hidden name first, so that a reader of the folder never sees half a message.
fn deliver(contents: &str) -> io::Result<String> {
    let millis = UNIX_EPOCH.elapsed().map_err(io::Error::other)?.as_millis();
    let name = format!("msg_{millis}_{:016x}.json", RandomState::new().hash_one(millis));
    let partial = format!("{FOLDER}/.{name}.partial");
    let mut file = File::create_new(&partial)?;
    file.write_all(contents.as_bytes())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&partial, format!("{FOLDER}/{name}")))
        .inspect_err(|_| drop(fs::remove_file(&partial)))?;
    Ok(name)
}

export_tools!(SendMessage);
