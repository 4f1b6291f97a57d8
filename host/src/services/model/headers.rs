//! The headers of each request to a model.

use http::{HeaderMap, HeaderValue};

use super::protocol::Terms;
use crate::base::error::{Error, Result};
use crate::base::manifest::ModelSection;
use crate::base::net;
use crate::base::secret::Credentials;

/// The table's own replace the protocol's.
pub fn headers(
    terms: &Terms,
    section: &ModelSection,
    credentials: &Credentials,
    needed_for: &str,
    wrong: impl Fn(&str) -> Error,
) -> Result<HeaderMap> {
    let mut headers = net::api_headers(credentials, None, needed_for)?;
    let named = |name: &str| {
        net::settable_header(name)
            .ok_or_else(|| wrong(&format!("`{name}` is not a header that can be set")))
    };
    for (name, value) in terms
        .headers
        .iter()
        .copied()
        .chain(section.headers.iter().map(|(name, value)| (&**name, &**value)))
    {
        let name = named(name)?;
        if name == "authorization" || name.as_str().ends_with("api-key") {
            return Err(wrong(
                "`headers` are no secret. Give a key with `api_key_env` or `headers_env`",
            ));
        }
        let value = HeaderValue::from_str(value).map_err(|_| {
            wrong(&format!("the header `{name}` has a character that a header can't carry"))
        })?;
        headers.insert(name, value);
    }
    let key = section
        .api_key_env
        .iter()
        .flat_map(|variable| terms.key.iter().map(move |it| (*it, variable)));
    for ((name, prefix), variable) in
        key.chain(section.headers_env.iter().map(|(name, it)| ((&**name, ""), it)))
    {
        headers.insert(named(name)?, credentials.header(variable, prefix, needed_for)?);
    }
    Ok(headers)
}
