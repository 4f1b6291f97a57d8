//! The settings at the top of a document: YAML between two `---`, or TOML between two `+++`.

use serde_json::{Map, Value};

use crate::base::language::Language;

#[derive(Default)]
pub struct FrontMatter {
    pub title: Option<String>,
    pub url: Option<String>,
    pub language: Option<Language>,
    pub is_a_draft: bool,
}

impl FrontMatter {
    /// Also the rest of the text. An error starts with its line, and follows the file's name.
    pub fn split(text: &str) -> Result<(Self, &str), String> {
        let (first, rest) = text.trim_start().split_once('\n').unwrap_or_default();
        let (fence, mark) = match first.trim_end() {
            "---" => ("---", ':'),
            "+++" => ("+++", '='),
            _ => return Ok((Self::default(), text)),
        };
        // In Markdown, `---` may also be a rule above the text.
        let is_a_key =
            |it: &str| it.trim().chars().all(|it| it.is_alphanumeric() || "_-.\"'".contains(it));
        let opening = rest.lines().map(str::trim).find(|it| !it.is_empty() && !it.starts_with('#'));
        if !opening.and_then(|it| it.split_once(mark)).is_some_and(|(key, _)| is_a_key(key)) {
            return Ok((Self::default(), text));
        }
        let lines_before = text[..text.len() - rest.len()].matches('\n').count();
        let at = |line: usize, cause: &str| format!(", line {}: {cause}", lines_before + line);
        let inside =
            rest.split_inclusive('\n').take_while(|it| ![fence, "..."].contains(&it.trim_end()));
        let (inside, body) = rest.split_at(inside.map(str::len).sum());
        if body.is_empty() {
            return Err(at(0, &format!("the front matter has no `{fence}` after it")));
        }
        let fields = if mark == ':' { yaml(inside) } else { toml(inside) };
        let fields = fields.map_err(|(line, cause)| {
            at(line, &format!("the front matter can't be read: {cause}"))
        })?;
        let front = Self::of(&fields).map_err(|(key, cause)| {
            let line =
                inside.lines().position(|it| it.trim_start().to_lowercase().starts_with(key));
            at(line.map_or(0, |it| it + 1), &cause)
        })?;
        Ok((front, body.split_once('\n').unwrap_or_default().1))
    }

    /// Other keys are some other program's.
    fn of(fields: &Map<String, Value>) -> Result<Self, (&'static str, String)> {
        let text = |key: &'static str| match fields
            .iter()
            .find(|it| it.0.trim().eq_ignore_ascii_case(key))
            .map(|it| it.1)
        {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => {
                Ok(Some(text.trim().to_owned()).filter(|it| !it.is_empty()))
            }
            Some(Value::Array(_) | Value::Object(_)) => {
                Err((key, format!("`{key}` must be a text. Put it in quotes")))
            }
            Some(other) => Ok(Some(other.to_string())),
        };
        let is = |key, words: [&str; 2]| {
            text(key).ok().flatten().is_some_and(|it| words.contains(&&*it.to_lowercase()))
        };
        let language =
            text("language")?.or(text("lang")?).map(|it| it.parse::<Language>()).transpose();
        Ok(Self {
            title: text("title")?,
            url: text("url")?,
            language: language.map_err(|cause| ("lang", cause.to_string()))?,
            is_a_draft: is("draft", ["true", "yes"]) || is("published", ["false", "no"]),
        })
    }
}

fn yaml(text: &str) -> Result<Map<String, Value>, (usize, String)> {
    // Or Norwegian would be false.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let (line, cause) = (error.location().map_or(0, |it| it.line()), error.to_string());
        let cause = cause.split(" at line ").next().unwrap_or_default();
        (line.try_into().unwrap_or(0), format!("{cause}. A value with `: ` in it needs quotes"))
    })
}

fn toml(text: &str) -> Result<Map<String, Value>, (usize, String)> {
    toml::from_str(text).map_err(|error| {
        let before = text.bytes().take(error.span().unwrap_or_default().start);
        (before.filter(|it| *it == b'\n').count() + 1, error.message().to_owned())
    })
}
