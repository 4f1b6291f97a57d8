//! The agent's text as a reader gets it: the model's as it comes, and then whatever of the reply is missing.

#[derive(Default)]
pub struct Typing {
    /// The number of the model's reply that is being typed, and its text so far.
    current: Option<(u32, String)>,
}

pub struct Piece {
    pub text: String,
    /// Whether it starts a text of its own.
    pub is_new: bool,
}

impl Typing {
    pub fn add(&mut self, reply: u32, text: String) -> Piece {
        self.current.take_if(|(number, _)| *number != reply);
        let is_new = self.current.is_none();
        self.current.get_or_insert((reply, String::new())).1.push_str(&text);
        Piece { text, is_new }
    }

    /// An agent's reply is most often its model's last, but need not be.
    pub fn settle(&mut self, reply: &str) -> Option<Piece> {
        let typed = self.current.take().map(|(_, typed)| typed);
        let rest = typed.as_ref().and_then(|typed| {
            reply.strip_prefix(typed).or_else(|| reply.trim().strip_prefix(typed.trim()))
        });
        let piece = Piece { text: rest.unwrap_or(reply).to_owned(), is_new: rest.is_none() };
        Some(piece).filter(|it| !it.text.is_empty())
    }

    /// Returns what was typed.
    pub fn end(&mut self) -> String {
        self.current.take().map(|(_, typed)| typed).unwrap_or_default()
    }
}
