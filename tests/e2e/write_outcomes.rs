//! What became of a write is known, or a person is asked. It is never guessed.

use wiremock::ResponseTemplate;

use crate::support::server::{requests, responding, rest_table};
use crate::support::*;

/// `ok`, `error` or `in_doubt`.
fn outcome(run: &Outcome) -> String {
    let (results, run) = (run.data("tool_result"), run.value());
    results
        .first()
        .map_or(&run["waiting"][0]["kind"], |it| &it["status"])
        .as_str()
        .unwrap()
        .to_owned()
}

async fn pay(status: u16, setting: &str) -> String {
    let api =
        responding(ResponseTemplate::new(status).insert_header("location", "/refunds/1")).await;
    let table = rest_table("pay", "POST", &api.uri()).replace("' }", &format!("'{setting} }}"));
    let run = Project::puppet(&(table + ALLOW_WRITES)).order(&json!([["call", "pay", {}]]));
    assert_eq!(requests(&api).await.len(), 1);
    outcome(&run)
}

#[tokio::test]
async fn each_status_is_done_failed_or_in_doubt() {
    for (statuses, expected) in [
        (&[201, 303][..], "ok"),
        (&[301, 307, 400, 429, 501], "error"),
        (&[302, 500, 503, 520, 524], "in_doubt"),
    ] {
        for status in statuses {
            assert_eq!(pay(*status, "").await, expected, "{status}");
        }
    }
}

#[tokio::test]
async fn the_manifest_can_list_the_statuses_that_leave_doubt() {
    let own = ", in_doubt_on = [202, 409]";
    for (status, expected) in [(202, "in_doubt"), (409, "in_doubt"), (500, "error"), (200, "ok")] {
        assert_eq!(pay(status, own).await, expected, "{status}");
    }
    let table =
        rest_table("pay", "POST", "http://127.0.0.1").replace("' }", "', in_doubt_on = [5] }");
    assert_contains(&Project::puppet(&table).order(&json!([])).error(2), "from 200 to 599");
}

#[tokio::test]
async fn a_change_to_that_list_strands_no_approval() {
    let api = responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&rest_table("pay", "POST", &api.uri()));
    project.order(&json!([["call", "pay", {}]])).stops("blocked");
    project.edit_manifest(|text| text.replace("' }", "', in_doubt_on = [502] }"));
    project.json(&["approve", "last"]).stops("success");
}

#[tokio::test]
async fn a_write_that_was_too_large_to_send_is_a_plain_error() {
    let api = responding(ResponseTemplate::new(200)).await;
    let project = Project::puppet(&format!(
        "{}{ALLOW_WRITES}[limits]\nmax_http_bytes = 5",
        rest_table("pay", "POST", &api.uri())
    ));
    assert_eq!(outcome(&project.order(&json!([["call", "pay", { "note": "too long" }]]))), "error");
    assert_eq!(requests(&api).await.len(), 0);
}

#[tokio::test]
async fn a_component_that_fails_after_such_an_answer_to_its_post_is_in_doubt() {
    for (method, status, fail, expected) in [
        ("POST", 524, true, "in_doubt"),
        ("POST", 303, true, "in_doubt"),
        ("POST", 524, false, "ok"),
        ("POST", 400, true, "error"),
        ("GET", 524, true, "error"),
    ] {
        let api = responding(ResponseTemplate::new(status)).await;
        let table =
            courier_table(&format!("{{ origin = '{}', methods = ['GET', 'POST'] }}", api.uri()));
        let requests = json!([{ "method": method, "authority": api.address().to_string() }]);
        let run = Project::puppet(&(table + ALLOW_WRITES))
            .order(&json!([["call", "courier", { "requests": requests, "fail": fail }]]));
        assert_eq!(outcome(&run), expected, "{method} {status}");
    }
}
