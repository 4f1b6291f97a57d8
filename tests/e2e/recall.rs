//! Ranking, embeddings, and what a packet says of its choices.

use wiremock::{MockServer, Request, ResponseTemplate};

use crate::support::server::{self, bodies};
use crate::support::*;

fn note(id: &str, text: &str) -> Value {
    json!({ "id": id, "scope": "project", "text": text })
}

#[test]
fn a_whole_question_finds_its_entry_in_any_language() {
    let table = [
        ("The parcel was delivered to the neighbours", "Where did they deliver my parcels?"),
        ("退款需要五个工作日", "请问退款要多久？"),
        ("注文のキャンセルは発送前まで可能です", "ｷｬﾝｾﾙできますか"),
        ("배송은 삼일이 걸립니다", "배송이 얼마나 되나요"),
        ("การรับประกันสินค้าสองปี", "รับประกันกี่ปี"),
        ("Гарантия действует два года", "Какая ГАРАНТИЯ?"),
        ("Le re\u{301}sume\u{301} est joint", "où est le RÉSUMÉ"),
        ("वापसी तीस दिन में", "वापसी कब होगी"),
        ("她养了一只猫", "猫"),
    ];
    let project = Project::bare();
    project
        .import(
            &[],
            &table
                .iter()
                .enumerate()
                .map(|(id, (text, _))| note(&id.to_string(), text))
                .collect::<Vec<_>>(),
        )
        .exits(0);
    for (id, (_, question)) in table.iter().enumerate() {
        assert_eq!(project.search(&[question, "--limit", "1"]), id.to_string(), "{question}");
    }
}

#[test]
fn a_neighbour_lends_its_words_only_with_the_same_visibility_and_while_it_exists() {
    let turn = |id: &str, text: &str, more: Value| {
        let mut entry =
            json!({ "id": id, "scope": "user", "owner": "ana", "thread": "t", "text": text });
        entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        entry
    };
    let others = [
        json!({ "owner": "bo" }),
        json!({ "owner": null }),
        json!({ "tier": "episodic" }),
        json!({ "thread": "u" }),
        json!({ "expiresAt": "2001-01-01" }),
        json!({ "state": "quarantined" }),
    ];
    for (more, lends) in others.into_iter().map(|it| (it, false)).chain([(json!({}), true)]) {
        let project = Project::bare();
        project
            .import(
                &[],
                &[
                    turn("question", "Which colour?", more.clone()),
                    turn("reply", "Blue, please", json!({})),
                ],
            )
            .exits(0);
        assert_eq!(project.search(&["colour"]).contains("reply"), lends, "{more}");
        if lends {
            assert_eq!(project.search(&["colour"]), "question reply");
            project.cli(&["memory", "forget", "question"]).exits(0);
            assert_eq!(project.search(&["colour"]), "");
        }
    }
}

#[test]
fn an_old_entry_is_found_by_words_that_are_each_too_common_to_read_in_full() {
    let words: Vec<String> = (0..64).map(|number| format!("w{number}")).collect();
    let (first_half, second_half) = (words[..32].join(" "), words[32..].join(" "));
    let filler = (0..2600).map(|number| {
        note(&format!("f{number}"), if number % 2 == 0 { &first_half } else { &second_half })
    });
    let project = Project::bare();
    project
        .import(&[], &[note("old", &words.join(" "))].into_iter().chain(filler).collect::<Vec<_>>())
        .exits(0);
    assert_eq!(project.search(&[&words.join(" "), "--limit", "1"]), "old");
}

#[test]
fn a_packet_keeps_to_its_tokens_and_gives_a_reason_for_each_entry() {
    let project = Project::puppet("[memory]\npacket_tokens = 30");
    let with = |id: &str, key: &str, value: &str| {
        let mut entry = note(id, "x");
        entry[key] = json!(value);
        entry
    };
    let entries = [
        note("fit", "about packets"),
        note("large", &"packet ".repeat(30)),
        note("new", "other"),
        with("old", "expiresAt", "2001-01-01"),
        with("held", "state", "quarantined"),
        with("was", "state", "superseded"),
        with("never", "state", "withdrawn"),
        with("user", "scope", "user"),
    ];
    project.import(&[], &entries).exits(0);
    let packet = project.order(&json!([["packet-memory"]])).data("context_built").remove(0);
    let reasons = |key: &str| {
        packet[key]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!("{} {}", it["ref"], it["reason"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(reasons("memoryReasons"), ["fit relevant", "new recent"]);
    assert_eq!(
        reasons("omittedRefs"),
        [
            "held quarantined",
            "large over_budget",
            "old expired",
            "user out_of_scope",
            "was superseded"
        ]
    );
    assert_eq!(packet["omittedCounts"], Value::Null);
}

/// Knows that a dog is a puppy, and turns down long texts as llama.cpp does. `model` shifts every vector.
async fn embeddings(model: usize) -> MockServer {
    server::responding(move |request: &Request| {
        let body: Value = request.body_json().unwrap();
        let texts: Vec<&str> =
            body["input"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
        let embed = |(index, text): (usize, &&str)| {
            let mut vector = vec![0; 4];
            vector[(usize::from(text.contains("dog") || text.contains("puppy")) + model) % 4] = 3;
            json!({ "index": index, "embedding": vector })
        };
        let data: Value = texts.iter().enumerate().rev().map(embed).collect();
        ResponseTemplate::new(if texts.iter().any(|text| text.len() > 500) { 500 } else { 200 })
            .set_body_json(json!({ "data": data }))
    })
    .await
}

fn use_embeddings(project: &Project, url: &str) {
    project.write("bulkhead.toml", format!("[memory.embeddings]\nbase_url = '{url}/v1'\nname = 'mock'\napi_key_env = 'KEY'\ntimeout_s = 5"));
}

#[tokio::test]
async fn embeddings_are_batched_fused_and_made_again_for_another_model() {
    let (project, first, second) = (
        Project::bare().with_variable("KEY", "embed-key-1"),
        embeddings(0).await,
        embeddings(2).await,
    );
    use_embeddings(&project, &first.uri());
    let pets = [
        note("pet", "We got a puppy embed-key-1"),
        note("long", &"puppy ".repeat(400)),
        json!({ "id": "bo", "scope": "user", "owner": "bo", "text": "dog" }),
    ];
    project
        .import(
            &[],
            &(0..70).map(|n| note(&format!("n{n}"), "filler")).chain(pets).collect::<Vec<_>>(),
        )
        .exits(0);
    let sent = bodies(&first).await;
    let most = sent.iter().map(|it| it["input"].as_array().unwrap().len()).max().unwrap();
    assert!(most >= 32 && sent.len() < 35, "{most} in one of {}", sent.len());
    assert!(!Value::from(sent).to_string().contains("embed-key-1"));
    assert_eq!(project.search(&["a dog", "--user", "ana"]), "long pet");
    assert_eq!(project.search(&["we got a dog", "--user", "ana"]), "pet long");

    use_embeddings(&project, &second.uri());
    let found = project.json(&["memory", "search", "dog", "--user", "ana"]);
    assert_contains(&found.stderr, "the embedding model has changed");
    assert_eq!(found.list().len(), 2);
    assert_eq!(project.json(&["memory", "embed"]).value(), json!({ "embedded": 1 }));
}

#[tokio::test]
async fn with_the_endpoint_down_search_stays_lexical_and_says_so() {
    let responses = [
        ResponseTemplate::new(500),
        ResponseTemplate::new(401),
        ResponseTemplate::new(200).set_body_json(json!({ "data": [] })),
    ];
    for (response, may_pass) in responses.into_iter().zip([true, false, true]) {
        let (project, down) = (
            Project::bare().with_variable("KEY", "embed-key-1"),
            server::responding(response).await,
        );
        use_embeddings(&project, &down.uri());
        assert_contains(
            &project.import(&[], &[note("a", "refund")]).exits(0).stderr,
            "not all are embedded",
        );
        let found = project.json(&["memory", "search", "refunds"]).exits(0);
        assert_contains(&found.stderr, "search is lexical only");
        assert_eq!(found.list().len(), 1);

        let run = project.json(&["guests/snoop.wasm", "--goal", "refund"]).stops("success");
        assert_contains(&run.data("context_built")[0]["lexicalOnly"], "embeddings endpoint");
        assert_eq!(
            bodies(&down).await.len() > 3,
            may_pass,
            "only a fault that may pass is tried again"
        );
    }
}
