//! The language of a text.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};
use snowball_stemmers_rs::Algorithm;

use super::error::{Error, bad_input};

/// A language, by its ISO 639-1 code. It parses from `de`, `de-AT` or `German`, in any case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Language(&'static str);

macro_rules! stemmed {
    ($($code:ident $name:ident)+) => { &[$((stringify!($code), stringify!($name), Algorithm::$name)),+] };
}

const STEMMED: &[(&str, &str, Algorithm)] = stemmed! {
    ar Arabic  ca Catalan  cs Czech  da Danish  de German  el Greek  en English  eo Esperanto  es Spanish
    et Estonian  eu Basque  fa Persian  fi Finnish  fr French  ga Irish  hi Hindi  hu Hungarian  hy Armenian
    id Indonesian  it Italian  lt Lithuanian  ne Nepali  nl Dutch  no Norwegian  pl Polish  pt Portuguese
    ro Romanian  ru Russian  sr Serbian  st Sesotho  sv Swedish  ta Tamil  tr Turkish  uk Ukrainian  yi Yiddish
};

/// These match by whole words, or by pairs of characters.
const UNSTEMMED: &str = "aa ab ae af ak am an as av ay az ba be bg bi bm bn bo br bs ce ch co cr cu cv cy dv dz ee ff fj \
    fo fy gd gl gn gu gv ha he ho hr ht hz ia ie ig ii ik io is iu ja jv ka kg ki kj kk kl km kn ko kr ks ku kv kw ky la \
    lb lg li ln lo lu lv mg mh mi mk ml mn mr ms mt my na nd ng nr nv ny oc oj om or os pa pi ps qu rm rn rw sa sc sd se \
    sg si sk sl sm sn so sq ss su sw te tg th ti tk tl tn to ts tt tw ty ug ur uz ve vi vo wa wo xh yo za zh zu";

impl Language {
    /// Of a text that names none.
    pub const ENGLISH: Self = Self("en");

    pub fn code(self) -> &'static str {
        self.0
    }

    pub(crate) fn stemming(self) -> Option<Algorithm> {
        STEMMED.iter().find(|it| it.0 == self.0).map(|it| it.2)
    }
}

impl FromStr for Language {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self, Error> {
        let lower = written.trim().to_lowercase();
        let word = match lower.split(['-', '_']).next().unwrap_or_default() {
            "nb" | "nn" => "no",
            other => other,
        };
        let stemmed = STEMMED.iter().find(|it| it.0 == word || it.1.eq_ignore_ascii_case(word));
        let code = stemmed.map(|it| it.0).or_else(|| UNSTEMMED.split(' ').find(|it| *it == word));
        code.map(Self).ok_or_else(|| {
            let start = &written[..written.floor_char_boundary(40)];
            bad_input!(
                "{start:?} is not a language. Give its two-letter code, such as `en` or `de`"
            )
        })
    }
}

impl<'de> Deserialize<'de> for Language {
    fn deserialize<D: Deserializer<'de>>(written: D) -> Result<Self, D::Error> {
        String::deserialize(written)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Language {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}
