//! Dates and ages as people write them.

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::fmt::friendly::{Designator, Spacing, SpanPrinter};
use jiff::fmt::{rfc2822, strtime};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const DATES: &[&str] = &[
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %B %Y",
    "%d %b %Y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%d-%b-%Y",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
];
const TIMES: &[&str] = &["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"];

/// Such as "30 days" or "12h".
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "String", into = "String")]
pub struct Age(jiff::Span);

impl Age {
    pub fn ago(self) -> Timestamp {
        self.before(Timestamp::now())
    }

    pub fn before(self, time: Timestamp) -> Timestamp {
        shift(time, -self.0).unwrap_or(Timestamp::MIN)
    }

    pub fn after(self, time: Timestamp) -> Timestamp {
        shift(time, self.0).unwrap_or(Timestamp::MAX)
    }
}

fn shift(time: Timestamp, by: jiff::Span) -> Option<Timestamp> {
    TimeZone::UTC.to_timestamp(TimeZone::UTC.to_datetime(time).checked_add(by).ok()?).ok()
}

impl std::fmt::Display for Age {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let in_words = SpanPrinter::new()
            .designator(Designator::Verbose)
            .spacing(Spacing::BetweenUnitsAndDesignators);
        f.write_str(&in_words.span_to_string(&self.0))
    }
}

impl From<Age> for String {
    fn from(age: Age) -> Self {
        age.to_string()
    }
}

impl TryFrom<String> for Age {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let span =
            text.trim().to_lowercase().parse::<jiff::Span>().ok().filter(jiff::Span::is_positive);
        span.map(Self).ok_or_else(|| {
            format!(r#"`{text}` is not an age. Write one such as "30 days" or "12 hours""#)
        })
    }
}

/// An age, `today`, `yesterday`, or else a date. A day starts at midnight in UTC.
pub fn parse_moment(text: &str) -> Result<Timestamp, String> {
    let today = TimeZone::UTC.to_datetime(Timestamp::now()).date();
    let start = |day: Date| TimeZone::UTC.to_timestamp(day.into()).ok();
    let moment = match text.trim().to_lowercase().as_str() {
        "today" => start(today),
        "yesterday" => today.yesterday().ok().and_then(start),
        _ => Age::try_from(text.to_owned()).ok().map(Age::ago).or_else(|| from_text(text.trim())),
    };
    moment.ok_or_else(|| {
        format!(r#"`{text}` is neither an age, such as "2 days", nor a date, such as 2026-01-31"#)
    })
}

/// The present, as exactly as the store keeps it.
pub fn now() -> Timestamp {
    to_micros(Timestamp::now())
}

fn to_micros(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time)
}

/// A time with no offset is in UTC. A number counts seconds or milliseconds from 1970.
pub fn parse(value: &Value) -> Result<Timestamp, String> {
    let parsed = match value {
        Value::String(text) => from_text(text.trim()),
        Value::Number(number) => match number.as_i64() {
            // Between these, seconds are 1973 to 5138, and so are milliseconds.
            Some(seconds @ 100_000_000..100_000_000_000) => Timestamp::from_second(seconds).ok(),
            Some(millis @ 100_000_000_000..100_000_000_000_000) => {
                Timestamp::from_millisecond(millis).ok()
            }
            _ => None,
        },
        _ => None,
    };
    parsed.map(to_micros).ok_or_else(|| {
        format!("{value} is not a date with a certain day, month and year. Write it as 2026-01-31 or 2026-01-31T09:30:00Z")
    })
}

fn from_text(text: &str) -> Option<Timestamp> {
    let exact = text.parse().ok().or_else(|| Some(rfc2822::parse(text).ok()?.timestamp()));
    exact.or_else(|| {
        let text = text.strip_suffix(" UTC").unwrap_or(text);
        let mut readings = text.parse().ok().map_or_else(|| readings(text), |iso| vec![iso]);
        readings.dedup();
        match readings[..] {
            [only] => TimeZone::UTC.to_timestamp(only).ok(),
            _ => None,
        }
    })
}

/// What the text would mean in each format that it fits.
fn readings(text: &str) -> Vec<DateTime> {
    let formats =
        DATES.iter().flat_map(|date| TIMES.iter().map(move |time| format!("{date}{time}")));
    let readings =
        formats.filter_map(|format| strtime::parse(format, text).ok()?.to_datetime().ok());
    // `01/02/03` would otherwise pass as a day in the year 1.
    readings.filter(|civil| civil.year() >= 1000).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_usual_spellings_agree() {
        let midnight = json!([
            "2026-01-31",
            "2026/01/31",
            "31 January 2026",
            "Jan 31, 2026",
            "31-Jan-2026",
            "31.01.2026",
            "31/01/2026",
            "1/31/2026",
            1_769_817_600
        ]);
        let morning = json!([
            "2026-01-31T09:30:00Z",
            "2026-01-31 09:30",
            "2026-01-31 10:30:00+01:00",
            "2026-01-31 09:30:00 UTC",
            "Sat, 31 Jan 2026 09:30:00 GMT",
            "January 31, 2026 9:30 AM",
            1_769_851_800_000_i64,
        ]);
        for (spellings, expected) in
            [(midnight, "2026-01-31T00:00:00Z"), (morning, "2026-01-31T09:30:00Z")]
        {
            for spelling in spellings.as_array().unwrap() {
                assert_eq!(parse(spelling).unwrap().to_string(), expected, "{spelling}");
            }
        }
    }

    #[test]
    fn an_ambiguous_date_is_refused() {
        for spelling in [
            json!("01/02/2026"),
            json!("01/02/03"),
            json!("31-Jan-26"),
            json!(46_053),
            json!("soon"),
        ] {
            assert!(parse(&spelling).unwrap_err().contains("2026-01-31"), "{spelling}");
        }
    }
}
