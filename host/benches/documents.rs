//! How well a folder's passages are found, on the Debian FAQ in English and German.
//!
//! Usage: `cargo bench -p host --bench documents -- FAQ_FOLDER [EMBEDDINGS_BASE_URL [RERANK_BASE_URL]]`.
//! Each heading that is a question becomes a query, and is taken out of its page.

use std::path::Path;

use anyhow::{Result, ensure};
use bulkhead::{Host, Manifest, MemoryFilter, Progress};
use regex::Regex;

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|it| !it.starts_with('-'));
    let Some(faq) = arguments.next() else {
        println!("documents: give the folder of the Debian FAQ, such as /usr/share/doc/debian/FAQ");
        return Ok(());
    };
    let table = |(name, url)| format!("[memory.{name}]\nbase_url = '{url}'\nname = 'default'\n");
    let models: String = ["embeddings", "rerank"].into_iter().zip(arguments).map(table).collect();
    for (language, pages) in [("en", ""), ("de", "de")] {
        let folder = tempfile::tempdir()?;
        let questions = prepare(&Path::new(&faq).join(pages), language, folder.path())?;
        let manifest = folder.path().join("bulkhead.toml");
        std::fs::write(
            &manifest,
            format!("[[knowledge]]\npath = '*.html'\nlanguage = '{language}'\n{models}"),
        )?;
        let host = Host::builder(Manifest::load(manifest)?)
            .store(folder.path().join("store"))
            // A figure for a model must not come from a search that did without it.
            .observer(|it| {
                assert!(
                    !matches!(it, Progress::Warning(why) if !why.contains("only the start")),
                    "{it:?}"
                );
            })
            .build()?;
        let (memory, mut filter, mut places) =
            (host.memory("any").await?, MemoryFilter::default(), Vec::new());
        filter.limit = Some(10);
        for (section, question) in &questions {
            let is_a_hit = |text: &str| {
                text.lines().take(1).flat_map(|it| it.split(" > ")).any(|it| it == section)
            };
            places.push(
                memory.search(question, &filter).await?.iter().position(|it| is_a_hit(&it.text)),
            );
        }
        let [one, five, ten] =
            [1, 5, 10].map(|first| places.iter().flatten().filter(|it| **it < first).count());
        println!(
            "{language}: of {} questions, {one} are answered first, {five} in five and {ten} in ten",
            places.len()
        );
    }
    Ok(())
}

/// Copies the pages without their questions, and returns each with the number of its section.
fn prepare(pages: &Path, language: &str, to: &Path) -> Result<Vec<(String, String)>> {
    let quoting = Regex::new(
        r#"(?s)<div class="(?:navheader|navfooter|toc)">.*?</div>|<a class="xref"[^>]*>.*?</a>"#,
    )?;
    let heading =
        Regex::new(r#"(?s)(<h[2-6] class="title">)<a id="[^"]*"></a>([0-9.]+)\s(.*?)(</h[2-6]>)"#)?;
    let (tag, mut questions) = (Regex::new("<[^>]*>")?, Vec::new());
    for file in pages.read_dir()? {
        let (path, name) = file.map(|it| (it.path(), it.file_name().display().to_string()))?;
        if name.ends_with(&format!(".{language}.html")) && !name.starts_with("index.") {
            let page = quoting.replace_all(&std::fs::read_to_string(path)?, "").into_owned();
            for it in heading.captures_iter(&page).filter(|it| it[3].contains('?')) {
                let words = tag.replace_all(&it[3], "");
                questions.push((
                    it[2].to_owned(),
                    words.split_whitespace().collect::<Vec<_>>().join(" "),
                ));
            }
            std::fs::write(to.join(name), &*heading.replace_all(&page, "$1$2$4"))?;
        }
    }
    ensure!(!questions.is_empty(), "{} has no page of the FAQ", pages.display());
    Ok(questions)
}
