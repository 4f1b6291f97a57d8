//! A `[[tools]]` table, as written.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml::Spanned;

use super::auth::with_credentials;
use super::limits::Seconds;
use super::{Auth, Basic, Binding, EnvName, OAuth};
use crate::base::names::named_enum;
use crate::base::types::{SideEffect, ToolSpec};

#[derive(Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ToolSection {
    pub component: Option<PathBuf>,
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub grants: Vec<Spanned<String>>,
    #[cfg_attr(test, schemars(with = "Vec<DirGrant>"))]
    pub dirs: Vec<Spanned<DirGrant>>,
    #[cfg_attr(test, schemars(with = "Vec<HttpGrant>"))]
    pub http: Vec<Spanned<HttpGrant>>,

    pub mcp: Option<Either<Vec<String>, McpEndpoint>>,
    /// Credentials that the server's process gets from the host's environment.
    pub env: Vec<EnvName>,
    /// Settings that it gets, which are no secret.
    pub set_env: BTreeMap<EnvName, String>,
    pub sandbox: Option<bool>,
    /// Each a host and a port.
    pub tcp: Vec<String>,
    pub max_memory_mib: Option<NonZeroU32>,
    pub max_threads: Option<NonZeroU16>,
    pub per: Option<ChildFor>,
    pub processes: Option<NonZeroU16>,
    pub max_children: Option<NonZeroU16>,
    pub idle_s: Option<Seconds>,
    pub only: Option<Vec<String>>,
    pub prefix: Option<String>,

    /// Another agent's manifest.
    pub agent: Option<PathBuf>,
    pub handoff: Option<bool>,

    pub request: Option<RestRequest>,
    pub openapi: Option<PathBuf>,
    /// The fields of a result to keep.
    pub pick: Option<ByTool<Vec<String>>>,
    pub name: Option<String>,
    pub description: Option<String>,
    pub parameters: Option<Value>,

    pub bind: BTreeMap<String, Binding>,
    /// The operator's word on the tools.
    pub side_effect: Option<ByTool<SideEffect>>,
    /// Whether what it returns is trusted. Absent: unless it comes from the network or from MCP.
    pub trusted: Option<bool>,
}

/// One value for all of a table's tools, or one for each by name.
type ByTool<T> = Either<T, BTreeMap<String, T>>;

pub enum ToolKind<'a> {
    Component(&'a PathBuf),
    McpProcess(&'a [String]),
    McpHttp(&'a McpEndpoint),
    Rest(&'a RestRequest),
    OpenApi(&'a PathBuf),
    Agent(&'a PathBuf),
}

impl ToolSection {
    /// A key that belongs to another kind is an error: `dirs` on an MCP server would confine nothing.
    pub fn kind(&self) -> Result<ToolKind<'_>, String> {
        const ONE_KIND: &str = "a [[tools]] table takes exactly one of `component`, `mcp`, `request`, `openapi` and `agent`. Only `openapi` may have a `request` too";
        const MCP_PROCESS: &str = "an `mcp` command";
        const OF_SEVERAL: &str = "`mcp` or `openapi`";
        const OF_REST: &str = "a `request` or `openapi`";
        const ONE_REQUEST: &str = "a `request` and no `openapi`";
        const CONFINED: &str = "a `component`, or an `mcp` command and `sandbox`";
        const FENCED: &str = "an `mcp` command and `sandbox`";
        const PER: &str = "`per`";
        const AGENT: &str = "an `agent`";
        const NO_AGENT: &str = "no `agent`";
        let rest = match (&self.openapi, &self.request) {
            (Some(file), _) => Some((ToolKind::OpenApi(file), &[OF_SEVERAL, OF_REST])),
            (None, request) => {
                request.as_ref().map(|it| (ToolKind::Rest(it), &[ONE_REQUEST, OF_REST]))
            }
        };
        let (kind, names): (_, &[&str]) = match (&self.component, &self.mcp, rest) {
            (None, None, None) if let Some(file) = &self.agent => {
                if self.name.is_none() || self.description.is_none() {
                    return Err("an `agent` needs a `name` and a `description`, by which a model chooses it".to_owned());
                }
                (ToolKind::Agent(file), &[AGENT])
            }
            _ if self.agent.is_some() => return Err(ONE_KIND.to_owned()),
            (Some(path), None, None) => (ToolKind::Component(path), &["a `component`", CONFINED]),
            (None, Some(Either::Short(command)), None) if command.is_empty() => {
                return Err(
                    "`mcp` is empty. Give the server's command and its arguments".to_owned()
                );
            }
            (None, Some(Either::Short(command)), None) => {
                (ToolKind::McpProcess(command), &[OF_SEVERAL, MCP_PROCESS])
            }
            (None, Some(Either::Table(endpoint)), None) => {
                (ToolKind::McpHttp(endpoint), &[OF_SEVERAL])
            }
            (None, None, Some((kind, names))) => (kind, names),
            _ => return Err(ONE_KIND.to_owned()),
        };
        let mut names = names.to_vec();
        names.extend(self.agent.is_none().then_some(NO_AGENT));
        names.extend(
            self.sandbox.iter().flat_map(|_| [CONFINED, FENCED]).chain(self.per.map(|_| PER)),
        );
        let keys = [
            ("sandbox", self.sandbox.is_some(), MCP_PROCESS),
            ("per", self.per.is_some(), MCP_PROCESS),
            ("processes", self.processes.is_some(), MCP_PROCESS),
            ("max_children", self.max_children.is_some(), PER),
            ("idle_s", self.idle_s.is_some(), PER),
            ("tcp", !self.tcp.is_empty(), FENCED),
            ("max_memory_mib", self.max_memory_mib.is_some(), FENCED),
            ("max_threads", self.max_threads.is_some(), FENCED),
            ("grants", !self.grants.is_empty(), "a `component`"),
            ("dirs", !self.dirs.is_empty(), CONFINED),
            ("http", !self.http.is_empty(), CONFINED),
            ("env", !self.env.is_empty(), MCP_PROCESS),
            ("set_env", !self.set_env.is_empty(), MCP_PROCESS),
            ("only", self.only.is_some(), OF_SEVERAL),
            ("prefix", self.prefix.is_some(), OF_SEVERAL),
            ("pick", self.pick.is_some(), OF_REST),
            ("handoff", self.handoff.is_some(), AGENT),
            ("bind", !self.bind.is_empty(), NO_AGENT),
            ("side_effect", self.side_effect.is_some(), NO_AGENT),
            ("name", self.name.is_some() && self.agent.is_none(), ONE_REQUEST),
            ("description", self.description.is_some() && self.agent.is_none(), ONE_REQUEST),
            ("parameters", self.parameters.is_some(), ONE_REQUEST),
        ];
        match keys.into_iter().find(|(_, is_there, home)| *is_there && !names.contains(home)) {
            Some((key, _, home)) => {
                Err(format!("`{key}` is only for a table with {home}. Take it out"))
            }
            None if self
                .dirs
                .iter()
                .all(|it| it.get_ref().guest.is_some() == self.component.is_some()) =>
            {
                Ok(kind)
            }
            None if self.component.is_some() => {
                Err("each of `dirs` needs `guest`, the path that the tool sees".to_owned())
            }
            None => {
                Err("a server sees each of `dirs` at its real path. Take `guest` out".to_owned())
            }
        }
    }

    pub fn is_sandboxed(&self) -> bool {
        self.sandbox == Some(true)
    }

    /// The server or the file that describes its tools, where the manifest does not.
    pub fn describer(&self) -> Option<String> {
        Some(match self.kind().ok()? {
            ToolKind::McpProcess(command) => command.join(" "),
            // The rest of a URL may hold a key.
            ToolKind::McpHttp(endpoint) => {
                url::Url::parse(&endpoint.url).ok()?.origin().ascii_serialization()
            }
            ToolKind::OpenApi(file) => file.display().to_string(),
            ToolKind::Component(_) | ToolKind::Rest(_) | ToolKind::Agent(_) => return None,
        })
    }

    /// That of a server's tool or an API's operation. Those may have dots and be longer, and models' APIs allow neither.
    pub fn tool_name(&self, own: &str) -> String {
        ToolSpec::valid_name(&format!("{}{own}", self.prefix.as_deref().unwrap_or_default()))
    }

    /// The class that `side_effect` gives this tool, if any.
    pub fn class_of(&self, tool: &str) -> Option<SideEffect> {
        match self.side_effect.as_ref()? {
            Either::Short(class) => Some(*class),
            Either::Table(by_tool) => by_tool.get(tool).copied(),
        }
    }

    /// Each key that decides what its tools do and reach, with its value, if it is set.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, Value)> {
        let request = json!(self.request);
        let settings = [
            ("grants", json!(self.grants)),
            ("dirs", json!(self.dirs)),
            ("http", json!(self.http)),
            ("mcp", json!(self.mcp)),
            ("sandbox", json!(self.sandbox)),
            ("tcp", json!(self.tcp)),
            ("env", json!(self.env)),
            ("set_env", json!(self.set_env)),
            ("request.method", request["method"].clone()),
            ("request.url", request["url"].clone()),
            ("request.bearer_env", request["bearer_env"].clone()),
            ("request.headers_env", request["headers_env"].clone()),
            ("request.bearer_run", request["bearer_run"].clone()),
            ("request.query_env", request["query_env"].clone()),
            ("request.basic", request["basic"].clone()),
            ("request.oauth", request["oauth"].clone()),
            ("request.headers", request["headers"].clone()),
            ("request.body", request["body"].clone()),
            ("bind", json!(self.bind)),
            ("agent", json!(self.agent)),
            ("handoff", json!(self.handoff)),
        ];
        settings
            .into_iter()
            .filter(|(_, value)| ![json!(null), json!([]), json!({})].contains(value))
    }

    /// Every variable that holds one of its credentials.
    pub fn secret_variables(&self) -> impl Iterator<Item = &EnvName> {
        let of_routes = self.http.iter().flat_map(|it| it.get_ref().variables());
        of_routes
            .chain(self.request.iter().flat_map(RestRequest::variables))
            .chain(self.endpoint().into_iter().flat_map(McpEndpoint::variables))
            .chain(&self.env)
    }

    /// The names of the user's credentials that a run needs to call its tools.
    pub fn run_credentials(&self) -> impl Iterator<Item = &String> {
        let of_routes = self.http.iter().flat_map(|it| &it.get_ref().bearer_run);
        of_routes
            .chain(self.request.iter().flat_map(|it| &it.bearer_run))
            .chain(self.endpoint().into_iter().flat_map(|it| &it.bearer_run))
    }

    fn endpoint(&self) -> Option<&McpEndpoint> {
        if let Some(Either::Table(endpoint)) = &self.mcp { Some(endpoint) } else { None }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct DirGrant {
    pub host: PathBuf,
    /// Only a component has one.
    pub guest: Option<String>,
    #[serde(default)]
    pub write: bool,
}

with_credentials! {
    pub struct HttpGrant {
        pub origin: String,
        /// Absent: GET and HEAD.
        pub methods: Option<Vec<String>>,
    }
}

named_enum! {
    /// Who gets children of their own.
    pub enum ChildFor as "`per`" {
        Tenant = "tenant",
        User = "user",
    }
}

named_enum! {
    pub enum BodyKind as "body" {
        Json = "json",
        Form = "form",
    }
}

with_credentials! {
    /// An `openapi` file's operations have their own methods, and its servers stand in for `url`.
    #[derive(Default)]
    pub struct RestRequest {
        pub method: Option<String>,
        /// With a `{name}` for each argument that goes in it.
        pub url: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub body: Option<BodyKind>,
        /// Each is a constant, or an argument's `{name}`.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub headers: BTreeMap<String, String>,
        /// The statuses after which a write may or may not have happened. It is no part of the tool's
        /// version, so a change to it strands no approval.
        #[serde(skip_serializing)]
        pub in_doubt_on: Option<Vec<u16>>,
    }
}

with_credentials! {
    pub struct McpEndpoint {
        pub url: String,
    }
}

/// A value with a short form, which is a text or a list, and a long one.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged)]
pub enum Either<Short, Table> {
    Short(Short),
    Table(Table),
}

/// Written out, since an untagged enum would hide each form's own error.
impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Deserialize<'de> for Either<S, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ByForm<S, T>(PhantomData<(S, T)>);

        impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Visitor<'de> for ByForm<S, T> {
            type Value = Either<S, T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a text, a list or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                S::deserialize(StrDeserializer::new(text)).map(Either::Short)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                S::deserialize(SeqAccessDeserializer::new(list)).map(Either::Short)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(Either::Table)
            }
        }

        deserializer.deserialize_any(ByForm(PhantomData))
    }
}
