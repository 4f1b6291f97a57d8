//! A delegate that takes a conversation over, and an agent that asks a person.

use crate::support::api::ask;
use crate::support::server::{bodies, completion, in_turn, model_table};
use crate::support::team::*;
use crate::support::*;

#[tokio::test]
async fn later_turns_go_to_the_delegate_until_it_hands_back() {
    let replies =
        |replies: &[Value]| in_turn(replies.iter().map(|it| completion(it, "stop")).collect());
    let desk =
        replies(&[saying("Hello."), asking("A refund."), saying("Nine to five."), saying("Bye.")])
            .await;
    let helper = replies(&[
        calling(&[("lookup_policy", json!({ "topic": "refunds" }))]),
        saying("Thirty days."),
        saying("Yes."),
        calling(&[("hand_back", json!({ "reason": "Opening hours." }))]),
    ])
    .await;
    let project = Project::new(&format!("{}{HELPER}handoff = true\n", model_table(&desk.uri())));
    project.write("helper.toml", model_table(&helper.uri()) + SUPPORT);
    for (goal, answer) in [
        ("Hi.", "Hello."),
        ("Refunds?", "Thirty days."),
        ("Sure?", "Yes."),
        ("Hours?", "Nine to five."),
        ("Thanks.", "Bye."),
    ] {
        assert_eq!(
            project.json(&["--thread", "t", "--goal", goal]).stops("success").text("answer"),
            answer
        );
        project.cli(&["replay", "last"]).exits(0);
    }
    let (desk, helper) = (bodies(&desk).await, bodies(&helper).await);
    assert_eq!((desk.len(), helper.len()), (4, 4));
    for part in ["Hi.", "Hello.", "Refunds?", "A refund."] {
        assert_contains(&helper[0]["messages"], part);
    }
    assert_contains(&helper[2]["messages"], "Refunds are available");
    assert_contains(&desk[2]["messages"], "handed the conversation back: Opening hours.");
}

#[tokio::test]
async fn without_a_handoff_a_child_gets_only_its_goal() {
    let model = in_turn(vec![completion(&saying("Helped."), "stop")]).await;
    let project = scripted("", "", &[]);
    project.write("helper.toml", model_table(&model.uri()));
    for _ in 0..2 {
        assert_eq!(
            project.json(&["--thread", "t", "--goal", "Private."]).stops("success").text("answer"),
            "Done."
        );
    }
    let asked = json!(bodies(&model).await).to_string();
    assert!(!asked.contains("Private.") && !asked.contains("hand_back"), "{asked}");
}

#[tokio::test]
async fn a_chat_gets_the_delegates_question_and_its_answer_once() {
    let question = ("ask_user", json!({ "question": "Which order?" }));
    let project = scripted("handoff = true\n", "[agent]\nask = true\n", &[question]);
    let api = Served::api(&project, &[]);
    for (said, reply) in [("A refund.", "Which order?"), ("The jug.", "Helped.")] {
        let message = json!({ "id": "t", "messages": [{ "role": "user", "parts": [{ "type": "text", "text": said }] }] });
        let stream = api.post("/v1/ui/chat", &message).send().await.unwrap().text().await.unwrap();
        assert_eq!(stream.matches(&format!(r#""delta":"{reply}""#)).count(), 1, "{stream}");
    }
    let messages = ask(api.get("/v1/threads/t"), 200).await["messages"].clone();
    let said: Vec<_> = messages.as_array().unwrap().iter().map(|it| &it["content"]).collect();
    assert_eq!(said, ["A refund.", "Which order?", "The jug.", "Helped."]);
    assert_eq!(project.runs().len(), 2);
}

#[tokio::test]
async fn with_ask_the_built_in_agent_asks_and_later_turns_have_the_answer() {
    let question = ("ask_user", json!({ "question": "Which order?" }));
    let replies =
        [calling(&[question.clone(), question.clone()]), calling(&[question]), saying("Done.")];
    let model = in_turn(replies.iter().map(|it| completion(it, "stop")).collect()).await;
    let project = Project::new(&format!(
        "goal = 'Help.'\n[agent]\nask = true\n{}",
        model_table(&model.uri())
    ));
    let asked = project.json(&["--thread", "t"]).stops("blocked");
    assert_contains(&asked.data("tool_result")[0], "Make this call alone");
    assert_eq!(asked.value()["waiting"][0]["question"], "Which order?");
    project.json(&["answer", "last", "The jug."]).stops("success");
    project.json(&["--thread", "t"]).stops("success");
    project.edit_manifest(|text| text.replace("ask = true", ""));
    project.json(&[]).stops("success");
    let asked = bodies(&model).await;
    assert!(asked[2..4].iter().all(|it| it["messages"].to_string().contains("The jug.")));
    assert!(!asked[4].to_string().contains("ask_user"));
}
