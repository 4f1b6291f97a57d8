//! Where an operation's arguments go, and the request that a call comes to.

use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use serde::Serialize;
use serde_json::{Map, Value};
use url::Url;

use super::style::{
    MAX_KEY_BYTES, Parameter, Style, as_text, check_has_no_bracket, encode, items, take,
};
use super::template::{QueryItem, Template, fill};
use crate::base::manifest::BodyKind;
use crate::base::names::are_alike;
use crate::base::net::{self, FORM};

pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

#[derive(Serialize)]
pub struct Shape {
    #[serde(serialize_with = "as_name")]
    pub method: Method,
    pub url: Template,
    pub headers: Vec<Parameter>,
    /// The arguments that have no other place go in it. With none, they go in the query.
    pub body: Option<Body>,
    /// The arguments that the schema names.
    #[serde(skip)]
    pub declared: Vec<String>,
    /// Those that the host fills.
    #[serde(skip)]
    pub bound: Vec<String>,
    /// Whether no object among the arguments may have a bound name, since nobody chose what the schema nests.
    #[serde(skip)]
    pub binds_at_any_depth: bool,
}

#[derive(Serialize)]
pub struct Body {
    pub kind: BodyKind,
    pub media_type: String,
    /// Those whose name or style is not their argument's own.
    pub fields: Vec<Parameter>,
    /// The argument that is all of it.
    pub whole: Option<String>,
    /// If not, it is left out when it has nothing.
    pub is_needed: bool,
}

fn as_name<S: serde::Serializer>(method: &Method, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(method.as_str())
}

impl Body {
    pub fn of_the_rest(kind: BodyKind) -> Self {
        let media_type = if kind == BodyKind::Form { FORM } else { "application/json" }.to_owned();
        Self { kind, media_type, fields: Vec::new(), whole: None, is_needed: true }
    }
}

/// Whether a server may take the key for this name, or for something inside it.
fn is_under(key: &str, name: &str) -> bool {
    // PHP reads a dot or a space as `_`, and `qs` reads `[a]` as `a`.
    let fold = |it: &str| {
        let steps = it.trim_start_matches([' ', '[']).replace(['.', ' '], "_").replace(']', "");
        steps.to_lowercase().to_uppercase() + "["
    };
    fold(key).starts_with(&fold(name))
}

impl Shape {
    pub fn writes(&self) -> bool {
        !matches!(self.method, Method::GET | Method::HEAD)
    }

    pub fn request(
        &self,
        arguments: &Value,
        constants: &HeaderMap,
        key: &str,
    ) -> Result<http::Request<Vec<u8>>, String> {
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        if self.binds_at_any_depth {
            arguments.values().try_for_each(|it| self.check_has_nothing_bound(it))?;
        }
        let (mut url, mut rest) = (self.fill_url(&arguments)?, arguments.clone());
        let in_body = self.body.iter().flat_map(|it| &it.fields);
        for parameter in self.url.parameters().chain(&self.headers).chain(in_body) {
            rest.shift_remove(&parameter.argument);
        }
        let mut headers = vec![(ACCEPT.as_str(), "application/json, */*;q=0.5".to_owned())];
        headers.extend(self.writes().then(|| (IDEMPOTENCY_KEY, key.to_owned())));
        for header in &self.headers {
            if let Some(value) = arguments.get(&header.argument).filter(|it| !it.is_null()) {
                headers.push((&header.name, header.text(value, str::to_owned)?));
            }
        }
        let body = match &self.body {
            Some(body) => self.fill_body(body, &arguments, rest)?.map(|it| (it, &body.media_type)),
            None => self.add_to_query(&mut url, &rest).map(|()| None)?,
        };
        headers.extend(body.iter().map(|(_, kind)| (CONTENT_TYPE.as_str(), (*kind).clone())));

        let request = http::Request::builder().method(&self.method).uri(url.as_str());
        let mut request = request
            .body(body.map(|(text, _)| text.into_bytes()).unwrap_or_default())
            .map_err(|cause| format!("the request is not valid: {cause}"))?;
        for (name, text) in headers {
            let value = HeaderValue::from_str(&text).ok().filter(|_| text.is_ascii());
            let (name, value) = net::settable_header(name)
                .zip(value)
                .ok_or_else(|| format!("the header `{name}` takes only printable ASCII"))?;
            request.headers_mut().insert(name, value);
        }
        request.headers_mut().extend(constants.clone());
        Ok(request)
    }

    fn fill_url(&self, arguments: &Map<String, Value>) -> Result<Url, String> {
        let (path, mut query) = (self.url.fill_path(arguments)?, Vec::new());
        for item in &self.url.query {
            match item {
                QueryItem::Pieces(pieces) => query.push(fill(pieces, arguments)?),
                QueryItem::Written(it, start) => {
                    let values = it.pairs(arguments.get(&it.argument).unwrap_or(&Value::Null))?;
                    query.extend(values.into_iter().map(|(_, value)| format!("{start}{value}")));
                }
                QueryItem::Optional(it) => {
                    query.extend(self.pairs(it, arguments.get(&it.argument))?);
                }
            }
        }
        let mark = if query.is_empty() { "" } else { "?" };
        Url::parse(&format!("{}{path}{mark}{}", self.url.origin, query.join("&")))
            .map_err(|cause| format!("the URL is not valid: {cause}"))
    }

    fn pairs(&self, parameter: &Parameter, value: Option<&Value>) -> Result<Vec<String>, String> {
        let Some(value) = value.filter(|it| !it.is_null()) else { return Ok(Vec::new()) };
        // An object's keys stand beside those that the schema, policy and `bind` go by.
        let fields = self.body.iter().flat_map(|it| &it.fields).map(|it| &it.name);
        let flat = self.declared.iter().filter(|it| it.contains('['));
        let others = self.url.keys().chain(fields.chain(&self.bound).chain(flat).cloned());
        let others: Vec<_> = others.filter(|name| !is_under(&parameter.name, name)).collect();
        let write = |(key, value): (String, String)| {
            if key != parameter.name && others.iter().any(|name| is_under(&key, name)) {
                return Err(format!(
                    "`{}` can't have the key `{key}`, which is set elsewhere",
                    parameter.argument
                ));
            }
            Ok(format!("{}={value}", encode(&key)))
        };
        parameter.pairs(value)?.into_iter().map(write).collect()
    }

    /// A list repeats its name, and a null is left out.
    fn add_to_query(&self, url: &mut Url, rest: &Map<String, Value>) -> Result<(), String> {
        let filled = url.query_pairs().map(|(key, _)| key.into_owned());
        let keys: Vec<_> = self.url.keys().chain(filled).collect();
        let mut room = MAX_KEY_BYTES;
        for (name, value) in rest {
            take(&mut room, name.len() * items(value).count())?;
            let is_declared = self.declared.contains(name);
            let clashes =
                |own: &String| are_alike(name, own) || (!is_declared && is_under(name, own));
            if keys.iter().any(clashes) {
                return Err(format!("`{name}` is set by the tool's URL"));
            } else if !is_declared {
                self.check_is_not_bound(name)?;
            }
            for value in items(value) {
                url.query_pairs_mut().append_pair(name, &as_text(value));
            }
        }
        Ok(())
    }

    fn check_is_not_bound(&self, key: &str) -> Result<(), String> {
        match self.bound.iter().find(|name| is_under(key, name)) {
            Some(name) => Err(format!("`{name}` is bound, and only the host sets it")),
            None => Ok(()),
        }
    }

    fn check_has_nothing_bound(&self, value: &Value) -> Result<(), String> {
        match value {
            Value::Array(items) => items.iter().try_for_each(|it| self.check_has_nothing_bound(it)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, it)| {
                self.check_is_not_bound(key).and_then(|()| self.check_has_nothing_bound(it))
            }),
            _ => Ok(()),
        }
    }

    fn fill_body(
        &self,
        body: &Body,
        arguments: &Map<String, Value>,
        rest: Map<String, Value>,
    ) -> Result<Option<String>, String> {
        let rest = match body.whole.as_ref().map(|name| arguments.get(name)) {
            None => rest,
            Some(None) => return Ok(None),
            Some(Some(whole)) => match (body.kind, whole) {
                (BodyKind::Json, _) => return Ok(Some(whole.to_string())),
                (BodyKind::Form, Value::Object(fields)) => fields.clone(),
                _ => return Err("a form's body must be an object".to_owned()),
            },
        };
        let given: Vec<_> =
            body.fields.iter().filter_map(|it| Some((it, arguments.get(&it.argument)?))).collect();
        if given.is_empty() && rest.is_empty() && !body.is_needed {
            return Ok(None);
        } else if body.kind == BodyKind::Json {
            let named = given.into_iter().map(|(field, value)| (field.name.clone(), value.clone()));
            return Ok(Some(named.chain(rest).collect::<Value>().to_string()));
        }
        let mut pairs = Vec::new();
        for (field, value) in given {
            pairs.extend(self.pairs(field, Some(value))?);
        }
        for (name, value) in &rest {
            if !self.declared.contains(name) {
                check_has_no_bracket(name).and_then(|()| self.check_is_not_bound(name))?;
            }
            pairs.extend(self.pairs(&Parameter::new(name, name, Style::DeepObject), Some(value))?);
        }
        Ok(Some(pairs.join("&")))
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::base::net::Origin;

    fn shape(url: &str, body: Option<Body>) -> Shape {
        let (url, (headers, declared, bound)) = (Template::parse(url).unwrap(), Default::default());
        Shape {
            method: Method::POST,
            url,
            headers,
            body,
            declared,
            bound,
            binds_at_any_depth: false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_argument_is_data_or_is_refused(value in r"([/\\@:?#&=;. é\t\na]|%2[ef]|\.\.|\{id\}){0,6}") {
            let shape = shape("https://api.example.com/orders/{id}/items?of={id}", None);
            if let Ok(url) = shape.fill_url(&Map::from_iter([("id".to_owned(), json!(value))])) {
                let segments: Vec<_> =
                    url.path_segments().unwrap().map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
                prop_assert_eq!(segments, ["orders", &value, "items"]);
                prop_assert!(value.split(['/', '\\']).all(|piece| piece != ".."));
                prop_assert_eq!(url.query_pairs().collect::<Vec<_>>(), [("of".into(), value.as_str().into())]);
                prop_assert_eq!(Origin::of(&url), Some(shape.url.origin));
            }
        }

        #[test]
        fn a_forms_key_and_value_are_data_or_are_refused(key in r"[\[\]&=+% aé]{0,4}", value in r"[\[\]&=+% \naé]{0,6}") {
            let shape = shape("https://api.example.com", Some(Body::of_the_rest(BodyKind::Form)));
            match shape.request(&json!({ "metadata": { &key: value } }), &HeaderMap::new(), "") {
                Ok(request) => {
                    let sent: Vec<_> = url::form_urlencoded::parse(request.body()).into_owned().collect();
                    prop_assert_eq!(sent, [(format!("metadata[{key}]"), value)]);
                    prop_assert!(!key.contains(['[', ']']));
                }
                Err(_) => prop_assert!(key.is_empty() || key.contains(['[', ']'])),
            }
        }
    }
}
