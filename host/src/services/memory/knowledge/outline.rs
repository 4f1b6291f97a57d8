//! A document as headings and paragraphs, and the passages that those make.

use crate::base::language::Language;

/// With its headings, it then fits a small embedding model, and a packet holds five.
const MAX_BODY_BYTES: usize = 1500;
const MAX_HEADING_BYTES: usize = 200;

pub enum Block {
    /// Level 1 is the highest.
    Heading(u8, String),
    Text(String),
}

#[derive(Default)]
pub struct Outline {
    pub blocks: Vec<Block>,
    /// What an HTML page says of itself.
    pub page_title: Option<String>,
    pub language: Option<Language>,
}

impl Outline {
    pub fn of_text(text: &str) -> Self {
        let mut outline = Self::default();
        let lines: Vec<_> = text.lines().collect();
        lines.split(|it| it.trim().is_empty()).for_each(|it| outline.add_text(&it.join("\n")));
        outline
    }

    pub fn add_heading(&mut self, level: u8, text: &str) {
        self.blocks.extend(one_line(text).map(|it| Block::Heading(level, it)));
    }

    pub fn add_text(&mut self, text: &str) {
        let text = text.lines().map(str::trim_end).collect::<Vec<_>>().join("\n");
        let text = text.trim_matches('\n');
        self.blocks.extend((!text.is_empty()).then(|| Block::Text(text.to_owned())));
    }

    pub fn title(&self, given: Option<String>, file_name: &str) -> String {
        let first = self.blocks.iter().find_map(|block| match block {
            Block::Heading(level, text) => Some((*level == 1).then(|| text.clone())),
            Block::Text(_) => None,
        });
        let title = given.or(first.flatten()).or(self.page_title.clone());
        title.and_then(|it| one_line(&it)).or(one_line(file_name)).unwrap_or_default()
    }

    /// Each with its headings, as ` > Refunds > Cards`.
    pub fn passages(&self, title: &str) -> Vec<(String, String)> {
        let (mut passages, mut above) = (Vec::<(String, String)>::new(), Vec::<(u8, &str)>::new());
        let mut is_new = true;
        for (index, block) in self.blocks.iter().enumerate() {
            let text = match block {
                Block::Text(text) => text,
                Block::Heading(level, text) => {
                    above.retain(|(higher, _)| higher < level);
                    above.extend(
                        (text != title || !above.is_empty()).then_some((*level, text.as_str())),
                    );
                    is_new = true;
                    // With nothing under it, a heading is all that its section says.
                    match self.blocks.get(index + 1) {
                        Some(Block::Heading(next, _)) if next <= level => text,
                        None => text,
                        _ => continue,
                    }
                }
            };
            for piece in pieces(text) {
                match passages
                    .last_mut()
                    .filter(|it| !is_new && it.1.len() + 2 + piece.len() <= MAX_BODY_BYTES)
                {
                    Some((_, body)) => body.extend(["\n\n", piece]),
                    None => passages.push((
                        above.iter().flat_map(|it| [" > ", it.1]).collect(),
                        piece.to_owned(),
                    )),
                }
                is_new = false;
            }
        }
        passages
    }
}

fn one_line(text: &str) -> Option<String> {
    let mut line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    line.truncate(line.floor_char_boundary(MAX_HEADING_BYTES));
    Some(line).filter(|it| !it.is_empty())
}

/// A long block is cut after a line if it can be, or else after a sentence or a word.
fn pieces(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let most = &rest[..rest.floor_char_boundary(MAX_BODY_BYTES)];
        let after =
            |gap: &str| Some(most.rfind(gap)? + gap.len()).filter(|at| *at > MAX_BODY_BYTES / 2);
        let cut =
            ["\n", ". ", "。", " "].into_iter().find_map(after).filter(|_| most.len() < rest.len());
        let piece;
        (piece, rest) = rest.split_at(cut.unwrap_or(most.len()));
        (!piece.is_empty()).then(|| piece.trim_end())
    })
    .filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn passages_are_short_and_have_all_of_the_text(parts in prop::collection::vec(("[aé語 .\n]{1,12}", 1..400_usize), 0..12)) {
            let text: String = parts.iter().map(|(part, times)| part.repeat(*times)).collect();
            let passages = Outline::of_text(&text).passages("Title");
            prop_assert!(passages.iter().all(|it| (1..=MAX_BODY_BYTES).contains(&it.1.len())));
            let kept: String = passages.iter().flat_map(|it| it.1.split_whitespace()).collect();
            prop_assert_eq!(kept, text.split_whitespace().collect::<String>());
        }
    }
}
