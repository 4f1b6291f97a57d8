//! `http_get`, written with an ordinary HTTP crate. It knows nothing of origins or credentials.

use bulkhead_guest::{SideEffect, Tool, export_tools};
use encoding_rs::{Encoding, UTF_8};
use mime::Mime;
use serde::Deserialize;
use wstd::http::error::ErrorCode;
use wstd::http::{Body, Client, Error, Request, Uri};

const MAX_REDIRECTS: usize = 5;

#[derive(Deserialize)]
struct HttpGet {
    url: String,
}

impl Tool for HttpGet {
    const NAME: &str = "http_get";
    const DESCRIPTION: &str = "Fetch a URL with GET, and return the body as text.";
    const PARAMETERS: &str = r#"{
        "type": "object",
        "properties": { "url": { "type": "string", "description": "An http or https URL" } },
        "required": ["url"]
    }"#;
    const SIDE_EFFECT: SideEffect = SideEffect::Read;

    fn call(self) -> Result<String, String> {
        wstd::runtime::block_on(get(self.url.clone())).map_err(|error| match error.downcast_ref() {
            Some(ErrorCode::HttpRequestDenied) => {
                format!("the host does not allow this tool to fetch {}", self.url)
            }
            _ => format!("can't fetch {}: {error:#}", self.url),
        })
    }
}

async fn get(url: String) -> Result<String, Error> {
    let mut uri: Uri = url.trim().parse()?;
    if uri.scheme().is_none() {
        return Err(Error::msg("a URL must start with http:// or https://"));
    }
    for _ in 0..=MAX_REDIRECTS {
        let mut response = Client::new().send(Request::get(&uri).body(Body::empty())?).await?;
        let status = response.status();
        if let Some(location) =
            response.headers().get("location").filter(|_| status.is_redirection())
        {
            let location = location.to_str()?;
            let elsewhere =
                || Error::msg(format!("{status}, to {location}, which was not followed"));
            uri = within_origin(&uri, location).ok_or_else(elsewhere)?;
            continue;
        }
        let kind = response
            .headers()
            .get("content-type")
            .and_then(|it| it.to_str().ok()?.replace(' ', "").parse().ok());
        let body = as_text(kind.as_ref(), response.body_mut().contents().await?);
        return if status.is_success() {
            Ok(body)
        } else {
            Err(Error::msg(format!("{status}: {body}")))
        };
    }
    Err(Error::msg(format!("it redirects more than {MAX_REDIRECTS} times")))
}

/// In the charset that its type names, or else UTF-8. What is not text is described.
fn as_text(kind: Option<&Mime>, body: &[u8]) -> String {
    let charset =
        kind.and_then(|it| Encoding::for_label(it.get_param(mime::CHARSET)?.as_str().as_bytes()));
    let (text, _, is_broken) = charset.unwrap_or(UTF_8).decode(body);
    let says_text = |kind: &Mime| {
        let name = kind.suffix().unwrap_or(kind.subtype()).as_str();
        kind.type_() == mime::TEXT || matches!(name, "json" | "xml" | "csv" | "x-ndjson")
    };
    if kind.is_some_and(says_text) || !(is_broken || text.contains('\0')) {
        return text.into_owned();
    }
    format!("[{}: {} bytes, not shown]", kind.map_or("binary data", Mime::essence_str), body.len())
}

/// Where a redirect leads, if that is the same origin.
fn within_origin(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    let folder = from.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    let has_scheme =
        location.split(['/', '?', '#']).next().is_some_and(|start| start.contains(':'));
    let target = match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        [b'?', ..] => format!("{scheme}://{authority}{}{location}", from.path()),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    };
    target
        .parse()
        .ok()
        .filter(|to: &Uri| to.scheme() == from.scheme() && to.authority() == from.authority())
}

export_tools!(HttpGet);
