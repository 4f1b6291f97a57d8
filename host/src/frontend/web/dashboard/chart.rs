//! Bar charts as SVG. Each bar is a link to its runs.

#![allow(clippy::cast_precision_loss, reason = "a chart needs no more")]

use super::page::link;
use crate::{Figures, Stats};

pub const WIDTH: f64 = 480.0;
pub const HEIGHT: f64 = 120.0;
/// A bar of one in a million must still be there to click.
const LEAST_HEIGHT: f64 = 2.0;

pub struct Chart {
    pub title: &'static str,
    /// The top of the scale, if there is anything to draw.
    pub top: Option<String>,
    pub legend: Vec<Key>,
    pub bars: Vec<Bar>,
}

pub struct Key {
    pub name: String,
    pub total: String,
    pub class: &'static str,
    pub link: String,
}

pub struct Bar {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
    pub class: &'static str,
    pub label: String,
    pub link: String,
}

/// One colour of a chart.
pub struct Series<'a> {
    pub name: &'a str,
    pub class: &'static str,
    pub value: Box<dyn Fn(&Figures) -> f64 + 'a>,
    /// What narrows the runs of a span of time to those behind this value.
    pub filter: Narrowing<'a>,
}

pub enum Narrowing<'a> {
    All,
    By(&'a str, &'a str),
    AtLeastAsSlow,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Stacked,
    /// Each in front of the one before, so the tallest must come first.
    Nested,
}

impl Series<'_> {
    fn link(&self, figures: &Figures) -> String {
        let [since, until, slow] = [
            figures.since.to_string(),
            figures.until.to_string(),
            (self.value)(figures).to_string(),
        ];
        let own = match self.filter {
            Narrowing::All => None,
            Narrowing::By(key, value) => Some((key, value)),
            Narrowing::AtLeastAsSlow => Some(("minDurationMs", slow.as_str())),
        };
        link(
            "runs",
            [("since", since.as_str()), ("until", until.as_str()), ("eval", "false")]
                .into_iter()
                .chain(own),
        )
    }
}

impl Chart {
    pub fn new(
        title: &'static str,
        stats: &Stats,
        series: &[Series],
        layout: Layout,
        format: fn(f64) -> String,
    ) -> Self {
        let tallest = |bucket| {
            let values = series.iter().map(|it| (it.value)(bucket));
            if layout == Layout::Stacked { values.sum() } else { values.fold(0.0, f64::max) }
        };
        let (top, slot) = (
            stats.buckets.iter().map(tallest).fold(0.0, f64::max),
            WIDTH / stats.buckets.len() as f64,
        );
        let mut bars = Vec::new();
        for (place, bucket) in stats.buckets.iter().enumerate() {
            let mut floor = HEIGHT;
            for (it, value) in
                series.iter().map(|it| (it, (it.value)(bucket))).filter(|(_, value)| *value > 0.0)
            {
                let height = (value / top * (HEIGHT - 4.0 * LEAST_HEIGHT)).max(LEAST_HEIGHT);
                let label = format!(
                    "{}: {} {}",
                    bucket.since.strftime("%b %-d, %R UTC"),
                    format(value),
                    it.name
                );
                let x = (place as f64 + 0.12) * slot;
                bars.push(Bar {
                    x,
                    y: floor - height,
                    width: slot * 0.76,
                    height,
                    class: it.class,
                    label,
                    link: it.link(bucket),
                });
                floor -= if layout == Layout::Stacked { height } else { 0.0 };
            }
        }
        let key = |it: &Series| Key {
            name: it.name.to_owned(),
            total: format((it.value)(&stats.total)),
            class: it.class,
            link: it.link(&stats.total),
        };
        Self {
            title,
            top: (top > 0.0).then(|| format(top)),
            legend: series.iter().map(key).collect(),
            bars,
        }
    }
}
