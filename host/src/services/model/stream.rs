//! Puts a streamed reply together, in the form that a whole one has.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use http::{HeaderMap, StatusCode};
use serde_json::Value;

use super::MAX_REPLY_BYTES;
use super::protocol::Protocol;
use crate::base::json::{parse_untrusted, with_lone_halves};
use crate::base::net::{self, Arriving, NetError, Response};
use crate::base::secret::{Scrubber, StreamScrubber};

/// Each token comes in a few hundred bytes of its own.
const MAX_STREAM_BYTES: usize = 16 * MAX_REPLY_BYTES;
/// While a reply is put together, the last 2,048 private code points stand for the halves of UTF-16 pairs.
const FIRST_HALF: u32 = 0x10_F800;

/// Gives `sink` the text as it comes, and returns the response that the whole reply would have been.
pub async fn read(
    protocol: &dyn Protocol,
    arriving: Arriving,
    longest_silence: Duration,
    scrubber: &Scrubber,
    sink: &(impl Fn(&str) + Sync),
) -> Result<Response, NetError> {
    let mut events = pin!(arriving.events(longest_silence, net::up_to(MAX_STREAM_BYTES)));
    let (mut assembly, mut text) = (protocol.assembly(), StreamScrubber::new(scrubber));
    // The end of the text so far, if that is the first half of a pair.
    let (mut held_half, mut error) = (String::new(), None);
    while error.is_none() && !assembly.has_ended() {
        let event = events.next().await.transpose()?;
        let (data, name) = event.as_ref().map_or((None, None), |it| {
            (Some(it.data.as_deref().unwrap_or_default().trim()), it.event.as_deref())
        });
        match data {
            None | Some("[DONE]") if assembly.is_whole() => break,
            Some("[DONE]") if assembly.may_end_with_done() => break,
            None | Some("[DONE]") => {
                return Err(NetError::Lost("the stream ended before the reply did".to_owned()));
            }
            Some("") => {}
            Some(data) => match parse_untrusted(
                &protocol.terms().with_exact_arguments(&with_lone_halves(data, stand_in)),
            ) {
                said if name == Some("error") => error = Some(said.unwrap_or_else(|_| data.into())),
                Ok(said) if is_an_error(&said) => error = Some(said),
                Ok(chunk) => {
                    let mut piece = std::mem::take(&mut held_half) + &assembly.add(chunk);
                    if piece
                        .chars()
                        .next_back()
                        .and_then(half_behind)
                        .is_some_and(|half| half < 0xdc00)
                    {
                        held_half.extend(piece.pop());
                    }
                    sink(&text.push(&join_halves(&piece)));
                }
                Err(_) => {
                    return Err(NetError::Lost("a part of the stream is not JSON".to_owned()));
                }
            },
        }
    }
    sink(&(text.push(&join_halves(&held_half)) + &text.finish()));
    let mut body = assembly.into_body();
    if let Some(mut said) = error {
        body["error"] =
            said.get_mut("error").map(Value::take).filter(|it| !it.is_null()).unwrap_or(said);
    }
    // The server had taken the request, so an error that does not say otherwise is the server's own.
    let status = match &body["error"] {
        Value::Null => StatusCode::OK,
        error => net::status_in(error).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
    };
    let body = scrubber.bytes(join_halves(&body.to_string()).as_bytes()).into_owned();
    if body.len() > MAX_REPLY_BYTES {
        return Err(NetError::TooLarge);
    }
    Ok(Response { status, headers: HeaderMap::new(), body })
}

fn is_an_error(event: &Value) -> bool {
    !event["error"].is_null() || event["object"] == "error" || event["type"] == "error"
}

fn stand_in(half: u16) -> char {
    char::from_u32(FIRST_HALF + u32::from(half & 0x7ff)).unwrap_or(char::REPLACEMENT_CHARACTER)
}

fn half_behind(character: char) -> Option<u16> {
    u16::try_from(u32::from(character).checked_sub(FIRST_HALF)?).ok().map(|it| 0xd800 + it)
}

/// A server in JavaScript may put the two halves of an emoji in two pieces.
fn join_halves(text: &str) -> String {
    let mut units = Vec::with_capacity(text.len());
    for character in text.chars() {
        match half_behind(character) {
            Some(half) => units.push(half),
            None => units.extend_from_slice(character.encode_utf16(&mut [0; 2])),
        }
    }
    String::from_utf16_lossy(&units)
}
