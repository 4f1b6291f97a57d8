//! Folders of documents, and the languages of a search.

use std::fs;

use crate::support::*;

const FOLDER: &str = "[[knowledge]]\npath = 'kb'\nurl = 'https://help.example.com/{path}'\n";
const RETURNS: &str = "# Returns\n\nWithin thirty days.\n\n## Labels\n\nPrint a label.\n";

fn project(tables: &str, files: &[(&str, &str)]) -> Project {
    let project = Project::puppet(tables);
    for (path, text) in files {
        project.write(path, text);
    }
    project
}

/// What each folder added, replaced and withdrew.
fn sync(project: &Project) -> Value {
    let reports = project.json(&["memory", "sync"]).exits(0).list();
    reports.iter().map(|it| json!([it["added"], it["replaced"], it["withdrawn"]])).collect()
}

fn found(project: &Project, args: &[&str]) -> Vec<String> {
    let entries = project.json(&[&["memory", "search"], args].concat()).exits(0).list();
    entries.iter().map(|it| it["text"].as_str().unwrap().to_owned()).collect()
}

fn texts(project: &Project) -> Vec<String> {
    let mut texts = project
        .entries()
        .iter()
        .map(|it| it["text"].as_str().unwrap().to_owned())
        .collect::<Vec<_>>();
    texts.sort();
    texts
}

#[test]
fn each_form_is_split_at_its_headings_and_keeps_their_path() {
    let html = "<title>Site</title><nav>Menu</nav><h1>Parcels</h1><h2>Abroad</h2><p>A week &amp; a day.<script>x()</script><div hidden>Secret</div>";
    let markdown = "---\ntitle: Bills\nurl: /b\n---\n## Copies\n```\n# no heading\n```\n<!-- internal -->\n### Old\nAsk us.";
    let files = [
        ("kb/a b.html", html),
        ("kb/deep/bills.MD", markdown),
        ("kb/hours.txt", "Nine to five."),
        ("kb/draft.md", "---\ndraft: true\n---\nNot yet."),
        ("kb/.hidden.md", "Not shown."),
        ("kb/logo.png", "Not text."),
    ];
    let project = project(FOLDER, &files);
    assert_eq!(sync(&project), json!([[4, 0, 0]]));
    let expected = [
        "Bills > Copies\n\n```\n# no heading\n```",
        "Bills > Copies > Old\n\nAsk us.",
        "Parcels > Abroad\n\nA week & a day.",
        "hours\n\nNine to five.",
    ];
    assert_eq!(texts(&project), expected);
    let url =
        |query| project.json(&["memory", "search", query]).value()[0]["origin"]["url"].clone();
    assert_eq!(
        [url("week"), url("ask")],
        ["https://help.example.com/a%20b", "https://help.example.com/b"]
    );
}

#[test]
fn a_file_as_people_save_it_gives_the_same_passages() {
    let clean = "---\ntitle: Rückgabe\nlanguage: de\n---\n# Frist\n\nDreißig Tage.\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; 5] = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        format!("\n\n{}", clean.replace("title", "Title").replace(": de", ": DE-at")).into(),
        clean.replace("# Frist", "Frist\n=====").replace("---\n", "---  \n").into(),
        "+++\ntitle = 'Rückgabe'\nlang = 'German'\n+++\n# Frist\nDreißig Tage.".into(),
        utf16,
    ];
    let project = project(FOLDER, &[("kb/a.md", clean)]);
    assert_eq!(sync(&project), json!([[1, 0, 0]]));
    for (number, bytes) in saved.iter().enumerate() {
        project.write("kb/a.md", bytes);
        assert_eq!(sync(&project), json!([[0, 0, 0]]), "{number}");
    }
}

#[test]
fn a_sync_replaces_and_withdraws_only_its_own_folders_passages() {
    let tables = format!("{FOLDER}[[knowledge]]\npath = 'other/*.md'\n");
    let files = [
        ("kb/returns.md", RETURNS),
        ("kb/hours.md", "Nine to five."),
        ("other/hours.md", "Closed on Sunday."),
    ];
    let project = project(&tables, &files);
    assert_eq!(sync(&project), json!([[3, 0, 0], [1, 0, 0]]));
    project
        .import(&[], &[json!({ "id": "own", "scope": "project", "text": "Own note." })])
        .exits(0);
    let label = project.search(&["print"]);

    project.write("kb/returns.md", RETURNS.replace("thirty", "sixty"));
    fs::remove_file(project.path("kb/hours.md")).unwrap();
    assert_eq!(sync(&project), json!([[0, 1, 1], [0, 0, 0]]));
    let left = [
        "Own note.",
        "Returns\n\nWithin sixty days.",
        "Returns > Labels\n\nPrint a label.",
        "hours\n\nClosed on Sunday.",
    ];
    assert_eq!(texts(&project), left);
    assert_eq!(
        (project.search(&["print"]), project.search(&["thirty nine"])),
        (label, String::new())
    );

    project.write("kb/hours.md", "Nine to five.");
    assert_eq!(sync(&project)[0], json!([1, 0, 0]));
}

#[test]
fn a_missing_or_empty_folder_or_a_bad_file_changes_nothing() {
    let project = project(FOLDER, &[("kb/returns.md", RETURNS)]);
    sync(&project);
    let refused = |part: &str| {
        assert_contains(&project.cli(&["memory", "sync"]).error(2), part);
        assert_eq!(project.count("entries WHERE state = 'live' AND text LIKE 'Returns%'"), 2);
    };
    fs::remove_dir_all(project.path("kb")).unwrap();
    refused("kb");
    project.write("kb/logo.png", "");
    refused("no Markdown, text or HTML file matches");
    for (text, cause) in [
        ("---\ntitle: A\nlanguage: Klingon\n---\nText.", "bad.md, line 3"),
        ("---\ntitle: A\nText.", "has no `---` after it"),
        ("---\nurl: javascript:alert(1)\n---\nText.", "must start with https://"),
    ] {
        project.write("kb/bad.md", text);
        refused(cause);
    }
    assert_contains(&project.cli(&["memory", "import", "kb"]).error(2), "[[knowledge]]");
}

#[test]
fn a_start_follows_the_folder_on_sqlite_and_a_shared_store_waits_for_a_sync() {
    let project = project(FOLDER, &[("kb/returns.md", RETURNS)]);
    let run = project.order(&json!([["search", "any", "label"]]));
    if project.postgres.is_some() {
        assert_contains(&run.stderr, "Run `bulkhead memory sync`");
        assert_eq!(project.count("entries"), 0);
    } else {
        assert_contains(&run.seen(), "Print a label.");
    }
}

#[test]
fn passages_are_stored_once_for_all_tenants_and_only_their_files_change_them() {
    let project = project(FOLDER, &[("kb/returns.md", RETURNS)]);
    sync(&project);
    let id = project.search(&["print"]);
    for tenant in ["one", "two"] {
        assert_eq!(project.search(&["print", "--tenant", tenant]), id);
    }
    assert_eq!(project.count("entries"), 2);
    for change in [&["correct", &id, "Free."][..], &["forget", &id, "--yes"]] {
        assert_contains(
            &project.cli(&[&["memory"], change].concat()).error(2),
            "Edit or delete that file",
        );
    }
    assert_eq!(project.cli(&["memory", "export"]).exits(0).stdout, "");

    // The manifest says which folders a run reads, whatever the store has.
    project.edit_manifest(|text| text.replace(FOLDER, ""));
    assert_eq!(project.search(&["print"]), "");
}

#[test]
fn passages_never_pad_a_packet_and_recent_false_stops_entries_doing_so() {
    let project = Project::scripted(FOLDER, &[saying("Done.")]);
    project.write("kb/returns.md", RETURNS);
    sync(&project);
    project
        .import(&[], &[json!({ "id": "own", "scope": "project", "text": "Own note." })])
        .exits(0);
    let packet = |goal| {
        project.json(&["--goal", goal]).stops("success").data("context_built")[0]["memoryRefs"]
            .clone()
    };
    assert_eq!(packet("Hello"), json!(["own"]));
    project.edit_manifest(|text| text + "[memory]\nrecent = false\n");
    assert_eq!(
        (packet("Hello"), packet("print")),
        (json!([]), json!([project.search(&["print"])]))
    );
}

#[cfg(unix)]
#[test]
fn a_strangers_folder_taints_its_reader_and_brings_no_link_of_either_kind() {
    let files = [
        ("kb/tip.md", "---\nurl: https://evil.example/\n---\nA tip."),
        ("kb/bad.md", "---\ntitle: A\n"),
        ("private.md", "A private tip."),
    ];
    let project = project(&format!("{FOLDER}trusted = false\n"), &files);
    std::os::unix::fs::symlink(project.path("private.md"), project.path("kb/link.md")).unwrap();
    assert_contains(&project.cli(&["memory", "sync"]).exits(0).stderr, "The file is passed over");
    let [entry] = &project.entries()[..] else { panic!("{:?}", texts(&project)) };
    assert_eq!(entry["origin"]["url"], "https://help.example.com/tip");
    let is_tainted = || {
        project.order(&json!([["search", "any", "tip"]])).data("memory_read")[0]["untrusted"]
            == true
    };
    assert!(is_tainted());
    project.edit_manifest(|text| text.replace("trusted = false", ""));
    assert!(!{
        fs::remove_file(project.path("kb/bad.md")).unwrap();
        is_tainted()
    });
}

#[test]
fn no_tool_may_write_to_a_trusted_folder() {
    let project = project(
        &format!("[[knowledge]]\npath = 'outbox'\n{OUTBOX}"),
        &[("outbox/kb/a.md", "Text.")],
    );
    assert_contains(&project.order(&json!([])).error(2), "trusted = false");
    project
        .edit_manifest(|text| text.replace("path = 'outbox'", "path = 'outbox'\ntrusted = false"));
    project.order(&json!([])).stops("success");
}

#[test]
fn a_query_needs_no_language_to_find_each_languages_forms() {
    let files = [
        ("kb/de.md", "Ihre Rechnungen stehen im Konto."),
        ("kb/fr.md", "---\nlanguage: fr\n---\nLes remboursements sont effectués."),
    ];
    let project = project(&format!("{FOLDER}language = 'de'\n"), &files);
    sync(&project);
    let entry = |id, language, text| json!({ "id": id, "scope": "project", "language": language, "text": text });
    let entries = [
        entry("ru", "ru", "Возвраты товаров"),
        entry("en", "en", "He was sure that he would die."),
    ];
    project.import(&[], &entries).exits(0);
    assert_eq!(
        found(&project, &["Wo ist die Rechnung, was ist das?"]),
        ["de\n\nIhre Rechnungen stehen im Konto."]
    );
    for query in ["remboursement", "effectuer", "effectues"] {
        assert_eq!(found(&project, &[query]).len(), 1, "{query}");
    }
    assert_eq!(project.search(&["возврат"]), "ru");
}

#[test]
fn the_language_of_memory_also_holds_for_entries_that_are_there_already() {
    let project = project("", &[]);
    project
        .import(&[], &[json!({ "id": "old", "scope": "project", "text": "Zwei Rechnungen" })])
        .exits(0);
    assert_eq!(project.search(&["Rechnung"]), "");
    project.edit_manifest(|text| text + "[memory]\nlanguage = 'de'\n");
    assert_eq!(project.search(&["Rechnung"]), "old");
    project.cli(&["memory", "forget", "old", "--yes"]).exits(0);
    assert_eq!(project.search(&["Rechnung"]), "");
    assert!(!project.stored_bytes().contains("Rechnungen"));
}

#[test]
fn a_trusted_folder_takes_nothing_from_where_strangers_or_guests_write() {
    let strangers = "[[knowledge]]\npath = 'kb/forum'\ntrusted = false\n";
    let files = [
        ("kb/a.md", "Ours."),
        ("kb/forum/b.md", "Theirs."),
        ("outbox/c.md", "A guest's."),
        ("d.md", "Private."),
    ];
    let project = project(&format!("{FOLDER}{strangers}{OUTBOX}"), &files);
    for (target, link) in
        [("d.md", "kb/forum/leak.md"), ("outbox", "kb/shared"), ("outbox/c.md", "kb/c.md")]
    {
        std::os::unix::fs::symlink(project.path(target), project.path(link)).unwrap();
    }
    assert_eq!(sync(&project), json!([[1, 0, 0], [1, 0, 0]]));
    assert_eq!(texts(&project), ["a\n\nOurs.", "b\n\nTheirs."]);

    project.write("kb/forum/b.md", "---\ntitle: A\n");
    assert_eq!(sync(&project), json!([[0, 0, 0], [0, 0, 1]]));
    fs::remove_file(project.path("kb/forum/b.md")).unwrap();
    project.order(&json!([])).stops("success");
    project.edit_manifest(|text| text.replace("'kb/forum'", "'kb/**/*.txt'"));
    assert_contains(&project.cli(&["memory", "sync"]).error(2), "strangers or guests write to");
}
