//! A stored run goes on under a build that words its messages otherwise, and whose records have other fields.

use crate::support::*;

const OTHER_WORDS: &str = "In other words";

fn rewrite(project: &Project, mut change: impl FnMut(&str, &mut Value)) {
    let db = project.sqlite();
    let mut query = db.prepare("SELECT seq, type, data FROM records ORDER BY seq").unwrap();
    let rows = query.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap);
    for (seq, kind, data) in rows.collect::<Vec<(u32, String, String)>>() {
        let mut data = data.parse().unwrap();
        change(&kind, &mut data);
        db.execute("UPDATE records SET data = ?1 WHERE seq = ?2", (data.to_string(), seq)).unwrap();
    }
}

/// As `docs/reference/trace.md` writes it down.
fn chat_digest(text: &str) -> String {
    let chat = json!({ "messages": [{ "user": text }], "tools": [] });
    blake3::hash(chat.to_string().as_bytes()).to_hex().to_string()
}

/// It has been told of a rejected call, an unknown tool and a denial, and has put all that in a chat.
fn waiting_run() -> Project {
    let project = Project::puppet(&format!("{OUTBOX}[policy]\nunknown = 'error'")).on_sqlite();
    let orders = json!([
        ["call", "send_message", {}, "no_such_tool", {}],
        send("first"),
        ["model-on-packet"],
        send("second")
    ]);
    project.order(&orders).stops("blocked");
    project.json(&["deny", "last"]).stops("blocked");
    project
}

#[test]
fn a_run_is_approved_though_every_message_was_reworded_and_its_records_have_other_fields() {
    let (project, mut seen) = (waiting_run(), Vec::new());
    rewrite(&project, |kind, data| {
        data["aFieldOfAnotherBuild"] = json!({ "any": [1] });
        // And this build has one that the stored run lacks.
        data.as_object_mut().unwrap().remove("encoding");
        for key in ["stateSummary", "why", "content"] {
            if data[key].is_string() {
                data[key] = OTHER_WORDS.into();
            }
        }
        for observed in
            data.get_mut("observations").and_then(Value::as_array_mut).into_iter().flatten()
        {
            observed["summary"] = OTHER_WORDS.into();
        }
        match kind {
            "tool_result" => seen.push(json!({ data["status"].as_str().unwrap(): OTHER_WORDS })),
            "model_call" => {
                data["request"] = chat_digest(&format!("{OTHER_WORDS} {}", json!(seen))).into();
            }
            _ => {}
        }
    });
    let seen_now = project.json(&["approve", "last", "--call", "call_4"]).seen();
    assert_eq!(seen_now.as_array().unwrap()[..4], [seen, vec![OTHER_WORDS.into()]].concat());
    assert_eq!(project.sent().len(), 1);
    project.cli(&["replay", "last"]).exits(0);
}

#[test]
fn one_whose_facts_differ_makes_no_write() {
    for (kind, pointer) in [
        ("context_built", "/goal"),
        ("context_built", "/toolsDisclosed/0"),
        ("decision", "/calls/0/tool"),
        ("model_call", "/request"),
    ] {
        let project = waiting_run();
        rewrite(&project, |of, data| {
            if of == kind {
                *data.pointer_mut(pointer).unwrap() = "another".into();
            }
        });
        let run = project.json(&["approve", "last", "--call", "call_4"]).stops("interrupted");
        assert_contains(&run.text("why"), "did not repeat");
        assert_eq!(project.sent().len(), 0);
    }
}

#[test]
fn one_of_a_newer_encoding_is_left_as_it_is() {
    let project = waiting_run();
    rewrite(&project, |_, data| data["encoding"] = 2.into());
    assert_contains(
        &project.cli(&["approve", "last", "--call", "call_4"]).error(2),
        "a newer version",
    );
    assert_eq!(project.runs()[0]["stopReason"], "blocked");
}
