use std::fmt;

use url::{Position, Url};

/// A scheme, a host and a port, from a parsed URL. Letter case, a trailing dot, a default port and
/// userinfo make no difference to it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Origin(String);

impl Origin {
    pub fn of(url: &Url) -> Option<Self> {
        let host = url.host_str().filter(|_| matches!(url.scheme(), "http" | "https"))?;
        let host = host.strip_suffix('.').unwrap_or(host);
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        Some(Self(format!("{}://{host}{port}", url.scheme())))
    }

    /// An origin as a manifest gives it. Anything more is refused, since it would narrow nothing.
    pub fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok();
        let (Some(origin), Some(url)) = (url.as_ref().and_then(Self::of), url) else {
            return Err("an origin must look like https://api.example.com".to_owned());
        };
        if text.contains('*') {
            return Err("an origin is exact, with no `*`. Grant each one by itself".to_owned());
        }
        if &url[Position::BeforePath..] != "/"
            || !url[Position::BeforeUsername..Position::BeforeHost].is_empty()
        {
            return Err(format!("an origin has no path, query or user. Write {origin}"));
        }
        Ok(origin)
    }

    /// Such as `api.example.com:443`.
    pub fn with_port(&self) -> String {
        let (scheme, host) = self.0.split_once("://").unwrap_or_default();
        let has_one = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        format!(
            "{host}{}",
            if has_one {
                ""
            } else if scheme == "https" {
                ":443"
            } else {
                ":80"
            }
        )
    }

    /// This origin with the path and query of `url`, so that nothing else of a guest's spelling is sent.
    pub fn with_path_of(&self, url: &Url) -> Option<Url> {
        Url::parse(&format!("{self}{}", &url[Position::BeforePath..Position::AfterQuery])).ok()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn granted() -> Origin {
        Origin::parse("https://API.example.com:443/").unwrap()
    }

    #[test]
    fn only_the_parsed_origin_counts() {
        for (url, same) in [
            ("https://api.example.com/x", true),
            ("HTTPS://Api.Example.COM./x", true),
            ("https://api.example.com:443", true),
            ("https://other.example:pw@api.example.com/", true),
            ("https://api.example.com@other.example/", false),
            ("https://api.example.com.other.example/", false),
            ("https://xapi.example.com/", false),
            ("https://other.example/api.example.com", false),
            ("https://other.example\\@api.example.com/", false),
            ("https://api.example.com:8443/", false),
            ("https://api.example.com../", false),
            ("http://api.example.com:443/", false),
        ] {
            assert_eq!(Origin::of(&url.parse().unwrap()) == Some(granted()), same, "{url}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_path_leads_to_another_origin(rest in r"([/\\@:?#.]|%2f|\.\.|other\.example){0,12}") {
            if let Ok(url) = Url::parse(&format!("https://api.example.com{rest}")) {
                let sent = granted().with_path_of(&url).unwrap();
                prop_assert_eq!(Origin::of(&sent), Some(granted()));
                prop_assert_eq!((sent.username(), sent.password()), ("", None));
            }
        }
    }
}
