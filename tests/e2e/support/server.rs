//! Servers on loopback that a test starts for itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};
use wiremock::matchers::any;
use wiremock::{Mock, MockServer, Request, Respond, ResponseTemplate};

pub async fn responding(responder: impl Respond + 'static) -> MockServer {
    // Not from wiremock's pool, where a late request of one test could reach another's.
    let server = MockServer::builder().start().await;
    Mock::given(any()).respond_with(responder).mount(&server).await;
    server
}

/// Gives these responses in order, and then the last one again.
pub async fn in_turn(responses: Vec<ResponseTemplate>) -> MockServer {
    let next = AtomicUsize::new(0);
    responding(move |_: &Request| {
        responses[next.fetch_add(1, Ordering::SeqCst).min(responses.len() - 1)].clone()
    })
    .await
}

pub fn completion(message: &Value, finish_reason: &str) -> ResponseTemplate {
    ResponseTemplate::new(200).set_body_json(json!({
        "choices": [{ "index": 0, "message": message, "finish_reason": finish_reason }],
        "usage": { "prompt_tokens": 11, "completion_tokens": 7 },
    }))
}

pub fn model_table(url: &str) -> String {
    format!("[model]\nbase_url = '{url}/v1'\nname = 'mock'\n")
}

pub async fn requests(server: &MockServer) -> Vec<Request> {
    server.received_requests().await.unwrap()
}

pub async fn bodies(server: &MockServer) -> Vec<Value> {
    requests(server).await.iter().map(|request| request.body_json().unwrap()).collect()
}

/// Takes requests, and never answers one.
pub struct Mute {
    pub authority: String,
    requests: Arc<AtomicUsize>,
}

impl Mute {
    pub fn hanging_up() -> Self {
        Self::start(false)
    }

    pub fn holding_on() -> Self {
        Self::start(true)
    }

    fn start(keep_open: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mute = Self {
            authority: listener.local_addr().unwrap().to_string(),
            requests: Arc::default(),
        };
        let requests = mute.requests.clone();
        std::thread::spawn(move || {
            let mut held = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let _ = stream.read(&mut [0; 4096]);
                requests.fetch_add(1, Ordering::SeqCst);
                held.extend(keep_open.then_some(stream));
            }
        });
        mute
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.authority)
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }
}

/// A model that answers "done", and not before it is released.
pub struct HeldModel {
    pub url: String,
    requests: Arc<AtomicUsize>,
    released: Arc<OnceLock<()>>,
}

impl HeldModel {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let model = Self { url, requests: Arc::default(), released: Arc::default() };
        let shared = (model.requests.clone(), model.released.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, released) = shared.clone();
                std::thread::spawn(move || {
                    let mut reader = BufReader::new(&stream);
                    let head = reader
                        .by_ref()
                        .lines()
                        .map_while(Result::ok)
                        .take_while(|it| !it.is_empty());
                    let length = head
                        .filter_map(|it| it.strip_prefix("content-length: ")?.parse::<usize>().ok())
                        .sum();
                    let _ = reader.read_exact(&mut vec![0; length]);
                    requests.fetch_add(1, Ordering::SeqCst);
                    released.wait();
                    let body = json!({ "choices": [{ "message": super::saying("done"), "finish_reason": "stop" }] });
                    let _ = write!(
                        stream,
                        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n{body}"
                    );
                });
            }
        });
        model
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }

    pub fn release(&self) {
        self.released.set(()).unwrap();
    }
}

/// A REST tool that takes any arguments.
pub fn rest_table(name: &str, method: &str, url: &str) -> String {
    format!(
        "[[tools]]\nname = '{name}'\ndescription = 'A tool.'\nparameters.additionalProperties = true\n\
         request = {{ method = '{method}', url = '{url}' }}\n"
    )
}
