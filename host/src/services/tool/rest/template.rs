//! A URL with a `{name}` for each argument that goes in it.

use serde::Serialize;
use serde_json::{Map, Value};

use super::style::{Parameter, Style, as_text, encode, items};
use crate::base::net::Origin;

#[derive(Serialize)]
pub struct Template {
    #[serde(skip)]
    pub origin: Origin,
    pub path: Vec<Piece>,
    pub query: Vec<QueryItem>,
}

#[derive(Serialize)]
pub enum Piece {
    Text(String),
    Argument(Parameter),
}

#[derive(Serialize)]
pub enum QueryItem {
    /// Always sent.
    Pieces(Vec<Piece>),
    /// Left out where its argument is.
    Optional(Parameter),
    /// The same, with its key as a manifest has spelt it.
    Written(Parameter, String),
}

impl Template {
    pub fn parse(url: &str) -> Result<Self, String> {
        let after_scheme = url.find("://").map_or(0, |at| at + 3);
        let path_at =
            url[after_scheme..].find(['/', '?']).map_or(url.len(), |at| after_scheme + at);
        let (origin, rest) = url.split_at(path_at);
        if origin.contains(['{', '}']) {
            return Err(
                "an argument can go in the path or the query of `url`, and not in its origin"
                    .to_owned(),
            );
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let item = |text| {
            let pieces = pieces(text)?;
            let key = url::form_urlencoded::parse(text.as_bytes()).next().unwrap_or_default().0;
            Ok(match &pieces[..] {
                [Piece::Text(start), Piece::Argument(it), Piece::Text(end)]
                    if start.find('=').is_some_and(|at| at + 1 == start.len())
                        && end.is_empty() =>
                {
                    QueryItem::Written(
                        Parameter::new(&key, &it.argument, Style::Plain),
                        start.clone(),
                    )
                }
                _ => QueryItem::Pieces(pieces),
            })
        };
        Ok(Self {
            origin: Origin::parse(origin)?,
            path: pieces(path)?,
            query: query
                .split('&')
                .filter(|it| !it.is_empty())
                .map(item)
                .collect::<Result<_, String>>()?,
        })
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let in_query = self.query.iter().flat_map(|item| match item {
            QueryItem::Pieces(pieces) => parameters(pieces).collect(),
            QueryItem::Optional(parameter) | QueryItem::Written(parameter, _) => vec![parameter],
        });
        parameters(&self.path).chain(in_query)
    }

    /// The keys that its query may have.
    pub fn keys(&self) -> impl Iterator<Item = String> {
        self.query.iter().filter_map(|item| match item {
            QueryItem::Optional(parameter) | QueryItem::Written(parameter, _) => {
                Some(parameter.name.clone())
            }
            QueryItem::Pieces(pieces) => {
                let Piece::Text(start) = pieces.first()? else { return None };
                Some(url::form_urlencoded::parse(start.as_bytes()).next()?.0.into_owned())
            }
        })
    }

    pub fn fill_path(&self, arguments: &Map<String, Value>) -> Result<String, String> {
        // Encoding can't help here: URL parsers take `%2E%2E` for `..`, and some servers `%2F` for `/`.
        let is_a_step = |piece: &str| piece.chars().all(|it| it == '.');
        let has_a_step = |value: &Value| as_text(value).split(['/', '\\']).any(is_a_step);
        let path = fill(&self.path, arguments)?;
        for Parameter { argument, .. } in parameters(&self.path) {
            let value = arguments.get(argument).unwrap_or(&Value::Null);
            let of_fields =
                || value.as_object().into_iter().flat_map(Map::values).filter(|it| !it.is_null());
            let is_empty = items(value).next().is_none()
                || (value.is_object() && of_fields().next().is_none());
            if is_empty || items(value).chain(of_fields()).any(has_a_step) {
                return Err(format!(
                    "`{argument}` is part of a path, so no part of it may be empty or only dots"
                ));
            }
        }
        Ok(path)
    }
}

fn pieces(text: &str) -> Result<Vec<Piece>, String> {
    let braces: String = text.matches(['{', '}']).collect();
    if braces != "{}".repeat(braces.len() / 2) || text.contains('#') {
        return Err("`url` has a `#`, or a brace that is not part of a {name}".to_owned());
    }
    let piece = |(index, part): (usize, &str)| match index % 2 {
        0 => Piece::Text(part.to_owned()),
        _ => Piece::Argument(Parameter::new(part, part, Style::Plain)),
    };
    Ok(text.split(['{', '}']).enumerate().map(piece).collect())
}

fn parameters(pieces: &[Piece]) -> impl Iterator<Item = &Parameter> {
    pieces.iter().filter_map(|piece| if let Piece::Argument(it) = piece { Some(it) } else { None })
}

pub fn fill(pieces: &[Piece], arguments: &Map<String, Value>) -> Result<String, String> {
    let text = |piece: &Piece| match piece {
        Piece::Text(text) => Ok(text.clone()),
        Piece::Argument(it) => it.text(arguments.get(&it.argument).unwrap_or(&Value::Null), encode),
    };
    pieces.iter().map(text).collect()
}
