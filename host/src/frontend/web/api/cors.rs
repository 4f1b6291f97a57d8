//! Letting pages of other origins call the API. They show a token, so no cookie is let through.

use std::str::FromStr;
use std::time::Duration;

use http::header::{LOCATION, RETRY_AFTER};
use http::{HeaderValue, Method};
use tower_http::cors::{AllowHeaders, CorsLayer};
use url::Url;

/// As a browser writes it.
#[derive(Clone)]
pub struct PageOrigin(pub HeaderValue);

impl FromStr for PageOrigin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
        let origin = url.and_then(|url| {
            let origin = url.origin().ascii_serialization();
            (url.as_str() == format!("{origin}/") && !origin.contains('*')).then_some(origin)
        });
        let header = origin.and_then(|it| it.parse().ok());
        header
            .map(Self)
            .ok_or("an origin must look like https://shop.example.com, with no path and no `*`")
    }
}

pub fn layer(origins: Vec<PageOrigin>) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(origins.into_iter().map(|it| it.0).collect::<Vec<_>>())
        .allow_methods([Method::GET, Method::POST])
        // SDKs add many headers of their own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([LOCATION, RETRY_AFTER])
        .max_age(Duration::from_mins(10))
}
