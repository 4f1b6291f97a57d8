//! A tool that sends the HTTP requests in `{"requests": [...]}` exactly as it is told to.

use bulkhead::agent::types::SideEffect;
use exports::bulkhead::agent::tool::{Guest, ToolSpec};
use serde_json::{Value, json};
use test_guests::text;
use wasip2::http::outgoing_handler::handle;
use wasip2::http::types::{Fields, Method, OutgoingBody, OutgoingRequest, Scheme};

wit_bindgen::generate!({ path: "../../wit", world: "is-tool" });

struct Courier;
export!(Courier);

impl Guest for Courier {
    fn describe() -> Vec<ToolSpec> {
        vec![ToolSpec {
            name: "courier".into(),
            description: "Sends requests.".into(),
            parameters: r#"{"type": "object"}"#.into(),
            side_effect: SideEffect::Read,
        }]
    }

    fn call(_name: String, arguments: String) -> Result<String, String> {
        let arguments: Value = serde_json::from_str(&arguments).expect("the host checked them");
        let requests = arguments["requests"].as_array().expect("a list of requests");
        let seen =
            requests.iter().map(|it| send(it).unwrap_or_else(|error| json!({ "error": error })));
        let seen = seen.collect::<Value>().to_string();
        if arguments["fail"] == true { Err(seen) } else { Ok(seen) }
    }
}

fn send(order: &Value) -> Result<Value, String> {
    let headers = Fields::new();
    for (name, value) in order["headers"].as_object().into_iter().flatten() {
        // A header that the host refuses is left out, and the request still goes.
        let _ = headers.append(name, text(value).as_bytes());
    }
    let request = OutgoingRequest::new(headers);
    let method = Method::Other(order["method"].as_str().unwrap_or("GET").to_owned());
    (request.set_method(&method))
        .and(request.set_scheme(Some(&Scheme::Http)))
        .and(request.set_authority(order["authority"].as_str()))
        .and(request.set_path_with_query(Some(order["path"].as_str().unwrap_or("/"))))
        .map_err(|()| "the request is not valid")?;

    let body = request.body().expect("taken once");
    let pending = handle(request, None).map_err(|error| error.to_string())?;
    let bytes = match (order["bodyFile"].as_str(), &order["body"]) {
        (Some(path), _) => std::fs::read(path).map_err(|error| error.to_string())?,
        (None, Value::Null) => Vec::new(),
        (None, body) => text(body).into_bytes(),
    };
    let stream = body.write().expect("taken once");
    let _ = bytes.chunks(4096).try_for_each(|chunk| stream.blocking_write_and_flush(chunk));
    drop(stream);
    let _ = OutgoingBody::finish(body, None);

    pending.subscribe().block();
    let response =
        pending.get().expect("ready").expect("taken once").map_err(|error| error.to_string())?;
    let mut seen = Vec::new();
    for (name, value) in response.headers().entries() {
        seen.extend([name.as_bytes(), b": ", &value, b"\n"].concat());
    }
    let body = response.consume().expect("taken once");
    let stream = body.stream().expect("taken once");
    while let Ok(chunk) = stream.blocking_read(1 << 16) {
        seen.extend(chunk);
    }
    // Backwards, so that scrubbing the result can't hide what this guest was given.
    let backwards: String = String::from_utf8_lossy(&seen).chars().rev().take(8192).collect();
    Ok(json!({ "status": response.status(), "backwards": backwards }))
}
