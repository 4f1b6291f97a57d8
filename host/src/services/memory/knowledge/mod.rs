//! A folder of documents, as `[[knowledge]]` names it, and what has changed in it.

mod front_matter;
mod html;
mod listing;
mod markdown;
mod outline;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::server::Surroundings;
use crate::base::error::{Error, Result, bad_input};
use crate::base::language::Language;
use crate::base::manifest::KnowledgeSection;
use crate::base::secret::Scrubber;
use crate::base::types::{Scope, Tier};
use crate::base::{json, time};
use crate::storage::journal::{Observer, Progress};
use crate::storage::store::{Document, Entry, EntryOrigin, EntryState};
use front_matter::FrontMatter;
use listing::{Form, Listing};
use outline::Outline;

/// Raised when the same file gives other passages, so that a sync reads all again.
const SPLITTING: u32 = 1;
const MAX_URL_BYTES: usize = 2048;
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone)]
pub struct Folder {
    /// As it is written, which is also what the store knows the folder by.
    pub path: String,
    pub is_trusted: bool,
    listing: Listing,
    language: Option<Language>,
    /// That of `[memory]`.
    usual_language: Option<Language>,
    url: Option<String>,
    scrubber: Arc<Scrubber>,
    observer: Observer,
}

impl Folder {
    pub fn all(host: &Surroundings) -> Result<Vec<Self>> {
        let mut all = Vec::<Self>::new();
        for table in &host.manifest.knowledge {
            let wrong = |cause: String| host.manifest.error_at(table.span(), cause);
            if all.iter().any(|it| it.path == table.get_ref().path) {
                return Err(wrong("an earlier [[knowledge]] has this `path`. Keep one".to_owned()));
            }
            all.push(Self::new(table.get_ref(), host).map_err(wrong)?);
        }
        Ok(all)
    }

    fn new(section: &KnowledgeSection, host: &Surroundings) -> Result<Self, String> {
        if section.path.trim().is_empty() {
            return Err(
                "`path` is blank. Name a folder, or a pattern such as kb/**/*.md".to_owned()
            );
        }
        let (root, pattern) = section.split(&host.manifest.resolve(Path::new("")));
        let strangers = host.manifest.strangers_folders().filter(|_| section.is_trusted());
        let folder = Self {
            path: section.path.clone(),
            is_trusted: section.is_trusted(),
            listing: Listing::new(root, pattern, section.is_trusted())?.apart_from(strangers)?,
            language: section.language,
            usual_language: host.manifest.memory.language,
            url: section.url.clone(),
            scrubber: host.scrubber.clone(),
            observer: host.observer.clone(),
        };
        match folder.address_of("a.md") {
            Some(url) if url.contains(['{', '}']) => {
                Err("`url` may have {path} and {file}, and no other braces".to_owned())
            }
            Some(url) => link(&url, None).map(|_| folder),
            None => Ok(folder),
        }
    }

    /// How many documents it has, and those that are not as `known` has them. New ones come first, and those that are gone last.
    pub fn changes(&self, mut known: HashMap<String, String>) -> Result<(usize, Vec<Document>)> {
        let unchanged =
            |error: Error| error.map_message(|it| format!("{it}. No passage was changed"));
        let (files, mut changed) = (self.listing.files().map_err(unchanged)?, Vec::new());
        let mut withdrawn = Vec::new();
        let settings = json::digest_of(&(
            SPLITTING,
            self.language,
            self.usual_language,
            &self.url,
            self.is_trusted,
        ));
        for (file, form) in &files {
            let name = self.scrubber.text(file).into_owned();
            let before = known.remove(&name);
            let read = self.listing.read(file).and_then(|text| {
                let digest = blake3::Hasher::new()
                    .update(settings.as_bytes())
                    .update(text.as_bytes())
                    .finalize()
                    .to_string();
                if before.as_ref() == Some(&digest) {
                    return Ok(None);
                }
                let in_file =
                    |cause| bad_input!("{}{cause}", self.listing.root.join(file).display());
                let passages =
                    self.passages(&name, *form, &self.scrubber.text(&text)).map_err(in_file)?;
                Ok(Some(Document { file: name.clone(), digest: Some(digest), passages }))
            });
            match read.map_err(|it| it.map_message(|text| self.scrubber.text(text).into_owned())) {
                Ok(document) => changed.extend(document.map(|it| (before.is_some(), it))),
                Err(error) if self.is_trusted => return Err(unchanged(error)),
                // A stranger's file must not keep the host from starting.
                Err(error) => {
                    (self.observer)(Progress::Warning(&format!(
                        "{error}. The file is passed over"
                    )));
                    withdrawn.extend(before.map(|_| name));
                }
            }
        }
        changed.sort_by_key(|(was_known, _)| *was_known);
        let gone = known.into_keys().chain(withdrawn).map(|file| Document {
            file,
            digest: None,
            passages: Vec::new(),
        });
        Ok((files.len(), changed.into_iter().map(|it| it.1).chain(gone).collect()))
    }

    /// An error follows the file's name.
    fn passages(&self, file: &str, form: Form, text: &str) -> Result<Vec<Entry>, String> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        if text.contains('\0') {
            return Err(": it is not text. Save it as UTF-8".to_owned());
        }
        let (front, body) = FrontMatter::split(&text)?;
        let outline = match form {
            _ if front.is_a_draft => return Ok(Vec::new()),
            Form::Markdown => markdown::read(body),
            Form::Html => html::read(body),
            Form::Text => Outline::of_text(body),
        };
        let language =
            front.language.or(self.language).or(outline.language).or(self.usual_language);
        let own = self.address_of(file);
        // A stranger's link would be shown as one that the host had checked.
        let url = match front.url.filter(|_| self.is_trusted) {
            Some(written) => Some(link(&written, own.as_deref())),
            None => own.map(|it| link(&it, None)),
        };
        let url = url.transpose().map_err(|cause| format!(": {cause}"))?;
        let title = outline
            .title(front.title, &Path::new(file).file_stem().unwrap_or_default().to_string_lossy());
        // A stranger chooses what is hashed, and must not hit on another passage's id.
        let digits = if self.is_trusted { 12 } else { 24 };
        let mut seen = HashMap::<String, u32>::new();
        let entry = |(headings, body): (String, String)| {
            let number = *seen.entry(headings.clone()).and_modify(|it| *it += 1).or_default();
            // So an edit elsewhere in the file leaves it as it is.
            let id = blake3::hash(&json::to_bytes(&(&self.path, file, &headings, number))).to_hex();
            let scrub = |text: &str| self.scrubber.text(text).into_owned();
            Entry {
                id: [Entry::PASSAGE_PREFIX, &id[..digits]].concat(),
                scope: Scope::Project,
                text: scrub(&format!("{title}{headings}\n\n{body}")),
                tier: Tier::Semantic,
                owner: None,
                thread: None,
                language,
                created_at: time::now(),
                expires_at: None,
                origin: EntryOrigin::Knowledge {
                    folder: self.path.clone(),
                    file: file.to_owned(),
                    title: scrub(&title),
                    url: url.clone(),
                },
                state: EntryState::Live,
                superseded_by: None,
                reviewed_by: None,
            }
        };
        Ok(outline.passages(&title).into_iter().map(entry).collect())
    }

    fn address_of(&self, file: &str) -> Option<String> {
        let file = utf8_percent_encode(file, ESCAPED).to_string();
        let path = file.rsplit_once('.').map_or(&*file, |it| it.0);
        Some(self.url.as_ref()?.replace("{path}", path).replace("{file}", &file))
    }
}

/// A page shows it as a link, so it is never a script. With no `base`, a path on the page's own site will do.
fn link(written: &str, base: Option<&str>) -> Result<String, String> {
    const OWN_SITE: &str = "https://own.invalid";
    let url = Url::parse(base.filter(|it| !it.starts_with('/')).unwrap_or(OWN_SITE))
        .and_then(|it| it.join(written));
    let url = url.ok().filter(|it| ["http", "https"].contains(&it.scheme())).map(String::from);
    let on_own_site =
        |url: String| match url.strip_prefix(OWN_SITE).filter(|it| it.starts_with('/')) {
            Some(path) => {
                (written.starts_with('/') && !path.starts_with("//")).then(|| path.to_owned())
            }
            None => Some(url),
        };
    url.and_then(on_own_site).filter(|it| it.len() <= MAX_URL_BYTES).ok_or_else(|| {
        format!(
            "`url` must start with https://, http:// or /, and have at most {MAX_URL_BYTES} bytes"
        )
    })
}
