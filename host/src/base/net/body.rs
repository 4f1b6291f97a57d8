//! A response's body as the text that an agent gets.

use encoding_rs::{Encoding, UTF_8};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use mime::Mime;

use crate::base::attachment::AttachmentRef;

/// In the charset that its type names, or else UTF-8. What is not text is described.
pub fn as_text(headers: &HeaderMap, body: &[u8]) -> String {
    let kind = headers
        .get(CONTENT_TYPE)
        .and_then(|it| it.to_str().ok()?.replace(' ', "").parse::<Mime>().ok());
    let charset = kind
        .as_ref()
        .and_then(|it| Encoding::for_label(it.get_param(mime::CHARSET)?.as_str().as_bytes()));
    let (text, _, is_broken) = charset.unwrap_or(UTF_8).decode(body);
    let is_text = match kind.as_ref().and_then(says_text) {
        Some(is_text) => is_text || body.is_empty(),
        None => !is_broken && !text.contains('\0'),
    };
    if is_text {
        return text.into_owned();
    }
    format!(
        "[{}: {}]",
        kind.as_ref().map_or("binary data", Mime::essence_str),
        AttachmentRef::not_shown(body.len())
    )
}

/// None for a type that servers give to text and to other data alike.
fn says_text(kind: &Mime) -> Option<bool> {
    match (kind.type_(), kind.suffix().unwrap_or(kind.subtype())) {
        (mime::TEXT, _) | (_, mime::JSON | mime::XML) => Some(true),
        (_, name) if matches!(name.as_str(), "csv" | "x-ndjson" | "yaml" | "javascript") => {
            Some(true)
        }
        (mime::IMAGE | mime::AUDIO | mime::VIDEO | mime::FONT, _) | (_, mime::PDF) => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_decoded_by_its_charset_and_the_rest_is_described() {
        for (kind, body, expected) in [
            ("text/plain; charset=iso-8859-1", &b"Gr\xf6\xdfe"[..], "Größe"),
            ("Application/JSON; Charset=\"Shift_JIS\"", b"\x93\x8c\x8b\x9e", "東京"),
            ("text/csv; charset=utf-16", b"\xff\xfeh\0i\0", "hi"),
            ("application/json", b"\xef\xbb\xbf{}", "{}"),
            ("text/plain ; charset=iso-8859-1", b"\xf6", "ö"),
            ("application/x-ndjson", b"\"\xf6\"", "\"\u{fffd}\""),
            ("image/svg+xml", b"<svg/>", "<svg/>"),
            ("application/octet-stream", b"plain", "plain"),
            (
                "application/octet-stream",
                b"PK\x03\x04\0",
                "[application/octet-stream: 5 bytes, not shown]",
            ),
            (
                "application/pdf; charset=utf-8",
                b"%PDF-1.4",
                "[application/pdf: 8 bytes, not shown]",
            ),
            ("", b"\x89PNG", "[binary data: 4 bytes, not shown]"),
        ] {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]);
            assert_eq!(as_text(&headers, body), expected);
        }
    }
}
