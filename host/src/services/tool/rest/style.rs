//! How one argument is written in a path, a query, a header or a form.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde_json::Value;

/// All but what RFC 3986 calls unreserved.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Of all the keys that one argument comes to.
pub const MAX_KEY_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Serialize)]
pub struct Parameter {
    /// As the API knows it.
    pub name: String,
    /// As the agent does.
    pub argument: String,
    pub style: Style,
    pub explode: bool,
}

/// All but `Plain` and `Json` are `OpenAPI`'s.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Style {
    /// In a path or a header, one plain value. In a query, a list repeats its name, and an object is JSON.
    Plain,
    Json,
    Simple,
    Label,
    Matrix,
    Form,
    SpaceDelimited,
    PipeDelimited,
    /// `name[key][0]=…`
    DeepObject,
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

fn as_plain(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        // Few servers read an exponent in a URL.
        Value::Number(number) if number.to_string().contains('e') => {
            number.as_f64().map(|it| it.to_string())
        }
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

pub fn as_text(value: &Value) -> String {
    as_plain(value).unwrap_or_else(|| value.to_string())
}

/// A list's items, or else the value itself. A null is left out.
pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().filter(|it| !it.is_null())
}

fn fields(value: &Value) -> Option<impl Iterator<Item = (&String, &Value)>> {
    Some(value.as_object()?.iter().filter(|(_, it)| !it.is_null()))
}

impl Parameter {
    pub fn new(name: &str, argument: &str, style: Style) -> Self {
        Self { name: name.to_owned(), argument: argument.to_owned(), style, explode: true }
    }

    /// For a path or a header. `escape` gets each piece of the value.
    pub fn text(&self, value: &Value, escape: impl Fn(&str) -> String) -> Result<String, String> {
        let named = format!(";{}=", escape(&self.name));
        let (start, between) = match (self.style, self.explode) {
            (Style::Plain, _) => {
                let why = || format!("`{}` must be a text, a number, true or false", self.argument);
                return as_plain(value).map(|it| escape(&it)).ok_or_else(why);
            }
            (Style::Json, _) => return Ok(escape(&value.to_string())),
            (Style::Label, true) => (".", "."),
            (Style::Label, false) => (".", ","),
            (Style::Matrix, true) if value.is_object() => (";", ";"),
            (Style::Matrix, true) => (&*named, &*named),
            (Style::Matrix, false) => (&*named, ","),
            _ => ("", ","),
        };
        Ok(format!("{start}{}", self.joined(value, between, escape)))
    }

    fn joined(&self, value: &Value, between: &str, escape: impl Fn(&str) -> String) -> String {
        let (inside, text) = (if self.explode { "=" } else { between }, |it| escape(&as_text(it)));
        let pieces: Vec<_> = match fields(value) {
            Some(fields) => {
                fields.map(|(key, it)| format!("{}{inside}{}", escape(key), text(it))).collect()
            }
            None => items(value).map(text).collect(),
        };
        pieces.join(between)
    }

    /// For a query or a form: each key as it is, and each value encoded.
    pub fn pairs(&self, value: &Value) -> Result<Vec<(String, String)>, String> {
        let pair = |key: &String, value: &Value| (key.clone(), encode(&as_text(value)));
        let mut room = MAX_KEY_BYTES;
        let between = match self.style {
            _ if items(value).next().is_none() && self.style != Style::Json => {
                return Ok(Vec::new());
            }
            Style::Json => return Ok(vec![(self.name.clone(), encode(&value.to_string()))]),
            Style::DeepObject => {
                let mut pairs = Vec::new();
                return nest(self.name.clone(), value, &mut pairs, &mut room).map(|()| pairs);
            }
            _ if self.explode => {
                let keyed: Vec<_> = match fields(value).filter(|_| self.style != Style::Plain) {
                    Some(fields) => fields.collect(),
                    None => vec![(&self.name, value)],
                };
                for (key, all) in &keyed {
                    if **key != self.name {
                        check_has_no_bracket(key)?;
                    }
                    take(&mut room, key.len() * items(all).count())?;
                }
                return Ok(keyed
                    .into_iter()
                    .flat_map(|(key, all)| items(all).map(move |it| pair(key, it)))
                    .collect());
            }
            Style::SpaceDelimited => "%20",
            Style::PipeDelimited => "%7C",
            _ => ",",
        };
        Ok(vec![(self.name.clone(), self.joined(value, between, encode))])
    }
}

/// A server decodes a key before it reads its brackets, so no encoding keeps one in a key from being a step.
pub fn check_has_no_bracket(key: &str) -> Result<(), String> {
    let is_a_step = key.is_empty() || key.contains(['[', ']']);
    if is_a_step {
        Err(format!("the key `{key}` can't be empty, or have a bracket"))
    } else {
        Ok(())
    }
}

/// Each value repeats its whole key, so a long key over a long list multiplies.
pub fn take(room: &mut usize, bytes: usize) -> Result<(), String> {
    *room = room.checked_sub(bytes).ok_or("the arguments are too large for a form or a query")?;
    Ok(())
}

fn nest(
    name: String,
    value: &Value,
    pairs: &mut Vec<(String, String)>,
    room: &mut usize,
) -> Result<(), String> {
    take(room, name.len())?;
    let mut inner = |key: &str, value| {
        check_has_no_bracket(key).and_then(|()| nest(format!("{name}[{key}]"), value, pairs, room))
    };
    match value {
        Value::Null => {}
        Value::Array(items) => {
            items.iter().enumerate().try_for_each(|(index, it)| inner(&index.to_string(), it))?;
        }
        Value::Object(fields) => fields.iter().try_for_each(|(key, it)| inner(key, it))?,
        plain => pairs.push((name, encode(&as_text(plain)))),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The values are those of the table under "Style Examples" in OpenAPI 3.1.1.
    #[test]
    fn each_style_is_written_as_the_specification_shows() {
        let values = [json!("blue"), json!(["blue", "black"]), json!({ "R": 100, "G": 200 })];
        let written = |style, explode, in_path| {
            let parameter = Parameter { explode, ..Parameter::new("color", "color", style) };
            let in_query = |value| {
                let pairs = parameter.pairs(value).unwrap().into_iter();
                pairs.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("&")
            };
            let write = |value| {
                if in_path { parameter.text(value, encode).unwrap() } else { in_query(value) }
            };
            values.iter().map(write).collect::<Vec<_>>().join(" ")
        };
        for (style, explode, in_path, expected) in [
            (Style::Matrix, false, true, ";color=blue ;color=blue,black ;color=R,100,G,200"),
            (Style::Matrix, true, true, ";color=blue ;color=blue;color=black ;R=100;G=200"),
            (Style::Label, false, true, ".blue .blue,black .R,100,G,200"),
            (Style::Label, true, true, ".blue .blue.black .R=100.G=200"),
            (Style::Simple, false, true, "blue blue,black R,100,G,200"),
            (Style::Simple, true, true, "blue blue,black R=100,G=200"),
            (Style::Form, false, false, "color=blue color=blue,black color=R,100,G,200"),
            (Style::Form, true, false, "color=blue color=blue&color=black R=100&G=200"),
            (
                Style::SpaceDelimited,
                false,
                false,
                "color=blue color=blue%20black color=R%20100%20G%20200",
            ),
            (
                Style::PipeDelimited,
                false,
                false,
                "color=blue color=blue%7Cblack color=R%7C100%7CG%7C200",
            ),
            (
                Style::DeepObject,
                true,
                false,
                "color=blue color[0]=blue&color[1]=black color[R]=100&color[G]=200",
            ),
        ] {
            assert_eq!(written(style, explode, in_path), expected);
        }
    }
}
