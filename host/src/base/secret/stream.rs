//! Scrubs text that comes in pieces, where a secret may lie across two of them.

use super::Scrubber;

/// Gives out text as soon as no secret can start in it, and holds back only the rest.
pub struct StreamScrubber<'a> {
    scrubber: &'a Scrubber,
    held: String,
}

impl<'a> StreamScrubber<'a> {
    pub fn new(scrubber: &'a Scrubber) -> Self {
        Self { scrubber, held: String::new() }
    }

    pub fn push(&mut self, piece: &str) -> String {
        self.held.push_str(piece);
        let mut cut = self.scrubber.may_start_at(self.held.as_bytes()).unwrap_or(self.held.len());
        if let Some(straddling) =
            self.scrubber.spans(self.held.as_bytes()).into_iter().find(|span| span.contains(&cut))
        {
            cut = straddling.start;
        }
        let cut = self.held.floor_char_boundary(cut);
        self.scrubber.text(self.held.drain(..cut).as_str()).into_owned()
    }

    pub fn finish(self) -> String {
        self.scrubber.text(&self.held).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn pieces_come_out_as_the_whole_would(
            text in "(open sesame|open%20sesame|b3BlbiBzZXNhbWU=|open se|sesame-and-more|é| |x){0,12}",
            size in 1_usize..9,
        ) {
            let scrubber = Scrubber::new(["open sesame"]).unwrap().with(["sesame-and-more"]);
            let (mut stream, characters) = (StreamScrubber::new(&scrubber), text.chars().collect::<Vec<_>>());
            let given: String = characters.chunks(size).map(|piece| stream.push(&String::from_iter(piece))).collect();
            prop_assert_eq!(given + &stream.finish(), scrubber.text(&text));
        }
    }

    #[test]
    fn a_piece_may_end_inside_the_escape_of_a_character_that_starts_its_own() {
        for (secret, text) in [
            ("abcdefghijklmnop&qrstuvwxyz", "abcdefghijklmnop&amp;qrstuvwxyz"),
            ("abcdefghijklmnop%qrstuvwxyz", "abcdefghijklmnop%25qrstuvwxyz"),
            (r"abcdefghijklmnop\qrstuvwxyz", r"abcdefghijklmnop\u005cqrstuvwxyz"),
        ] {
            let scrubber = Scrubber::new([secret]).unwrap();
            for (first, second) in (0..text.len()).map(|at| text.split_at(at)) {
                let mut stream = StreamScrubber::new(&scrubber);
                let given = stream.push(first) + &stream.push(second) + &stream.finish();
                assert_eq!(given, "[redacted]", "{first}");
            }
        }
    }

    #[test]
    fn ordinary_text_is_not_held_back() {
        let scrubber = Scrubber::new(["hunter2-hunter2"]).unwrap();
        assert_eq!(StreamScrubber::new(&scrubber).push("It is here: hunter2-h"), "It is here: ");
    }
}
